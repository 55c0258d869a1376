"""Tests of precision, reproducibility, weights and out-of-bag leakage on edge-case inputs."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from bagwood import DecisionTreeRegressor
from reference import make_noisy_dataset

ROW_IDS = np.arange(40)
X, y, X_QUERY = ROW_IDS[:, None] * 1.0, (ROW_IDS >= 20) * 1, [[5], [35]]


def predict_values(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def make_without_bootstrap(make):
    return make(bootstrap=False) if hasattr(make(), "bootstrap") else make()


def get_oob_predictions(model):
    return (
        getattr(model, "oob_prediction_", None)
        if hasattr(model, "oob_prediction_")
        else model.oob_decision_function_
    )


def make_mixed_frame(n_rows):
    X, y = make_noisy_dataset(1, "gini", n_rows)
    ids = np.random.default_rng(0).integers(n_rows // 3, size=n_rows)
    return pd.DataFrame(X).add_prefix("x").assign(
        kind=(y + ids % 3).astype(str), id=ids.astype(str)
    ), y


@pytest.mark.parametrize(
    "X",
    [
        X + 1.7e9,
        X * 1e-9,
        X * 1e39,
        X * 5e-324,
        (X - 20) * 8e306,
        1 + X * 2.0**-52,
        ROW_IDS[:, None] + 2**62,
    ],
)
def test_every_distinct_value_is_separable(learner, X):
    assert make_without_bootstrap(learner).fit(X, ROW_IDS % 2).score(X, ROW_IDS % 2) == 1


@pytest.mark.parametrize(("offset", "unit"), [(1e8, 1), (0, 1e-9), (0, 1e-300), (-1e289, 1e288)])
def test_predictions_are_invariant_to_target_scale(any_regressor, offset, unit):
    model = make_without_bootstrap(any_regressor).fit(X, y * unit + offset)
    np.testing.assert_allclose((model.predict(X_QUERY) - offset) / unit, [0, 1], atol=1e-12)
    assert model.feature_importances_.tolist() == [1]


@pytest.mark.parametrize(("offset", "unit"), [(1e8, 1), (0, 1e-300), (-1e289, 1e288)])
@pytest.mark.parametrize("criterion", ["squared_error", "absolute_error"])
def test_best_first_splits_are_invariant_to_target_scale(regressor, criterion, offset, unit):
    steps = np.array([0, 1, 9, 13])[ROW_IDS // 10]
    model = regressor(criterion=criterion, max_leaf_nodes=3, bootstrap=False)
    expected = model.fit(X, steps).apply(X)
    assert np.mean(model.fit(X, steps * unit + offset).apply(X) == expected) > 0.9


@pytest.mark.parametrize(("offset", "unit"), [(1e8, 1), (0, 1e-9), (0, 1e-300), (-1e289, 1e288)])
def test_oob_score_is_invariant_to_target_scale(regressor, offset, unit):
    baseline, scaled = (regressor(oob_score=True).fit(X, t) for t in (y, y * unit + offset))
    assert scaled.oob_score_ == pytest.approx(baseline.oob_score_)


def test_leaves_are_invariant_to_feature_scale(learner):
    X, y = make_noisy_dataset(1, "gini", 400)
    other = X * 2.0 ** np.array([-40, 0, 3, 90])
    baseline = learner().fit(X[:300], y[:300]).apply(X)
    np.testing.assert_array_equal(learner().fit(other[:300], y[:300]).apply(other), baseline)


def test_leaves_are_invariant_to_dtype(learner):
    values = np.random.default_rng(0).integers(100, size=(300, 3))
    model = learner().fit(values[:200], values[:200, 0] % 3)
    for dtype in (np.uint8, np.int16, np.float16, np.float32, np.float64, ">f8", object):
        other = values.astype(dtype)
        np.testing.assert_array_equal(model.apply(other), model.apply(values))
        refit = learner().fit(other[:200], values[:200, 0] % 3)
        np.testing.assert_array_equal(refit.apply(values), model.apply(values))


def test_midpoint_value_goes_left_at_any_scale():
    for unit in (1, 0.1, 0.7, 1e-5):
        rows = np.arange(0, 200, 2)[:, None]
        tree = DecisionTreeRegressor().fit(rows * unit, rows[:, 0])
        np.testing.assert_array_equal(tree.predict((rows + 1) * unit), rows[:, 0])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_constant_columns_do_not_count_toward_max_features(learner, form):
    wide = form(np.c_[y, np.random.default_rng(0).normal(size=40), np.zeros((40, 30))])
    for seed in range(5):
        model = make_without_bootstrap(learner).set_params(
            max_features=2, max_depth=1, random_state=seed
        )
        assert model.fit(wide, y).feature_importances_[0] == 1


def test_nullable_columns_and_labels_are_accepted(learner):
    frame = pd.DataFrame({"a": pd.array([1, None] * 20, dtype="Int64")})
    labels = pd.Series(ROW_IDS % 2, dtype="Int64")
    assert learner().fit(frame, labels).score(frame, labels) == 1


def test_predictions_are_invariant_to_datetime_unit(learner):
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=40).as_unit("s"), "x": 0.5})
    assert (
        make_without_bootstrap(learner)
        .fit(frame, y)
        .score(frame.astype({"t": "datetime64[ns]"}), y)
        == 1
    )


def test_read_only_input_and_int64_indices_give_same_predictions(learner, tmp_path):
    X_missing = np.where(ROW_IDS[:, None] == 3, np.nan, X).astype(np.float32)
    np.save(tmp_path / "X.npy", X_missing)
    int64_indexed = scipy.sparse.csr_array(X_missing)
    int64_indexed.indices, int64_indexed.indptr = (
        int64_indexed.indices.astype(np.int64),
        int64_indexed.indptr.astype(np.int64),
    )
    for array in (int64_indexed.data, int64_indexed.indices, int64_indexed.indptr):
        array.flags.writeable = False
    expected = predict_values(learner().fit(X_missing, y), X_missing)
    for table in (np.load(tmp_path / "X.npy", mmap_mode="r"), int64_indexed):
        np.testing.assert_array_equal(predict_values(learner().fit(table, y), table), expected)


def test_unsorted_and_duplicate_sparse_entries_are_summed_in_copy(learner):
    halves = np.c_[X / 2, 0 * X, X / 2].ravel()
    non_canonical = scipy.sparse.csr_matrix((halves, np.tile([1, 0, 1], 40), np.arange(41) * 3))
    expected = predict_values(learner().fit(np.c_[0 * X, X], y), np.c_[0 * X, X])
    np.testing.assert_array_equal(
        predict_values(learner().fit(non_canonical, y), non_canonical), expected
    )
    assert non_canonical.indices.tolist() == [1, 0, 1] * 40


def test_same_seed_gives_same_forest_for_any_n_jobs(forest):
    frame, y = make_mixed_frame(3000)
    models = [forest(n_jobs=n_jobs, oob_score=True).fit(frame, y) for n_jobs in (1, 2, 5)]
    for model in models[1:]:
        np.testing.assert_array_equal(
            predict_values(model, frame), predict_values(models[0], frame)
        )
        np.testing.assert_array_equal(get_oob_predictions(model), get_oob_predictions(models[0]))
        np.testing.assert_array_equal(model.feature_importances_, models[0].feature_importances_)
    assert (forest(random_state=1).fit(frame, y).apply(frame) != models[0].apply(frame)).any()


def test_oob_prediction_is_independent_of_row_target(forest):
    frame, y = make_mixed_frame(300)
    before = get_oob_predictions(forest(oob_score=True).fit(frame, y))
    for row in (0, 150, 299):
        changed = y.copy()
        changed[row] = (y[row] + 1) % 3
        after = get_oob_predictions(forest(oob_score=True).fit(frame, changed))
        np.testing.assert_array_equal(after[row], before[row])
        assert (after != before).any()


def test_rows_never_oob_are_nan_and_not_scored(regressor):
    with pytest.warns(UserWarning, match="Every member sampled"):
        model = regressor(n_estimators=3, oob_score=True).fit(X, 100.0 + ROW_IDS)
    assert 0 < np.isnan(model.oob_prediction_).sum() < 20
    assert model.oob_score_ > 0.9
    with pytest.warns(UserWarning, match="1 of the 1 rows"):
        assert np.isnan(regressor(oob_score=True).fit([[0]], [1]).oob_score_)


@pytest.mark.parametrize("rule", ["balanced", "balanced_subsample"])
def test_balanced_weights_leave_minority_rows_oob(classifier, rule):
    X = np.r_[0:196, 296:300][:, None]
    model = classifier(class_weight=rule, oob_score=True).fit(X, X[:, 0] > 200)
    assert (model.oob_decision_function_[-4:, 1] > 0.5).all()


@pytest.mark.parametrize(
    ("parameters", "sample_weight", "share"),
    [
        ({"class_weight": "balanced_subsample", "bootstrap": True}, None, 0.5),
        ({"class_weight": "balanced_subsample", "bootstrap": False}, 1.0 + ROW_IDS, 0.5),
        ({"class_weight": {0: 1, 1: 6}, "bootstrap": False}, None, 2 / 3),
        ({"class_weight": {0: 1, 1: 0}, "bootstrap": True}, None, 0),
        (
            {"class_weight": {0: 1e300, 1: 2e300}, "bootstrap": False},
            1e300 + 2e300 * (ROW_IDS < 10),
            2 / 3,
        ),
    ],
)
def test_weights_determine_leaf_probabilities(classifier, parameters, sample_weight, share):
    model = classifier(**parameters).fit(np.zeros((40, 1)), (ROW_IDS < 10) * 1, sample_weight)
    np.testing.assert_allclose(model.predict_proba([[0]]), [[1 - share, share]])


@pytest.mark.parametrize("bootstrap", [False, True])
def test_zero_weight_rows_are_excluded(forest, bootstrap):
    frame, y = make_mixed_frame(300)
    weights = np.arange(300) % 3 * 1.5
    active_rows = weights > 0
    model = forest(bootstrap=bootstrap, min_samples_leaf=0.01, oob_score=bootstrap)
    with_zeros = (
        predict_values(model.fit(frame, y, weights), frame),
        getattr(model, "oob_score_", 0),
    )
    model.fit(frame[active_rows], y[active_rows], weights[active_rows])
    np.testing.assert_array_equal(with_zeros[0], predict_values(model, frame))
    assert with_zeros[1] == getattr(model, "oob_score_", 0)


@pytest.mark.parametrize(("weight", "n_draws"), [(1 / 40, 20), (3, 60)])
def test_fractional_max_samples_scales_with_row_count_or_total_weight(forest, weight, n_draws):
    by_fraction = forest(bootstrap=True, max_samples=0.5).fit(X, ROW_IDS % 3, np.full(40, weight))
    by_count = forest(bootstrap=True, max_samples=n_draws).fit(X, ROW_IDS % 3)
    np.testing.assert_array_equal(predict_values(by_fraction, X), predict_values(by_count, X))


def test_categories_match_by_value_and_unseen_ones_are_missing(any_regressor):
    def make_frame(*args):
        return pd.DataFrame({"c": pd.Categorical(*args)})

    model = any_regressor().fit(make_frame(list("abcd") * 10), 10.0 * (ROW_IDS % 2))
    assert model.predict(make_frame(["d", "a"], ["d", "a"])).tolist() == [10, 0]
    model = make_without_bootstrap(any_regressor).fit(
        make_frame(["a"] * 10 + ["b"] * 30), 10.0 * (ROW_IDS >= 10)
    )
    assert model.predict(make_frame(["z", None, "a"])).tolist() == [10, 10, 0]


@pytest.mark.parametrize("target", [ROW_IDS >= 10, ROW_IDS < 30])
def test_value_missing_only_at_predict_follows_larger_child(any_regressor, target):
    model = make_without_bootstrap(any_regressor).fit(target[:, None] ^ target[0], 10.0 * target)
    assert model.predict([[np.nan]]).tolist() == [10]


def test_missingness_is_usable_as_signal(learner):
    X_missing = np.where(ROW_IDS[:, None] % 2, np.nan, X)
    assert learner().fit(X_missing, ROW_IDS % 2).score(X_missing, ROW_IDS % 2) > 0.95


def test_pickle_excludes_training_data(forest):
    X = np.random.default_rng(0).normal(size=(20_000, 5))
    model = forest(n_estimators=2, max_depth=2).fit(X, X[:, 0] > 0)
    assert len(pickle.dumps(model)) < 4000
    model.set_params(bootstrap=False).fit(X, X[:, 0] > 0, np.abs(X[:, 1]))
    assert len(pickle.dumps(model)) < 4000


def test_pickle_size_does_not_scale_with_class_count(any_classifier):
    X = np.random.default_rng(0).normal(size=(400, 3))
    model = any_classifier().fit(X, np.arange(400) % 50)
    n_nodes = sum(2 * len(set(leaves)) - 1 for leaves in model.apply(X).reshape(400, -1).T)
    assert len(pickle.dumps(model)) < 30 * n_nodes


def test_single_tree_excludes_zero_weight_rows(tree):
    frame, y = make_mixed_frame(300)
    weights = np.arange(300) % 3 * 1.5
    with_zeros, active_rows = predict_values(tree().fit(frame, y, weights), frame), weights > 0
    np.testing.assert_array_equal(
        with_zeros,
        predict_values(tree().fit(frame[active_rows], y[active_rows], weights[active_rows]), frame),
    )
