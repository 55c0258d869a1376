"""Tests of the public behavior of ID3Classifier and C45Classifier."""

import inspect
import os
import pickle
import signal
import textwrap
import threading
import time

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.tree
from sklearn.exceptions import NotFittedError

from bagwood import C45Classifier, ID3Classifier

WEATHER = pd.DataFrame(
    [
        ("sunny", "hot", "high", False, 85, 85, "no"),
        ("sunny", "hot", "high", True, 80, 90, "no"),
        ("overcast", "hot", "high", False, 83, 78, "yes"),
        ("rain", "mild", "high", False, 70, 96, "yes"),
        ("rain", "cool", "normal", False, 68, 80, "yes"),
        ("rain", "cool", "normal", True, 65, 70, "no"),
        ("overcast", "cool", "normal", True, 64, 65, "yes"),
        ("sunny", "mild", "high", False, 72, 95, "no"),
        ("sunny", "cool", "normal", False, 69, 70, "yes"),
        ("rain", "mild", "normal", False, 75, 80, "yes"),
        ("sunny", "mild", "normal", True, 75, 70, "yes"),
        ("overcast", "mild", "high", True, 72, 90, "yes"),
        ("overcast", "hot", "normal", False, 81, 75, "yes"),
        ("rain", "mild", "high", True, 71, 80, "no"),
    ],
    columns=["outlook", "temperature", "humidity", "windy", "degrees", "percent", "play"],
)
NOMINAL, PLAY = WEATHER.iloc[:, :4], WEATHER["play"]
NUMERIC = NOMINAL.assign(temperature=WEATHER["degrees"], humidity=WEATHER["percent"])

ROW_IDS = np.arange(40)
X, y = ROW_IDS[:, None] * 1.0, (ROW_IDS >= 20) * 1


@pytest.fixture(params=[ID3Classifier, C45Classifier])
def tree(request):
    return request.param


def make_mixed_frame(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)).round(1), columns=["a", "b", "c"])
    frame["few"], frame["many"] = (rng.integers(k, size=n_rows).astype(str) for k in (3, 90))
    labels = (frame.a > 0) * 1 + (frame.few == "1") + (frame.b + rng.normal(size=n_rows) > 1)
    return frame.mask(rng.random(frame.shape) < 0.2), labels.to_numpy()


def test_weather_data_gives_textbook_gains(tree):
    model = tree().fit(NOMINAL, PLAY)
    np.testing.assert_allclose(model.gains_, [0.247, 0.029, 0.152, 0.048], atol=5e-4)
    np.testing.assert_allclose(model.gain_ratios_, [0.156, 0.019, 0.152, 0.049], atol=5e-4)
    assert (model.get_depth(), model.get_n_leaves()) == (2, 5)
    # Each of the two splits below the root removes 0.971 bits from 5 of the 14 days.
    expected = np.array([0.247, 0, 0.971 * 5 / 14, 0.971 * 5 / 14]) / 0.940
    np.testing.assert_allclose(model.feature_importances_, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("tree", "days", "first", "second"),
    [
        (ID3Classifier, NOMINAL, "= high: no (100%, n=3)", "= normal: yes (100%, n=2)"),
        (C45Classifier, NOMINAL, "= high: no (100%, n=3)", "= normal: yes (100%, n=2)"),
        (ID3Classifier, NUMERIC, "<= 77.5: yes (100%, n=2)", "> 77.5: no (100%, n=3)"),
        (C45Classifier, NUMERIC, "<= 75: yes (100%, n=2)", "> 75: no (100%, n=3)"),
    ],
)
def test_weather_data_gives_textbook_tree(tree, days, first, second):
    expected = f"""\
        outlook = overcast: yes (100%, n=4)
        outlook = rain
        |   windy = False: yes (100%, n=3)
        |   windy = True: no (100%, n=2)
        outlook = sunny
        |   humidity {first}
        |   humidity {second}"""
    assert tree().fit(days, PLAY).rules() == textwrap.dedent(expected)


