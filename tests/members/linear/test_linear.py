"""The batched linear backends must match individually fitted members on the same samples."""

import pickle
import threading
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import (
    ElasticNet,
    Lasso,
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeClassifier,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import BernoulliNB, ComplementNB, GaussianNB, MultinomialNB

from bagwood import BaggingClassifier, BaggingRegressor
from bagwood.members.base.individual import IndividualMembers
from bagwood.members.linear import batches, gram_matrix
from both_paths import fit_batched_and_individually, uses_batched_backend

pytestmark = pytest.mark.filterwarnings("ignore:Some inputs do not have OOB scores")

N_ROWS = 120


def make_logistic(strength=1.0, **overrides):
    """Return a LogisticRegression whose solver converges to a tight tolerance."""
    has_alpha = "alpha" in LogisticRegression().get_params()
    penalty = {"alpha": strength} if has_alpha else {"C": 1 / strength if strength else np.inf}
    return LogisticRegression(**{"solver": "newton-cholesky", "tol": 1e-12, **penalty, **overrides})


def make_bagging(learner, n_estimators=4, **parameters):
    estimator_class = BaggingClassifier if is_classifier(learner) else BaggingRegressor
    return estimator_class(learner, n_estimators, **{"random_state": 0, "n_jobs": 1, **parameters})


def make_data(learner, seed=0, n_classes=3, n_rows=N_ROWS, n_columns=5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    y = X[:, 0] - X[:, 1] / 2 + rng.normal(size=n_rows)
    if isinstance(learner, MultinomialNB | ComplementNB | BernoulliNB):
        X = (2 * X).round().clip(0)
    return X, (y.argsort().argsort() * n_classes // n_rows if is_classifier(learner) else y)


def collect_predictions(model, X):
    methods = ("predict", "predict_proba", "decision_function")
    return [getattr(model, name)(X) for name in methods if hasattr(model, name)]


def assert_same_predictions(batched, individual, X, tolerance=1e-6):
    for actual, expected in zip(
        collect_predictions(batched, X), collect_predictions(individual, X), strict=True
    ):
        assert actual.shape == expected.shape
        assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), rtol=0)
    for name in ("oob_prediction_", "oob_decision_function_"):
        if hasattr(individual, name):
            assert_allclose(getattr(batched, name), getattr(individual, name), tolerance, tolerance)


def assert_backends_agree(model, X, y, tolerance=1e-6, **arguments):
    batched, individual = fit_batched_and_individually(model, X, y, **arguments)
    assert uses_batched_backend(batched)
    assert_same_predictions(batched, individual, X, tolerance)
    return batched, individual


def get_test_id(value):
    return type(value).__name__ if hasattr(value, "fit") else None


LASSO = Lasso(0.05, tol=1e-12, max_iter=100_000)
LEARNERS = [
    LinearRegression(),
    Ridge(3.0),
    RidgeClassifier(),
    LASSO,
    make_logistic(),
    OneVsRestClassifier(make_logistic()),
    GaussianNB(),
    MultinomialNB(),
]
OTHER_SETTINGS = [
    LinearRegression(fit_intercept=False),
    LinearRegression(tol=0.8),
    Ridge(0.0),
    Ridge(fit_intercept=False, solver="svd"),
    RidgeClassifier(class_weight="balanced"),
    RidgeClassifier(class_weight={0: 3, 1: 0.5}, fit_intercept=False),
    Lasso(0.05, positive=True, fit_intercept=False, tol=1e-12),
    ElasticNet(0.1, selection="random", tol=1e-12),
    make_logistic(0.0),
    make_logistic(100.0, fit_intercept=False),
    make_logistic(class_weight="balanced"),
    make_logistic(class_weight={0: 3, 1: 0.5}),
    OneVsRestClassifier(make_logistic(class_weight="balanced")),
    GaussianNB(var_smoothing=0.1),
    MultinomialNB(alpha=0.1, fit_prior=False),
    ComplementNB(),
    ComplementNB(norm=True),
    BernoulliNB(binarize=1.0),
]
SAMPLING_CASES = {
    "plain": {},
    "weights": {"max_samples": 0.8},
    "groups": {},
    "subsets": {"max_features": 0.6},
    "repeats": {"bootstrap_features": True},
    "disjoint": {"sampling": "disjoint"},
}


@pytest.mark.parametrize("sampling_case", SAMPLING_CASES)
@pytest.mark.parametrize("learner", LEARNERS, ids=get_test_id)
def test_batched_matches_individual_for_all_sampling_cases(learner, sampling_case):
    seed = list(SAMPLING_CASES).index(sampling_case)
    X, y = make_data(learner, seed, n_classes=2 + seed % 2)
    arguments = {
        "weights": {"sample_weight": np.random.default_rng(seed).integers(4, size=N_ROWS) / 2},
        "groups": {"groups": np.arange(N_ROWS) // 3},
    }
    model = make_bagging(learner, oob_score=True, **SAMPLING_CASES[sampling_case])
    assert_backends_agree(model, X, y, **arguments.get(sampling_case, {}))


@pytest.mark.parametrize("learner", LEARNERS + OTHER_SETTINGS, ids=get_test_id)
def test_member_attributes_match_individual_fits(learner):
    def assert_same_attributes(actual, expected):
        assert type(actual) is type(expected)
        public = {name for name in vars(expected) if name[-1] == "_" and name[0] != "_"}
        assert public == {name for name in vars(actual) if name[-1] == "_"}
        for name in public - {"solver_", "label_binarizer_", "estimators_"}:
            assert np.shape(getattr(actual, name)) == np.shape(getattr(expected, name)), name
            if name != "n_iter_":
                assert_allclose(
                    getattr(actual, name), getattr(expected, name), atol=1e-5, err_msg=name
                )
        for pair in zip(
            *(getattr(model, "estimators_", []) for model in (actual, expected)), strict=True
        ):
            assert_same_attributes(*pair)

    for n_classes in (2, 3) if is_classifier(learner) else (0,):
        X, y = make_data(learner, n_classes=n_classes)
        batched, individual = assert_backends_agree(make_bagging(learner, 2, max_features=4), X, y)
        batched = pickle.loads(pickle.dumps(batched))
        members = batched.estimators_, individual.estimators_, batched.estimators_features_
        for actual, expected, features in zip(*members, strict=True):
            assert_same_attributes(actual, expected)
            assert_same_predictions(actual, expected, X[:, features])


@pytest.mark.parametrize("learner", list(filter(is_classifier, LEARNERS)), ids=get_test_id)
@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_batched_matches_individual_with_unsampled_class(learner, voting):
    X, y = make_data(learner, n_classes=2)
    y = 2 * y
    y[0] = 1
    batched, _ = assert_backends_agree(
        make_bagging(learner, 6, voting=voting, oob_score=True), X, y
    )
    assert {len(member.classes_) for member in batched.estimators_} == {2, 3}


@pytest.mark.parametrize("learner", [LinearRegression(), Ridge(), LASSO], ids=get_test_id)
def test_batched_matches_individual_with_multiple_outputs(learner):
    X, y = make_data(learner)
    Y = np.column_stack([y, X[:, 2] * 10 + 1000, np.full(N_ROWS, 0.1)])
    batched, individual = assert_backends_agree(
        make_bagging(learner, oob_score=True, max_features=4), X, Y
    )
    assert_allclose(batched.estimators_[0].coef_, individual.estimators_[0].coef_, atol=1e-7)


def make_ill_conditioned(X, defect):
    rng = np.random.default_rng(0)
    categories = np.minimum(rng.geometric(0.3, len(X)), 12)  # The last have 0 or 1 rows.
    if defect == "one-hot":
        return np.hstack([X, categories[:, None] == np.arange(13)])
    if defect == "copies":
        return np.column_stack([X, X[:, 0], X[:, 1] - 3 * X[:, 2], np.full(len(X), 0.7)])
    if defect == "near copies":
        return np.column_stack([X, X[:, 0] + 1e-5 * rng.normal(size=len(X))])
    if defect == "scales":
        return X * [1e-4, 1, 1e4, 1e-2, 30]
    if defect == "offsets":
        return X + np.array([1e7, 0, -1e6, 5, 0])
    if defect == "outlier":
        return np.vstack([np.full(X.shape[1], 1e5), X[1:]])
    assert defect == "wide"
    return np.hstack([X, rng.normal(size=(len(X), 150))])


@pytest.mark.parametrize(
    "defect", ["one-hot", "copies", "near copies", "scales", "offsets", "outlier", "wide"]
)
@pytest.mark.parametrize(
    "learner", [LinearRegression(), Ridge(1e-3, solver="svd")], ids=get_test_id
)
def test_least_squares_matches_on_ill_conditioned_columns(learner, defect):
    X, y = make_data(learner)
    batched, individual = assert_backends_agree(
        make_bagging(learner, oob_score=True), make_ill_conditioned(X, defect), y
    )
    for actual, expected in zip(batched.estimators_, individual.estimators_, strict=True):
        assert_allclose(actual.coef_, expected.coef_, atol=1e-7 * np.abs(expected.coef_).max())
        assert getattr(actual, "rank_", None) == getattr(expected, "rank_", None)


def test_least_squares_does_not_square_condition_number():
    X = np.vander(np.linspace(0, 1, N_ROWS), 13)[:, :-1]  # Its condition number is about 1e8.
    model = make_bagging(LinearRegression(tol=1e-14)).fit(X, X.sum(axis=1))
    assert uses_batched_backend(model)
    assert_allclose(model.estimators_[0].coef_, 1, rtol=1e-5)


@pytest.mark.parametrize("learner", [LinearRegression(), Ridge(), LASSO], ids=get_test_id)
@pytest.mark.parametrize("max_samples", [1, 3])
def test_members_with_few_rows_match_standalone_fits(learner, max_samples):
    X, y = make_data(learner)
    batched, _ = fit_batched_and_individually(make_bagging(learner, max_samples=max_samples), X, y)
    assert uses_batched_backend(batched)
    members = zip(batched.estimators_, batched.estimators_samples_, strict=True)
    for member, rows in members:
        assert_allclose(
            member.predict(X), clone(learner).fit(X[rows], y[rows]).predict(X), atol=1e-6
        )


@pytest.mark.parametrize("defect", ["one-hot", "copies", "scales", "offsets"])
@pytest.mark.parametrize("learner", [LASSO, RidgeClassifier(), GaussianNB()], ids=get_test_id)
def test_other_learners_match_on_ill_conditioned_columns(learner, defect):
    X, y = make_data(learner)
    assert_backends_agree(make_bagging(learner, oob_score=True), make_ill_conditioned(X, defect), y)


@pytest.mark.parametrize(
    "defect", ["one-hot", "copies", "near copies", "scales", "outlier", "wide"]
)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_logistic_matches_on_ill_conditioned_columns(defect, n_classes):
    X, y = make_data(make_logistic(), n_classes=n_classes, n_rows=60)
    assert_backends_agree(
        make_bagging(make_logistic(), oob_score=True), make_ill_conditioned(X, defect), y, 1e-5
    )


def test_logistic_is_invariant_to_offsets():
    X, y = make_data(make_logistic())
    shifted_model = make_bagging(make_logistic()).fit(make_ill_conditioned(X, "offsets"), y)
    assert uses_batched_backend(shifted_model)
    expected = make_bagging(make_logistic()).fit(X, y).predict_proba(X)
    assert_allclose(
        shifted_model.predict_proba(make_ill_conditioned(X, "offsets")), expected, atol=1e-6
    )


def test_gaussian_nb_matches_on_distant_low_variance_classes():
    X, y = make_data(learner := GaussianNB(var_smoothing=1e-20))
    X[:, 3] += 1e8 * (y > 0)
    assert_backends_agree(make_bagging(learner), X, y)


@pytest.mark.parametrize("strength", [1.0, 1e-4, 1e-9])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_shared_initial_solution_does_not_leak_oob_rows(strength, n_classes):
    X, y = make_data(make_logistic(), n_classes=n_classes)
    X = np.column_stack([X, np.arange(N_ROWS) == 0])  # This column is nonzero only in row 0.
    model = make_bagging(make_logistic(strength, tol=1e-4), 8).fit(X, y)
    members = zip(model.estimators_, model.estimators_samples_, strict=True)
    leaks = [np.abs(member.coef_[:, -1]).max() for member, rows in members if 0 not in rows]
    assert uses_batched_backend(model)
    assert max(leaks) < 1e-5


def test_unpenalized_separable_members_use_individual_backend():
    X = np.linspace(-1, 1, 40)[:, None]
    y, learner = (X[:, 0] > 0).astype(int), make_logistic(0.0, solver="lbfgs", tol=1e-4)
    assert isinstance(make_bagging(learner).fit(X, y)._fitted.parts[0].members, IndividualMembers)
    y[5] = 1  # Now only members that did not sample row 5 are separable.
    model = make_bagging(learner, 8).fit(X, y)
    batched, individual = model._fitted.parts
    assert isinstance(individual.members, IndividualMembers)
    assert_array_equal(
        batched.places,
        np.flatnonzero([5 in sampled_rows for sampled_rows in model.estimators_samples_]),
    )


@pytest.mark.parametrize(
    "learner",
    [Ridge(tol=1e-12), LASSO, make_logistic(), MultinomialNB(), BernoulliNB()],
    ids=get_test_id,
)
def test_batched_matches_individual_on_sparse_input(learner):
    X, y = make_data(learner)
    X = scipy.sparse.csc_matrix(X.clip(0))
    assert_backends_agree(make_bagging(learner, oob_score=True, bootstrap_features=True), X, y)


@pytest.mark.parametrize("name", ["linear", "ridge", "lasso", "softmax", "logistic", "naive_bayes"])
def test_named_learners_match_on_raw_frame(name):
    estimator_class = (
        BaggingRegressor if name in ("linear", "ridge", "lasso") else BaggingClassifier
    )
    X, y = make_data(estimator_class())
    frame = pd.DataFrame(np.where(X < -1.5, np.nan, X), columns=list("abcde"))
    frame["e"] = np.array(["ash", "elm", "oak"])[np.digitize(X[:, 4], [-1, 1])]
    model = estimator_class(
        name, 3, max_features=3, bootstrap_features=True, random_state=1, n_jobs=1
    )
    batched, individual = fit_batched_and_individually(model, frame, y)
    assert uses_batched_backend(batched)
    method = "predict" if estimator_class is BaggingRegressor else "predict_proba"
    # Individually fitted named learners stop at their default tolerance.
    assert_allclose(getattr(batched, method)(frame), getattr(individual, method)(frame), atol=3e-3)


@pytest.mark.parametrize(
    "learner",
    [
        LinearRegression(positive=True),
        Ridge(positive=True),
        Ridge(solver="lsqr", max_iter=2),
        LogisticRegression(l1_ratio=1, solver="saga", max_iter=1000),
        LogisticRegression(tol=0.1),
        OneVsRestClassifier(GaussianNB()),
        MultinomialNB(alpha=np.ones(5)),
    ],
    ids=get_test_id,
)
def test_unsupported_parameters_use_individual_backend(learner):
    assert not uses_batched_backend(make_bagging(learner, 2).fit(*make_data(learner)))


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (MultinomialNB(), "Negative values"),
        (GaussianNB(priors=[0.5, 0.5]), "Number of priors"),
        (LogisticRegression(l1_ratio=0.5, solver="lbfgs"), "supports only"),
        (Ridge(solver="lbfgs"), "positive=True"),
    ],
    ids=get_test_id,
)
def test_learner_errors_are_propagated(learner, message):
    with pytest.raises(ValueError, match=message):
        make_bagging(learner).fit(*make_data(GaussianNB()))


