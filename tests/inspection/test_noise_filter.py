import numpy as np
import polars as pl
import pytest
from sklearn.datasets import make_friedman1
from sklearn.pipeline import make_pipeline

from bagwood import ExtraTreesRegressor, NoiseFilter, RandomForestClassifier, RandomForestRegressor


def test_informative_friedman_features_are_selected():
    X, y = make_friedman1(600, 25, noise=1, random_state=0)
    selector = NoiseFilter(RandomForestRegressor(20, max_features=0.3), random_state=0).fit(X, y)
    assert selector.get_support(indices=True).tolist() == [0, 1, 2, 3, 4]
    assert selector.transform(X).tolist() == X[:, :5].tolist()


def test_noise_pvalues_are_valid_for_all_column_types():
    pvalues = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=100), rng.integers(30, size=100), rng.random((100, 8)) < 0.1]
        forest = RandomForestClassifier(10, categorical_features=[1])
        selector = NoiseFilter(forest, n_rounds=6, random_state=seed)
        pvalues.append(selector.fit(X, rng.integers(2, size=100)).pvalues_)
    assert np.mean(np.less(pvalues, 0.1)) < 0.1
    assert np.mean(np.less(pvalues, 0.1), axis=0).max() <= 0.2


def test_noise_that_is_constant_within_groups_is_dropped():
    rng, groups = np.random.default_rng(0), np.arange(400) // 10
    X, y = rng.normal(size=(40, 6))[groups], rng.normal(size=40)[groups]
    selector = NoiseFilter(RandomForestRegressor(20), random_state=0)
    assert selector.fit(X, y).support_.sum() > 3
    with pytest.warns(UserWarning, match="No features were selected"):
        assert selector.fit(X, y, groups=groups).transform(X).shape == (400, 0)


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
def test_frame_dtypes_and_names_are_preserved(shop, labels_of, convert):
    X, y = convert(shop[0]), np.where(shop[1] > 1, "dear", "cheap")
    steps = make_pipeline(NoiseFilter(random_state=0), RandomForestClassifier(5)).fit(X, y)
    assert steps[0].get_feature_names_out().tolist() == ["size", "shelf"]
    assert steps[0].transform(X).equals(X[["size", "shelf"]])
    assert steps[1].is_categorical_.tolist() == [False, True]
    assert str(steps[0].importances_).splitlines()[2].split()[::4] == ["size", "yes"]
    assert labels_of(steps[0].plot())[:2] == ["size", "shelf"]


def test_scores_are_invariant_to_zero_weight_rows_and_n_jobs(shop):
    X, y = shop
    selector, active_rows = NoiseFilter(ExtraTreesRegressor(5), n_rounds=3, random_state=0), y < 3
    expected = selector.fit(X[active_rows], y[active_rows]).scores_
    selector.set_params(estimator__n_jobs=1).fit(X, y, active_rows * 1.0)
    np.testing.assert_allclose(selector.scores_, expected)


def test_pvalues_are_valid_with_unequal_group_sizes():
    pvalues = []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        groups = np.arange(40).repeat(rng.integers(1, 16, 40))
        X, y = rng.normal(size=(40, 5))[groups], rng.integers(2, size=40)[groups]
        selector = NoiseFilter(RandomForestClassifier(20), n_rounds=6, random_state=seed)
        pvalues.append(selector.fit(X, y, groups=groups).pvalues_)
    assert np.mean(np.less(pvalues, 0.05)) < 0.07


def test_high_cardinality_integer_target_is_regression():
    X, y = make_friedman1(100, 5, random_state=0)
    assert NoiseFilter(n_rounds=2).fit(X, y.round()).importances_.loss == "mean squared error"