def test_missing_outlook_matches_quinlan_example():
    days = NUMERIC.assign(outlook=NUMERIC["outlook"].mask(NUMERIC.index == 11))
    model = C45Classifier(prune=False).fit(days, PLAY)
    assert (model.gains_[0], model.gain_ratios_[0]) == pytest.approx((0.199, 0.110), abs=5e-4)
    assert "humidity > 75: no (89%, n=3.38)" in model.rules()
    sunny = days[:1].assign(humidity=np.nan)
    np.testing.assert_allclose(model.predict_proba(sunny), [[0.557, 0.443]], atol=5e-4)


def test_c45_prunes_noise_and_id3_overfits():
    rng = np.random.default_rng(0)
    noisy = rng.integers(4, size=(400, 8)).astype(str)
    labels = (noisy[:, 0] < "2") ^ (rng.random(400) < 0.1)
    assert C45Classifier().fit(noisy, labels).get_n_leaves() == 4
    assert C45Classifier(prune=False).fit(noisy, labels).get_n_leaves() > 20
    assert ID3Classifier().fit(noisy, labels).score(noisy, labels) > 0.99


@pytest.mark.parametrize(
    "setting",
    [{"confidence": 0.01}, {"min_cases": 20}, {"subtree_raising": False}, {"max_depth": 2}],
)
def test_each_c45_parameter_changes_tree(setting):
    rng = np.random.default_rng(0)
    values = rng.integers(3, size=(1000, 8))
    labels = values.sum(axis=1) + rng.normal(size=1000) > 8
    models = C45Classifier(**setting), C45Classifier()
    assert len({model.fit(values, labels).rules() for model in models}) == 2


def test_id3_respects_min_weight_fraction_leaf():
    model = ID3Classifier(min_weight_fraction_leaf=0.1).fit(X, ROW_IDS % 2)
    assert 4 <= np.unique_counts(model.apply(X)).counts.min() < 8


def test_id3_splits_xor_despite_zero_gain():
    corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert ID3Classifier().fit(corners, [0, 1, 1, 0]).predict(corners).tolist() == [0, 1, 1, 0]


