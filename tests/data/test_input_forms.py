"""Tests of the conversion of each supported format of X to an encoded table."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from bagwood.data import Schema

nan = np.nan
MATRIX = np.arange(12).reshape(4, 3)
MIXED = {
    "size": [1.5, None, 3.0, -2.0],
    "count": [4, 5, None, 7],
    "flag": [True, None, False, True],
    "colour": ["red", "blue", None, "red"],
    "nothing": [None] * 4,
}
MIXED_VALUES = np.array(
    [[1.5, 4, 1, 1, nan], [nan, 5, nan, 0, nan], [3, nan, 0, nan, nan], [-2, 7, 1, 1, nan]]
)


def encode_values(X):
    schema, table = Schema.learn(X)
    assert_array_equal(schema.read(X, "Model").values, table.values)
    assert table.values.flags.forc and table.values.flags.aligned and table.values.dtype.isnative
    return table.values


def to_rows(columns):
    return [list(row) for row in zip(*columns.values(), strict=True)]


def to_masked_columns(columns):
    return {
        name: np.ma.array(
            [0 if value is None else value for value in values],
            mask=[value is None for value in values],
            dtype=object if name == "colour" else None,
        )
        for name, values in columns.items()
    }


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "?"])
def test_supported_arrays_are_not_copied(dtype, order):
    X = MATRIX.astype(dtype, order=order)
    X.setflags(write=False)
    schema, table = Schema.learn(X)
    assert np.shares_memory(table.values, X)
    assert np.shares_memory(schema.read(X, "Model").values, X)
    assert_array_equal(table.values, X)


@pytest.mark.parametrize(
    ("expected", "dtypes"),
    [("f4", ["i1", "i2", ">u2", "f2", ">f4"]), ("f8", ["i4", "u4", "i8", ">u8", ">f8", "g", "O"])],
)
def test_other_dtypes_convert_to_narrowest_exact_float(expected, dtypes):
    for dtype in dtypes:
        assert_array_equal(
            encode_values(MATRIX.astype(dtype)), MATRIX.astype(expected), strict=True
        )


def test_strided_unaligned_and_matrix_inputs_are_converted():
    floats = MATRIX.astype(float)
    unaligned = np.frombuffer(b"\0" + floats.tobytes(), offset=1).reshape(4, 3)
    for X in floats[::-1, ::2], unaligned, floats.view(np.matrix):
        values = encode_values(X)
        assert type(values) is np.ndarray
        assert_array_equal(values, X)


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4", "g", "O"])
def test_masked_values_are_missing(dtype):
    X = np.ma.array(MATRIX.astype(dtype), mask=MATRIX % 5 == 0)
    assert_array_equal(encode_values(X), np.where(MATRIX % 5 == 0, nan, MATRIX))
    assert_array_equal(X.data, MATRIX)


def test_lists_of_array_rows_keep_masks_and_units():
    assert_array_equal(encode_values(list(np.ma.array([[1, 2]], mask=[[0, 1]]))), [[1, nan]])
    assert_array_equal(encode_values(list(np.array([["1970-01-02"]], "M8[ns]"))), [[86_400]])


def test_read_only_memory_map_is_accepted(tmp_path):
    X = np.where(MATRIX == 4, nan, MATRIX).astype(np.float32)
    np.save(tmp_path / "X.npy", X)
    assert_array_equal(encode_values(np.load(tmp_path / "X.npy", mmap_mode="r")), X)


@pytest.mark.parametrize("repeats", [1, 300])  # Short tables use a fast path.
@pytest.mark.parametrize(
    "make",
    [
        dict,
        to_rows,
        to_masked_columns,
        pd.DataFrame,
        lambda data: pd.DataFrame(data, dtype=object),
        lambda data: pd.DataFrame(data).convert_dtypes(),
        lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame,
        pa.table,
        pa.record_batch,
    ],
)
def test_mixed_table_is_encoded_identically_for_all_libraries(make, repeats):
    X = make({name: values * repeats for name, values in MIXED.items()})
    assert_array_equal(encode_values(X), np.tile(MIXED_VALUES, (repeats, 1)))
    assert Schema.learn(X)[0].n_levels.tolist() == [0, 0, 0, 2, 0]


@pytest.mark.parametrize(
    "make", [pl.DataFrame, pa.table, lambda data: pd.DataFrame(data).convert_dtypes()]
)
def test_numeric_frame_nulls_become_nan(make):
    values = encode_values(make({name: MIXED[name] for name in ("size", "count", "flag")}))
    assert values.flags.f_contiguous
    assert_array_equal(values, MIXED_VALUES[:, :3])


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("other", [np.array(["a", "b"]), np.array([False, True])])
@pytest.mark.parametrize(("dtype", "expected"), [("i2", "f4"), ("f4", "f4"), ("i4", "f8")])
def test_frames_convert_to_float32_if_exact(make, other, dtype, expected):
    values = encode_values(make({"a": np.array([3, 4], dtype), "b": other}))
    assert_array_equal(values, np.array([[3, 0], [4, 1]], expected), strict=True)


@pytest.mark.parametrize("dtype", ["U", "S", "T", "O"])
def test_string_arrays_are_encoded_as_categories(dtype):
    X = np.array([["b", "10"], ["a", "9"]], dtype=dtype)
    assert_array_equal(encode_values(X), [[1, 0], [0, 1]])


def test_structured_array_is_encoded_by_field():
    X = np.array([(2.5, "b"), (1.0, "a")], dtype=[("size", "f8"), ("tag", "U1")])
    assert_array_equal(encode_values(X), [[2.5, 1], [1, 0]])


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("cell", "number"),
    [
        (Decimal("19.99"), 19.99),
        (dt.date(1970, 1, 3), 172_800),
        (dt.datetime(1970, 1, 1, 0, 1, 0, 500_000), 60.5),
        (dt.datetime(1970, 1, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=1))), 3_600),
        (dt.datetime(9000, 1, 1), 221_845_392_000),
        (dt.timedelta(minutes=-2, milliseconds=250), -119.75),
        (dt.time(1, 0, 30), 3_630),
    ],
)
def test_decimals_and_times_convert_to_numbers(make, cell, number):
    assert_array_equal(
        encode_values(make({"a": [cell, None], "b": [0.5, 1]})), [[number, 0.5], [nan, 1]]
    )


def test_library_specific_dtypes_are_encoded():
    periods = pd.PeriodIndex(["1970-02", None], freq="M")
    X = pd.DataFrame({"month": periods, "band": pd.cut([nan, 7], [0, 5, 10])})
    assert_array_equal(encode_values(X), [[31 * 86_400, nan], [nan, 0]])
    X = pa.table({"a": pa.array([90], pa.time32("s")), "b": pa.array([86_400_000], pa.date64())})
    assert_array_equal(encode_values(X), [[90, 86_400]])
    X = pa.table({"a": pa.chunked_array([["b"], [], [None, "a"]] * 400, pa.string_view())})
    assert_array_equal(encode_values(X), [[1], [nan], [0]] * 400)
    X = pa.table({"a": pa.nulls(1_200, pa.string())})
    for table in X, pl.from_arrow(X):
        assert_array_equal(encode_values(table), [[nan]] * 1_200)


def test_input_is_not_modified():
    X = np.array([[10.0, 1], [30, nan]])
    frame = pd.DataFrame(X.copy()).astype({0: "category"})
    for table in X, frame:
        assert_array_equal(Schema.learn(table, [0])[1].values, [[0, 1], [1, nan]])
        assert_array_equal(np.asarray(table), [[10, 1], [30, nan]])


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (np.ones(3), ValueError, "got a 1D ndarray.*Reshape your data"),
        (pd.Series([1, 2]), ValueError, "got a 1D Series"),
        (np.ones((2, 2, 2)), ValueError, "got a 3D"),
        (None, ValueError, "Expected a 2D array"),
        (np.ones((0, 3)), ValueError, r"0 sample\(s\) \(shape=\(0, 3\)\)"),
        (np.ones((3, 0)), ValueError, r"0 feature\(s\) \(shape=\(3, 0\)\) while a minimum of 1"),
        (pl.DataFrame(), ValueError, "0 feature"),
        ([[1, 2], [3]], ValueError, "rows of X differ in length"),
        ({"a": [1, 2], "b": [3]}, ValueError, "'b' of X has 1 rows"),
        ({"a": 1}, ValueError, "'a' of X is not 1-D"),
        (np.ones((2, 2), complex), ValueError, "Complex data not supported"),
        (pd.DataFrame({"a": [1j]}), ValueError, "Complex data not supported: Column 'a'"),
        ([[1, {}]], TypeError, "Column 1 .* dict, but each argument must be a string, a number"),
        (pl.DataFrame({"a": [[1], [2]]}), TypeError, "Column 'a' .* list"),
        (pa.table({"a": [{"b": 1}]}), TypeError, "Column 'a' .* dict"),
        ([[1.5], ["?"]], ValueError, r"Column 0 of X mixes numbers and text, such as 1.5 and '\?'"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "2 columns named 'a'"),
        (scipy.sparse.eye_array(2) * 1j, ValueError, "Complex data"),
        (scipy.sparse.coo_array([1, 2]), ValueError, "1D sparse"),
        (scipy.sparse.csr_array([[2**62 + 1]]), ValueError, "float64 would round"),
        (scipy.sparse.csc_array(([1], [7], [0, 1]), (2, 1)), ValueError, "indices must be < 2"),
        (scipy.sparse.csr_array(([1], [7], [0, 1]), (1, 2)), ValueError, "indices must be < 2"),
        (scipy.sparse.csr_array(([1], [-1], [0, 1]), (1, 2)), ValueError, "indices must be >= 0"),
        (scipy.sparse.csr_array(([1], [0], [0, 9, 1]), (2, 2)), ValueError, "non-decreasing"),
        (pl.LazyFrame({"a": [1]}), TypeError, "Collect it"),
    ],
)
def test_invalid_input_raises(X, error, message):
    with pytest.raises(error, match=message):
        Schema.learn(X)


@pytest.mark.parametrize("indices", [[0, 2, 1], [2, 0, 1], [2, 2, 1]])
@pytest.mark.parametrize("make", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_sparse_indices_are_sorted_despite_canonical_flag(make, indices):
    X = make(([1.0, 2.0, 3.0], indices, [0, 2, 2, 3]), (3, 3))
    X.has_canonical_format = True
    values = Schema.learn(X)[1].values
    assert type(values) is scipy.sparse.csr_array
    assert_array_equal(values.toarray(), X.toarray())
    assert (np.diff(values.indices[: values.indptr[1]]) > 0).all()
    assert X.indices.tolist() == indices


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda data: pd.DataFrame(data, dtype=object),
        lambda data: pd.DataFrame(data).convert_dtypes(),
        lambda data: pd.DataFrame(data).astype({"colour": "category", "code": "category"}),
        pl.DataFrame,
        pa.table,
    ],
)
def test_single_row_encoding_matches_batch(make):
    known = MIXED | {"code": [7, 0, None, -3]}
    schema = Schema.learn(make(known), ["colour", "code"])[0]
    new = known | {"colour": ["green", "blue", None, "red"], "code": [8, 0, None, -3]}
    X = make({name: values * 100 for name, values in new.items()})
    expected = np.c_[MIXED_VALUES, [nan, 1, nan, 0]]
    expected[0, 3] = nan
    assert_array_equal(schema.read(X, "Model").values[:4], expected)
    for row in range(4):
        assert_array_equal(schema.read(X[row : row + 1], "Model").values[0], expected[row])


def test_multiindex_columns_give_no_feature_names():
    X = pd.DataFrame(MATRIX, columns=pd.MultiIndex.from_product([["a"], ["x", "y", "z"]]))
    assert_array_equal(encode_values(X), MATRIX)
    assert Schema.learn(X)[0].column_names is None


def test_polars_input_requires_neither_pandas_nor_pyarrow():
    script = """
import datetime, sys

class Absent:
    def find_spec(self, name, path, target=None):
        if name in ("pandas", "pyarrow"):
            raise ModuleNotFoundError(name)

import polars as pl
sys.meta_path.insert(0, Absent())
from bagwood.data import Schema, read_classes

X = pl.DataFrame({"a": ["y", "x"], "b": [None, 2], "c": [datetime.date(1970, 1, 2), None]})
table = Schema.learn(pl.concat([X] * 600))[1]
print(table.values[:2].tolist(), read_classes(X["a"])[1].tolist())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[[1.0, nan, 86400.0], [0.0, 2.0, nan]] [1, 0]\n", result.stderr
