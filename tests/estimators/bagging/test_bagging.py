"""Tests of bagging: individually fitted members, bagged trees and named learners."""

import multiprocessing
import pickle
import subprocess
import sys
import threading

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn.tree
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin, clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import (
    LogisticRegression,
    Perceptron,
    RANSACRegressor,
    Ridge,
    SGDRegressor,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import bagwood
from bagwood import BaggingClassifier, BaggingRegressor
from bagwood.estimators.bagging.tree_members import BaggedTrees

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 4))
TOWN_CODES = rng.integers(3, size=300)
REGRESSION_TARGETS = X[:, 0] + 2 * (TOWN_CODES == 1) + rng.normal(scale=0.2, size=300)
LABELS = np.array(["low", "mid", "top"])[np.digitize(REGRESSION_TARGETS, [0, 1.5])]
FRAME = pd.DataFrame(
    {
        "size": X[:, 0] * 1e6 + 1e9,
        "town": np.array(["Oslo", "Rome", "Lima"])[TOWN_CODES],
        "day": pd.to_datetime(TOWN_CODES * 3 + rng.integers(2, size=300), unit="D"),
        "noise": X[:, 1] > 0,
    }
).mask(rng.random((300, 4)) < 0.03)
FRAME["noise"] = FRAME["noise"].astype("boolean")

CLASSIFIER_NAMES = [
    "logistic",
    "softmax",
    "ridge",
    "id3",
    "c4.5",
    "cart",
    "svm",
    "knn",
    "naive_bayes",
]
REGRESSOR_NAMES = ["linear", "ridge", "lasso", "cart", "svm", "knn"]
parametrize_named_learners = pytest.mark.parametrize(
    ("bagging_class", "name", "y"),
    [(BaggingClassifier, name, LABELS) for name in CLASSIFIER_NAMES]
    + [(BaggingRegressor, name, REGRESSION_TARGETS) for name in REGRESSOR_NAMES],
    ids=[f"{name}-classes" for name in CLASSIFIER_NAMES]
    + [f"{name}-numbers" for name in REGRESSOR_NAMES],
)


def predict_values(model, X):
    if not is_classifier(model):
        return model.predict(X)
    return (
        model.predict_proba(X) if hasattr(model, "predict_proba") else np.eye(3)[model.predict(X)]
    )


@parametrize_named_learners
def test_named_learner_accepts_raw_frame(bagging_class, name, y):
    model = bagging_class(name, 30, oob_score=True, random_state=0).fit(FRAME[:200], y[:200])
    model = pickle.loads(pickle.dumps(model))
    assert min(model.oob_score_, model.score(FRAME[200:], y[200:])) > 0.7
    assert_allclose(predict_values(model, pl.from_pandas(FRAME)), predict_values(model, FRAME))
    unseen, missing = FRAME[:5].assign(town="Kyiv"), FRAME[:5].assign(town=None)
    assert_allclose(predict_values(model, unseen), predict_values(model, missing))
    with pytest.raises(ValueError, match="same order"):
        model.predict(FRAME.iloc[:, ::-1])


@parametrize_named_learners
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("features", [{}, {"max_features": 3, "bootstrap_features": True}])
def test_prediction_is_mean_of_members_on_original_columns(bagging_class, name, y, features):
    # Discrete columns cause distance ties, which standalone members break differently.
    frame = FRAME.assign(day=X[:, 2], noise=X[:, 3]) if name == "knn" and features else FRAME
    model = bagging_class(name, 3, random_state=0, **features).fit(frame, y)
    table = frame.to_numpy()
    member_predictions = [
        predict_values(member, table[:, columns])
        for member, columns in zip(model, model.estimators_features_, strict=True)
    ]
    assert_allclose(np.mean(member_predictions, axis=0), predict_values(model, frame), atol=1e-7)


@parametrize_named_learners
@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB")
def test_named_member_is_independent_of_oob_targets(bagging_class, name, y):
    model = bagging_class(name, 1, oob_score=True, random_state=0).fit(FRAME, y)
    oob_mask = ~np.isin(np.arange(300), model.estimators_samples_[0])
    other = clone(model).fit(FRAME, np.where(oob_mask, y[0] if is_classifier(model) else 50, y))
    assert_allclose(predict_values(other, FRAME), predict_values(model, FRAME), atol=2e-3)


