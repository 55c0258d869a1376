import _thread
import pickle
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.svm import SVC, SVR

from bagwood import BaggingRegressor
from bagwood.kernels.learners.pairwise import SVMKernelParameters, apply_kernel_nonlinearity
from bagwood.members.distance import svm, svm_solver, svm_training
from both_paths import uses_batched_backend
from distance_cases import (
    CASES,
    assert_backends_agree,
    assert_same_members,
    assert_same_predictions,
    make_bagging,
    make_distance_dataset,
)

TOLERANCE = 2e-5  # Both solvers keep the kernel in float32.


def make_svm(n_classes, **parameters):
    return (SVC if n_classes else SVR)(**{"tol": 1e-9, "C": 3} | parameters)


@pytest.fixture(params=["matrix", "lines"])
def kernel_source(request, monkeypatch):
    monkeypatch.setattr(
        svm_training, "_should_precompute_matrix", lambda *_: request.param == "matrix"
    )
    monkeypatch.setattr(svm_training, "_TILE_SIZE", 50)


@pytest.mark.parametrize(("sampling_case", "n_classes"), CASES)
def test_batched_matches_individual_for_all_sampling_cases(sampling_case, n_classes):
    X, y, X_new = make_distance_dataset(n_classes)
    fits = assert_backends_agree(
        make_bagging(make_svm(n_classes), 4), X, y, X_new, TOLERANCE, sampling_case
    )
    assert_same_members(*fits, X_new, TOLERANCE)


@pytest.mark.usefixtures("kernel_source")
@pytest.mark.parametrize(
    ("n_classes", "settings"),
    [
        (3, {"kernel": "linear"}),
        (0, {"kernel": "linear", "C": 0.1}),
        (3, {"kernel": "poly", "degree": 2, "coef0": 1}),
        (0, {"kernel": "poly", "gamma": 0.1}),
        (0, {"gamma": "auto", "epsilon": 0}),
        (0, {"epsilon": 100}),  # No support vectors.
        (2, {"C": 1e-3}),  # No free support vectors.
        (4, {"break_ties": True, "gamma": 3.0}),
        (4, {"decision_function_shape": "ovo"}),
        (3, {"class_weight": {0: 0.2, 2: 5}}),
        (2, {"cache_size": 1e-6}),
    ],
)
def test_batched_matches_individual_for_learner_parameters(n_classes, settings):
    assert_backends_agree(
        make_bagging(make_svm(n_classes, **settings), 3),
        *make_distance_dataset(n_classes),
        TOLERANCE,
    )


@pytest.mark.parametrize("sampling_case", ["weights", "disjoint"])
def test_balanced_class_weights_use_rows_passed_to_member(sampling_case):
    assert_backends_agree(
        make_bagging(make_svm(3, class_weight="balanced"), 3),
        *make_distance_dataset(3),
        TOLERANCE,
        sampling_case,
    )


def test_batched_matches_individual_with_unsampled_classes():
    X, y, X_new = make_distance_dataset(4)
    y[y == 1], y[:2] = 0, 1
    model = make_bagging(make_svm(4, class_weight="balanced"), max_samples=40)
    batched, individual = assert_backends_agree(model, X, y, X_new, TOLERANCE)
    assert {len(member.classes_) for member in batched.estimators_} == {3, 4}
    assert_same_members(batched, individual, X_new, TOLERANCE)


@pytest.mark.parametrize("n_classes", [0, 2, 4])
@pytest.mark.parametrize("min_dense_fraction", [0, 2])
def test_member_attributes_match_sklearn_fit(n_classes, min_dense_fraction, monkeypatch):
    monkeypatch.setattr(svm, "_MIN_DENSE_FRACTION", min_dense_fraction)
    monkeypatch.setattr(svm, "_MAX_CHUNK_VECTORS", 20)
    batched, individual = assert_backends_agree(
        make_bagging(make_svm(n_classes), 3), *make_distance_dataset(n_classes), TOLERANCE
    )
    for actual, expected in zip(batched.estimators_, individual.estimators_, strict=True):
        for name in ("support_", "support_vectors_", "n_support_", "shape_fit_"):
            assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
        for name in ("dual_coef_", "intercept_"):
            assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-3, strict=True)
        assert np.shape(actual.n_iter_) == np.shape(expected.n_iter_)


@pytest.mark.usefixtures("kernel_source")
@pytest.mark.parametrize("defect", ["scales", "collinear", "repeated rows"])
def test_batched_matches_individual_on_ill_conditioned_columns(defect):
    X, y, X_new = make_distance_dataset(3)
    for rows in (X, X_new):
        if defect == "scales":
            rows *= [1e4, 1e4, 1, 1e-8]
        elif defect == "collinear":
            rows[:, 2:] = rows[:, :2] * [2, -1]
        else:
            rows[::2] = rows[1::2]
    assert_backends_agree(make_bagging(make_svm(3), 3), X, y, X_new, TOLERANCE)


