"""Tests of invalid input, SIGINT, forked processes and concurrent calls."""

import copy
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import NotFittedError

from bagwood import RandomForestClassifier, RandomForestRegressor
from bagwood.engine.grower import forest as grow
from bagwood.kernels.tree.layout import FIRST_NODE

ROW_IDS = np.arange(40)
FRAME, y = pd.DataFrame({"a": ROW_IDS * 1.0, "b": -ROW_IDS}), ROW_IDS // 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FRAME.replace(7.0, -np.inf), y), "Column 'a' of X holds infinity .first at row 7"),
        ((FRAME, np.where(ROW_IDS == 3, np.nan, y)), "(?i)missing|NaN"),
        ((FRAME.replace(0.0, np.inf), y, ROW_IDS), "holds infinity .first at row 0"),
        ((scipy.sparse.csc_array(FRAME.replace(7.0, np.inf)), y), "Column 0 .* at row 7"),
        ((scipy.sparse.csr_array((40, 2**40)), y), "columns, and the limit is"),
        ((FRAME, y, ROW_IDS - 1), "(?i)negative"),
        ((FRAME, y, ROW_IDS * 0), "zero"),
        ((FRAME[:0], y[:0]), "0 sample|no rows"),
        ((FRAME, y[:-1]), "inconsistent numbers of samples"),
        ((FRAME, y[:-1], ROW_IDS[:-1]), "inconsistent numbers of samples"),
    ],
)
def test_failed_fit_reports_cause_and_preserves_state(learner, arguments, message):
    model = learner()
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert vars(model) == vars(learner())
    before = model.fit(ROW_IDS[:, None], ROW_IDS % 3).predict(ROW_IDS[:, None])
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    np.testing.assert_array_equal(model.predict(ROW_IDS[:, None]), before)


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_estimators": 0},
        {"criterion": "best"},
        {"max_depth": 0},
        {"min_samples_split": 1},
        {"min_samples_leaf": 1.0},
        {"min_weight_fraction_leaf": 0.6},
        {"max_features": 1.5},
        {"max_features": float("nan")},
        {"max_samples": 0},
        {"max_samples": 5, "bootstrap": False},
        {"max_samples": 2**31, "bootstrap": True},
        {"max_leaf_nodes": 1},
        {"min_impurity_decrease": -1},
        {"ccp_alpha": float("nan")},
        {"monotonic_cst": [1]},
        {"monotonic_cst": ["up", "down"]},
        {"n_jobs": 0},
        {"random_state": "seed"},
        {"categorical_features": ["c"]},
    ],
)
def test_invalid_parameter_error_names_parameter(forest, parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        forest(**parameters).fit(FRAME, y)


@pytest.mark.filterwarnings("ignore:.*unique classes")
def test_too_many_classes_raises():
    with pytest.raises(ValueError, match="1,000,001 classes"):
        RandomForestClassifier().fit(np.zeros((1_000_001, 1)), np.arange(1_000_001))


def test_huge_limits_are_accepted(forest):
    huge = forest(max_depth=10**30, max_features=10**30, max_leaf_nodes=10**30).fit(FRAME, y)
    np.testing.assert_array_equal(
        huge.apply(FRAME), forest(max_features=None).fit(FRAME, y).apply(FRAME)
    )
    assert not forest(min_samples_leaf=10**30).fit(FRAME, y).apply(FRAME).any()


def test_random_forest_oob_score_requires_bootstrap():
    with pytest.raises(ValueError, match="bootstrap=True"):
        RandomForestClassifier(oob_score=True, bootstrap=False).fit(FRAME, y)


def test_predict_validates_input(learner):
    with pytest.raises(NotFittedError):
        learner().predict(FRAME)
    model = learner().fit(FRAME, y)
    for invalid_X, message in [
        (FRAME[["b", "a"]], "order"),
        (FRAME[["a"]], "missing:\n- b"),
        (FRAME.replace(7.0, np.inf), "'a' of X holds infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(invalid_X)


def test_failing_oob_metric_leaves_model_unfitted(forest):
    model = forest(oob_score=lambda y_true, predicted: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(FRAME, y)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_sigint_interrupts_tree_growth(monkeypatch, n_jobs):
    pytest.importorskip("polars")  # Importing Polars installs a SIGINT handler.
    X = np.arange(2_000_000.0)[:, None]  # With alternating targets, the tree is very deep.
    model = RandomForestRegressor(1, bootstrap=False, n_jobs=n_jobs).fit(X[:9], X[:9, 0])
    n_threads, grow_trees, n_nodes = threading.active_count(), grow.grow_trees, []

    def grow_with_interrupt(*arguments):
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        grow_trees(*arguments)
        timer.join()
        n_nodes.append(arguments[-1].starts[-1, FIRST_NODE])

    monkeypatch.setattr(grow, "grow_trees", grow_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X[:, 0] % 2)
    assert n_nodes[0] < 2 * len(X) - 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert threading.active_count() == n_threads
    assert model.predict([[8]]).tolist() == [8]


def _fit_and_predict():
    X = np.random.default_rng(0).normal(size=(5000, 4))
    return RandomForestRegressor(8, n_jobs=2, random_state=0).fit(X, X[:, 0]).predict(X)


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")  # Other libraries' threads may be alive.
def test_forked_child_fits_and_predicts():
    expected = _fit_and_predict()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(_fit_and_predict).get(60), expected)


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, scipy.sparse.csr_array])
def test_concurrent_predictions_match_serial(forest, form):
    """Covers the first call and mixed batch sizes, with a minimal thread switch interval."""
    rng = np.random.default_rng(0)
    X = rng.integers(9, size=(4000, 3)).astype(float)
    categorical = None if form is scipy.sparse.csr_array else [0]
    model = forest(categorical_features=categorical).fit(X, X.sum(axis=1) // 4)
    expected = copy.deepcopy(model).predict(form(X))
    batches = [rng.integers(4000, size=size) for size in (1, 1, 1, 7, 100, 3000) * 40]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            actual = list(pool.map(model.predict, [form(X[rows]) for rows in batches]))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(np.concatenate(actual), expected[np.concatenate(batches)])


def test_parameter_validation_distinguishes_equal_int_and_float():
    X, y = [[0], [1]], [0, 1]
    RandomForestClassifier(2, max_depth=1).fit(X, y)
    for _ in range(2):
        with pytest.raises(ValueError, match="'max_depth' parameter"):
            RandomForestClassifier(2, max_depth=1.0).fit(X, y)
