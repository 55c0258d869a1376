"""Read a column from any dataframe library.

Libraries are looked up in `sys.modules`, not imported: one that created the input is loaded.
"""

import sys
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from bagwood.data.array_columns import (
    is_boolean_or_missing,
    read_array,
    read_with_missing_mask,
    to_array,
)
from bagwood.data.column import Column, ColumnType

# Up to this row count, a dict factorizes strings faster than polars.
_MAX_ROWS_FOR_DICT_FACTORIZATION = 1_000


def is_instance(data: Any, library: str, *class_names: str) -> bool:
    """`isinstance` for a library that may not be installed."""
    module = sys.modules.get(library)
    return module is not None and any(
        isinstance(data, getattr(module, class_name)) for class_name in class_names
    )


def to_column_like(data: Any) -> Any:
    """Return a dataframe library's column unconverted, and other `data` as an N-D array."""
    if isinstance(data, np.ndarray):
        return to_array(data)
    if is_instance(data, "pandas", "Series", "Index"):
        return data.array
    if is_instance(data, "pandas.api.extensions", "ExtensionArray"):
        return data
    if is_instance(data, "pyarrow", "Array"):
        return sys.modules["pyarrow"].chunked_array([data])
    return data if nw.dependencies.is_into_series(data) else to_array(data)


def get_ndim(column_like: Any) -> int:
    return getattr(column_like, "ndim", 1)


def is_boolean_column(column_like: Any) -> bool:
    dtype = str(column_like.dtype if hasattr(column_like, "dtype") else column_like.type).lower()
    if dtype == "object":  # Stops at the first number or string.
        return all(map(is_boolean_or_missing, column_like))
    return dtype.startswith("bool")


def read_column(column_like: Any, column_description: str) -> Column:
    """Read a 1-D result of `to_column_like`."""
    if isinstance(column_like, np.ndarray):
        return read_array(column_like, column_description)
    if is_instance(column_like, "pandas.api.extensions", "ExtensionArray"):
        return _read_pandas(column_like, column_description)
    if (decoded := _decode_categorical(column_like)) is not None:
        return read_column(decoded, column_description)._replace(has_categorical_dtype=True)
    return _read_series(nw.from_native(column_like, series_only=True), column_description)


def convert_pandas_to_list(array: Any) -> list[Any]:
    """Return the pandas `array` as a list. Its `tolist` may convert element by element."""
    if isinstance(array, np.ndarray):
        return array.tolist()
    pd = sys.modules["pandas"]
    if isinstance(array, pd.arrays.ArrowStringArray):
        return array.__arrow_array__().to_pylist()
    if (
        isinstance(array, pd.Categorical)
        and len(array.categories) <= _MAX_ROWS_FOR_DICT_FACTORIZATION
    ):
        categories = [*convert_pandas_to_list(array.categories.array), None]
        return [categories[code] for code in array.codes.tolist()]
    return array.tolist()


def _read_pandas(array: Any, column_description: str) -> Column:
    """Read a pandas `array` directly: narwhals is several times slower and lacks `factorize`."""
    pd = sys.modules["pandas"]
    dtype = array.dtype
    if isinstance(dtype, pd.StringDtype):
        codes, distinct_values = array.factorize()
        return Column(ColumnType.TEXT, np.asarray(distinct_values, dtype=object), codes)
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dtype.categories.array
        codes = array.codes.astype(np.intp)
        if len(categories) > len(codes):  # A short column may have many unused categories.
            categories = categories.take(codes[codes >= 0])
            codes[codes >= 0] = np.arange(len(categories))
        return (
            _read_pandas(categories, column_description)
            .take_rows(codes)
            ._replace(has_categorical_dtype=True)
        )
    if isinstance(dtype, pd.ArrowDtype):
        return read_column(array.__arrow_array__(), column_description)
    if isinstance(dtype, pd.DatetimeTZDtype):
        array = array.tz_convert(None)
    elif isinstance(dtype, pd.PeriodDtype):
        array = array.to_timestamp()
    elif dtype.kind in "iub" and (missing_mask := array.isna()).any():
        return read_with_missing_mask(
            np.asarray(array[~missing_mask]), missing_mask, column_description
        )
    return read_array(np.asarray(array), column_description)


def _read_series(series: nw.Series[Any], column_description: str) -> Column:
    dtype = series.dtype
    if (
        dtype == nw.String
        and len(series) > _MAX_ROWS_FOR_DICT_FACTORIZATION
        and (factorized := _factorize_text(series))
    ):
        return Column(ColumnType.TEXT, *factorized)
    if dtype == nw.Time:
        return _read_series(_to_duration_since_midnight(series), column_description)._replace(
            kind=ColumnType.TIME
        )
    if dtype.is_float() or dtype.is_temporal():
        return read_array(series.to_numpy(), column_description)
    if dtype == nw.Boolean or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)):
        if series.null_count():  # `to_numpy` would round the values to floats to represent NaN.
            valid_values = series.drop_nulls().to_numpy()
            return read_with_missing_mask(
                valid_values, series.is_null().to_numpy(), column_description
            )
        return read_array(series.to_numpy(), column_description)
    return read_array(np.fromiter(series.to_list(), object, len(series)), column_description)


def _decode_categorical(native: Any) -> Any:
    """Return the decoded values of `native`, or None if it is not categorical.

    narwhals would copy all categories.
    """
    if is_instance(native, "polars", "Series"):
        return (
            native.cast(str) if is_instance(native.dtype, "polars", "Categorical", "Enum") else None
        )
    if is_instance(getattr(native, "type", None), "pyarrow", "DictionaryType"):
        return native.cast(native.type.value_type)
    return None


def _to_duration_since_midnight(times: nw.Series[Any]) -> nw.Series[Any]:
    if times.implementation.is_pyarrow():  # pyarrow has four time units; polars has one.
        times = nw.from_native(times.to_native().cast("time64[ns]"), series_only=True)
    return times.cast(nw.Int64).cast(nw.Duration("ns"))


def _factorize_text(text: nw.Series[Any]) -> tuple[NDArray, NDArray] | None:
    """Return the distinct strings and row codes, or None if the library has no fast path."""
    native = text.to_native()
    if text.implementation.is_pyarrow():
        encoded = native.dictionary_encode().combine_chunks()
        distinct_values = encoded.dictionary.to_pylist()
        codes = encoded.indices
    elif text.implementation.is_polars():
        pl = sys.modules["polars"]
        categories = native.unique().drop_nulls()
        distinct_values = categories.to_list()
        codes = native.cast(pl.Enum(categories)).to_physical().cast(pl.Int32)
    else:
        return None
    return np.array(distinct_values, dtype=object), codes.fill_null(-1).to_numpy()
