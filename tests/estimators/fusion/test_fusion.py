"""Tests of late fusion: one model for each source, with combined predictions."""

import pickle
import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import bagwood
from bagwood import FusionClassifier, FusionRegressor

SOURCES = {"a": [0, 1], "b": [2, 3], "noise": [4, 5]}
make_classifier = partial(FusionClassifier, n_estimators=40, n_jobs=1, random_state=0)
make_regressor = partial(FusionRegressor, n_estimators=40, n_jobs=1, random_state=0)
parametrize_tasks = pytest.mark.parametrize(
    "make_model", [make_classifier, make_regressor], ids=["classification", "regression"]
)


def make_dataset(n_rows=200, seed=0):
    """Return (X, y), where only the first four columns are informative."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n_rows)
    return rng.normal(size=(n_rows, 6)) + np.outer(y, [1, 1, 1, 1, 0, 0]), y


def split_sources(X):
    return {name: X[:, columns] for name, columns in SOURCES.items()}


def predict_values(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


@parametrize_tasks
def test_fusion_outperforms_each_source_and_ignores_noise(make_model):
    train, test = make_dataset(2000), make_dataset(2000, seed=1)
    model = make_model(SOURCES).fit(*train)
    for name, source_model in model.estimators_.items():
        assert model.score(*test) > source_model.score(split_sources(test[0])[name], test[1]) + 0.03
    assert 0 <= model.weights_["noise"] < 0.07
    assert min(model.weights_["a"], model.weights_["b"]) > 0.35


@parametrize_tasks
def test_oob_score_estimates_test_score(make_model):
    estimator = LogisticRegression() if make_model is make_classifier else Ridge()
    model = make_model(SOURCES, {"a": estimator, "b": estimator}, oob_score=True).fit(
        *make_dataset(3000)
    )
    assert model.oob_score_ == pytest.approx(model.score(*make_dataset(5000, seed=1)), abs=0.04)


def test_regressor_sums_complementary_sources():
    X = np.random.default_rng(0).normal(size=(1000, 6))
    model = make_regressor(SOURCES, LinearRegression()).fit(X, X[:, 0] + X[:, 2])
    assert_allclose([model.weights_["a"], model.weights_["b"]], 1, atol=0.1)


@pytest.mark.parametrize("estimator", [None, KNeighborsRegressor(1)])
def test_source_weights_use_held_out_predictions(estimator):
    X, y = make_dataset(500)
    model = make_regressor(SOURCES, {"a": Ridge(), "b": Ridge(), "noise": estimator}).fit(X, y)
    assert model.estimators_["noise"].score(X[:, 4:], y) > 0.7
    assert model.weights_["noise"] < 0.1


@pytest.mark.parametrize("estimator", [None, KNeighborsClassifier(1)])
def test_groups_are_held_out_together(estimator):
    X, y = (np.repeat(values, 5, axis=0) for values in make_dataset(200))
    groups, sources = np.arange(len(y)) // 5, {"left": [4], "right": [5]}
    model = make_classifier(sources, estimator, oob_score=True)
    assert model.fit(X, y).oob_score_ > 0.95
    assert model.fit(X, y, groups=groups).oob_score_ < 0.6


@pytest.mark.parametrize("repeats", [1, 5])
def test_oob_score_is_cross_fitted(repeats):
    """Without cross-fitting, 60 source weights would overfit this noise."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 60)).repeat(repeats, 0), rng.normal(size=40).repeat(repeats)
    model = make_regressor({str(column): column for column in range(60)}, oob_score=True)
    assert model.fit(X, y, groups=np.arange(len(y)) // repeats).oob_score_ < 0


def test_average_and_vote_match_definitions():
    X, y = make_dataset()
    for make_model in make_classifier, make_regressor:
        average, vote = (
            make_model(SOURCES, fusion=method).fit(X, y) for method in ("average", "vote")
        )
        source_predictions = np.array(
            [
                predict_values(vote.estimators_[name], X_source)
                for name, X_source in split_sources(X).items()
            ]
        )
        votes = (
            np.median(source_predictions, 0)
            if source_predictions.ndim == 2
            else np.eye(2)[source_predictions.argmax(2)].mean(0)
        )
        assert_allclose(predict_values(average, X), source_predictions.mean(axis=0))
        assert_allclose(predict_values(vote, X), votes, atol=1e-8)


def test_tied_vote_is_broken_by_probabilities():
    (X, y), (X_new, _), sources = make_dataset(), make_dataset(seed=1), {"a": [0], "b": [2]}
    average, vote = (
        make_classifier(sources, LogisticRegression(), fusion=method).fit(X, y)
        for method in ("average", "vote")
    )
    assert_array_equal(vote.predict(X_new), average.predict(X_new))


@parametrize_tasks
def test_all_input_formats_give_same_model(make_model):
    X, y = make_dataset()
    X[:30, :2] = np.nan
    expected = predict_values(make_model(SOURCES).fit(X, y), X)
    columns = dict(zip("pqrstu", X.T, strict=True))
    named = {"a": ["p", "q"], "b": ["r", 3], "noise": slice(4, None)}
    mixed = {"b": pl.DataFrame(X[:, 2:4]), "a": scipy.sparse.coo_array(X[:, :2])}
    for sources, form in [
        (named, pd.DataFrame(columns)),
        (named, pl.DataFrame(columns)),
        (named, pa.table(columns)),
        (named, columns),
        (named, pd.DataFrame(columns).to_records(index=False)),
        (SOURCES, pd.DataFrame(X)),
        (SOURCES, X.tolist()),
        (SOURCES, scipy.sparse.coo_array(X)),
        (None, split_sources(X)),
        (None, mixed | {"noise": X[:, 4:].tolist()}),
    ]:
        assert_allclose(predict_values(make_model(sources).fit(form, y), form), expected, atol=1e-7)


def test_sources_accept_text_images_and_named_learners():
    X, y = make_dataset(90)
    texts = [None if row < 10 else ["all calm", "high fever"][y[row]] for row in range(90)]
    data = {"notes": texts, "scan": X[:, :4].reshape(-1, 2, 2), "form": pd.DataFrame({"y": texts})}
    flatten = FunctionTransformer(lambda images: images.reshape(len(images), -1))
    models = {
        "notes": make_pipeline(CountVectorizer(), MultinomialNB()),
        "scan": make_pipeline(flatten, RidgeClassifier()),
        "form": "cart",
    }
    labels = np.array(["well", "ill"])[y]
    model = make_classifier(estimator=models).fit(data, labels, sample_weight=1 + y)
    assert isinstance(model.estimators_["form"], bagwood.BaggingClassifier)
    assert_array_equal(model.predict(data)[10:], labels[10:])
    assert_array_equal(model.predict({"notes": pd.Series(texts[10:])}), labels[10:])


@parametrize_tasks
@pytest.mark.parametrize("fusion", ["weights", "average", "vote"])
def test_row_with_missing_source_uses_remaining_sources(make_model, fusion):
    X, y = make_dataset()
    model = make_model(fusion=fusion).fit(split_sources(X), y)
    without_a = predict_values(model, {"b": X[:, 2:4], "noise": X[:, 4:]})
    assert_array_equal(predict_values(model, split_sources(X) | {"a": None}), without_a)
    X_missing = X.copy()
    X_missing[:50, :2] = X_missing[-1] = np.nan
    actual = predict_values(model, split_sources(X_missing))
    assert_array_equal(actual[:50], without_a[:50])
    assert_array_equal(actual[50:-1], predict_values(model, split_sources(X))[50:-1])
    assert np.ravel(actual[-1])[-1] == pytest.approx(y.mean())


def test_source_model_fits_only_rows_with_that_source():
    X, y = make_dataset()
    X[:50, :2] = X[50:60, 2] = np.nan
    weights = np.arange(200) % 3
    source_models = make_regressor(SOURCES, DummyRegressor()).fit(X, y, weights).estimators_
    assert source_models["a"].constant_ == pytest.approx(np.average(y[50:], weights=weights[50:]))
    assert source_models["b"].constant_ == pytest.approx(np.average(y, weights=weights))


def test_sparse_source_is_missing_only_with_stored_nan():
    X = scipy.sparse.csr_array([[0, 0], [np.nan, 0], [np.nan, 1], [1, 1]])
    model = make_regressor(estimator=DummyRegressor(), fusion="average").fit(X, [1, 1000, 2, 6])
    assert model.estimators_["all"].constant_ == 3


def test_redundant_source_replaces_missing_source():
    rng = np.random.default_rng(0)
    y = rng.normal(size=500)
    data = {
        "exact": y[:, None],
        "rough": rng.normal(y, 0.3)[:, None],
        "noise": make_dataset(500)[0][:, 4:],
    }
    model = make_regressor(estimator=LinearRegression()).fit(data, y)
    assert model.weights_["rough"] < 0.01
    assert model.score(data | {"exact": None}, y) > 0.85


def test_non_overlapping_sources_are_not_double_counted():
    y = np.random.default_rng(0).normal(size=200)
    is_early = np.arange(200)[:, None] < 100
    data = {
        "old": np.where(is_early, y[:, None], np.nan),
        "new": np.where(is_early, np.nan, y[:, None]),
    }
    model = make_regressor(estimator=LinearRegression()).fit(data, y)
    assert_allclose(model.predict({"old": [[2.0]], "new": [[2.0]]}), 2, atol=1e-6)


@pytest.mark.parametrize("estimator", [None, LogisticRegression(), RidgeClassifier()])
def test_source_with_missing_classes_gives_valid_probabilities(estimator):
    X, y = make_dataset(120)
    y[:20] = 2
    X[y == 0, :2] = X[y != 1, 2:4] = np.nan
    model = make_classifier(SOURCES, estimator, oob_score=True).fit(X, y)
    assert_allclose(model.predict_proba(X).sum(axis=1), np.ones(120))
    assert_allclose(model.oob_decision_function_.sum(axis=1), np.ones(120))


@parametrize_tasks
def test_zero_weight_rows_are_excluded(make_model):
    X, y = make_dataset()
    weights = np.arange(200) % 4
    active_rows = weights > 0
    with_zeros = make_model(SOURCES, oob_score=True).fit(X, y, weights)
    subset_model = make_model(SOURCES, oob_score=True).fit(
        X[active_rows], y[active_rows], weights[active_rows]
    )
    assert_array_equal(predict_values(with_zeros, X), predict_values(subset_model, X))
    assert with_zeros.oob_score_ == subset_model.oob_score_


def test_sample_weight_affects_source_weights():
    y = np.random.default_rng(0).normal(size=400)
    is_early = np.arange(400) < 200
    X = np.c_[np.where(is_early, y, y[::-1]), np.where(is_early, y[::-1], y)]
    model = make_regressor({"early": 0, "late": 1}, make_pipeline(StandardScaler(), Ridge()))
    weights = model.fit(X, y, np.where(is_early, 100, 1)).weights_
    assert weights["early"] > 0.9 > 0.1 > weights["late"]


@pytest.mark.parametrize(("unit", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e8)])
def test_source_weights_are_invariant_to_target_scale(unit, offset):
    X, y = make_dataset()
    baseline, rescaled = (
        make_regressor(SOURCES).fit(X, values).weights_ for values in (y, y * unit + offset)
    )
    assert rescaled == pytest.approx(baseline, abs=1e-3)


