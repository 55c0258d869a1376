"""Read a column of NumPy values or Python objects.

`column_description` names the input in error messages, such as "Column 'age' of X" or "y".
"""

import datetime as dt
import itertools
from collections import defaultdict
from decimal import Decimal
from fractions import Fraction
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from bagwood.data import extended_precision
from bagwood.data.column import Column, ColumnType

_NUMERIC_SCALAR_TYPES = {
    float,
    int,
    bool,
    NoneType,
    np.float64,
    np.float32,
    np.int64,
    np.int32,
    np.bool_,
}
_NULL_TYPE_NAMES = {"NoneType", "NAType", "NaTType"}  # Matched by name, because pandas is optional.
_TEMPORAL_COLUMN_TYPES = {"M": ColumnType.DATE, "m": ColumnType.DURATION}
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def to_array(data: Any) -> NDArray:
    """Convert `data` like `np.asarray`, but preserve masks and the types of list items."""
    if isinstance(data, np.ma.MaskedArray):
        return data
    if not isinstance(data, list | tuple):
        return np.asarray(data)
    first_item = data[0] if data else None
    if np.ma.isMaskedArray(first_item) or (
        isinstance(first_item, np.ndarray) and first_item.dtype.kind in "mM"
    ):
        return np.ma.array(data)  # Conversion to objects would drop the masks or time units.
    return np.asarray(data, dtype=object)


def try_objects_to_floats(objects: NDArray) -> NDArray | None:
    """Return `objects` as float64, or None unless all are numbers that convert losslessly."""
    if not _NUMERIC_SCALAR_TYPES.issuperset(map(type, objects.flat)):
        return None
    try:
        floats = objects.astype(np.float64)
    except OverflowError:
        return None
    return None if extended_precision.may_have_rounded(floats) else floats


def is_missing(value: Any) -> bool:
    return value != value if isinstance(value, float) else type(value).__name__ in _NULL_TYPE_NAMES


def is_boolean_or_missing(value: Any) -> bool:
    return isinstance(value, bool | np.bool_) or is_missing(value)


def read_array(array: NDArray, column_description: str) -> Column:
    """Read a 1-D array of any dtype."""
    if isinstance(array, np.ma.MaskedArray):
        # Masked values are arbitrary, so they are never read.
        return read_with_missing_mask(
            array.compressed(), np.ma.getmaskarray(array), column_description
        )
    dtype_kind = array.dtype.kind
    try:
        if dtype_kind in "biuf":
            return Column(ColumnType.NUMBER, extended_precision.convert_numbers(array))
        if dtype_kind in _TEMPORAL_COLUMN_TYPES:
            return Column(
                _TEMPORAL_COLUMN_TYPES[dtype_kind], extended_precision.convert_times(array)
            )
        if dtype_kind == "O" and (floats := try_objects_to_floats(array)) is not None:
            return Column(ColumnType.NUMBER, floats)
        return _read_objects(array.tolist(), column_description)
    except OverflowError:
        raise ValueError(
            f"{column_description} holds a number too large or too close to zero for float64. "
            "Rescale it."
        ) from None


def read_with_missing_mask(
    valid_values: NDArray, missing_mask: NDArray[np.bool_], column_description: str
) -> Column:
    """Build a column from `valid_values`, the values of the rows where `missing_mask` is False."""
    return read_array(valid_values, column_description).take_rows(
        np.where(missing_mask, -1, np.cumsum(~missing_mask) - 1)
    )