@pytest.mark.parametrize("name", REGRESSOR_NAMES)
def test_named_learner_is_invariant_to_target_scale(name):
    model = BaggingRegressor(name, random_state=0)
    scaled = model.fit(FRAME, REGRESSION_TARGETS * 2**20).predict(FRAME) / 2**20
    assert_allclose(scaled, model.fit(FRAME, REGRESSION_TARGETS).predict(FRAME), atol=1e-2)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_named_learner_is_invariant_to_feature_scale(unit):
    model = BaggingRegressor("ridge", random_state=0)
    assert_allclose(
        model.fit(X * unit, REGRESSION_TARGETS).predict(X * unit),
        model.fit(X, REGRESSION_TARGETS).predict(X),
    )


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", ["ID3Classifier", "C45Classifier", "DecisionTreeClassifier"])
@pytest.mark.parametrize("max_features", [1.0, 3])
def test_batched_trees_match_individual_trees_on_frame(name, max_features):
    tree, frame = (
        getattr(bagwood, name)(),
        FRAME.assign(noise=(X[:, 1] * 2).clip(-2, 2).astype(int).astype(str).astype(object) + "x"),
    )
    batched, individual = (
        BaggingClassifier(estimator, 4, max_features=max_features, random_state=0).fit(
            frame, LABELS
        )
        for estimator in (tree, type("TreeSubclass", (type(tree),), {})())
    )
    assert_allclose(batched.predict_proba(frame), individual.predict_proba(frame))
    if name != "DecisionTreeClassifier":
        assert batched[0].rules() == individual[0].rules()


@pytest.mark.parametrize("name", ["softmax", "ridge", "cart", "svm", "knn", "naive_bayes"])
def test_named_learner_accepts_sparse_counts(name):
    counts = scipy.sparse.csr_array(
        np.random.default_rng(0).poisson(np.eye(3)[TOWN_CODES].repeat(4, 1) * 2)
    )
    assert (
        BaggingClassifier(name, 3, random_state=0).fit(counts, TOWN_CODES).score(counts, TOWN_CODES)
        > 0.95
    )


@pytest.mark.parametrize(
    ("bagging_class", "name", "message"),
    [(BaggingClassifier, "lasso", "for BaggingRegressor"), (BaggingRegressor, "tree", "'cart'")],
)
def test_invalid_learner_name_error_lists_valid_names(bagging_class, name, message):
    with pytest.raises(ValueError, match=message):
        bagging_class(name).fit(X, TOWN_CODES)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "table"),
    [("DecisionTreeClassifier", X), ("DecisionTreeClassifier", FRAME), ("ExtraTreeRegressor", X)],
)
def test_engine_trees_match_individual_backend(name, table, seed):
    tree = getattr(bagwood, name)(max_features=2, min_samples_leaf=3)
    subclass = type("TreeSubclass", (type(tree),), {})(**tree.get_params())
    bagging_class, y = (
        (BaggingClassifier, LABELS)
        if is_classifier(tree)
        else (BaggingRegressor, REGRESSION_TARGETS)
    )
    weights = np.random.default_rng(seed).integers(3, size=300)
    batched, individual = (
        bagging_class(estimator, 4, random_state=seed).fit(table, y, weights)
        for estimator in (tree, subclass)
    )
    assert isinstance(batched._fitted.parts[0].members, BaggedTrees)
    assert_allclose(predict_values(batched, table), predict_values(individual, table), atol=1e-12)


@pytest.mark.parametrize("max_features", [1.0, 2])
@pytest.mark.parametrize("limits", [{"min_samples_leaf": 0.1}, {"class_weight": "balanced"}, {}])
def test_sklearn_tree_members_match_standalone_fits(limits, max_features):
    tree, table = sklearn.tree.DecisionTreeClassifier(max_depth=2, **limits), X.astype(np.float32)
    model = BaggingClassifier(tree, 3, max_features=max_features, random_state=0).fit(table, LABELS)
    sampled = zip(model, model.estimators_samples_, model.estimators_features_, strict=True)
    for member, rows, columns in sampled:
        standalone = clone(tree).fit(table[:, columns], LABELS, np.bincount(rows, minlength=300))
        assert_allclose(
            *(
                estimator.predict_proba(table[rows][:, columns])
                for estimator in (member, standalone)
            )
        )


@pytest.mark.parametrize("voting", ["soft", "hard"])
@pytest.mark.parametrize("learner", [Perceptron(), make_pipeline(LogisticRegression()), None])
def test_oob_probabilities_average_only_oob_members(learner, voting):
    model = BaggingClassifier(learner, 25, voting=voting, oob_score=True, random_state=0).fit(
        X, LABELS
    )
    probabilities = [
        np.eye(3)[member.predict(X)] if voting == "hard" else predict_values(member, X)
        for member in model
    ]
    oob_mask = np.array([~np.isin(np.arange(300), rows) for rows in model.estimators_samples_])[
        ..., None
    ]
    assert_allclose(
        model.oob_decision_function_, (probabilities * oob_mask).sum(axis=0) / oob_mask.sum(axis=0)
    )
    assert_allclose(model.predict_proba(X), np.mean(probabilities, axis=0))


