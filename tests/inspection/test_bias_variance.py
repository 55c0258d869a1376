"""Compare each bias-variance component with a formula or an independent measurement."""

import subprocess
import sys
from typing import ClassVar

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from matplotlib import pyplot
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import bagwood
from bagwood.inspection import Comparison, Decomposition, bias_variance


def compute_true_mean(X):
    return np.sin(4 * X[:, 0]) + X[:, 1]


def sample_regression_data(rng, n_rows=100):
    X = rng.random((n_rows, 3))
    return X, compute_true_mean(X) + rng.normal(0, 0.3, n_rows)


def compute_argmax_labels(X):
    return np.array(["a", "b", "c"])[X.argmax(axis=1)]


def sample_classification_data(rng, n_rows=100):
    X = rng.random((n_rows, 3))
    return X, compute_argmax_labels(
        np.where(rng.random((n_rows, 1)) < 0.2, rng.random((n_rows, 3)), X)
    )


def collect_predictions(estimator, draw, rng, X):
    """Return the predictions on `X` of 100 fits on independent samples."""
    return np.array([estimator.fit(*draw(rng)).predict(X) for _ in range(100)])


class HalfMeanRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.value_ = np.mean(y) / 2
        return self

    def predict(self, X):
        return np.full(len(X), self.value_)


class RandomGuessClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, random_state=None):
        self.random_state = random_state

    def fit(self, X, y):
        return self

    def predict(self, X):
        return np.random.default_rng(self.random_state).choice(3, len(X), p=[0.7, 0.2, 0.1])


class PredictSpyRegressor(RegressorMixin, BaseEstimator):
    calls: ClassVar[list] = []

    def __init__(self, random_state=0):
        self.random_state = random_state

    def fit(self, X, y, groups=None):
        self.X_, self.groups_ = X, groups
        return self

    def predict(self, X):
        self.calls.append((self, X))
        return np.zeros(X.shape[0])


@pytest.fixture
def calls():
    PredictSpyRegressor.calls.clear()
    return PredictSpyRegressor.calls


@pytest.mark.parametrize("way", ["thirds", "test", "draw"])
def test_components_sum_to_independently_measured_error(way):
    rng, tree = np.random.default_rng(0), bagwood.DecisionTreeRegressor(random_state=0)
    X, y = sample_regression_data(rng, 4000)
    predictions = collect_predictions(tree, sample_regression_data, rng, X)
    n_rows, options = {
        "thirds": (300, {}),
        "test": (200, {"test": (X, y)}),
        "draw": (1000, {"draw": sample_regression_data}),
    }[way]
    results = [
        bias_variance(
            tree,
            *sample_regression_data(rng, n_rows),
            truth=compute_true_mean,
            n_rounds=2,
            random_state=seed,
            **options,
        )
        for seed in range(30)
    ]
    bias, variance, noise = np.mean([[r.bias, r.variance, r.noise] for r in results], axis=0)
    assert results[0].n_training_rows == 100
    assert bias + variance + noise == pytest.approx(np.mean((predictions - y) ** 2), rel=0.05)
    assert variance == pytest.approx(predictions.var(axis=0, ddof=1).mean(), rel=0.08)
    assert bias == pytest.approx(
        np.mean((predictions.mean(axis=0) - compute_true_mean(X)) ** 2), abs=0.005
    )
    assert noise == pytest.approx(0.3**2, rel=0.05)


def test_estimates_are_unbiased_with_few_rows_and_rounds():
    """Half the mean of three values from N(1, 4) has bias² 1/4 and variance 1/3."""
    rng, X = np.random.default_rng(0), np.zeros((9, 1))
    results = [
        bias_variance(
            HalfMeanRegressor(),
            X,
            rng.normal(1, 2, 9),
            truth=np.ones(9),
            n_rounds=2,
            random_state=seed,
        )
        for seed in range(400)
    ]
    assert np.mean([result.bias for result in results]) == pytest.approx(1 / 4, abs=0.05)
    assert np.mean([result.variance for result in results]) == pytest.approx(1 / 3, abs=0.04)


def test_zero_one_components_match_definitions_for_three_classes():
    rng, tree = np.random.default_rng(0), bagwood.DecisionTreeClassifier(random_state=0)
    X, y = sample_classification_data(rng, 1500)
    result = bias_variance(
        tree,
        X,
        y,
        truth=compute_argmax_labels,
        draw=sample_classification_data,
        n_rounds=40,
        random_state=0,
    )
    predictions, truth = (
        collect_predictions(tree, sample_classification_data, rng, X),
        compute_argmax_labels(X),
    )
    main = compute_argmax_labels(
        np.stack([(predictions == label).sum(axis=0) for label in "abc"], axis=1)
    )
    differs_from_main, is_right = predictions != main, predictions == truth
    net_variance = np.where(
        main == truth, differs_from_main, -1.0 * (differs_from_main & is_right)
    ).mean()
    assert result.error == pytest.approx(np.mean(predictions != y), abs=0.01)
    assert result.bias == pytest.approx(np.mean(main != truth), abs=0.015)
    assert result.variance == pytest.approx(net_variance, abs=0.015)


