"""A small fitted model for each record of the model file, and the calls that exercise a model.

Run as a script, it adds the fixtures that storage/model_files/ lacks for the current format. The
fixtures of a released format are never regenerated, so `get_dataset` and the cases must not change.
"""

import functools
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dask.array
import numpy as np
import scipy.sparse
import sklearn.tree
from sklearn import linear_model, naive_bayes
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bagwood
import bagwood.dask
from bagwood import inspection
from bagwood.data.indexing import take_subset
from bagwood.members import dispatch
from bagwood.storage.model_file import FORMAT

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "storage" / "model_files"
N_ROWS = 48
GROUPS, WEIGHTS = np.arange(N_ROWS) // 2, np.arange(N_ROWS) % 7 / 2


@functools.cache
def get_dataset(name: str) -> Any:
    """Return the X or y called `name`. RandomState's streams are stable across NumPy releases."""
    numeric_values = np.random.RandomState(0).normal(size=(N_ROWS, 4)).round(3)
    rows, signal = (
        np.arange(N_ROWS),
        numeric_values[:, 0] + numeric_values[:, 1] * numeric_values[:, 2],
    )
    return {
        "numbers": numeric_values,
        "sparse": scipy.sparse.csr_array(numeric_values.clip(0)),
        "mixed": {
            "size": np.where(rows % 9, numeric_values[:, 0], np.nan),
            "colour": np.array(["red", "green", "blue", None, "grün"], object)[rows % 5],
            "day": np.datetime64("2024-01-01") + rows * 7 % 31,
            "is_new": numeric_values[:, 1] > 0,
            "serial": 2**60 + rows * 5 % 17,
            "stamp": np.where(rows % 2, 2**62, -(2**62)) + rows % 6,
            "shop": rows % 4,
        },
        "text": {"first": (rows % 7).astype(str), "second": (rows * rows % 11).astype(str)},
        "amount": (signal + rows % 5).round(3),
        "two": np.where(signal > 0, "yes", "no"),
        "three": np.digitize(signal + (rows % 5 == 1), [-0.4, 0.6]) * 10,
        "amounts": np.c_[signal, numeric_values[:, 3]],
        "flags": np.c_[signal > 0, numeric_values[:, 3] > 0],
        "lone": np.where(rows == 0, "yes", "no"),
        "rare": np.minimum(rows, 2),
    }[name]


class SavedModelCase(NamedTuple):
    make: Callable[[], Any]
    X: str
    y: str
    arguments: dict[str, Any] | None = None
    fits_individually: bool = False  # Members are fitted individually, not batched.


def make_model_factory(name: str, *args: Any, **parameters: Any) -> Callable[[], Any]:
    estimator_class = getattr(bagwood, name)
    defaults = {"n_estimators": 3, "random_state": 0}
    defaults = {
        key: value for key, value in defaults.items() if key in estimator_class._get_param_names()
    }
    return lambda: estimator_class(*args, **defaults | parameters)


make_bagging_classifier_factory, make_bagging_regressor_factory = (
    functools.partial(make_model_factory, f"Bagging{x}") for x in ("Classifier", "Regressor")
)
make_forest_classifier_factory, make_forest_regressor_factory = (
    functools.partial(make_model_factory, f"RandomForest{x}") for x in ("Classifier", "Regressor")
)
_SOURCES = {"first": ["size", "colour"], "second": slice(2, None)}
_WEIGHTED, _GROUPED = {"sample_weight": WEIGHTS}, {"sample_weight": WEIGHTS, "groups": GROUPS}
_CATEGORICAL_SHOP = {"categorical_features": ["shop"]}