@pytest.mark.parametrize("learner", [KNeighborsClassifier(3), LogisticRegression(), SVC(), None])
def test_member_gives_zero_probability_to_unsampled_class(learner):
    i = np.arange(40)
    y = np.r_[i[:39] >= 20, 2]
    model = BaggingClassifier(learner, 25, oob_score=True, random_state=0).fit(i[:, None] / 9, y)
    assert model.oob_decision_function_.shape == (40, 3)
    assert model.oob_decision_function_[39, 2] == 0
    assert_allclose(model.predict_proba(i[:, None]).sum(axis=1), 1)
    if hasattr(model, "decision_function"):
        assert model.decision_function([[0], [3]]).argmax(axis=1).tolist() == [0, 1]


def test_single_class_member_predicts_that_class():
    model = BaggingClassifier(SVC(), 9, max_samples=1, random_state=0).fit(X, TOWN_CODES)
    sampled = TOWN_CODES[np.concatenate(model.estimators_samples_)]
    assert_allclose(model.predict_proba(X[:1])[0], np.bincount(sampled) / 9)


def test_classifier_with_regressor_learner_raises():
    with pytest.raises(ValueError, match="Ridge predicted a value that is not a class label"):
        BaggingClassifier(Ridge()).fit(X, TOWN_CODES).predict(X)


def test_wrapper_that_ignores_weights_receives_no_oob_rows():
    learner = CalibratedClassifierCV(KNeighborsClassifier(1), cv=2)
    with pytest.warns(UserWarning, match="sample_weight"):
        model = BaggingClassifier(learner, 20, oob_score=True, random_state=0).fit(X, TOWN_CODES)
    assert model.oob_score_ < 0.45


@pytest.mark.parametrize("library", [pd, pl])
def test_pipeline_receives_frame_with_original_dtypes(library):
    frame = library.DataFrame(
        {"x": X[:, 0], "town": np.array(["a", "b", "c"])[TOWN_CODES].tolist()}
    )

    def check_frame(received):
        assert (type(received), list(received.dtypes)) == (type(frame), list(frame.dtypes))
        return received

    encode = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    steps = make_pipeline(FunctionTransformer(check_frame), encode, Ridge())
    model = BaggingRegressor(steps, 25, oob_score=True, random_state=0).fit(
        frame, REGRESSION_TARGETS
    )
    assert min(model.oob_score_, model.score(frame, REGRESSION_TARGETS)) > 0.95


def test_disjoint_member_receives_only_its_partition():
    model = BaggingRegressor(FitSpyRegressor(), 6, sampling="disjoint").fit(X, REGRESSION_TARGETS)
    assert [member.n_rows_ for member in model] == [50] * 6


class FitSpyRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, fails_at=None, random_state=None):
        self.fails_at, self.random_state = fails_at, random_state

    def fit(self, X, y, sample_weight=None):
        if self.random_state == self.fails_at:
            raise ZeroDivisionError("No good.")
        self.n_rows_ = len(X)
        self.n_threads_ = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        return self

    def predict(self, X):
        return np.zeros(len(X))


@pytest.mark.parametrize("backend", ["serial", "threads", "processes"])
def test_member_fit_error_aborts_fit_and_reports_index(backend, monkeypatch):
    monkeypatch.setattr(FitSpyRegressor, "_frees_gil", backend == "threads", raising=False)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    model = BaggingRegressor(
        FitSpyRegressor(), 8, n_jobs=1 if backend == "serial" else 2, random_state=0
    )
    members = model.fit(X, REGRESSION_TARGETS).estimators_
    if backend != "serial":
        assert {member.n_threads_ for member in members} == {
            max(1, joblib.cpu_count() // 2) if backend == "processes" else 1
        }
    with pytest.raises(ZeroDivisionError, match=r"(?s)No good.*member 5 "):
        model.set_params(estimator__fails_at=members[5].random_state).fit(X, REGRESSION_TARGETS)
    assert model.estimators_ is members
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("bagwood")]
    assert backend != "processes" or not [
        child for child in multiprocessing.active_children() if not child.name.startswith("Dask")
    ]


@pytest.mark.parametrize("learner", [None, "ridge", make_pipeline(Ridge())])
def test_warm_start_matches_single_fit(learner):
    make = lambda n_members: BaggingRegressor(learner, n_members, max_features=3, random_state=0)  # noqa: E731
    Y = np.c_[REGRESSION_TARGETS, TOWN_CODES]
    warm = make(3).fit(X, Y).set_params(n_estimators=7, warm_start=True).fit(X, Y)
    assert_allclose(warm.predict(X), make(7).fit(X, Y).predict(X))
    assert_array_equal(warm.estimators_features_, make(7).fit(X, Y).estimators_features_)


