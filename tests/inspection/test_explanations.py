import itertools
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import shap

import bagwood
import reference
from bagwood.engine.prediction.decision_paths import derive_node_values
from bagwood.engine.prediction.tree_shap import TreeShapExplainer
from bagwood.inspection import explain_anomalies, shap_values
from bagwood.kernels.tree.layout import FEATURE_SHIFT
from reference import grow_trees, make_noisy_dataset


def compute_reference_shapley_values(trees, row):
    """Enumerate all feature subsets. Splits on excluded features average children by weight."""
    (nodes, weights, _), values, n_features = (
        trees.tree(0),
        derive_node_values(trees, 0)[0],
        len(row),
    )

    def goes_left(index):
        """Evaluate the split as a stump, because `row` may not reach node `index`."""
        stump = np.zeros(3, nodes.dtype)
        stump[0] = nodes[index]
        stump["child"][0] = 1
        starts = trees.arrays.starts.copy()
        starts[1, 0] = 3
        stump_trees = type(trees)(
            trees.arrays._replace(nodes=stump, starts=starts), trees.n_levels, 0
        )
        return reference.find_leaf_ids(stump_trees, row[None])[0, 0] == 1

    sides = {index: 1 - goes_left(index) for index in np.flatnonzero(nodes["child"])}

    def compute_expectation(known, index=0):
        if index not in sides:
            return values[index]
        left = index + int(nodes["child"][index])
        if nodes["test"][index] >> FEATURE_SHIFT in known:
            return compute_expectation(known, left + sides[index])
        return sum(
            weights[k] / weights[index] * compute_expectation(known, k) for k in (left, left + 1)
        )

    result = np.zeros((n_features, trees.n_value_columns))
    for subset_size, feature in itertools.product(range(n_features), range(n_features)):
        for known in itertools.combinations(set(range(n_features)) - {feature}, subset_size):
            gain = compute_expectation({*known, feature}) - compute_expectation(known)
            result[feature] += gain / (n_features * math.comb(n_features - 1, subset_size))
    return result, compute_expectation(())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("criterion", "settings"),
    [("gini", {}), ("squared_error", {}), ("gini", {"order_each_node": True, "max_bins": None})],
)
def test_values_match_shapley_definition_with_categories_and_missing_values(
    criterion, settings, seed
):
    X, y = make_noisy_dataset(seed, criterion, n_rows=80)
    X[:, 0], X[:, 3] = np.abs(X[:, 0] + 1), np.arange(80) % 13
    weights = np.random.default_rng(seed).uniform(0.5, 2, 80)
    grown = grow_trees(
        X, y, criterion, n_trees=1, categorical=[0, 3], weights=weights, max_depth=6, **settings
    )
    values, mean = TreeShapExplainer(grown.trees)(grown.table, 2)
    for row in range(0, 80, 9):
        expected, expected_mean = compute_reference_shapley_values(grown.trees, X[row])
        np.testing.assert_allclose(values[row], expected, atol=1e-12)
        np.testing.assert_allclose(mean, expected_mean)


@pytest.mark.parametrize(
    ("name", "seed", "n_outputs"),
    [
        ("RandomForestClassifier", 0, 1),
        ("RandomForestClassifier", 2, 1),
        ("RandomForestRegressor", 0, 1),
        ("RandomForestRegressor", 0, 3),
        ("ExtraTreesRegressor", 0, 1),
    ],
)
def test_values_match_shap_library(name, seed, n_outputs):
    criterion = "gini" if name.endswith("Classifier") else "squared_error"
    X, y = make_noisy_dataset(seed, criterion, n_rows=400, n_features=15, n_outputs=n_outputs)
    X = X.astype(np.float32).astype(float)
    model = getattr(bagwood, name)(3, random_state=0).fit(X, y)
    explainer, values = shap.TreeExplainer(model), shap_values(model, X[:40])
    np.testing.assert_allclose(values, explainer.shap_values(X[:40]), atol=1e-10, strict=True)
    np.testing.assert_allclose(values.base_values, np.squeeze(explainer.expected_value))


@pytest.mark.parametrize(
    "model",
    [
        bagwood.RandomForestClassifier(5, voting="hard", max_depth=4),
        bagwood.RandomForestClassifier(5, class_weight="balanced"),
        bagwood.DecisionTreeClassifier(),
        bagwood.BaggingClassifier(),
        bagwood.BaggingClassifier(max_features=2, max_samples=3, n_estimators=30),
        bagwood.BaggingRegressor(max_features=3),
        bagwood.RandomForestRegressor(2, min_samples_split=999),
    ],
)
def test_values_sum_to_prediction(shop, model):
    (X, y), is_classification = shop, hasattr(model, "predict_proba")
    model.set_params(random_state=0).fit(X, np.digitize(y, [0, 2]) if is_classification else y)
    X = X.assign(shelf=X["shelf"].replace("low", "cellar"))
    values, expected = (
        shap_values(model, X),
        (model.predict_proba if is_classification else model.predict)(X),
    )
    np.testing.assert_allclose(values.sum(axis=1) + values.base_values, expected, atol=1e-12)


