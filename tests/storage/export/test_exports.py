"""Each exported model, run by its target library, predicts the same as the bagwood model."""

import functools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import scipy.sparse
import sklearn.ensemble
import treelite
from onnx.reference import ReferenceEvaluator
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError

import bagwood
from bagwood.estimators.tree.sklearn_tree import HAS_CATEGORIES
from bagwood.storage import onnx_inputs, to_onnx, to_sklearn, to_treelite, treelite_input
from bagwood.storage.export import onnx_graph, treelite_export

TESTS_DIRECTORY = Path(__file__).parents[2]
RUNTIME_DIRECTORY = TESTS_DIRECTORY.parent / ".venv-onnxruntime"
EXPORTS = [to_onnx, to_treelite, to_sklearn]
SMALL_ENSEMBLE_PARAMETERS = {"n_estimators": 5, "random_state": 0}


def make_table(seed, n_rows, n_towns=40):
    """Return X, with missing values in every column, and y.

    Only `plan` and `size` are informative, so `town` gets hashed category orders.
    """
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=n_rows).round(2),
            "plan": rng.choice(["", "None", "nan", "free", "team", f"né {seed}"], n_rows),
            "age": rng.integers(9, size=n_rows),
            "town": rng.integers(n_towns + seed, size=n_rows).astype(str),
            "floor": rng.choice([-1, 0, 0.1, 7, 9 + seed], n_rows),
        }
    )
    signal = X["size"] + 2 * X["plan"].isin(["free", ""]) + rng.normal(size=n_rows)
    X = X.mask(rng.random(X.shape) < 0.1).astype({"floor": "category"})
    return X, signal.to_numpy()


(MIXED, Y_REGRESSION), (NEW_MIXED, _) = make_table(0, 300), make_table(3, 150)
NUMERIC, NEW_NUMERIC = (X[["size", "age"]].to_numpy() for X in (MIXED, NEW_MIXED))
Y_BINARY = Y_REGRESSION > 1
Y_MULTICLASS = np.array(["low", "mid", "top", "über"])[np.digitize(Y_REGRESSION, [0, 1, 2])]
TABLES = {
    "numbers": (NUMERIC, NEW_NUMERIC),
    "text": (MIXED, NEW_MIXED),
    "coded": (MIXED[["size", "floor"]], NEW_MIXED[["size", "floor"]]),
}


def fit_merged_bagging(X):
    """Return a merged bagging model whose member groups have different categories and classes."""
    row_mask = (Y_MULTICLASS != "low") & (np.arange(len(X)) < 40)
    bagging = bagwood.BaggingClassifier(**SMALL_ENSEMBLE_PARAMETERS)
    return bagwood.merge(
        [
            clone(bagging).fit(X[row_mask], Y_MULTICLASS[row_mask]),
            clone(bagging).fit(X, Y_MULTICLASS),
        ]
    )


def make_fit_function(name, y=None, **params):
    """Return a function that fits the estimator `name` on its argument X and on `y`."""
    model = getattr(bagwood, name)(**params)
    model.set_params(
        **{
            key: SMALL_ENSEMBLE_PARAMETERS[key]
            for key in SMALL_ENSEMBLE_PARAMETERS.keys() & model.get_params()
        }
    )
    return lambda X: clone(model).fit(X, y)