@pytest.mark.parametrize(("label", "bias", "variance"), [(0, 0, 0.3), (1, 1, -0.2), (2, 1, -0.1)])
def test_net_variance_is_negative_if_main_prediction_is_wrong(label, bias, variance):
    result = bias_variance(
        RandomGuessClassifier(), np.zeros((600, 1)), np.full(600, label), random_state=0
    )
    assert (result.bias, result.variance) == pytest.approx((bias, variance), abs=0.025)


def test_bagging_at_least_halves_tree_variance():
    tree = bagwood.DecisionTreeRegressor()
    models = {"tree": tree, "bagged": bagwood.BaggingRegressor(tree, 25, n_jobs=1)}
    X, y = sample_regression_data(np.random.default_rng(0), 600)
    result = bias_variance(models, X, y, n_rounds=5, random_state=0)
    assert 0 < result["bagged"].variance < result["tree"].variance / 2


def test_bias_includes_noise_without_truth():
    X, y = sample_regression_data(np.random.default_rng(0), 3000)
    without_truth, with_truth = (
        bias_variance(Ridge(), X, y, truth=truth, n_rounds=2, random_state=0)
        for truth in (None, compute_true_mean(X))
    )
    assert without_truth.noise is None
    assert without_truth.variance == pytest.approx(with_truth.variance)
    assert without_truth.bias == pytest.approx(with_truth.bias + with_truth.noise, rel=0.05)
    assert "includes the noise" in str(without_truth)
    assert "includes the noise" not in str(with_truth)


def test_fits_use_held_out_groups_and_distinct_seeds(calls):
    groups = np.arange(60) // 5
    bias_variance(
        make_pipeline(PredictSpyRegressor()),
        groups[:, None],
        np.zeros(60),
        groups=groups,
        n_rounds=4,
    )
    assert len({spy.random_state for spy, _ in calls}) == 12
    for spy, X_test in calls:
        assert len(spy.X_) + len(X_test) == 60
        assert not np.isin(X_test, spy.X_).any()


def test_groups_are_passed_to_estimator_that_accepts_them(calls):
    groups = np.arange(60) // 5
    bias_variance(PredictSpyRegressor(), groups[:, None], np.zeros(60), groups=groups, n_rounds=2)
    assert all((spy.groups_ == spy.X_[:, 0]).all() for spy, _ in calls)


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, scipy.sparse.csr_array])
def test_input_type_is_preserved(form, calls):
    X, y = sample_regression_data(np.random.default_rng(0))
    tree = bagwood.DecisionTreeRegressor()
    result = bias_variance(
        [PredictSpyRegressor(), tree], form(X), pd.Series(y), n_rounds=2, random_state=0
    )
    assert all(type(spy.X_) is type(X_test) is form for spy, X_test in calls)
    assert result["DecisionTreeRegressor"] == bias_variance(tree, X, y, n_rounds=2, random_state=0)


def test_source_dict_is_split_by_row():
    X, y = sample_regression_data(np.random.default_rng(0), 300)
    data = {"left": X[:, :1], "right": scipy.sparse.coo_array(X[:, 1:])}
    model = bagwood.FusionRegressor(estimator=Ridge(), fusion="average")
    assert bias_variance(model, data, y, n_rounds=2).error < y.var()


def test_comparison_prints_and_plots():
    result = Comparison(
        one=Decomposition("one", "0-1", 0.25, 0.125, 0.05, 60, 1000, True),
        other=Decomposition("other", "0-1", 0.5, -0.1, 0.0, 60, 1000, True),
    )
    assert str(result).splitlines() == [
        "0-1 loss, from 60 fits on 1,000 rows each",
        "        bias  net variance  noise  error",
        "one    0.250         0.125  0.050  0.425",
        "other  0.500        -0.100  0.000  0.400",
    ]
    ax = result.plot()
    bar_extents = [(bar.get_x(), bar.get_width()) for bar in ax.patches]
    assert np.allclose(bar_extents[:4], [(0, 0.25), (0, 0.5), (0.25, 0.125), (0, -0.1)])
    assert result["one"].plot(ax) is ax
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"estimator": []}, "is empty"),
        ({"estimator": "ridge"}, "Expected an estimator"),
        ({"estimator": [Ridge(), DummyClassifier()]}, "mixes classifiers and regressors"),
        ({"estimator": {"bad": Ridge(-1)}}, "Raised by bad"),
        ({"y": np.zeros(8)}, "inconsistent numbers of samples"),
        ({"y": np.zeros((9, 2))}, "one output"),
        ({"truth": np.zeros(4)}, "one for each of the 9 test rows"),
        ({"estimator": RandomGuessClassifier(), "truth": ["0"] * 9}, "mix text and numbers"),
        ({"groups": np.arange(9) % 2}, "needs 3 groups"),
        ({"test": np.zeros((2, 1))}, "must be a pair"),
        ({"draw": sample_regression_data, "groups": np.arange(9)}, "Leave out test and groups"),
        ({"n_rounds": 1}, "'n_rounds' parameter"),
    ],
)
def test_invalid_input_raises(changes, message):
    arguments = {"estimator": Ridge(), "X": np.zeros((9, 1)), "y": np.zeros(9)}
    with pytest.raises((ValueError, TypeError), match=message):
        bias_variance(**arguments | changes)


def test_sklearn_and_matplotlib_are_imported_lazily():
    code = (
        "import sys, bagwood; assert 'sklearn' not in sys.modules; "
        "bagwood.inspection.bias_variance; assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
