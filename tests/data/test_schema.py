"""Tests of Schema: category encoding, and consistency of new data with the training data."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from bagwood.data import Schema

nan = np.nan
SHOP = pd.DataFrame(
    {"town": ["b", "a"], "zip": [20, 10], "floor": pd.Categorical([7, 3]), "rent": [0.5, 1.5]}
)
CATEGORICAL_FRAMES = [
    lambda cells, order: pd.DataFrame({"a": pd.Categorical(cells, categories=order)}),
    lambda cells, order: pl.DataFrame({"a": pl.Series(cells, dtype=pl.Enum(order))}),
    lambda cells, order: pl.DataFrame({"a": pl.Series(cells, dtype=pl.Categorical)}),
    lambda cells, order: pa.table({"a": pa.array(cells).dictionary_encode()}),
]


def read_one_column(schema, values):
    return schema.read({"a": values}, "Model").values[:, 0]


@pytest.mark.parametrize("choice", ["auto", "from_dtype"])
@pytest.mark.parametrize("make_new", CATEGORICAL_FRAMES)
@pytest.mark.parametrize("make", CATEGORICAL_FRAMES)
def test_categories_are_sorted_and_match_by_value(make, make_new, choice):
    schema, table = Schema.learn(make(["d", "a", None, "c"], list("zdcba")), choice)
    assert_array_equal(table.values[:, 0], [2, 0, nan, 1])
    assert table.n_levels.tolist() == [3]
    for repeats in 1, 10:
        new = make_new(["z", None, "d", "a"] * repeats, list("dazxy"))
        assert_array_equal(schema.read(new, "Model").values[:, 0], [nan, nan, 2, 0] * repeats)


def test_numeric_categories_match_across_dtypes():
    schema, _ = Schema.learn({"a": pd.Categorical([2**60 + 1, None, 1, 2**60])})
    assert_array_equal(read_one_column(schema, [1.0, 2.0**60, 1.5, 1e30]), [0, 1, nan, nan])
    assert_array_equal(read_one_column(schema, np.uint64([2**60 + 1, 2**60 + 2])), [2, nan])
    assert_array_equal(read_one_column(schema, [True, None]), [0, nan])


@pytest.mark.parametrize(
    ("choice", "n_levels"),
    [
        ("auto", [2, 0, 2, 0]),
        (["zip"], [2, 2, 0, 0]),
        ([1], [2, 2, 0, 0]),
        (np.array([False, True, False, False]), [2, 2, 0, 0]),
        ([], [2, 0, 0, 0]),
    ],
)
def test_categorical_features_selects_columns(choice, n_levels):
    schema, table = Schema.learn(SHOP, choice)
    assert schema.n_levels.tolist() == n_levels
    assert_array_equal(schema.is_categorical, np.array(n_levels) > 0)
    assert_array_equal(table.values[0], np.where(n_levels, 1, [nan, 20, 7, 0.5]))


def test_none_reads_numeric_categories_as_numbers():
    schema, table = Schema.learn(SHOP[["floor"]], None)
    assert schema.is_categorical is None
    assert_array_equal(table.values, [[7], [3]])


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (None, "'town' of X holds text"),
        ("from_dtype", "'town' of X holds text"),
        ("town", "or else 'auto'"),
        ([1.5], "must be an array-like of bool, int or str"),
        (["city"], "names 'city', but X has no such column"),
        ([4], r"in \[0, n_features - 1\]"),
        ([-1], r"in \[0, n_features - 1\]"),
        ([True], "boolean mask must have shape"),
    ],
)
def test_invalid_categorical_features_raises(choice, message):
    with pytest.raises(ValueError, match=message):
        Schema.learn(SHOP, choice)


def test_categories_come_from_active_rows():
    X = {"a": ["a", "c", "b"], "b": [1, 2, 3], "c": ["x", None, None]}
    _, table = Schema.learn(X, ["b"], present=np.array([False, True, True]))
    assert_array_equal(table.values, [[nan, nan, nan], [1, 0, nan], [0, 1, nan]])
    assert table.n_levels.tolist() == [2, 2, 1]
    with pytest.raises(ValueError, match=r"inconsistent numbers of samples: \[3, 2\]"):
        Schema.learn(X, present=np.ones(2, bool))


def test_infinite_category_raises():
    schema, _ = Schema.learn(np.array([[1.0], [2.0]]), [0])
    with pytest.raises(ValueError, match=r"Column 0 of X holds infinity \(first at row 1\)"):
        schema.read(np.array([[1.0], [np.inf]]), "Model")


@pytest.mark.parametrize("fitted", [1.5, "a", dt.date(2024, 1, 1)])
@pytest.mark.parametrize(
    "blank", [[None], np.array([nan]), pl.Series([None], dtype=str), pd.Categorical([None])]
)
def test_all_missing_column_is_compatible_with_any_type(fitted, blank):
    assert_array_equal(read_one_column(Schema.learn({"a": [fitted]})[0], blank), [nan])
    assert read_one_column(Schema.learn({"a": blank})[0], [fitted]).shape == (1,)


def test_all_missing_numeric_column_accepts_text_at_predict():
    schema, _ = Schema.learn(pd.DataFrame({"a": [nan, nan]}))
    assert_array_equal(read_one_column(schema, ["x"]), [nan])


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        (1, "1", "holds text, but held numbers"),
        ("1", 1, "holds numbers, but held text"),
        (dt.date(2024, 1, 1), 1.0, "holds numbers, but held dates"),
        (dt.date(2024, 1, 1), dt.timedelta(1), "holds durations, but held dates"),
    ],
)
def test_changed_column_type_raises(fitted, given, message):
    schema, _ = Schema.learn(pd.DataFrame({"a": [fitted], "b": ["x"]}))
    with pytest.raises(ValueError, match=f"Column 'a' of X {message}"):
        schema.read(pd.DataFrame({"a": [given], "b": ["x"]}), "Model")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["b", "a"], "must be in the same order as they were in fit"),
        (["a"], "seen at fit time, yet now missing:\n- b\n"),
        (list("abcdefgh"), "unseen at fit time:\n- c\n- d\n- e\n- f\n- g\n- ...\n"),
        (["a", "b", "b"], "2 columns named 'b'"),
    ],
)
def test_mismatched_feature_names_raise(names, message):
    schema, _ = Schema.learn(pd.DataFrame({"a": [1], "b": [2]}))
    with pytest.raises(ValueError, match=message):
        schema.read(pd.DataFrame(np.ones((1, len(names))), columns=names), "Model")


def test_feature_names_only_at_fit_or_predict_warn():
    frame, array = pd.DataFrame({"a": [1.0], "b": [2.0]}), np.ones((1, 2))
    named, unnamed = Schema.learn(frame)[0], Schema.learn(frame.set_axis([0, 1], axis=1))[0]
    assert_array_equal(named.names, np.array(["a", "b"], dtype=object), strict=True)
    assert unnamed.names is None
    with pytest.warns(UserWarning, match="X does not have valid feature names, but Model was"):
        named.read(array, "Model")
    with pytest.warns(UserWarning, match="X has feature names, but Model was fitted without"):
        unnamed.read(frame, "Model")


def test_wrong_shape_at_predict_raises():
    schema, _ = Schema.learn(np.ones((2, 3)))
    with pytest.raises(ValueError, match="X has 1 features, but Model is expecting 3 features"):
        schema.read(np.ones((2, 1)), "Model")
    with pytest.raises(ValueError, match="0 sample"):
        schema.read(np.ones((0, 3)), "Model")


def test_pickle_is_small_and_free_of_dataframe_libraries():
    X = pd.DataFrame({"a": pd.Categorical([f"{level:06}" for level in range(100_000)])})
    schema, _ = Schema.learn(X)
    schema.read(X[:1], "Model")
    pickled = pickle.dumps(schema)
    assert len(pickled) < 1_000_000
    assert b"pandas" not in pickled and b"pyarrow" not in pickled
    assert_array_equal(pickle.loads(pickled).read(X[-1:], "Model").values, [[99_999]])


def test_mixed_type_feature_names_raise():
    with pytest.raises(TypeError, match=r"names of the types \['int', 'str'\]"):
        Schema.learn(pd.DataFrame({"a": [1], 0: [2]}))


@pytest.mark.parametrize(
    ("X", "message"),
    [("shop.csv", "got str instead. Pass the table"), ([{"a": 1}], "a dict for each row")],
)
def test_non_tabular_input_error_names_type(X, message):
    with pytest.raises(ValueError, match=message):
        Schema.learn(X)


@pytest.mark.filterwarnings("error")
def test_decimal_strings_warn_unless_declared_categorical():
    X = np.array([[1.5, "007"], [-2, "008"], [np.nan, "009"]])  # NumPy casts all values to str.
    with pytest.warns(UserWarning, match="Column 0 of X holds numbers as text, such as '1.5'"):
        Schema.learn(X)
    Schema.learn(X, [0])
    Schema.learn({"size": pd.Categorical(X[:, 0])})
