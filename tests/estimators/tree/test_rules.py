"""Tests of `rules()`, which formats a tree with the original column names and values."""

import datetime as dt
import decimal
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.exceptions import NotFittedError

import bagwood
from bagwood import C45Classifier, DecisionTreeRegressor, ExtraTreeRegressor, ID3Classifier
from bagwood.data import Schema
from bagwood.engine.tree.trees import Trees
from bagwood.estimators.tree.rules import format_rules
from bagwood.estimators.tree.value_formatting import shorten_threshold
from bagwood.kernels.tree.layout import (
    CATEGORY_ORDER,
    LEAF_ENTRY,
    NODE,
    NODE_ANNOTATION,
    TreeArrays,
)

DAY = np.datetime64("2024-02-28")


def get_first_condition(column, **parameters):
    """Return the first condition of a tree that separates `column[0]` from the other values."""
    table = {"x": column}
    model = ID3Classifier(**parameters).fit(table, np.arange(len(column)) > 0)
    return model.rules().splitlines()[0].rpartition(": ")[0]


def evaluate_condition(condition, row):
    name, operator, operand = condition.split(" ", 2)
    if operator == "is":
        return pd.isna(row[name]) == (operand == "missing")
    if pd.isna(row[name]):
        return operand.endswith(" or missing")
    operand = operand.removesuffix(" or missing")
    if operator in ("=", "in"):
        return row[name] in operand.strip("{}").split(", ")
    return (row[name] <= float(operand)) == (operator == "<=")


def evaluate_rules(rules, row):
    """Evaluate the text `rules` on `row` and return the prediction."""
    predictions, depth = [], 0
    for line in rules.splitlines():
        if line.count("|") <= depth:
            condition, _, prediction = line.lstrip("| ").partition(": ")
            is_met = evaluate_condition(condition, row)
            depth = line.count("|") + is_met
            predictions += [float(prediction.split()[0])] if is_met and prediction else []
    (prediction,) = predictions
    return prediction


@pytest.mark.parametrize("tree", [DecisionTreeRegressor, ExtraTreeRegressor])
@pytest.mark.parametrize("seed", range(3))
def test_evaluating_rules_reproduces_predictions(tree, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=120), "b": rng.integers(-5, 5, 120) / 10})
    frame["few"], frame["many"] = (rng.integers(k, size=120).astype(str) for k in (3, 20))
    frame = frame.mask(rng.random(frame.shape) < 0.15)
    target = rng.normal(size=120) + 2 * frame.a.isna() + 2 * (frame.many < "15") + frame.few.isna()
    model = tree(max_depth=7, random_state=seed).fit(frame, target)
    rules = model.rules(max_categories=None)
    assert all(fragment in rules for fragment in (" <= ", " in {", " or missing"))
    predictions = [evaluate_rules(rules, row) for row in frame.to_dict("records")]
    np.testing.assert_allclose(predictions, model.predict(frame), rtol=1e-4)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([0.1, 0.3], "0.2"),
        ([-0.1, 0.1], "0"),
        ([-1.1, 1.3], "0.1"),
        ([-0.7, -0.6], "-0.65"),
        (np.float32([0.1, 0.2]), "0.15"),
        (np.float32([8388609, 8388610]), "8388609.5"),
        ([1.0, 1.0 + 2**-52], "1"),
        ([1e-9, 2e-9], "1.5e-9"),
        ([1e39, 2e39], "1.5e+39"),
        ([1_700_000_000, 1_700_000_001], "1700000000.5"),
        ([2**62, 2**62 + 1], "4611686018427387904.5"),
        ([2**62, 2**62 + 1, 2**63 + 2**62, 2**63 + 2**62 + 1], "4611686018427387904.5"),
        (DAY + np.arange(0, 4, 2), "2024-02-29"),
        (DAY + np.arange(2), "2024-02-28 12:00:00"),
        (DAY + np.array([0, 1], "m8[s]"), "2024-02-28 00:00:00.5"),
        (DAY + np.array([0, 2], "m8[ns]"), "2024-02-28 00:00:00.000000001"),
        (np.array(["1969-12-31T23:59:59", "1970"], "M8[s]"), "1969-12-31 23:59:59.5"),
        (np.array([1, 2], "m8[D]"), "1 day 12:00:00"),
        (np.array([-4, -2], "m8[D]"), "-3 days"),
        (np.array([100, 200], "m8[ms]"), "00:00:00.15"),
        ([dt.time(9), dt.time(10)], "09:30:00"),
    ],
)
def test_threshold_is_formatted_by_column_type(column, expected):
    with decimal.localcontext(prec=2):  # The caller's decimal context has no effect.
        assert get_first_condition(column) == f"x <= {expected}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_shortened_threshold_separates_same_values(dtype):
    rng = np.random.default_rng(0)
    for low in (rng.normal(size=300) * 10.0 ** rng.integers(-20, 20, 300)).astype(dtype):
        high = low + abs(np.spacing(low)) * (1 if dtype is np.float32 else 1000)
        shortened = shorten_threshold((float(low) + float(high)) / 2, dtype is np.float64)
        assert low <= dtype(shortened)
        assert shortened < float(high)


