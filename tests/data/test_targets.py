import datetime as dt
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import DataConversionWarning

from bagwood.data import find_class_indices, read_classes, read_regression_targets, split_outputs

COLUMN_FACTORIES = [
    list,
    np.array,
    lambda cells: np.array(cells, dtype=object),
    np.ma.array,
    pd.Series,
    pd.array,
    lambda cells: pd.Categorical(cells, categories=sorted(set(cells), reverse=True)),
    pl.Series,
    pa.array,
    lambda cells: pa.array(cells).dictionary_encode(),
]


@pytest.mark.parametrize("make", COLUMN_FACTORIES)
@pytest.mark.parametrize(
    ("low", "high"), [(-1, 7), (2**60, 2**60 + 1), (1.0, 2.0), (False, True), ("10", "9")]
)
def test_classes_are_sorted_and_keep_their_type(make, low, high):
    classes, labels = read_classes(make([high, low, high]))
    assert [(type(label), label) for label in classes.tolist()] == [
        (type(low), low),
        (type(low), high),
    ]
    assert_array_equal(labels, np.int32([1, 0, 1]), strict=True)


def test_classes_dtype_follows_input():
    assert read_classes(np.int8([1, 2]))[0].dtype == np.int8
    assert read_classes(["a", "bc"])[0].dtype == "U2"
    assert read_classes(pd.Series(["a", "bc"]))[0].dtype == object


def test_arrow_string_views_are_labels():
    assert read_classes(pa.array(["b", "a"], pa.string_view()))[0].tolist() == ["a", "b"]


def test_unused_categories_are_not_classes():
    classes, _ = read_classes(pd.Categorical(list("cacc"), categories=list("abc")))
    assert classes.tolist() == ["a", "c"]


@pytest.mark.parametrize("make", COLUMN_FACTORIES)
@pytest.mark.parametrize("cells", [[3, 1], [0.5, -2.0], [True, False]])
def test_numeric_targets_convert_to_float64(make, cells):
    assert_array_equal(read_regression_targets(make(cells)), np.float64(cells), strict=True)


@pytest.mark.parametrize(
    "y",
    [
        [[1], [0]],
        np.c_[[1, 0]],
        pd.DataFrame([1, 0]),
        pl.DataFrame([1, 0]),
        pa.table({"y": [1, 0]}),
    ],
)
def test_one_column_table_warns(y):
    with pytest.warns(DataConversionWarning, match="A column-vector y was passed"):
        assert read_classes(*split_outputs(y))[1].tolist() == [1, 0]


def test_mostly_distinct_classes_warn():
    with pytest.warns(UserWarning, match="could represent a regression problem"):
        read_classes(np.arange(30))


@pytest.mark.parametrize("read", [read_classes, read_regression_targets])
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "requires y to be passed, but the target y is None"),
        ([], "0 sample"),
        ("price", "not a column's name"),
        (3, "y should be a 1d array"),
        (np.ones((3, 2, 1)), "a column for each output"),
        (np.ones((3, 0)), "a column for each output"),
        ([1, np.inf], r"infinity \(first at row 1\)"),
        (np.array([1, np.nan]), r"missing value \(first at row 1\)"),
        (["a", None], r"missing value \(first at row 1\)"),
        (pd.array([1, None]), r"missing value \(first at row 1\)"),
        (pl.Series(["a", None]), r"missing value \(first at row 1\)"),
        (np.ma.array([1, 2], mask=[0, 1]), r"missing value \(first at row 1\)"),
        ([1, "a"], "y mixes numbers and text"),
        (np.array([1j]), "Complex data not supported"),
    ],
)
def test_invalid_targets_raise(read, y, message):
    with pytest.raises(ValueError, match=message):
        read(*split_outputs(y))


@pytest.mark.parametrize(
    ("read", "y", "message"),
    [
        (read_classes, [1, 2.5], r"Unknown label type: continuous. y holds 2.5 \(at row 1\)"),
        (read_regression_targets, ["1", "2"], "y must hold numbers, but holds text"),
        (read_regression_targets, [0, -1e300], r"y holds -1e\+300 \(at row 1\)"),
    ],
)
def test_targets_of_wrong_type_for_task_raise(read, y, message):
    with pytest.raises(ValueError, match=message):
        read(*split_outputs(y))


@pytest.mark.parametrize(
    "y",
    [
        np.array([b"b", b"a"]),
        np.array(["b", "a"], dtype="T"),
        np.array([1, 0], dtype=object),
        [UUID(int=2), UUID(int=1)],
        [Decimal(2), Decimal(1)],
        [2**63 + 1, -1],
        [dt.date(2024, 1, 2), dt.date(2024, 1, 1)],
        pd.cut(pd.Series([5, 1]), [0, 2, 9]),
        pd.Series(pd.date_range("2024-01-01", periods=2, tz="CET")[::-1]),
        pd.Series(pd.period_range("2024-01", periods=2, freq="M")[::-1]),
        pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"])),
    ],
)
def test_classes_preserve_original_values_and_round_trip(y):
    classes, labels = read_classes(y)
    assert list(classes[labels]) == list(y)
    assert labels.tolist() == find_class_indices(y, classes).tolist() == [1, 0]


def test_unknown_labels_map_to_minus_one():
    assert find_class_indices(pl.Series([7.0, 2.0, 3.0]), np.array([3, 7])).tolist() == [1, -1, 0]
    assert find_class_indices(pa.array(["z", "b"]), np.array(["a", "b"])).tolist() == [-1, 1]
    with pytest.raises(ValueError, match="y holds text, but held numbers during fit"):
        find_class_indices(["3"], np.array([3, 7]))


@pytest.mark.parametrize("make", [np.asarray, pd.Series])
@pytest.mark.parametrize(
    "distinct",
    [
        np.array([False, True]),
        np.array([True]),
        np.array([-128, 3, 127], np.int8),
        np.array([7, 255], np.uint8),
        np.array([-(2**63), 2 - 2**63]),
        np.array([2**63 - 3, 2**63 - 1]),
        np.array([-(2**63), 2**63 - 1]),
        np.array([2**64 - 2, 2**64 - 1], np.uint64),
    ],
)
def test_integer_labels_preserve_dtype_and_values_for_any_range(make, distinct):
    class_indices = np.random.default_rng(0).integers(len(distinct), size=300)
    classes, labels = read_classes(make(distinct[class_indices]))
    assert_array_equal(classes, distinct, strict=True)
    assert_array_equal(labels, class_indices.astype(np.int32), strict=True)