SUPERVISED_MODELS = {
    "two classes": make_fit_function("RandomForestClassifier", Y_BINARY),
    "mixed leaves": make_fit_function("RandomForestClassifier", Y_MULTICLASS, min_samples_leaf=4),
    "pure leaves": make_fit_function("ExtraTreesClassifier", Y_MULTICLASS),
    "votes": make_fit_function(
        "RandomForestClassifier", Y_MULTICLASS, min_samples_leaf=4, voting="hard"
    ),
    "tied votes": make_fit_function(
        "RandomForestClassifier", Y_BINARY, min_samples_leaf=2, voting="hard"
    ),
    "one class": make_fit_function("RandomForestClassifier", np.full(300, 7)),
    "two labels": make_fit_function(
        "RandomForestClassifier", pd.DataFrame({"a": Y_BINARY, "b": Y_MULTICLASS}), max_depth=4
    ),
    "regression": make_fit_function("RandomForestRegressor", Y_REGRESSION),
    "no split": make_fit_function("RandomForestRegressor", np.zeros(300)),
    "no split, classes": make_fit_function(
        "RandomForestClassifier", Y_MULTICLASS, min_samples_split=999
    ),
    "two amounts": make_fit_function("RandomForestRegressor", np.c_[Y_REGRESSION, Y_BINARY]),
    "tree": make_fit_function("DecisionTreeClassifier", Y_MULTICLASS),
    "extra tree": make_fit_function("ExtraTreeRegressor", Y_REGRESSION),
    "quantile forest": make_fit_function(
        "RandomForestQuantileRegressor", Y_REGRESSION, default_quantiles="mean"
    ),
    "bag": make_fit_function("BaggingClassifier", Y_MULTICLASS, voting="hard"),
    "bag of parts": make_fit_function(
        "BaggingClassifier", Y_MULTICLASS, max_samples=12, max_features=2, bootstrap_features=True
    ),
    "merged bag": fit_merged_bagging,
}
OUTLIER_MODELS = {
    "isolation": make_fit_function("IsolationForest", contamination=0.1),
    "isolation, drawn": make_fit_function(
        "IsolationForest", max_features=0.6, bootstrap=True, max_samples=40
    ),
    "isolation, one row": make_fit_function("IsolationForest", max_samples=1),
}
EMBEDDING_MODELS = {"embedding": make_fit_function("RandomTreesEmbedding", sparse_output=False)}
MULTIWAY_MODELS = {
    "ID3": make_fit_function("ID3Classifier", Y_MULTICLASS),
    "C4.5": make_fit_function("C45Classifier", Y_BINARY, prune=False),
    "C4.5, one leaf": make_fit_function("C45Classifier", Y_MULTICLASS, min_cases=999),
}
MODELS = SUPERVISED_MODELS | OUTLIER_MODELS | EMBEDDING_MODELS | MULTIWAY_MODELS


@functools.cache
def fit_case(name, columns):
    """Return a fitted model and held-out rows."""
    X, X_new = TABLES[columns]
    return MODELS[name](X), X_new


def compute_outputs(model, X):
    """Return the predictions of `model` on X, in the order of the ONNX outputs."""
    if hasattr(model, "transform"):
        return [model.transform(X)]
    labels = model.predict(X)
    if hasattr(model, "score_samples"):
        return [labels, -model.score_samples(X)]
    if not is_classifier(model):
        return [labels]
    if labels.ndim == 1:
        return [labels, model.predict_proba(X)]
    return [item for pair in zip(labels.T, model.predict_proba(X), strict=True) for item in pair]


def assert_outputs_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert actual_array.shape == expected_array.shape
        if expected_array.dtype.kind == "f":
            np.testing.assert_allclose(actual_array, expected_array, rtol=1e-12, atol=1e-13)
        else:
            assert actual_array.tolist() == expected_array.tolist()


