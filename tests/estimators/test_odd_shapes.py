"""Fuzz tests of inputs and parameters. NUMBA_BOUNDSCHECK=1 also checks workspace sizes."""

import numpy as np
import pytest
import scipy.sparse

import bagwood


def make_random_case(rng, parameter_names):
    n_rows = rng.choice([1, 2, 3, 15, 17, 31, 33, 70, 300, 1500])
    n_features = rng.choice([1, 2, 15, 16, 17, 40])
    X = rng.integers(rng.choice([1, 2, 9, 256], n_features), size=(n_rows, n_features))
    X = X.astype(rng.choice(["u1", "f4", "f8"]), order=rng.choice(["C", "F"]))
    if X.dtype != np.uint8:
        X[:, 1::2] += rng.random(X[:, 1::2].shape)
        X[rng.random(X.shape) < rng.choice([0, 0, 0.2, 1], n_features)] = np.nan
    y = rng.integers(rng.choice([1, 2, 5, 400]), size=n_rows)
    weights = np.r_[1, rng.choice([0, 1e-9, 1, 50], n_rows - 1)] if rng.random() < 0.5 else None
    choices = {
        "bootstrap": [False, True],
        "max_features": [1, "sqrt", 0.7, None],
        "max_bins": [2, 50, 256, 10**6, None],
        "min_samples_leaf": [1, 1, 2, 20],
        "min_weight_fraction_leaf": [0, 0, 0.1],
        "max_leaf_nodes": [None, None, None, 2, 30],
        "min_impurity_decrease": [0, 0, 0, 0.01],
        "ccp_alpha": [0, 0, 0, 0.01],
        "class_weight": [None, "balanced", "balanced_subsample"],
        "categorical_features": [None, [0], np.arange(n_features) % 2 == 0],
    }
    options = {k: v[rng.integers(len(v))] for k, v in choices.items() if k in parameter_names}
    if options.get("bootstrap"):
        options |= {"oob_score": True, "max_samples": int(rng.choice([1, 20, 5000]))}
    return X, y, weights, options


@pytest.mark.filterwarnings("ignore::UserWarning")  # Many classes, or rows never out of bag.
@pytest.mark.parametrize("seed", range(4))
def test_random_input_gives_valid_forest_equal_to_float64_fit(forest, seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        X, y, weights, options = make_random_case(rng, forest().get_params())
        model = forest(n_estimators=3, n_jobs=1, **options).fit(X, y, weights)
        copy = forest(n_estimators=3, n_jobs=2, **options).fit(X.astype(float), y, weights)
        np.testing.assert_array_equal(model.apply(X), copy.apply(X))
        assert model.feature_importances_.sum() in (0, pytest.approx(1))
        if hasattr(model, "predict_proba"):
            np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)
        else:
            assert (
                y.min() - 1e-9 <= model.predict(X).min() <= model.predict(X).max() <= y.max() + 1e-9
            )
        for leaves in model.apply(X).T:
            sizes = np.unique(leaves, return_counts=True)[1]
            assert len(sizes) == 1 or sizes.min() >= options["min_samples_leaf"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "criterion", "n_outputs", "sparse"),
    [
        ("DecisionTreeClassifier", "gini", 1, False),
        ("DecisionTreeClassifier", "entropy", 3, False),
        ("DecisionTreeRegressor", "absolute_error", 2, False),
        ("DecisionTreeRegressor", "absolute_error", 1, True),
        ("DecisionTreeClassifier", "gini", 1, True),
        ("ExtraTreeRegressor", "squared_error", 1, True),
        ("ExtraTreeRegressor", "poisson", 2, False),
    ],
)
def test_random_input_gives_tree_with_consistent_node_weights(name, criterion, n_outputs, sparse):
    rng, make = np.random.default_rng(0), getattr(bagwood, name)
    for _ in range(80):
        X, y, weights, options = make_random_case(
            rng, make().get_params().keys() - {"class_weight", "max_bins"}
        )
        Y = 1 + rng.permuted(np.tile(y[:, None], n_outputs), axis=0)
        if sparse:
            X, options["categorical_features"] = scipy.sparse.csr_array(X * (X > 3)), None
        model = make(criterion=criterion, random_state=0, **options).fit(X, Y, weights)
        paths = model.decision_path(X)
        np.testing.assert_allclose(
            model.tree_.weighted_n_node_samples,
            (np.ones(len(y)) if weights is None else weights) @ paths,
        )
        assert model.tree_.impurity.min() >= 0
        assert model.predict(X).size == Y.size