def test_values_are_exact_on_paths_with_hundreds_of_features():
    X, y = np.eye(300), 1.05 ** np.arange(300) % 7
    model = bagwood.DecisionTreeRegressor(max_features=1, random_state=0).fit(X, y)
    values = shap_values(model, X[:16])
    assert model.get_depth() > 200
    np.testing.assert_allclose(values.sum(axis=1) + values.base_values, y[:16], atol=1e-9)


def test_values_are_invariant_to_batch_size_and_input_format():
    X, y = make_noisy_dataset(0, "squared_error", n_rows=700)
    model = bagwood.RandomForestRegressor(3, n_jobs=3, random_state=0).fit(X, y)
    values = shap_values(model, X)
    assert shap_values(model, X[333:334]).tolist() == values[333:334].tolist()
    assert (
        shap_values(model.set_params(n_jobs=1), scipy.sparse.csr_array(X)).tolist()
        == values.tolist()
    )


def test_result_is_array_that_prints_and_plots(shop, labels_of):
    X, y = shop
    model = bagwood.RandomForestClassifier(10, random_state=0).fit(X, np.where(y > 1, "$a_$", "b"))
    values = pickle.loads(pickle.dumps(shap_values(model, X)))
    assert (values.shape, values.feature_names) == ((300, 4, 2), list(X))
    assert [line.split()[0] for line in str(values).splitlines()[1:4]] == ["$a_$", "size", "shelf"]
    assert {type(result) for result in (values[0], -values, values.sum(axis=0))} == {np.ndarray}
    assert isinstance(values.max(), float)
    assert repr(values.T).startswith("array(")
    assert values.to_shap()[3, "size", 1].values == values[3, 0, 1]
    assert labels_of(values.copy().plot(output="$a_$"))[:2] == ["size", "shelf"]
    assert set(labels_of(values.plot(row=0))) == {
        f"size = {X['size'][0]:.6g}",
        "shelf is missing or new",
        "$noise_$ is missing",
        f"day = {X['day'][0].date()}",
    }


def test_anomalies_are_attributed_to_injected_values(shop, labels_of):
    X = shop[0]
    X.loc[5, "size"], X.loc[6, "shelf"], X.loc[8, "size"] = 40, "roof", np.inf
    model = bagwood.IsolationForest(random_state=0).fit(X)
    causes = explain_anomalies(model, X)
    np.testing.assert_allclose(causes.sum(axis=1) + causes.base_values, model.anomaly_score(X))
    assert [causes.causes(row)[0] for row in (5, 6, 8)] == [
        "size = 40",
        "shelf = roof",
        "size = inf",
    ]
    assert "size = 40" in str(causes)
    assert labels_of(causes.plot(row=6))[0] == "shelf = roof"


def test_single_row_forest_gives_zero_attributions():
    causes = explain_anomalies(bagwood.IsolationForest().fit([[1.0, 2.0]]), [[5.0, 5.0]])
    assert (causes.tolist(), causes.base_values) == ([[0, 0]], 0.5)


def test_unsupported_models_raise(shop):
    X, y = shop
    for model, cause in [
        (bagwood.BaggingRegressor("ridge").fit(X, y), "bags Ridge"),
        (bagwood.C45Classifier(), "got a bagwood C45Classifier"),
        (bagwood.RandomTreesEmbedding(), "a model that predicts"),
        (bagwood.BaggingRegressor(bootstrap_features=True, random_state=0).fit(X, y), "twice"),
        (bagwood.RandomForestRegressor(), "not fitted"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            shap_values(model, X)
    with pytest.raises(TypeError, match="takes bagwood's IsolationForest"):
        explain_anomalies(bagwood.RandomForestRegressor(), X)
    with pytest.raises(ValueError, match="'size' of X holds infinity"):
        shap_values(bagwood.RandomForestRegressor(1).fit(X, y), X.assign(size=np.inf))


def test_merged_bagging_describes_categories_of_all_models():
    X, y = {"shelf": np.tile(["a", "b", "c"], 10)}, np.tile([0.0, 1.0, 5.0], 10)
    small_model = bagwood.BaggingRegressor(n_estimators=3).fit({"shelf": ["a", "b"]}, y[:2])
    model = bagwood.merge([small_model, bagwood.BaggingRegressor(n_estimators=3).fit(X, y)])
    assert shap_values(model, X)._cells.describe_value(2, 0) == "shelf = c"


def test_merged_bagging_with_different_column_encodings_is_explained():
    X, y = np.tile([[0.0], [1.0], [2.0]], (10, 1)), np.tile([0.0, 1.0, 5.0], 10)
    trees = [
        bagwood.DecisionTreeRegressor(categorical_features=categorical)
        for categorical in (None, [0])
    ]
    model = bagwood.merge([bagwood.BaggingRegressor(tree, 3).fit(X, y) for tree in trees])
    assert shap_values(model, X)._cells.describe_value(2, 0) == "x0 = 2"