CASES = {
    "forest_classifier": SavedModelCase(
        make_forest_classifier_factory(oob_score=True, max_depth=3, **_CATEGORICAL_SHOP),
        "mixed",
        "three",
    ),
    "forest_regressor": SavedModelCase(
        make_forest_regressor_factory(oob_score=True, min_samples_leaf=2), "mixed", "amount"
    ),
    "extra_classifier": SavedModelCase(
        make_model_factory("ExtraTreesClassifier", max_depth=4), "mixed", "two", _WEIGHTED
    ),
    "extra_regressor": SavedModelCase(
        make_model_factory("ExtraTreesRegressor", max_depth=4), "numbers", "amount"
    ),
    "quantile_forest": SavedModelCase(
        make_model_factory("RandomForestQuantileRegressor", max_depth=3), "mixed", "amount"
    ),
    "embedding": SavedModelCase(
        make_model_factory("RandomTreesEmbedding", max_depth=3), "mixed", "amount"
    ),
    "isolation": SavedModelCase(
        make_model_factory("IsolationForest", max_features=3, contamination=0.1), "numbers", "two"
    ),
    "isolation_text": SavedModelCase(make_model_factory("IsolationForest"), "text", "two"),
    "isolation_categories": SavedModelCase(
        make_model_factory("IsolationForest", bootstrap=True), "mixed", "two", _WEIGHTED
    ),
    "tree_classifier": SavedModelCase(
        make_model_factory("DecisionTreeClassifier", max_depth=4, **_CATEGORICAL_SHOP),
        "mixed",
        "three",
    ),
    "tree_regressor": SavedModelCase(
        make_model_factory("DecisionTreeRegressor", ccp_alpha=0.02), "numbers", "amount"
    ),
    "extra_tree_classifier": SavedModelCase(
        make_model_factory("ExtraTreeClassifier"), "numbers", "two"
    ),
    "extra_tree_regressor": SavedModelCase(
        make_model_factory("ExtraTreeRegressor"), "numbers", "amount"
    ),
    "id3": SavedModelCase(make_model_factory("ID3Classifier", **_CATEGORICAL_SHOP), "mixed", "two"),
    "c45": SavedModelCase(
        make_model_factory("C45Classifier", prune=False, **_CATEGORICAL_SHOP), "mixed", "three"
    ),
    "noise_filter": SavedModelCase(
        make_model_factory("NoiseFilter", n_rounds=3, alpha=0.9), "numbers", "amount"
    ),
    "fusion_classifier": SavedModelCase(
        make_model_factory("FusionClassifier", _SOURCES, oob_score=True), "mixed", "three"
    ),
    "fusion_regressor": SavedModelCase(
        make_model_factory(
            "FusionRegressor", _SOURCES, estimator={"first": "ridge"}, fusion="average"
        ),
        "mixed",
        "amount",
    ),
    "fusion_pipeline": SavedModelCase(
        make_model_factory(
            "FusionClassifier",
            estimator=make_pipeline(StandardScaler(), bagwood.C45Classifier()),
            fusion="vote",
        ),
        "numbers",
        "two",
    ),
    "outputs_classifier": SavedModelCase(
        make_forest_classifier_factory(oob_score=True, max_depth=3), "numbers", "flags"
    ),
    "outputs_regressor": SavedModelCase(
        make_forest_regressor_factory(oob_score=True, max_depth=3), "numbers", "amounts"
    ),
    "monotone": SavedModelCase(
        make_forest_regressor_factory(monotonic_cst=[1, 0, 0, 0], max_depth=3), "numbers", "amount"
    ),
    "stratified": SavedModelCase(
        make_forest_classifier_factory(sampling="stratified", max_depth=2),
        "numbers",
        "three",
        _WEIGHTED,
    ),
    "balanced_groups": SavedModelCase(
        make_forest_classifier_factory(sampling="balanced", max_depth=2), "numbers", "two", _GROUPED
    ),
    "disjoint": SavedModelCase(
        make_forest_classifier_factory(sampling="disjoint", max_depth=2),
        "numbers",
        "three",
        _GROUPED,
    ),
    "bag_of_trees": SavedModelCase(
        make_bagging_classifier_factory(oob_score=True), "mixed", "three"
    ),
    "bag_of_their_trees": SavedModelCase(
        make_bagging_regressor_factory(
            sklearn.tree.DecisionTreeRegressor(max_depth=2), max_features=2
        ),
        "numbers",
        "amount",
    ),
    "bag_id3": SavedModelCase(
        make_bagging_classifier_factory("id3", max_features=4), "mixed", "two"
    ),
    "bag_c45": SavedModelCase(make_bagging_classifier_factory("c4.5"), "mixed", "three"),
    "bag_counts": SavedModelCase(make_bagging_classifier_factory("naive_bayes"), "mixed", "three"),
    "bag_counts_apart": SavedModelCase(
        make_bagging_classifier_factory("naive_bayes"), "sparse", "three", fits_individually=True
    ),
    "bag_sparse_knn": SavedModelCase(make_bagging_regressor_factory("knn"), "sparse", "amounts"),
    "bag_sparse_svm": SavedModelCase(make_bagging_classifier_factory("svm"), "sparse", "three"),
    "bag_svm_outputs": SavedModelCase(make_bagging_regressor_factory("svm"), "numbers", "amounts"),
    "bag_lasso_outputs": SavedModelCase(
        make_bagging_regressor_factory("lasso"), "numbers", "amounts"
    ),
    "bag_lone_class": SavedModelCase(
        make_bagging_classifier_factory("logistic", n_estimators=6), "numbers", "lone"
    ),
    "bag_rare_classes": SavedModelCase(
        make_bagging_classifier_factory("logistic", n_estimators=12), "numbers", "rare"
    ),
    "bag_elastic_net": SavedModelCase(
        make_bagging_regressor_factory(linear_model.ElasticNet(0.1)), "numbers", "amount"
    ),
}
for _name in ("ridge", "logistic", "softmax", "svm", "knn", "naive_bayes"):
    _X = "numbers" if _name == "naive_bayes" else "mixed"
    CASES[f"bag_{_name}_classifier"] = SavedModelCase(
        make_bagging_classifier_factory(_name, max_features=0.8), _X, "three"
    )
    CASES[f"bag_{_name}_classifier_apart"] = SavedModelCase(
        make_bagging_classifier_factory(_name), "numbers", "three", None, True
    )