def test_listed_numeric_column_is_categorical(tree):
    model = tree(categorical_features=[0]).fit(X // 10, ROW_IDS // 10 % 2)
    assert (model.get_depth(), model.get_n_leaves()) == (1, 4)


def test_integer_weights_match_repeated_rows_in_any_order(tree):
    frame, labels = make_mixed_frame(600)
    counts = np.random.default_rng(1).poisson(1, 600)
    rows = np.random.default_rng(2).permutation(np.repeat(np.arange(600), counts))
    weighted = tree().fit(frame, labels, counts)
    repeated = tree().fit(frame.iloc[rows], labels[rows])
    np.testing.assert_array_equal(weighted.apply(frame), repeated.apply(frame))
    np.testing.assert_allclose(weighted.predict_proba(frame), repeated.predict_proba(frame))


@pytest.mark.parametrize("scale", [1 / 600, 1e-320])
def test_small_weights_count_as_one_case_per_row(tree, scale):
    frame, labels = make_mixed_frame(600)
    expected = tree().fit(frame, labels).rules()
    assert tree().fit(frame, labels, np.full(600, scale)).rules() == expected
    assert tree(class_weight=dict.fromkeys(range(4), scale)).fit(frame, labels).rules() == expected


def test_class_weights_multiply_sample_weights(tree):
    frame, labels = make_mixed_frame(300)
    weights = np.array([3, 1, 0, 2])
    by_class = tree(class_weight=dict(enumerate(weights))).fit(frame, labels, np.full(300, 2))
    assert by_class.rules() == tree().fit(frame, labels, 2 * weights[labels]).rules()


def test_extreme_weights_give_valid_probabilities(tree):
    frame, labels = make_mixed_frame(300)
    weights = 10.0 ** np.random.default_rng(0).integers(-300, 300, 300)
    model = tree(class_weight={0: 1e308, 1: 1e-308}).fit(frame, labels, weights)
    np.testing.assert_allclose(model.predict_proba(frame).sum(axis=1), 1)
    assert np.isfinite([model.feature_importances_, model.gains_, model.gain_ratios_]).all()


@pytest.mark.parametrize("moved", [X + 1.7e9, X * 1e-9, X * 1e39, ROW_IDS[:, None] + 2**62])
def test_fit_is_invariant_to_scale_and_offset(tree, moved):
    assert tree().fit(moved, y).score(moved, y) == 1


@pytest.mark.parametrize("rule", ["auto", "from_dtype"])
def test_categories_match_by_value_and_unseen_is_missing(tree, rule):
    def make_frame(values, **order):
        return pd.DataFrame({"c": pd.Categorical(values, **order)})

    model = tree(categorical_features=rule).fit(make_frame(list("abcd") * 10), ROW_IDS % 2)
    assert model.predict(make_frame(["d", "a"], categories=["d", "a"])).tolist() == [1, 0]
    model.fit(make_frame(["a"] * 10 + ["b"] * 30), ROW_IDS >= 10)
    others = make_frame(["z", None, "a"])
    assert model.predict_proba(others)[:, 1].tolist() == [0.75, 0.75, 0]
    assert model.apply(others).tolist() == [2, 2, 1]


@pytest.mark.parametrize(("labels", "leaf"), [(ROW_IDS >= 10, 2), (ROW_IDS < 30, 1)])
def test_value_missing_only_at_predict_is_weighted_by_child_size(tree, labels, leaf):
    model = tree().fit(X, labels)
    assert model.predict_proba([[np.nan]]).tolist() == [[0.25, 0.75]]
    assert model.apply([[np.nan]]).tolist() == [leaf]


def test_nullable_integer_nulls_are_missing_values(tree):
    X_missing = np.where(ROW_IDS % 5 == 0, np.nan, ROW_IDS)
    frame = pd.DataFrame({"a": pd.array(X_missing, dtype="Int64")})
    np.testing.assert_array_equal(
        tree().fit(frame, pd.Series(y, dtype="Int64")).predict_proba(frame),
        tree().fit(X_missing[:, None], y).predict_proba(X_missing[:, None]),
    )


def test_predictions_are_invariant_to_datetime_unit(tree):
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=40).as_unit("s"), "x": 0.5})
    assert tree().fit(frame, y).score(frame.astype({"t": "datetime64[ns]"}), y) == 1


def test_read_only_input_in_any_layout_gives_same_predictions(tree):
    frame, labels = make_mixed_frame(200)
    values = np.ascontiguousarray(frame.iloc[:, :3] * 10, np.float32)
    expected = tree().fit(values.astype(float), labels).predict_proba(values.astype(float))
    for other in (values, np.asfortranarray(values)):
        other.flags.writeable = False
        np.testing.assert_array_equal(tree().fit(other, labels).predict_proba(other), expected)


def test_predictions_are_invariant_to_batch_size(tree):
    frame, labels = make_mixed_frame(9000)
    model = tree().fit(frame[:900], labels[:900])
    probabilities = model.predict_proba(frame)
    np.testing.assert_array_equal(model.predict_proba(frame[-3:]), probabilities[-3:])
    np.testing.assert_array_equal(model.predict(frame), probabilities.argmax(axis=1))


def test_pickle_size_does_not_scale_with_class_count(tree):
    values = np.random.default_rng(0).normal(size=(2000, 3))
    model = tree().fit(values, np.arange(2000) % 50)
    saved = pickle.dumps(model)
    assert len(saved) < 100 * (2 * model.get_n_leaves() - 1)
    assert pickle.loads(saved).rules() == model.rules()


def test_tree_depth_can_exceed_recursion_limit(tree):
    column = np.arange(1500.0)[:, None]
    model = tree().fit(column, np.arange(1500) % 2, np.full(1500, 30))
    assert model.get_depth() == 1499
    assert model.score(column, np.arange(1500) % 2) == 1
    assert len(model.rules()) < 200 * 2 * 1499