@pytest.fixture(scope="module")
def onnx_runtime():
    if not (RUNTIME_DIRECTORY / "installed").exists():
        pytest.skip("ONNX Runtime needs Python 3.14. With that on the PATH: make onnxruntime")
    command = [
        RUNTIME_DIRECTORY / "bin/python",
        "-I",
        TESTS_DIRECTORY / "support" / "onnx_runtime_worker.py",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:

        def run(graph, inputs):
            pickle.dump((graph.SerializeToString(), inputs), worker.stdin)
            worker.stdin.flush()
            if isinstance(outputs := pickle.load(worker.stdout), Exception):
                raise outputs
            return outputs

        yield run


def run_reference(graph, inputs):
    onnx.checker.check_model(graph, full_check=True)
    return ReferenceEvaluator(graph).run(None, inputs)


@pytest.fixture(params=["reference", "onnxruntime"])
def run_onnx(request):
    return (
        run_reference if request.param == "reference" else request.getfixturevalue("onnx_runtime")
    )


def assert_onnx_agrees(run_onnx, model, X):
    assert_outputs_equal(run_onnx(to_onnx(model), onnx_inputs(model, X)), compute_outputs(model, X))


def assert_treelite_agrees(model, X):
    actual = treelite.gtil.predict(to_treelite(model), treelite_input(model, X), nthread=1)
    expected = compute_outputs(model, X)
    if is_classifier(model):
        probabilities = expected[1::2]
        assert_outputs_equal(
            [actual[:, index, : item.shape[1]] for index, item in enumerate(probabilities)],
            probabilities,
        )
    else:
        assert_outputs_equal([actual.reshape(expected[-1].shape)], expected[-1:])


@pytest.mark.parametrize("columns", TABLES)
@pytest.mark.parametrize("name", MODELS)
def test_onnx_outputs_match_model(name, columns, run_onnx):
    assert_onnx_agrees(run_onnx, *fit_case(name, columns))


@pytest.mark.parametrize("columns", TABLES)
@pytest.mark.parametrize("name", SUPERVISED_MODELS | OUTLIER_MODELS)
def test_treelite_outputs_match_model(name, columns):
    assert_treelite_agrees(*fit_case(name, columns))


@pytest.mark.parametrize("columns", TABLES)
@pytest.mark.parametrize("name", SUPERVISED_MODELS | OUTLIER_MODELS | EMBEDDING_MODELS)
def test_sklearn_export_matches_model_or_rejects_categorical_column(name, columns):
    model, X = fit_case(name, columns)
    if columns != "numbers" and not (HAS_CATEGORIES and name in SUPERVISED_MODELS):
        with pytest.raises(ValueError, match=r"Column '(plan|floor)' of X holds categories"):
            to_sklearn(model)
        return
    pickled = pickle.dumps(to_sklearn(model))
    assert b"bagwood" not in pickled
    assert_outputs_equal(compute_outputs(pickle.loads(pickled), X), compute_outputs(model, X))


def test_sklearn_export_supports_the_estimator_api():
    model = fit_case("mixed leaves", "text" if HAS_CATEGORIES else "numbers")[0]
    exported = to_sklearn(model)
    assert type(exported) is sklearn.ensemble.RandomForestClassifier
    assert (exported.min_samples_leaf, len(exported)) == (4, 5)
    np.testing.assert_allclose(exported.feature_importances_, model.feature_importances_)
    for name in SUPERVISED_MODELS.keys() - {"quantile forest", "bag", "bag of parts", "merged bag"}:
        model = fit_case(name, "numbers")[0]
        exported = to_sklearn(model)
        assert type(exported).__name__ == type(model).__name__
        assert np.array_equal(exported.apply(NEW_NUMERIC), model.apply(NEW_NUMERIC))
    assert (
        clone(to_sklearn(fit_case("bag", "numbers")[0]))
        .fit(NUMERIC, Y_BINARY)
        .score(NUMERIC, Y_BINARY)
        > 0.8
    )


def test_onnx_accepts_unencoded_columns(run_onnx):
    model, X = fit_case("mixed leaves", "text")
    graph = to_onnx(model)
    missing_placeholder = json.loads(graph.metadata_props[0].value)["missing_text"]
    inputs = {name: X[name].to_numpy(float) for name in ("size", "age", "floor")}
    inputs |= {
        name: X[name].fillna(missing_placeholder).to_numpy(object) for name in ("plan", "town")
    }
    assert [item.name for item in graph.graph.input] == list(X)
    assert [item.name for item in graph.graph.output] == ["label", "probabilities"]
    assert_outputs_equal(run_onnx(graph, inputs), compute_outputs(model, X))


def test_treelite_attributes_list_categories_and_classes():
    model, X = fit_case("mixed leaves", "text")
    exported = treelite.Model.deserialize_bytes(to_treelite(model).serialize_bytes())
    encoded = X.astype(object)
    for column in exported.attributes["columns"]:
        if column["levels"] is not None:
            codes = {category: code for code, category in enumerate(column["levels"])}
            encoded[column["name"]] = encoded[column["name"]].map(codes)
    probabilities = treelite.gtil.predict(exported, encoded.to_numpy(float), nthread=1)[:, 0]
    labels = np.array(exported.attributes["classes"])[probabilities.argmax(axis=1)]
    assert_outputs_equal([labels, probabilities], compute_outputs(model, X))


@pytest.mark.parametrize(
    ("name", "task"),
    [("tree", "kMultiClf"), ("regression", "kRegressor"), ("isolation", "kIsolationForest")],
)
def test_treelite_task_type_matches_model(name, task):
    assert f'"task_type": "{task}"' in to_treelite(fit_case(name, "text")[0]).dump_as_json()


def test_onnx_handles_columns_with_reserved_names(run_onnx):
    names = ["label", "label_", "", "v0", "X"]
    model = SUPERVISED_MODELS["two classes"](MIXED.set_axis(names, axis=1))
    assert_onnx_agrees(run_onnx, model, NEW_MIXED.set_axis(names, axis=1))


@pytest.mark.parametrize("name", ["RandomForestClassifier", "DecisionTreeClassifier"])
def test_high_cardinality_column_exports_except_to_sklearn(name, run_onnx):
    (X, y), (X_new, _) = make_table(0, 1200, n_towns=400), make_table(3, 150, n_towns=400)
    model = make_fit_function(name, np.digitize(y, [0, 2]))(X)
    assert_onnx_agrees(run_onnx, model, X_new)
    assert_treelite_agrees(model, X_new)
    with pytest.raises(ValueError, match=r"'town' of X has 3\d\d categories|holds categories"):
        to_sklearn(model)


def test_onnx_consecutive_category_sets_keep_their_classes(run_onnx):
    """ONNX Runtime would merge these membership tests if the category codes were small."""
    X = {"kind": np.array(list("abcdef") * 5)}
    assert_onnx_agrees(run_onnx, make_fit_function("RandomForestClassifier", X["kind"])(X), X)


def test_onnx_applies_the_limit_on_fractional_rows(run_onnx):
    X, y = make_table(0, 1200, n_towns=400)
    assert_onnx_agrees(
        run_onnx, make_fit_function("ID3Classifier", y > 1)(X), X[:100].assign(town="new")
    )


def test_float64_thresholds_export_except_to_sklearn(run_onnx):
    X, X_new = NUMERIC * [1e-3, 1] + [1.7e9, 0], NEW_NUMERIC * [1e-3, 1] + [1.7e9, 0]
    model = SUPERVISED_MODELS["regression"](X)
    assert_onnx_agrees(run_onnx, model, X_new)
    assert_treelite_agrees(model, X_new)
    with pytest.raises(ValueError, match="Column 0 of X has splits that need float64"):
        to_sklearn(model)


def test_sklearn_export_warns_if_few_splits_need_float64():
    X = np.r_[np.arange(299.0), 100 + 1e-9][:, None]
    with pytest.warns(UserWarning, match="equal in float32"):
        to_sklearn(SUPERVISED_MODELS["extra tree"](X))


def test_dates_are_exported_as_seconds(run_onnx):
    X, X_new = (
        pd.DataFrame({"day": pd.to_datetime(item[:, 0], unit="D").round("s"), "age": item[:, 1]})
        for item in (NUMERIC, NEW_NUMERIC)
    )
    model = SUPERVISED_MODELS["regression"](X)
    seconds = np.c_[(X_new["day"] - pd.Timestamp(0)).dt.total_seconds(), X_new["age"]]
    assert_outputs_equal(run_onnx(to_onnx(model), {"X": seconds}), compute_outputs(model, X_new))
    assert_treelite_agrees(model, X_new)
    with pytest.raises(ValueError, match="Column 'day' of X holds dates"):
        to_sklearn(model)


def test_isolation_forest_exports_accept_infinity(run_onnx):
    X = np.where(NUMERIC > 1.5, np.inf, np.where(NUMERIC < -1, -np.inf, NUMERIC))
    model = OUTLIER_MODELS["isolation"](X)
    assert_onnx_agrees(run_onnx, model, X)
    assert_treelite_agrees(model, X)
    assert_outputs_equal(compute_outputs(to_sklearn(model), X), compute_outputs(model, X))


def test_treelite_input_keeps_sparse_zeros():
    model, X = fit_case("regression", "numbers")
    np.testing.assert_array_equal(treelite_input(model, scipy.sparse.csr_array(X)), X)


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        (np.array([3, 200], np.uint8), [3, 200]),
        (np.array([-(2**62) - 1, 2**62 + 1]), [-(2**62) - 1, 2**62 + 1]),
        (np.array([1, 2], np.float32), [1.0, 2.0]),
        (np.array([b"no", b"yes"]), ["no", "yes"]),
        (np.array(["2024-01-01", "2024-01-02"], "M8[D]"), ["2024-01-01", "2024-01-02"]),
    ],
)
def test_exports_convert_label_dtypes(classes, labels, run_onnx):
    model = make_fit_function("RandomForestClassifier", classes[Y_BINARY.astype(int)])(NUMERIC)
    class_indices = model.predict_proba(NEW_NUMERIC).argmax(axis=1)
    assert run_onnx(to_onnx(model), {"X": NEW_NUMERIC})[0].tolist() == [
        labels[index] for index in class_indices
    ]
    assert to_treelite(model).attributes["classes"] == labels
    assert_outputs_equal([to_sklearn(model).predict(NEW_NUMERIC)], [classes[class_indices]])