def test_lasso_warns_if_not_converged():
    with pytest.warns(ConvergenceWarning):
        make_bagging(Lasso(1e-3, max_iter=1)).fit(*make_data(LASSO))


def test_logistic_accepts_c_in_any_sklearn_version():
    X, y = make_data(make_logistic())
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        assert_backends_agree(
            make_bagging(LogisticRegression(C=0.1, solver="newton-cholesky", tol=1e-12)), X, y
        )


@pytest.mark.parametrize("cost", [0, np.inf])
def test_both_gram_strategies_match_individual_fits(cost):
    X, y = make_data(Ridge())
    with mock.patch.multiple(
        gram_matrix, _KERNEL_PAIR_COST=cost, _KERNEL_MEMBER_COST=0, _BLOCK_ELEMENTS=100
    ):
        assert_backends_agree(
            make_bagging(Ridge(), 17), make_ill_conditioned(X, "one-hot"), y, 1e-10
        )


@pytest.mark.parametrize("learner", LEARNERS, ids=get_test_id)
def test_predictions_are_invariant_to_n_jobs_and_batch_size(learner):
    X, y = make_data(learner)
    with mock.patch.multiple(batches, _MIN_ELEMENTS_FOR_THREADS=0, _MAX_BATCH_MEMBERS=2):
        in_batches = make_bagging(learner, 7, n_jobs=2).fit(X, y)
    assert_same_predictions(in_batches, make_bagging(learner, 7).fit(X, y), X, 1e-10)


