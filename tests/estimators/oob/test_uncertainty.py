from unittest import mock

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import bagwood
from bagwood import (
    BaggingClassifier,
    BaggingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from bagwood.estimators.oob import data_checksum
from bagwood.estimators.oob.conformal import IntervalCalibration
from bagwood.inspection import oob_curve
from reference import make_noisy_dataset


def make_heteroscedastic_data(n_rows, seed=0):
    """Return (X, y), where the noise in `y` increases with the first feature."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 3))
    return X, 4 * X[:, 1] + 2 * X[:, 0] * rng.normal(size=n_rows)


def bin_into_three_classes(y):
    return np.array(["a", "b", "c"])[np.digitize(y, [1, 3])]


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_forest_predict_members_matches_estimators(forest, n_outputs):
    is_classification = hasattr(forest(), "predict_proba")
    X, y = make_noisy_dataset(
        1, "gini" if is_classification else "squared_error", n_outputs=n_outputs
    )
    model = forest(n_estimators=4, min_samples_leaf=2).fit(X, y + 10 * is_classification)
    expected = np.stack([tree.predict(X) for tree in model], axis=1) + 10 * is_classification
    np.testing.assert_array_equal(model.predict_members(X), expected)
    if is_classification:
        probabilities = np.mean(model.predict_members(X, "predict_proba"), axis=-2)
        np.testing.assert_allclose(probabilities, model.predict_proba(X))


@pytest.mark.parametrize(
    "model",
    [
        BaggingClassifier(),
        BaggingClassifier("softmax", max_features=2),
        BaggingClassifier("ridge"),
        BaggingClassifier(LinearDiscriminantAnalysis()),
        BaggingRegressor("linear"),
        BaggingRegressor(max_features=2),
        bagwood.IsolationForest(n_estimators=10, max_features=2),
    ],
)
def test_other_ensembles_predict_members_matches_estimators(model):
    (X, y), is_classification = make_heteroscedastic_data(100), hasattr(model, "predict_proba")
    y = np.r_[["0 rare"], bin_into_three_classes(y)[1:]] if is_classification else y
    model = clone(model).set_params(random_state=0).fit(X, y)
    pairs = zip(model, model.estimators_features_, strict=True)
    expected = np.column_stack([member.predict(X[:, columns]) for member, columns in pairs])
    if is_classification:
        assert model.predict_members(X).tolist() == model.classes_[expected.astype(int)].tolist()
        probabilities = model.predict_members(X, "predict_proba")
        np.testing.assert_allclose(probabilities.mean(axis=1), model.predict_proba(X))
    else:
        np.testing.assert_allclose(model.predict_members(X), expected)


def test_fusion_predict_members_returns_source_predictions():
    X, y = make_heteroscedastic_data(100)
    X[0, 0], sources = np.nan, {"first": [0], "rest": [1, 2]}
    model = bagwood.FusionRegressor(sources, n_estimators=30).fit(X, y)
    actual = model.predict_members(X)
    assert np.isnan(actual).sum() == np.isnan(actual[0, 0]) == 1
    assert actual[:, 1].tolist() == model.estimators_["rest"].predict(X[:, 1:]).tolist()
    model = bagwood.FusionClassifier(sources, n_estimators=30).fit(X, bin_into_three_classes(y))
    assert model.predict_members(X)[0].tolist() == [
        None,
        *model.estimators_["rest"].predict(X[:1, 1:]),
    ]


@pytest.mark.parametrize(
    ("model", "adapts"),
    [
        (RandomForestRegressor(), True),
        (bagwood.ExtraTreesRegressor(), True),
        (BaggingRegressor("knn", 100), True),
        (BaggingRegressor("linear", 100), False),
        (bagwood.FusionRegressor(), False),
    ],
)
def test_intervals_reach_coverage_and_adapt_to_noise(model, adapts):
    model, (X, y) = (
        clone(model)
        .set_params(oob_score=True, random_state=0)
        .fit(*make_heteroscedastic_data(3000)),
        make_heteroscedastic_data(5000, 1),
    )
    for coverage in 0.5, 0.9:
        low, high = model.predict_interval(X, coverage).T
        assert np.mean((low <= y) & (y <= high)) == pytest.approx(coverage, abs=0.025)
    np.testing.assert_allclose((low + high) / 2, model.predict(X), atol=1e-12)
    assert not adapts or (high - low)[X[:, 0] < 0.2].mean() < (high - low)[X[:, 0] > 0.8].mean() / 2


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(),
        bagwood.ExtraTreesClassifier(),
        BaggingClassifier("softmax", 40),
        bagwood.FusionClassifier(),
    ],
)
def test_sets_reach_coverage_and_contain_predicted_class(model):
    (X, y), (X_new, y_true) = make_heteroscedastic_data(3000), make_heteroscedastic_data(5000, 1)
    model = (
        clone(model).set_params(oob_score=True, random_state=0).fit(X, bin_into_three_classes(y))
    )
    sets, predicted_mask = model.predict_set(X_new), model.classes_ == model.predict(X_new)[:, None]
    assert sets[model.classes_ == bin_into_three_classes(y_true)[:, None]].mean() == pytest.approx(
        0.9, abs=0.025
    )
    assert sets[predicted_mask].all()
    assert model.predict_set(X_new, coverage=0.3).tolist() == predicted_mask.tolist()


def test_classes_tied_at_zero_votes_do_not_all_enter_set():
    (X, y), (X_new, y_true) = make_heteroscedastic_data(3000), make_heteroscedastic_data(3000, 1)
    labels, y_true = (np.digitize(targets, [0, 1, 2, 3, 4]) for targets in (y, y_true))
    model = BaggingClassifier("ridge", 30, oob_score=True, random_state=0).fit(X, labels)
    sets = model.predict_set(X_new)
    assert 0.89 < sets[np.arange(3000), y_true].mean() < 0.94
    assert sets.sum(axis=1).mean() < 4.5


def test_outputs_are_calibrated_independently():
    (X, y), (X_new, y_true) = make_heteroscedastic_data(2000), make_heteroscedastic_data(3000, 1)
    model = RandomForestRegressor(oob_score=True, random_state=0).fit(X, np.c_[y, 100 * X[:, 2]])
    low, high = model.predict_interval(X_new).transpose(2, 0, 1)
    Y_true = np.c_[y_true, 100 * X_new[:, 2]]
    assert ((low <= Y_true) & (Y_true <= high)).mean(axis=0) == pytest.approx([0.9, 0.9], abs=0.06)
    model = RandomForestClassifier(oob_score=True, random_state=0).fit(
        X, np.c_[y > 2, X[:, 2] > 0.5]
    )
    hard, easy = model.predict_set(X_new)
    assert hard.sum() > easy.sum() == len(X_new)


@pytest.mark.parametrize(("offset", "unit"), [(1e8, 1), (0, 1e-200), (0, 1e200)])
def test_intervals_are_invariant_to_target_scale(offset, unit):
    X, y = make_heteroscedastic_data(200)
    model = RandomForestRegressor("auto", max_depth=2, oob_score=True, random_state=0)
    expected, member_count = model.fit(X, y).predict_interval(X), len(model)
    actual = model.fit(X, offset + y * unit).predict_interval(X)
    np.testing.assert_allclose((actual - offset) / unit, expected, atol=1e-5)
    assert len(model) == member_count


def test_interval_is_infinite_if_rows_are_too_few_for_coverage(regressor):
    X, y = make_heteroscedastic_data(30)
    model = regressor(oob_score=True).fit(X, y)
    assert np.isfinite(model.predict_interval(X, 0.95)).all()
    assert model.predict_interval(X[:1], 0.99).tolist() == [[-np.inf, np.inf]]
    assert model.fit(X, np.full(30, 2.0)).predict_interval(X[:1]).tolist() == [[2, 2]]


def test_calibration_is_invalidated_when_members_change():
    X, y = make_heteroscedastic_data(50)
    model = RandomForestRegressor(30, oob_score=True, random_state=0).fit(X, y)
    with pytest.raises(ValueError, match="coverage must lie between 0 and 1"):
        model.predict_interval(X, 90)
    merged, truncated = bagwood.merge([model, model]), clone(model).fit(X, y)
    truncated.estimators_ = truncated.estimators_[:3]
    for stale in merged, truncated, model.set_params(oob_score=False).fit(X, y):
        with pytest.raises(ValueError, match="oob_score=True"):
            stale.predict_interval(X)
    model = RandomForestClassifier(30, oob_score=True, random_state=0).fit(X, y > 2)
    with pytest.raises(ValueError, match="voting has changed"):
        model.set_params(voting="hard").predict_set(X)


def test_auto_matches_fixed_size_forest_for_any_n_jobs(forest):
    X, y = make_heteroscedastic_data(300)
    y = bin_into_three_classes(y) if hasattr(forest(), "predict_proba") else y
    one, three = (forest(n_estimators="auto", n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 3))
    assert (one.n_estimators, 100 < one.n_estimators_ < 500) == ("auto", True)
    expected = forest(n_estimators=one.n_estimators_).fit(X, y).predict_members(X + 0.01)
    for model in (
        one,
        three,
        forest(warm_start=True).fit(X, y).set_params(n_estimators="auto").fit(X, y),
    ):
        np.testing.assert_array_equal(model.predict_members(X + 0.01), expected)


def test_auto_stops_when_seed_variance_is_small():
    (X, y), (X_new, y_true) = make_heteroscedastic_data(1000), make_heteroscedastic_data(3000, 1)
    one, other = (
        RandomForestRegressor("auto", random_state=k).fit(X, y).predict(X_new) for k in (0, 1)
    )
    assert 0.003 < np.mean((one - other) ** 2) / 2 / np.mean((one - y_true) ** 2) < 0.006


def test_auto_uses_few_stable_members_and_requires_oob_rows():
    X, y = make_heteroscedastic_data(300)
    stable, unstable = (
        BaggingRegressor(name, "auto", random_state=0) for name in ("linear", "cart")
    )
    assert len(stable.fit(X, y)) == 50 < len(unstable.set_params(oob_score=True).fit(X, y))
    fixed = clone(unstable).set_params(n_estimators=len(unstable)).fit(X, y)
    np.testing.assert_allclose(unstable.predict_interval(X), fixed.predict_interval(X))
    assert len(stable.fit(X, 0 * y)) == 50
    for change in {"bootstrap": False}, {"sampling": "disjoint"}:
        with pytest.raises(ValueError, match="n_estimators='auto'"):
            clone(stable).set_params(**change).fit(X, y)


@pytest.mark.parametrize("n_estimators", [30, "auto"])
@pytest.mark.parametrize("kind", [bagwood.ExtraTreesRegressor, RandomForestRegressor])
def test_fit_computes_checksum_and_calibration_once(kind, n_estimators):
    with (
        mock.patch.object(
            data_checksum, "compute_matrix_checksum", wraps=data_checksum.compute_matrix_checksum
        ) as checksum,
        mock.patch.object(IntervalCalibration, "learn", wraps=IntervalCalibration.learn) as learn,
    ):
        kind(n_estimators, oob_score=True, random_state=0).fit(*make_heteroscedastic_data(100))
    assert (checksum.call_count, learn.call_count) == (1, 1)


def test_large_input_checksum_is_invariant_to_layout():
    X = np.random.default_rng(0).random((50_000, 100), dtype=np.float32)
    model = RandomForestRegressor(2, max_depth=1, max_features=1, n_jobs=2).fit(X, X[:, 0])
    assert oob_curve(model, np.asfortranarray(X), X[:, 0]).n_rows[-1] > 0


def test_metric_that_mutates_arguments_does_not_change_oob_predictions():
    def overwrite_arguments(y_true, predicted):
        y_true[:] = predicted[:] = 0
        return 0.0

    X, y = make_heteroscedastic_data(100)
    baseline, other = (
        RandomForestRegressor(40, oob_score=metric, random_state=0).fit(X, y)
        for metric in (True, overwrite_arguments)
    )
    np.testing.assert_array_equal(baseline.oob_prediction_, other.oob_prediction_)