@pytest.mark.usefixtures("kernel_source")
@pytest.mark.parametrize("in_clusters", [False, True])
def test_offsets_do_not_reduce_precision(in_clusters):
    """libsvm loses precision here, so the reference is a fit with a small offset."""
    X, y, X_new = make_distance_dataset(0)

    def predict(offset):
        def shift_rows(rows):
            return rows + offset * (rows[:, 3:] > 0 if in_clusters else 1)

        return (
            make_bagging(make_svm(0, gamma=0.3), 3).fit(shift_rows(X), y).predict(shift_rows(X_new))
        )

    assert_allclose(predict(1e8), predict(30), atol=TOLERANCE)


def test_named_learner_scales_targets_per_member():
    X, y, X_new = make_distance_dataset(0)
    model = BaggingRegressor("svm", 3, max_features=3, random_state=0, n_jobs=1)
    X[::5, 0] = np.nan  # The missing indicator gives members different column counts.
    batched, _ = assert_backends_agree(model, X, y + 5, X_new, 5e-3)
    for unit in (2.0**-200, 2.0**200):
        scaled = model.set_params(oob_score=False).fit(X, (y + 5) * unit).predict(X_new)
        assert_allclose(scaled / unit, batched.predict(X_new))


@pytest.mark.usefixtures("kernel_source")
@pytest.mark.parametrize("n_classes", [0, 3])
def test_shrinking_reaches_same_optimum(n_classes, monkeypatch):
    monkeypatch.setattr(svm_solver, "_MIN_ELEMENTS_PER_ROUND", 2000)
    monkeypatch.setattr(svm_solver, "_STEPS_PER_ROW", 0)
    assert_backends_agree(
        make_bagging(make_svm(n_classes, C=10), 2), *make_distance_dataset(n_classes, 2), 1e-4
    )


def test_solver_terminates_with_tolerance_below_machine_precision():
    X, y, X_new = make_distance_dataset(0)
    fits = (make_bagging(make_svm(0, tol=tol), 2).fit(X, y) for tol in (1e-300, 1e-9))
    assert_same_predictions(*fits, X_new, TOLERANCE)


@pytest.mark.parametrize("settings", [{}, {"max_features": 3}])
def test_predictions_are_invariant_to_n_jobs(settings):
    X, y, X_new = make_distance_dataset(3)
    assert_same_predictions(
        *(make_bagging(SVC(), n_jobs=n, **settings).fit(X, y) for n in (1, 3)), X_new, 1e-12
    )


def test_pickle_contains_only_support_vectors():
    X, _, X_new = make_distance_dataset(0)
    model = make_bagging(SVC(C=100)).fit(X, X[:, 0] > 0)
    before, saved = model.decision_function(X_new), pickle.dumps(model)
    vectors = np.vstack([member.support_vectors_ for member in model.estimators_])
    assert_array_equal([row.tobytes() in saved for row in X], np.isin(X[:, 0], vectors[:, 0]))
    X[:] = 0
    assert_array_equal(model.decision_function(X_new), before)
    assert_array_equal(pickle.loads(saved).decision_function(X_new), before)


@pytest.mark.parametrize(
    "settings",
    [{"kernel": "sigmoid"}, {"kernel": np.inner}, {"max_iter": 10**6}, {"gamma": 0.0}],
)
def test_unsupported_parameters_use_individual_backend(settings):
    X, y, _ = make_distance_dataset(2)
    assert not uses_batched_backend(make_bagging(SVC(**settings), 2).fit(X, y))


def test_kernel_overflow_raises_learner_error():
    X, y, _ = make_distance_dataset(0)
    with pytest.raises(ValueError, match="not finite"):
        make_bagging(SVR(kernel="poly", gamma=1.0), 2).fit(X * 1e100, y)


def test_keyboard_interrupt_stops_solver():
    X, y, _ = make_distance_dataset(2)
    make_bagging(SVC(), 2).fit(X, y)  # Triggers JIT compilation.
    n_threads, timer = threading.active_count(), threading.Timer(0.1, _thread.interrupt_main)
    start = time.perf_counter()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        make_bagging(SVC(kernel="linear", C=1e5), 500).fit(X, y)
    timer.join()
    assert time.perf_counter() - start < 5
    assert threading.active_count() == n_threads


def test_exponential_is_accurate_to_machine_precision():
    exponents = -np.concatenate([np.geomspace(1e-20, 79, 4093), [0, 800, np.inf]])
    values = exponents.copy()
    apply_kernel_nonlinearity(SVMKernelParameters(True, 1.0, 0.0, 1), values)
    assert_allclose(values, np.exp(exponents), rtol=1e-15)