def test_c45_threshold_is_training_value():
    column = np.float32([0.1, 0.1, 0.7, 0.7])[:, None]
    assert C45Classifier().fit(column, [0, 0, 1, 1]).rules().startswith("feature_0 <= 0.1: ")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([3, 4], "3"),
        (np.float32([0.1, 0.2]), "0.1"),
        ([2**62 + 1, 2**62 + 2], "4611686018427387905"),
        (DAY + np.arange(2), "2024-02-28"),
        ([False, True], "False"),
        (["a\nb", "c"], r"'a\nb'"),
        (["", "c"], "''"),
        (["a, b", "c"], "'a, b'"),
        (["año", "c"], "año"),
    ],
)
def test_category_is_formatted_as_original_value(column, expected):
    assert get_first_condition(column, categorical_features=["x"]) == f"x = {expected}"


@pytest.mark.parametrize(
    "form",
    [
        *(dict, pd.DataFrame, pl.DataFrame, pa.table),
        lambda columns: pd.DataFrame(columns).convert_dtypes(),
        lambda columns: pd.DataFrame(columns, dtype=object),
    ],
)
def test_booleans_are_formatted_as_false_and_true(form):
    table = form({"n": [0, 1, 1], "b": [False, False, True]})
    model = pickle.loads(pickle.dumps(DecisionTreeRegressor().fit(table, [0, 1, 9])))
    assert model.rules(show_missing=False).splitlines() == [
        "b = False",
        "|   n <= 0.5: 0 (n=1)",
        "|   n > 0.5: 1 (n=1)",
        "b = True: 9 (n=1)",
    ]
    member = bagwood.ExtraTreesRegressor(1, max_depth=1).fit(table, [0, 1, 9])[0]
    assert member.rules().startswith("feature_1 = False")


def test_line_breaks_in_names_are_escaped():
    rules = ID3Classifier().fit({"a\nb": [0, 1]}, ["x\u2028y", "z"]).rules()
    assert rules.splitlines() == [
        r"'a\nb' <= 0.5: 'x\u2028y' (100%, n=1)",
        r"'a\nb' > 0.5: z (100%, n=1)",
    ]


@pytest.mark.parametrize(("value", "known"), [(1, "is not missing"), ("a", "= a")])
def test_missing_versus_present_split_is_formatted(value, known):
    rules = DecisionTreeRegressor().fit({"x": [value, value, None]}, [0, 0, 5]).rules()
    assert set(rules.splitlines()) == {"x is missing: 5 (n=1)", f"x {known}: 0 (n=2)"}


def test_long_category_lists_are_truncated():
    codes = np.arange(3000)
    model = DecisionTreeRegressor(categorical_features=[0]).fit(codes[:, None], codes % 3 == 0)
    assert sorted(model.rules(max_categories=2).splitlines()) == [
        "feature_0 in {0, 3, ... 998 more}: 1 (n=1000)",
        "feature_0 in {1, 2, ... 1,998 more} or missing: 0 (n=2000)",
    ]


def test_max_depth_and_digits_limit_output():
    values = np.arange(8) * np.pi
    model = DecisionTreeRegressor().fit(values[:, None], values)
    assert model.rules(1, digits=3, show_missing=False).splitlines() == [
        "feature_0 <= 11: ... (4 leaves, n=4)",
        "feature_0 > 11: ... (4 leaves, n=4)",
    ]
    assert ": 3.14 (n=1)" in model.rules(digits=3)
    assert ": 3.1416 (n=1)" in model.rules()


def test_large_leaf_values_remain_distinguishable():
    rules = DecisionTreeRegressor().fit([[0], [1]], [1e8, 1e8 + 0.25]).rules()
    assert re.findall(r": (\S+)", rules) == ["100000000", "100000000.25"]


@pytest.mark.parametrize(
    ("classes", "starts", "shares", "expected"),
    [
        (None, (0, 1, 2), [(2.5, 1, 0)], "[0, 2.5] (n=4)"),
        (
            [np.array(["a", "b"]), np.array([7, 8, 9])],
            (0, 2, 5),
            [(1, 4, 2), (0.001, 0, 1), (0.999, 1, 0)],
            "[b, 9] (99%, 100%, n=4)",
        ),
        (np.array(["a", "b", "c"]), (), [(0.5, 2, 1), (0.5, 1, 0)], "b (50%, n=4)"),
    ],
)
def test_leaf_with_multiple_entries_is_formatted(classes, starts, shares, expected):
    arrays = TreeArrays(
        np.array([(-1, -32, 0)], NODE),
        np.array([4.0]),
        np.array(shares, LEAF_ENTRY),
        *(np.empty(0, dtype) for dtype in (CATEGORY_ORDER, np.uint32, NODE_ANNOTATION)),
        np.array([[0, 0, 0, 0], [1, len(shares), 0, 0]]),
    )
    schema, n_classes = Schema.learn([[0]])[0], 0 if classes is None else np.hstack(classes).size
    trees = Trees(arrays, schema.n_levels, n_classes, starts)
    assert format_rules(trees, schema, classes) == f"always: {expected}"


@pytest.mark.parametrize("name", ["max_depth", "digits", "max_categories"])
def test_invalid_limit_error_names_parameter(name):
    with pytest.raises(NotFittedError):
        ID3Classifier().rules()
    with pytest.raises(ValueError, match=name):
        ID3Classifier().fit([[0]], [0]).rules(**{name: 0})