for _name in ("linear", "ridge", "lasso", "svm", "knn"):
    CASES[f"bag_{_name}_regressor"] = SavedModelCase(
        make_bagging_regressor_factory(_name, oob_score=True), "mixed", "amount"
    )
    CASES[f"bag_{_name}_regressor_apart"] = SavedModelCase(
        make_bagging_regressor_factory(_name), "numbers", "amount", None, True
    )
for _name, _learner_class in {
    "complement": naive_bayes.ComplementNB,
    "bernoulli": naive_bayes.BernoulliNB,
}.items():
    CASES[f"bag_{_name}"] = SavedModelCase(
        make_bagging_classifier_factory(_learner_class()), "sparse", "two"
    )
    CASES[f"bag_{_name}_apart"] = SavedModelCase(
        make_bagging_classifier_factory(_learner_class()), "sparse", "two", None, True
    )
CASES["on_partitions"] = SavedModelCase(
    make_forest_regressor_factory(min_samples_leaf=2), "numbers", "amount"
)
CASES["member"] = CASES["forest_classifier"]  # One of its trees.


@functools.cache
def fit_case(name: str) -> Any:
    case, original_backends = CASES[name], dispatch.BACKENDS
    if name == "on_partitions":
        X = dask.array.from_array(np.asarray(get_dataset(case.X)), (25, -1))
        return bagwood.dask.fit(case.make(), X, get_dataset(case.y))
    dispatch.BACKENDS = [] if case.fits_individually else original_backends
    try:
        # With so few members, some rows have no out-of-bag prediction.
        with warnings.catch_warnings(action="ignore"):
            model = case.make().fit(
                get_dataset(case.X), get_dataset(case.y), **case.arguments or {}
            )
    finally:
        dispatch.BACKENDS = original_backends
    return model.estimators_[1] if name == "member" else model


