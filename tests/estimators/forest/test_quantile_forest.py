import pickle
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse

import bagwood
from bagwood import RandomForestQuantileRegressor
from reference import make_noisy_dataset


def compute_meinshausen_quantile(leaves, y, weights, query_leaves, quantile):
    """Return the smallest target whose cumulative weight reaches `quantile`, computed exactly."""
    masses = sum(
        (leaf_weights := (tree_leaves == leaf) * weights.astype(object))
        * Fraction(1, int(leaf_weights.sum()))
        for tree_leaves, leaf in zip(leaves.T, query_leaves, strict=True)
    )
    order = np.flatnonzero(masses)[np.argsort(y[masses != 0])]
    return y[order][np.cumsum(masses[order]) >= Fraction(str(quantile)) * len(query_leaves)][0]


@pytest.mark.parametrize("quantiles", [[0.9, 0, 0.1, 0.5, 1, 0.25], [0.3], [1]])
@pytest.mark.parametrize("depth", [None, 4, 1])
@pytest.mark.parametrize("seed", range(2))
def test_quantiles_match_meinshausen_definition(seed, depth, quantiles):
    X, y = make_noisy_dataset(seed, "squared_error", n_rows=900)
    y, weights = y.round(1 + 5 * seed), np.arange(900) % 3 if seed else np.ones(900, int)
    model = RandomForestQuantileRegressor(4, max_depth=depth, random_state=0).fit(X, y, weights)
    X_new, leaves = make_noisy_dataset(9, "squared_error", n_rows=6)[0], model.apply(X)
    expected = [
        [compute_meinshausen_quantile(leaves, y, weights, row, q) for q in quantiles]
        for row in model.apply(X_new)
    ]
    assert model.predict(X_new, quantiles=quantiles).tolist() == expected


def test_quantiles_track_heteroscedastic_noise():
    rng = np.random.default_rng(0)
    X = rng.random((12_000, 2))
    y = X[:, 0] * rng.normal(size=12_000)
    model = RandomForestQuantileRegressor(20, min_samples_leaf=30, random_state=0)
    actual = model.fit(X[:9000], y[:9000]).predict(X[9000:], quantiles=[0.1, 0.9])
    assert (y[9000:, None] <= actual).mean(axis=0) == pytest.approx([0.1, 0.9], abs=0.02)
    assert np.corrcoef(actual[:, 1], X[9000:, 0])[0, 1] > 0.9


def test_default_is_median_and_mean_matches_random_forest():
    X, y = make_noisy_dataset(0, "squared_error")
    model = RandomForestQuantileRegressor(9, random_state=0).fit(X, y)
    assert model.predict(X).tolist() == model.predict(X, quantiles=[0.5])[:, 0].tolist()
    baseline = bagwood.RandomForestRegressor(9, random_state=0).fit(X, y)
    model.set_params(default_quantiles="mean")
    assert model.predict(X).tolist() == baseline.predict(X).tolist()


def test_quantiles_are_invariant_to_warm_start_n_jobs_pickle_and_sparsity():
    X, y = make_noisy_dataset(0, "squared_error")
    model = RandomForestQuantileRegressor(9, default_quantiles=[0.2, 0.7], n_jobs=1, random_state=0)
    expected = model.fit(X, y).predict(X)
    model.set_params(n_estimators=4, n_jobs=3).fit(X, y)
    model.set_params(n_estimators=9, warm_start=True).fit(X, y)
    actual = pickle.loads(pickle.dumps(model)).predict(scipy.sparse.csr_array(X))
    assert actual.tolist() == expected.tolist()


def test_merged_forests_pool_targets():
    X, y = make_noisy_dataset(0, "squared_error")
    low, high = (RandomForestQuantileRegressor(4).fit(X, y + shift) for shift in (0, 100))
    actual = bagwood.merge([high, low]).predict(X, quantiles=[0.25, 0.75])
    assert actual.tolist() == np.c_[low.predict(X), high.predict(X)].tolist()


@pytest.mark.parametrize("quantiles", [50, -0.1, [], [[0.5]], [0.5, np.nan], "median", True])
def test_invalid_quantiles_raise(quantiles):
    model = RandomForestQuantileRegressor(1).fit([[0.0], [1.0]], [0, 1])
    with pytest.raises(ValueError, match="quantiles must be a number from 0 to 1"):
        model.predict([[0.0]], quantiles=quantiles)
