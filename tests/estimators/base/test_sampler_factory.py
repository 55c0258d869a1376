"""Tests of the row sampling strategies of forests and bagging."""

import functools
import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV, GroupKFold

import bagwood

rng = np.random.default_rng(0)
X, y = rng.normal(size=(200, 3)), np.repeat([0, 1, 2], [150, 40, 10])
GROUPS = np.arange(200) // 5


@pytest.fixture(params=["RandomForestClassifier", "BaggingClassifier"])
def ensemble(request):
    return functools.partial(getattr(bagwood, request.param), n_estimators=20, random_state=0)


def get_sample_counts(model):
    return np.array([np.bincount(rows, minlength=200) for rows in model.estimators_samples_])


@pytest.mark.parametrize("bootstrap", [True, False])
@pytest.mark.parametrize(
    ("sampling", "max_samples", "sizes"),
    [
        ("stratified", 0.5, [75, 20, 5]),
        ("stratified", 7, [5, 1, 1]),
        ("balanced", None, [10, 10, 10]),
        ("balanced", 24, [8, 8, 8]),
    ],
)
def test_class_sampling_gives_expected_class_counts(
    ensemble, sampling, max_samples, sizes, bootstrap
):
    model = ensemble(sampling=sampling, max_samples=max_samples, bootstrap=bootstrap).fit(X, y)
    counts = get_sample_counts(model)
    assert_array_equal(counts @ np.eye(3)[y], [sizes] * 20)
    assert (counts.max() > 1) == bootstrap or max_samples == 7
    assert len(np.unique(counts, axis=0)) == 20
    for tree, tree_counts in zip(model, counts, strict=True):
        assert_allclose(tree.tree_.value[0, 0], tree_counts @ np.eye(3)[y] / tree_counts.sum())


def test_sampling_without_replacement_leaves_oob_rows(ensemble):
    model = ensemble(sampling="uniform", bootstrap=False, max_samples=0.3, oob_score=True).fit(X, y)
    counts = get_sample_counts(model)
    assert (counts.max(), set(counts.sum(axis=1))) == (1, {60})
    probabilities = np.array([np.eye(3)[tree.predict(X).astype(int)] for tree in model])
    oob_mask = (counts == 0)[..., None]
    assert_allclose(
        model.oob_decision_function_, (probabilities * oob_mask).sum(axis=0) / oob_mask.sum(axis=0)
    )


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_disjoint_partitions_contain_each_row_once(ensemble, groups):
    counts = get_sample_counts(
        ensemble(n_estimators=2, sampling="disjoint").fit(X, y, groups=groups)
    )
    assert_array_equal(counts.sum(axis=0), 1)
    assert_array_equal(counts @ np.eye(3)[y], [[75, 20, 5]] * 2)


def test_disjoint_sampling_reshuffles_when_rows_are_exhausted(ensemble):
    counts = get_sample_counts(
        ensemble(n_estimators=8, sampling="disjoint", max_samples=50).fit(X, y)
    )
    assert_array_equal(counts.reshape(2, 4, 200).sum(axis=1), 1)
    assert len(np.unique(counts, axis=0)) == 8


@pytest.mark.parametrize("sampling", [None, "stratified", "balanced"])
def test_group_sampling_keeps_groups_intact(ensemble, sampling):
    counts = get_sample_counts(ensemble(sampling=sampling).fit(X, y, groups=GROUPS.astype(str)))
    assert_array_equal(np.ptp(counts.reshape(20, 40, 5), axis=2), 0)
    assert set(counts.sum(axis=1)) == {30 if sampling == "balanced" else 200}


@pytest.mark.parametrize(
    "model",
    [
        bagwood.RandomForestClassifier(),
        bagwood.ExtraTreesClassifier(),
        bagwood.BaggingClassifier(n_estimators=50),
        bagwood.BaggingClassifier("knn", 50),
    ],
)
def test_grouped_oob_accuracy_is_chance_level_for_repeated_subjects(model):
    rng, subjects = np.random.default_rng(1), np.arange(400).repeat(5)
    X, y = rng.normal(size=(400, 4))[subjects], rng.integers(2, size=400)[subjects]
    model.set_params(oob_score=True, random_state=0)
    assert model.fit(X, y).oob_score_ > 0.9
    assert model.fit(X, y, groups=subjects).oob_score_ == pytest.approx(0.5, abs=0.06)
    weights = rng.choice([0.01, 1], size=2000)
    assert model.fit(X, y, weights, subjects).oob_score_ == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("sampling", "groups"), [("stratified", None), (None, GROUPS), ("disjoint", None)]
)
def test_rows_are_sampled_in_proportion_to_weight(ensemble, sampling, groups):
    weights = np.arange(200) % 4
    model = (
        ensemble(n_estimators=100, max_depth=1)
        if "Forest" in str(ensemble)
        else ensemble(n_estimators=100)
    )
    model.set_params(sampling=sampling, max_samples=30).fit(X, y, weights, groups)
    counts_by_weight = np.bincount(
        weights, get_sample_counts(pickle.loads(pickle.dumps(model))).sum(axis=0)
    )
    assert counts_by_weight[0] == 0
    assert_allclose(counts_by_weight / counts_by_weight.sum(), np.arange(4) / 6, atol=0.03)


@pytest.mark.parametrize("sampling", [None, "stratified", "balanced", "disjoint"])
@pytest.mark.parametrize("groups", [None, GROUPS])
def test_sampling_is_invariant_to_zero_weight_rows_and_n_jobs(ensemble, sampling, groups):
    active_rows = (np.arange(200) % 7 > 0) & (GROUPS != 3)
    weighted = ensemble(sampling=sampling, n_jobs=1).fit(X, y, active_rows, groups)
    subset_model = ensemble(sampling=sampling, n_jobs=3).fit(
        X[active_rows], y[active_rows], groups=None if groups is None else groups[active_rows]
    )
    assert_array_equal(weighted.predict_proba(X), subset_model.predict_proba(X))


def test_groups_reach_model_only_if_requested_by_routing(ensemble):
    with sklearn.config_context(enable_metadata_routing=True):
        for model, is_grouped in (
            (ensemble(), False),
            (ensemble().set_fit_request(groups=True), True),
        ):
            search = GridSearchCV(model, {"n_estimators": [2]}, cv=GroupKFold(2))
            counts = get_sample_counts(search.fit(X, y % 2, groups=GROUPS).best_estimator_)
            assert (np.ptp(counts.reshape(2, 40, 5), axis=2).max() == 0) == is_grouped


@pytest.mark.parametrize(
    ("parameters", "groups", "message"),
    [
        ({}, GROUPS[1:], "one value for each of the 200 rows"),
        ({}, np.where(GROUPS == 1, np.nan, GROUPS), "missing value .first at row 5"),
        ({"sampling": "disjoint", "n_estimators": 41}, GROUPS, "40 rows or groups into 41"),
        ({"sampling": "balanced", "bootstrap": False, "max_samples": 60}, None, "smallest has 10"),
        ({"sampling": "uniform", "bootstrap": False, "max_samples": 201}, None, "without replac"),
        ({"sampling": "uniform", "bootstrap": False, "oob_score": True}, None, "Out of bag"),
    ],
)
def test_infeasible_sampling_raises(ensemble, parameters, groups, message):
    with pytest.raises(ValueError, match=message):
        ensemble(**parameters).fit(X, y, groups=groups)


def test_balanced_sampling_raises_for_regression():
    with pytest.raises(ValueError, match="needs one output of classes"):
        bagwood.RandomForestRegressor(sampling="balanced").fit(X, y)
