"""Encoding keeps distinct values distinct and ordered, and does not depend on the dtype."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from bagwood.data import Schema

STEPS = np.arange(40)
NANOSECONDS = np.datetime64("2024-01-01", "ns") + STEPS.astype("m8[ns]")
INCREASING = {
    "int64": 2**60 + STEPS,
    "top of uint64": np.uint64(2**64 - 40) + STEPS.astype("u8"),
    "both ends of int64": np.array([-(2**63), 1 - 2**63, 0, 1, 2**63 - 2, 2**63 - 1]),
    "nanoseconds": NANOSECONDS,
    "nanoseconds, centuries apart": np.r_[NANOSECONDS - np.timedelta64(10**5, "D"), NANOSECONDS],
    "durations": (STEPS - 2**62).astype("m8[ns]"),
    "longdouble": 1 + STEPS * np.finfo(np.longdouble).eps,
    "Python integers": [-(10**25), 10**25, 10**25 + 1],
    "decimals": [Decimal("0.1"), Decimal("0.1000000000000000000001"), Decimal("0.2")],
}


def read_one_column(schema, column):
    return schema.read({"a": column}, "Model").values[:, 0]


@pytest.mark.parametrize("name", INCREASING)
def test_distinct_values_preserve_order(name):
    schema, table = Schema.learn({"a": INCREASING[name]})
    assert np.all(np.diff(table.values[:, 0]) > 0)
    assert_array_equal(read_one_column(schema, INCREASING[name][-1:]), table.values[-1])


@pytest.mark.parametrize(
    "make", [pl.DataFrame, pa.table, lambda data: pd.DataFrame(data, dtype="Int64")]
)
def test_large_integers_with_nulls_stay_distinct(make):
    _, table = Schema.learn(make({"a": [2**60, None, 2**60 + 3], "b": [1, 2, 3]}))
    assert_array_equal(table.values, [[0, 1], [np.nan, 2], [3, 3]])


@pytest.mark.parametrize(
    "make", [list, pd.DataFrame, lambda rows: pl.DataFrame(rows, orient="row")]
)
def test_large_integers_with_float_columns_stay_distinct(make):
    _, table = Schema.learn(make([[2**53, 0.5], [2**53 + 1, 0.5]]))
    assert_array_equal(table.values, [[0, 0.5], [1, 0.5]])


@pytest.mark.parametrize("fitted", [[1, 2], [2**60, 2**60 + 1], [0, 1, 2**61, 2**61 + 1]])
def test_encoding_is_invariant_to_dtype(fitted):
    schema, _ = Schema.learn({"a": fitted})
    values = [0, 1, 5, 2**60, 2**61, 2**62]
    expected = read_one_column(schema, values)
    assert np.all(np.diff(expected) >= 0)
    for dtype in "i8", "u8", "f4", "f8", "g":
        assert_array_equal(read_one_column(schema, np.array(values, dtype)), expected)
    assert_array_equal(read_one_column(schema, [Decimal(value) for value in values]), expected)
    assert_array_equal(read_one_column(schema, [np.inf, -np.inf, None]), [np.inf, -np.inf, np.nan])
    assert np.isfinite(read_one_column(schema, [-1.7e308, 1.7e308])).all()


def test_unseen_values_are_interpolated_between_ranks():
    schema, table = Schema.learn({"a": [0, 1, 2**62, 2**62 + 1]})
    assert_array_equal(table.values[:, 0], [0, 1, 2, 3])
    assert read_one_column(schema, [2**60, 3 * 2**60]) == pytest.approx([1.25, 1.75])


def test_zero_weight_rows_do_not_affect_encoding():
    _, table = Schema.learn([[5], [7], [2**60], [2**60 + 1]], present=STEPS[:4] < 2)
    assert_array_equal(table.values[:2, 0], [5, 7])


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas, pa.table])
def test_encoding_is_invariant_to_datetime_unit_and_timezone(make, unit):
    days = pd.date_range("2024-01-01", periods=40).as_unit("s")
    schema, table = Schema.learn(pd.DataFrame({"t": days, "x": STEPS / 2}))
    assert_array_equal(table.values[:, 0], 1_704_067_200 + 86_400 * STEPS)
    for instants in days, days.tz_localize("UTC").tz_convert("Asia/Tokyo"):
        X = make(pd.DataFrame({"t": instants.as_unit(unit), "x": STEPS / 2}))
        assert_array_equal(schema.read(X, "Model").values, table.values)


def test_nanosecond_schema_reads_other_datetime_types():
    schema, table = Schema.learn({"a": NANOSECONDS})
    assert_array_equal(
        read_one_column(schema, list(pd.DatetimeIndex(NANOSECONDS))), table.values[:, 0]
    )
    early, same, late = read_one_column(schema, np.array(["1000", "2024", "9000"], "M8[Y]"))
    assert early < same == table.values[0, 0] < late


@pytest.mark.parametrize(
    "number", [10**400, Decimal("1e400"), Decimal("1e-400")], ids=["int", "huge", "tiny"]
)
def test_numbers_outside_float64_range_raise(number):
    with pytest.raises(ValueError, match="Column 0 of X holds a number too large or too close"):
        Schema.learn([[number]])
