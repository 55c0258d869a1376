"""Tests of the forests' compatibility with the scikit-learn estimator API."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
from sklearn.base import clone
from sklearn.datasets import load_digits, make_friedman1
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV

import bagwood

X, y = make_friedman1(300, random_state=0)
y = (y // 8).astype(int)


def test_defaults_match_sklearn(forest):
    actual = type(forest())()
    reference = getattr(sklearn.ensemble, type(actual).__name__)().get_params()
    different = {
        name for name, value in actual.get_params().items() if reference.get(name) != value
    }
    assert different <= {"categorical_features", "max_bins", "voting"}


def test_every_parameter_is_documented(forest):
    cls = type(forest())
    assert all(f"\n{name} : " in cls.__doc__ for name in inspect.signature(cls).parameters)


def test_accuracy_matches_sklearn(forest):
    actual = forest(n_estimators=60)
    is_classification = hasattr(actual, "predict_proba")
    X, y = (
        load_digits(return_X_y=True) if is_classification else make_friedman1(1800, random_state=0)
    )
    reference = getattr(sklearn.ensemble, type(actual).__name__)(60, random_state=0)
    scores = [model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) for model in (actual, reference)]
    assert scores[0] == pytest.approx(scores[1], abs=0.015)
    np.testing.assert_allclose(
        actual.feature_importances_, reference.feature_importances_, atol=0.02
    )


def test_pickled_and_cloned_models_predict_identically(forest):
    frame = pd.DataFrame({"x": X[:, 0], "c": (X[:, 1] * 9).astype(int).astype(str)})
    model = forest().fit(frame, y)
    for other in (pickle.loads(pickle.dumps(model)), clone(model).fit(frame, y)):
        np.testing.assert_array_equal(other.apply(frame), model.apply(frame))
        np.testing.assert_array_equal(other.predict(frame), model.predict(frame))
    assert model.is_categorical_.tolist() == [False, True]
    assert model.feature_names_in_.tolist() == ["x", "c"]


def test_refit_clears_previous_fitted_attributes(forest):
    model = forest(oob_score=True).fit(pd.DataFrame(X).add_prefix("x"), y)
    assert model.feature_importances_.shape == (10,)
    model.set_params(oob_score=False).fit(X[:, :3], y)
    assert not [
        name for name in vars(model) if name.startswith(("oob_", "feature")) and name[-1] == "_"
    ]
    assert model.feature_importances_.shape == (3,)


def test_grid_search_selects_best_depth(regressor):
    search = GridSearchCV(regressor(), {"max_depth": [1, None]}, cv=2).fit(X, y)
    assert search.best_params_ == {"max_depth": None}


def test_hard_voting_returns_vote_fractions(classifier):
    model = classifier(min_samples_leaf=20).fit(X, y)
    soft, hard = model.predict_proba(X), model.set_params(voting="hard").predict_proba(X)
    np.testing.assert_allclose(hard * 25, (hard * 25).round(), atol=1e-12)
    assert np.abs(soft * 25 - (soft * 25).round()).max() > 0.1
    np.testing.assert_array_equal(model.predict(X), hard.argmax(axis=1))
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), hard)


@pytest.mark.parametrize(
    "labels", [np.array([3, 7], object), [b"a", b"b"], pd.period_range("2024", periods=2, freq="Y")]
)
def test_score_accepts_same_label_types_as_fit(classifier, labels):
    labels, X = pd.Series(labels), [[0], [1]] * 5
    model = classifier(bootstrap=False).fit(X, labels[[0, 1] * 5])
    assert model.score([[0], [1], [1]], labels[[0, 1, 0]], sample_weight=[1, 2, 1]) == 0.75


def test_single_class_is_predicted_with_probability_one(classifier):
    model = classifier(oob_score=True).fit(X, ["only"] * 300)
    assert model.predict(X[:2]).tolist() == ["only", "only"]
    assert model.predict_proba(X[:2]).tolist() == [[1], [1]]
    assert model.oob_score_ == 1
    assert not model.feature_importances_.any()


def test_classifier_fits_thousands_of_classes(classifier):
    labels = np.arange(9000) % 3000
    X = np.c_[labels // 60, labels % 60] + np.random.default_rng(0).random((9000, 2)) / 9
    assert classifier(n_estimators=3, bootstrap=False).fit(X, labels).score(X, labels) == 1


def test_fractional_limits_match_equivalent_counts(regressor):
    by_fraction = regressor(min_samples_leaf=0.031, min_samples_split=0.101, max_features=0.35)
    by_count = regressor(min_samples_leaf=10, min_samples_split=31, max_features="sqrt")
    np.testing.assert_array_equal(by_fraction.fit(X, y).apply(X), by_count.fit(X, y).apply(X))


def test_oob_score_accepts_callable_metric(classifier):
    model = classifier(oob_score=f1_score).fit(X, np.where(y > 1, "high", "above"))
    assert model.oob_score_ == f1_score(y > 1, model.oob_decision_function_.argmax(axis=1))


@pytest.mark.parametrize("name", ["ExtraTreesClassifier", "ExtraTreesRegressor"])
def test_extra_trees_oob_score_uses_independent_auxiliary_forest(name):
    model = getattr(bagwood, name)(40, oob_score=True, random_state=0).fit(X, y)
    assert model.oob_score_ == clone(model).set_params(bootstrap=True).fit(X, y).oob_score_ < 0.9
    without_oob = clone(model).set_params(oob_score=False).fit(X, y)
    np.testing.assert_array_equal(model.apply(X), without_oob.apply(X))


def test_verbose_prints_progress_to_stderr(forest, capsys):
    forest().fit(X, y)
    assert capsys.readouterr() == ("", "")
    forest(verbose=1).fit(X, y)
    oob_mask, err = capsys.readouterr()
    assert (oob_mask, "25/25" in err) == ("", True)