@parametrize_tasks
def test_same_seed_gives_same_model(make_model):
    X, y = make_dataset()
    model = make_model(SOURCES, {"a": bagwood.DecisionTreeRegressor(max_features=1)})
    if make_model is make_classifier:
        model.set_params(estimator__a=bagwood.DecisionTreeClassifier(max_features=1))
    expected = predict_values(model.fit(X, y), X)
    assert_array_equal(predict_values(clone(model).set_params(n_jobs=2).fit(X, y), X), expected)
    assert_array_equal(predict_values(pickle.loads(pickle.dumps(model)), X), expected)
    assert (predict_values(clone(model).set_params(random_state=1).fit(X, y), X) != expected).any()


def test_fusion_supports_cross_validation_and_grid_search():
    X, y = make_dataset()
    frame = pd.DataFrame(X, columns=list("pqrstu"))
    model = make_classifier({"a": ["p", "q"], "b": ["r", "s"]}, {"a": RidgeClassifier()})
    assert cross_val_score(model, frame, y, cv=2).min() > 0.7
    grid = [
        {"estimator__a__alpha": [1e9, 2.0], "fusion": ["average"]},
        {"estimator__a": [DummyClassifier()]},
    ]
    search = GridSearchCV(model, grid, cv=2, error_score="raise").fit(frame, y)
    assert search.best_estimator_.estimators_["a"].alpha == 2
    assert model.get_params()["estimator__a__alpha"] == 1


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"sources": {}}, "at least one source"),
        ({"sources": {0: [0]}}, "named by a string"),
        ({"sources": {"a": []}}, "'a' has no columns"),
        ({"sources": {"a": [6]}}, "only 6 columns"),
        ({"sources": {"a": ["age"]}}, "use column indices"),
        ({"sources": {"a": [True, False]}}, "name or an integer index"),
        ({"sources": {"a": slice("p", "q")}}, "bounds must be integers"),
        ({"estimator": {"c": "cart"}}, "names 'c'"),
        ({"estimator": {"a": 3}}, "Expected an estimator"),
        ({"estimator": {"b": "forest"}}, "(?s)not a valid learner name.*source 'b'"),
        ({"estimator": Ridge()}, "needs a classifier"),
        ({"estimator": KNeighborsClassifier()}, "does not support sample_weight"),
        ({"fusion": "mean"}, "'fusion' parameter"),
    ],
)
def test_failed_fit_reports_cause_and_preserves_state(parameters, message):
    X, y = make_dataset()
    model = make_classifier(SOURCES).fit(X, y)
    expected = model.predict_proba(X)
    with pytest.raises((ValueError, TypeError), match=message):
        model.set_params(**parameters).fit(X, y + 5, sample_weight=1)
    assert_array_equal(model.predict_proba(X), expected)
    assert model.classes_.tolist() == [0, 1]


def test_invalid_source_dict_raises():
    X, y = make_dataset()
    model = make_regressor().fit(split_sources(X), y)
    for data, message in [
        (X, "fitted on a dict"),
        ({"c": X}, "has the source 'c'"),
        ({}, "no source"),
        ({"a": X[:5, :2], "b": X[:6, :2]}, "differ in their number of rows"),
        ({"a": X}, "(?s)expecting 2 features.*source 'a'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model.predict(data)
    for data, message in [
        ({"a": X, "b": X * np.nan}, "No training row has the source 'b'"),
        ({"a": X, "b": None}, "No training row has the source 'b'"),
        ({"a": X[:5]}, "inconsistent numbers of samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(data, y)


def test_source_without_held_out_rows_gets_zero_weight():
    table = np.random.default_rng(0).normal(size=(200, 2))
    table[20:, 1] = np.nan
    model = FusionRegressor({"good": [0], "noise": [1]}, "ridge", n_estimators=30, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # One group is never out of bag.
        model.fit(table, table[:, 0], groups=np.arange(200) // 20)
    assert model.weights_ == pytest.approx({"good": 1, "noise": 0}, abs=0.02)