def test_high_cardinality_column_with_missing_values_is_tractable(tree):
    codes = np.arange(120_000.0) % 20_000
    labels, codes[::7] = codes % 2, np.nan
    model = tree(categorical_features=[0], max_depth=1).fit(codes[:, None], labels)
    assert model.get_n_leaves() == 20_000
    assert model._fitted.trees.arrays.weights[1:].sum() == pytest.approx(120_000)
    np.testing.assert_allclose(model.predict_proba([[-1]]), 0.5, atol=0.05)


@pytest.mark.parametrize(
    ("values", "labels"),
    [([[1.0]], [7]), (X, [7] * 40), (X * np.nan, [7] * 39 + [8]), ([["a"]] * 3, [7, 7, 8])],
)
def test_unsplittable_data_gives_single_leaf(tree, values, labels):
    model = tree().fit(values, labels)
    assert set(model.predict(values)) == {7}
    assert model.get_depth() == model.feature_importances_.sum() == model.gains_.sum() == 0
    assert model.rules().startswith("always: 7 (")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.where(X == 7, np.inf, X), y), ValueError, "holds infinity .first at row 7"),
        ((X, y[:-1]), ValueError, "inconsistent numbers of samples"),
        ((X, y, ROW_IDS - 1), ValueError, "negative"),
        ((X, np.c_[y, y]), ValueError, "1d array|one output"),
        ((scipy.sparse.csr_array(X), y), TypeError, "sparse input"),
    ],
)
def test_failed_fit_reports_cause_and_preserves_state(tree, arguments, error, message):
    model = tree().fit(NOMINAL, PLAY)
    before = dict(vars(model))
    with pytest.raises(error, match=message):
        model.fit(*arguments)
    assert vars(model).keys() == before.keys()
    assert all(getattr(model, name) is value for name, value in before.items())


@pytest.mark.parametrize(
    "setting",
    [{"confidence": 0.6}, {"min_cases": 0}, {"max_depth": 0}, {"prune": "no"}, {"class_weight": 2}],
)
def test_invalid_parameter_error_names_parameter(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        C45Classifier(**setting).fit(X, y)


def test_extreme_parameters_are_accepted():
    assert C45Classifier(max_depth=10**400, confidence=1e-3).fit(X, y).get_n_leaves() == 2
    assert C45Classifier(min_cases=10**300).fit(X, y).get_n_leaves() == 1
    assert C45Classifier(confidence=5e-324).fit(X, y).get_n_leaves() == 1


@pytest.mark.parametrize("method", ["predict", "predict_proba", "apply"])
def test_predict_validates_input(tree, method):
    with pytest.raises(NotFittedError):
        getattr(tree(), method)(X)
    frame = pd.DataFrame({"a": ROW_IDS * 1.0, "b": -ROW_IDS})
    predict = getattr(tree().fit(frame, y), method)
    with pytest.raises(ValueError, match="order"):
        predict(frame[["b", "a"]])
    with pytest.raises(ValueError, match="'a' of X holds infinity"):
        predict(frame.replace(7.0, np.inf))
    with pytest.raises(TypeError, match="sparse input"):
        predict(scipy.sparse.csr_array(frame))


def test_multiway_tree_does_not_expose_binary_tree_api(tree):
    model = tree().fit(X, y)
    assert not hasattr(model, "tree_")
    assert not isinstance(model, sklearn.tree.DecisionTreeClassifier)


def test_every_parameter_and_attribute_is_documented(tree):
    attributes = [name for name in vars(tree().fit(NOMINAL, PLAY)) if name.endswith("_")]
    documented = {line.partition(" : ")[0] for line in tree.__doc__.splitlines() if " : " in line}
    assert documented == {*inspect.signature(tree).parameters, *attributes}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_sigint_interrupts_fit(tree):
    model, rows = tree().fit(X, y), np.arange(500_000)  # A full fit would take many minutes.
    timer, start = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)), time.monotonic()
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            model.fit(rows[:, None], rows // 50 % 2)
    finally:
        timer.cancel()
    assert time.monotonic() - start < 5  # Allows for a loaded machine.
    assert model.get_n_leaves() == 2