def test_worker_module_does_not_import_numba():
    code = "import sys, bagwood.members.base.member_predict; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("defect", "min_score"), [("missing values", 0.85), ("rare flags", 0.7)])
def test_naive_bayes_is_robust_to_near_constant_columns(defect, min_score):
    rare = np.random.default_rng(0).random((300, 6)) < 0.004
    extra = np.where(rare, np.nan, X[:, 1:2]) if defect == "missing values" else rare
    model = BaggingClassifier("naive_bayes", 30, oob_score=True, random_state=0)
    assert model.fit(np.column_stack([X[:, 0], extra]), X[:, 0] > 0).oob_score_ > min_score


def test_naive_bayes_on_constant_columns_predicts_class_priors():
    model = BaggingClassifier("naive_bayes", 2, bootstrap=False).fit(X * 0, TOWN_CODES)
    assert_allclose(model.predict_proba(X[:1])[0], np.bincount(TOWN_CODES) / 300)


def test_set_params_on_learner_does_not_change_fitted_model():
    model = BaggingClassifier(KNeighborsClassifier(1)).fit(X, TOWN_CODES)
    before = model.predict_proba(X)
    assert_array_equal(model.set_params(estimator__n_neighbors=50).predict_proba(X), before)


@pytest.mark.parametrize("name", ["lasso", "svm"])
def test_outputs_are_scaled_independently(name):
    model = BaggingRegressor(name, 3, random_state=0)
    multi_output = model.fit(X, X[:, :2] * [1, 1e4]).predict(X)
    assert_allclose(multi_output[:, 0], model.fit(X, X[:, 0]).predict(X), atol=0.02)


@pytest.mark.parametrize("learner", [SGDRegressor(), RANSACRegressor()])
@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB")
def test_learner_sensitive_to_zero_weight_rows_receives_none(learner):
    model = BaggingRegressor(learner, 1, random_state=0).fit(X, REGRESSION_TARGETS)
    oob_mask = ~np.isin(np.arange(300), model.estimators_samples_[0])
    assert_array_equal(
        clone(model).fit(X, REGRESSION_TARGETS + 50 * oob_mask).predict(X), model.predict(X)
    )


def test_named_knn_limits_neighbors_to_smallest_partition():
    model = BaggingClassifier("knn", 13, sampling="disjoint").fit(X[:60], TOWN_CODES[:60])
    assert model.estimator_.n_neighbors == 4
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)


@pytest.mark.parametrize("name", CLASSIFIER_NAMES)
def test_named_learner_fits_single_class(name):
    assert BaggingClassifier(name, 2).fit(X[:9], ["a"] * 9).predict(X[:1]).tolist() == ["a"]


def test_member_predict_error_reports_index():
    with pytest.raises(ValueError, match="predicting with member 0"):
        BaggingRegressor(make_pipeline(Ridge())).fit(X, REGRESSION_TARGETS).predict(X * np.nan)


def test_invalid_parameters_raise_descriptive_errors():
    with pytest.raises(TypeError, match=r"write Ridge\(\)"):
        BaggingRegressor(Ridge).fit(X, REGRESSION_TARGETS)
    with pytest.raises(ValueError, match="'knn' has no parameters"):
        BaggingRegressor("knn").set_params(estimator__n_neighbors=1)
    with pytest.raises(ValueError, match="needs max_samples"):
        BaggingRegressor(sampling="disjoint", warm_start=True).fit(X, REGRESSION_TARGETS)


@pytest.mark.parametrize(
    "make",
    [
        lambda copy: make_pipeline(StandardScaler(copy=copy), Ridge()),
        lambda copy: Ridge(positive=True, copy_X=copy, tol=1e-10),
    ],
)
def test_in_place_member_does_not_modify_shared_input(make):
    table = X + 5
    with_copy, without_copy = (
        BaggingRegressor(make(copy), random_state=0).fit(table, REGRESSION_TARGETS).predict(table)
        for copy in (True, False)
    )
    assert_allclose(without_copy, with_copy, atol=1e-5)
    assert_array_equal(table, X + 5)


def test_process_backend_matches_serial_fit(monkeypatch):
    monkeypatch.setattr("bagwood.members.base.individual._MIN_MEMBER_SECONDS_FOR_THREADS", 0)
    monkeypatch.setattr("bagwood.members.base.individual._MIN_PREDICT_SECONDS_FOR_PROCESSES", 0)
    model = BaggingRegressor(make_pipeline(Ridge()), 20, oob_score=True, random_state=0)
    serial, parallel = (
        clone(model).set_params(n_jobs=n).fit(X, REGRESSION_TARGETS) for n in (1, 2)
    )
    assert_array_equal(parallel.oob_prediction_, serial.oob_prediction_)
    assert_array_equal(parallel.predict(X), serial.predict(X))