@pytest.mark.parametrize("export", EXPORTS)
def test_every_export_rejects_unsupported_models(export):
    with pytest.raises(NotFittedError):
        export(bagwood.RandomForestClassifier())
    with pytest.raises(TypeError, match="got a sklearn RandomForestClassifier"):
        export(sklearn.ensemble.RandomForestClassifier())
    with pytest.raises(TypeError, match="bags C45Classifier"):
        export(make_fit_function("BaggingClassifier", Y_BINARY, estimator="c4.5")(MIXED))
    with pytest.raises(ValueError, match="can't export quantiles"):
        export(make_fit_function("RandomForestQuantileRegressor", Y_REGRESSION)(NUMERIC))
    for categorical_features in "auto", ["id"]:
        model = make_fit_function(
            "RandomForestRegressor", Y_REGRESSION, categorical_features=categorical_features
        )
        with pytest.raises(ValueError, match="Column 'id' of X has values that are too fine"):
            export(model({"id": 2**62 + np.arange(300)}))


def test_exports_reject_models_beyond_format_limits(monkeypatch):
    for export in to_treelite, to_sklearn:
        with pytest.raises(TypeError, match="shares a row among branches"):
            export(fit_case("ID3", "numbers")[0])
    with pytest.raises(TypeError, match="can't export an embedding"):
        to_treelite(fit_case("embedding", "numbers")[0])
    model = fit_case("regression", "text")[0]
    monkeypatch.setattr(treelite_export, "MAX_LISTED_CATEGORIES", 100)
    with pytest.raises(ValueError, match="Column 'town' of X has so many categories"):
        to_treelite(model)
    monkeypatch.setattr(onnx_graph, "MAX_MODEL_BYTES", to_onnx(model).ByteSize())
    with pytest.raises(ValueError, match="would pass the 2 GB"):
        to_onnx(model)


def test_missing_dependency_error_names_the_extra():
    script = """
import sys
sys.modules["onnx"] = sys.modules["treelite"] = None
from bagwood import storage
storage.to_sklearn, storage.onnx_inputs
for name in "to_onnx", "to_treelite":
    try:
        getattr(storage, name)
    except ImportError as error:
        print(error)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert 'pip install "bagwood[onnx]"' in result.stdout
    assert 'pip install "bagwood[treelite]"' in result.stdout
