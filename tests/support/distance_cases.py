"""Datasets, sampling cases and assertions for the batched distance-based backends."""

import warnings

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

from bagwood import BaggingClassifier, BaggingRegressor
from both_paths import fit_batched_and_individually, uses_batched_backend

N_ROWS = 120
_rng = np.random.default_rng(0)
WEIGHTS = _rng.exponential(size=N_ROWS) * (_rng.random(N_ROWS) > 0.1)
GROUPS = _rng.integers(30, size=N_ROWS)

# Maps a case name to (ensemble parameters, `fit` arguments).
SAMPLING_CASES = {
    "bootstrap": ({}, {}),
    "few rows": ({"max_samples": 25}, {}),
    "pasting": ({"bootstrap": False, "max_samples": 0.5, "oob_score": False}, {}),
    "weights": ({}, {"sample_weight": WEIGHTS}),
    "groups": ({}, {"groups": GROUPS}),
    "weighted groups": ({}, {"groups": GROUPS, "sample_weight": WEIGHTS}),
    "disjoint": ({"sampling": "disjoint"}, {}),
    "weighted disjoint": ({"sampling": "disjoint"}, {"sample_weight": WEIGHTS}),
    "subsets": ({"max_features": 3}, {}),
    "repeated features": ({"max_features": 3, "bootstrap_features": True}, {}),
    "stratified": ({"sampling": "stratified"}, {}),
    "balanced": ({"sampling": "balanced"}, {}),
}
# (sampling case, n_classes) pairs. n_classes is 0 for regression.
CASES = [
    (draws, n_classes)
    for draws in SAMPLING_CASES
    for n_classes in (0, 2, 4)
    if n_classes or draws not in ("stratified", "balanced")
]


def make_distance_dataset(n_classes, n_features=4, seed=0):
    """Return (X_train, y_train, X_new). `n_classes` is 0 for regression."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N_ROWS + 40, n_features))
    y = (X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(0, 0.5, len(X)))[:N_ROWS]
    if n_classes:
        y = y.argsort().argsort() ** 2 * n_classes // N_ROWS**2
    return X[:N_ROWS], y, X[N_ROWS:]


def make_bagging(learner, n_estimators=6, **parameters):
    estimator_class = BaggingClassifier if is_classifier(learner) else BaggingRegressor
    return estimator_class(learner, n_estimators, **{"random_state": 0, "n_jobs": 1} | parameters)


def assert_same_predictions(first, second, X, tolerance):
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(second, method):
            actual, expected = getattr(first, method)(X), getattr(second, method)(X)
            assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=method)


def assert_backends_agree(model, X, y, X_new, tolerance, draws="bootstrap"):
    """Assert that the batched and individual fits agree within `tolerance`, and return both."""
    parameters, arguments = SAMPLING_CASES[draws]
    model.set_params(**{"oob_score": True} | parameters)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some inputs do not have OOB scores")
        batched, individual = fit_batched_and_individually(model, X, y, **arguments)
    assert uses_batched_backend(batched)
    assert_same_predictions(batched, individual, X_new, tolerance)
    for name in ("oob_decision_function_", "oob_prediction_"):
        if hasattr(individual, name):
            assert_allclose(getattr(batched, name), getattr(individual, name), tolerance, tolerance)
    return batched, individual


def assert_same_members(batched, individual, X, tolerance):
    pairs = zip(
        batched.estimators_, individual.estimators_, batched.estimators_features_, strict=True
    )
    for actual, expected, features in pairs:
        assert actual.get_params() == expected.get_params()
        assert vars(actual).keys() == vars(expected).keys()
        assert_array_equal(getattr(actual, "classes_", 0), getattr(expected, "classes_", 0))
        assert_same_predictions(actual, expected, X[:, features], tolerance)