def list_stable_calls(model: Any, X: Any) -> dict[str, Callable[[], Any]]:
    """Return the calls on `model` whose results later releases must reproduce."""
    methods = "predict", "predict_proba", "decision_function", "transform", "apply"
    calls = {
        name: functools.partial(getattr(model, name), X) for name in methods if hasattr(model, name)
    }
    if "_calibration" in vars(model):
        name = "predict_set" if is_classifier(model) else "predict_interval"
        if hasattr(model, name):
            calls[name] = functools.partial(getattr(model, name), X, 0.6)
    for name in ("feature_importances_", "estimators_samples_", "oob_score_", "classes_"):
        if hasattr(type(model), name) or name in vars(model):
            calls[name] = functools.partial(getattr, model, name)
    return calls


def list_inspection_calls(model: Any, case: SavedModelCase) -> dict[str, Callable[[], Any]]:
    """Return further calls on `model`. Together they run every kernel that reads a model."""
    X, y, calls = get_dataset(case.X), get_dataset(case.y), {}
    is_tree = hasattr(model, "get_depth")

    def predict_with_members() -> list[Any]:
        member_features = getattr(model, "estimators_features_", None) or [None] * len(model)
        return [
            member.predict(take_subset(X, columns=columns))
            for member, columns in zip(model.estimators_, member_features, strict=True)
        ]

    if hasattr(model, "n_estimators_"):
        calls["estimators_"] = predict_with_members
    if hasattr(model, "predict_members"):
        calls["predict_members"] = lambda: model.predict_members(X)
    if hasattr(model, "_trial_on"):
        arguments = case.arguments or {}
        calls["curve"] = lambda: vars(inspection.oob_curve(model, X, y, **arguments))
        calls["importance"] = lambda: vars(
            inspection.oob_importance(model, X, y, random_state=0, **arguments)
        )
    if hasattr(model, "decision_path"):
        calls["decision_path"] = lambda: model.decision_path(X)
    if hasattr(model, "decision_path") and hasattr(model, "predict"):
        calls["shap"] = lambda: np.asarray(inspection.shap_values(model, X))
    if hasattr(model, "decision_path") and not is_tree:
        calls["proximity"] = lambda: inspection.proximity(model, X)
        calls["tree_"] = lambda: [(tree.tree_.impurity, tree.tree_.value) for tree in model]
    if is_tree:
        calls["rules"] = lambda: str(model.rules())
    if hasattr(model, "anomaly_score"):
        repeated_rows = take_subset(
            X, np.arange(200) % N_ROWS
        )  # Enough rows for the bitset scorer.
        calls["anomaly_score"] = lambda: model.anomaly_score(repeated_rows)
        calls["why"] = lambda: repr(inspection.explain_anomalies(model, X))
    return calls


def flatten_arrays(result: Any) -> list[np.ndarray]:
    """Return the arrays nested in `result`."""
    if isinstance(result, dict | list | tuple):
        return [
            array
            for item in (result.values() if isinstance(result, dict) else result)
            for array in flatten_arrays(item)
        ]
    return [result.toarray() if scipy.sparse.issparse(result) else np.asarray(result)]


def run_calls(calls: dict[str, Callable[[], Any]]) -> dict[str, np.ndarray]:
    # Members are called with the ensemble's feature names, which warns.
    with warnings.catch_warnings(action="ignore"):
        return {
            f"{name} {index}": array
            for name, call in calls.items()
            for index, array in enumerate(flatten_arrays(call()))
        }


def add_fixtures(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        if not (path := output_directory / f"{name}.bagwood").exists():
            outputs = run_calls(list_stable_calls(fit_case(name), get_dataset(case.X)))
            bagwood.save(fit_case(name), path, notes={"case": name})
            lists = {key: array.tolist() for key, array in outputs.items()}
            path.with_suffix(".json").write_text(json.dumps(lists, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    add_fixtures(FIXTURE_DIRECTORY / f"format-{FORMAT}")