def test_interrupt_cancels_running_batches():
    def solve(batch):
        if batch.members[0] == 0:
            is_running.wait(5)
            raise KeyboardInterrupt
        is_running.set()
        was_cancelled.append(batch.cancel_event.wait(5))
        return []

    is_running, was_cancelled = threading.Event(), []
    task = mock.MagicMock(n_threads=2, **{"X.size": 2**30, "recipe.__len__.return_value": 2})
    with pytest.raises(KeyboardInterrupt):
        batches.solve_in_batches(task, solve, 1)
    assert was_cancelled == [True]


@pytest.mark.parametrize("learner", [Ridge(), make_logistic(), GaussianNB()], ids=get_test_id)
def test_memory_does_not_scale_with_members_times_rows(learner):
    X, y = make_data(learner, n_classes=2, n_rows=10_000, n_columns=2)
    make_bagging(learner).fit(X[:100], y[:100])
    with (
        mock.patch.object(batches, "_MAX_BATCH_ELEMENTS", 2**16),
        mock.patch("bagwood.members.base.fit_task._MAX_BATCH_COUNTS", 2**16),
    ):
        tracemalloc.start()
        model = make_bagging(learner, 100).fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 100 * len(X) * 4
    assert len(pickle.dumps(model)) < X.nbytes / 4