def _read_objects(objects: list[Any], column_description: str) -> Column:
    """Factorize `objects` into a `Column`. Raise ValueError if they mix column types."""
    code_by_value: dict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        codes = np.fromiter(map(code_by_value.__getitem__, objects), np.intp, len(objects))
    except TypeError:
        for item in objects:  # Find the unhashable item, to raise a specific error.
            _read_scalar(item, column_description)
        raise
    if set(map(type, code_by_value)) == {str}:
        return Column(ColumnType.TEXT, np.array(list(code_by_value), dtype=object), codes)

    typed_values = [_read_scalar(item, column_description) for item in code_by_value]
    value_types = [value_type for value_type, _ in typed_values]
    values = [value for _, value in typed_values]
    distinct_types = [
        value_type
        for value_type in dict.fromkeys(value_types)
        if value_type is not ColumnType.BLANK
    ]
    if len(distinct_types) > 1:
        first_example, second_example = (
            list(code_by_value)[value_types.index(value_type)] for value_type in distinct_types[:2]
        )
        raise ValueError(
            f"{column_description} mixes {distinct_types[0]} and {distinct_types[1]}, such as "
            f"{first_example!r} and {second_example!r}. "
            "Convert it to one type, with None or NaN for missing values."
        )
    if distinct_types == [ColumnType.TEXT]:
        return Column(ColumnType.TEXT, np.array(values, dtype=object), codes)
    numeric_values = np.array(
        [np.nan if value is None else value for value in values], dtype=complex
    )
    return Column(
        distinct_types[0] if distinct_types else ColumnType.NUMBER,
        extended_precision.drop_zero_remainders(numeric_values),
        codes,
    )


def _read_scalar(scalar: Any, column_description: str) -> tuple[ColumnType, str | complex | None]:
    """Return the column type of `scalar`, and its text, exact number, or None if missing."""
    if isinstance(scalar, str):
        return ColumnType.TEXT, str.__str__(
            scalar
        )  # Returns the value, not the name, of a string enum.
    if type(scalar).__name__ in _NULL_TYPE_NAMES:
        return ColumnType.BLANK, None
    if type(scalar).__name__ == "Interval":
        return ColumnType.TEXT, str(scalar)
    if type(scalar).__name__ == "Period":
        scalar = scalar.to_timestamp()
    scalar = getattr(scalar, "asm8", scalar)  # Preserves the nanoseconds of pandas scalars.
    value: complex
    match scalar:
        case bytes():
            return ColumnType.TEXT, scalar.decode(errors="surrogateescape")
        case UUID():
            return ColumnType.TEXT, str(scalar)
        case float():
            column_type = ColumnType.NUMBER
            value = scalar
        case int() | Decimal() | Fraction():
            column_type = ColumnType.NUMBER
            value = extended_precision.convert_rational(scalar)
        case np.datetime64() | np.timedelta64():
            column_type = _TEMPORAL_COLUMN_TYPES[scalar.dtype.kind]
            value = extended_precision.convert_times(np.array([scalar]))[0]
        case np.integer() | np.floating() | np.bool_():
            column_type = ColumnType.NUMBER
            value = extended_precision.convert_numbers(np.array([scalar]))[0]
        case dt.datetime():
            column_type = ColumnType.DATE
            value = _to_exact_seconds(scalar.replace(tzinfo=scalar.tzinfo or dt.UTC) - _EPOCH)
        case dt.date():
            column_type = ColumnType.DATE
            value = _to_exact_seconds(scalar - _EPOCH.date())
        case dt.timedelta():
            column_type = ColumnType.DURATION
            value = _to_exact_seconds(scalar)
        case dt.time():
            column_type = ColumnType.TIME
            value = _to_exact_seconds(dt.datetime.combine(_EPOCH, scalar, dt.UTC) - _EPOCH)
        case complex() | np.complexfloating():
            raise ValueError(
                f"Complex data not supported: {column_description} holds complex numbers. "
                "Take their real and imaginary parts, or their magnitude."
            )
        case _:
            raise TypeError(
                f"{column_description} holds a value of type {type(scalar).__name__}, but each "
                "argument must be "
                "a string, a number, a date or missing. Unpack nested values into columns."
            )
    return (ColumnType.BLANK, None) if value != value else (column_type, value)


def _to_exact_seconds(duration: dt.timedelta) -> complex:
    return complex(duration.days * 86_400 + duration.seconds, duration.microseconds / 1e6)
