"""Format a tree's thresholds and categories in terms of the original column values."""

import decimal
import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from bagwood.data.column import ColumnType
from bagwood.data.encoders import (
    NumericCategoryEncoder,
    OffsetEncoder,
    RankEncoder,
    TextCategoryEncoder,
)
from bagwood.data.extended_precision import MAX_SAFE_INTEGER

# Fits any extended-precision value, independently of the caller's context.
_DECIMAL_CONTEXT = decimal.Context(prec=40)
_SECONDS_PER_DAY = 86_400
# kernels/tree/thresholds.py raises a threshold by this fraction of the larger adjacent value.
_THRESHOLD_OFFSET = 2.0**-50
_SMALL_THRESHOLD_LIMIT = 1e6  # Below this, the adjacent value can be many times the threshold.


def format_name(name: Any) -> str:
    """Return `name` as text, quoted if it would be hard to read or break a line or a list."""
    text = str(name)
    is_readable = (
        text and text.isprintable() and text == text.strip() and set(text).isdisjoint(",{}")
    )
    return text if is_readable else repr(text)


def format_decimal(number: Decimal | float, digits: int | None = None) -> str:
    """Format `number` without trailing zeros, with an exponent only if very large or small."""
    context = (
        decimal.Context(prec=min(digits, _DECIMAL_CONTEXT.prec)) if digits else _DECIMAL_CONTEXT
    )
    rounded = context.normalize(
        _DECIMAL_CONTEXT.plus(_to_decimal(number) if isinstance(number, float) else number)
    )
    return format(rounded, "f" if -6 <= rounded.adjusted() <= 20 else "e")


def _to_decimal(value: Any) -> Decimal:
    """Convert `value` by its shortest repr, but keep all the digits of a 64-bit integer."""
    is_wide_integer = MAX_SAFE_INTEGER <= abs(float(value)) <= 2**64
    return Decimal(int(value) if is_wide_integer else str(value))


def _extended_to_decimal(value: Any) -> Decimal:
    """Convert a value of data/extended_precision.py: its real plus its imaginary part."""
    return _DECIMAL_CONTEXT.add(_to_decimal(value.real), _to_decimal(value.imag))


def _count_digits(number: float) -> int:
    return len(_DECIMAL_CONTEXT.normalize(Decimal(repr(number))).as_tuple().digits)


def shorten_threshold(threshold: float, is_inexact_in_float32: bool) -> float:
    """Return `threshold` without the digits that are due to rounding.

    `is_inexact_in_float32` is the node's `INEXACT_IN_FLOAT32` flag.
    """
    if threshold.is_integer() and abs(threshold) < MAX_SAFE_INTEGER:
        return threshold
    # Thresholds between adjacent float32 values split the training rows equally.
    if not is_inexact_in_float32:
        float32_below = np.float32(threshold)
        float32_below = (
            float32_below
            if float(float32_below) <= threshold
            else np.nextafter(float32_below, np.float32(-np.inf))
        )
        with np.errstate(over="ignore"):
            float32_above = float(np.nextafter(float32_below, np.float32(np.inf)))
        # The printed form of `float32_below` can be slightly less than its value.
        low = min(float(str(float32_below)), float(float32_below))
        high = math.nextafter(float32_above, -math.inf)
    elif 0 < threshold < 1e-9 and _count_digits(threshold / _THRESHOLD_OFFSET) < min(
        _count_digits(threshold), 12
    ):
        return 0.0  # The threshold consists only of the offset.
    else:
        offset = abs(threshold) * _THRESHOLD_OFFSET
        low = threshold - offset * (64 if abs(threshold) < _SMALL_THRESHOLD_LIMIT else 1.5)
        high = threshold
    candidates = (float(f"{threshold:.{digits}g}") for digits in range(1, 18))
    return next(rounded for rounded in candidates if low <= rounded <= high)


def _format_time(seconds: Decimal, column_type: ColumnType) -> str:
    sign = "-" if column_type is ColumnType.DURATION and seconds < 0 else ""
    seconds = seconds.copy_abs() if sign else seconds
    integer_seconds = math.floor(seconds)
    days, seconds_of_day = divmod(integer_seconds, _SECONDS_PER_DAY)
    fraction = format(
        _DECIMAL_CONTEXT.normalize(_DECIMAL_CONTEXT.subtract(seconds, integer_seconds)), "f"
    ).lstrip("-0")
    time_text = (
        f"{seconds_of_day // 3600:02}:{seconds_of_day // 60 % 60:02}:"
        f"{seconds_of_day % 60:02}{fraction}"
    )
    if column_type is ColumnType.DATE:
        day_text = str(np.datetime64(days, "D"))
    elif days:
        day_text = "1 day" if days == 1 else f"{days} days"
    else:
        return sign + time_text
    return f"{sign}{day_text} {time_text}" if seconds_of_day or fraction else sign + day_text


@dataclass(frozen=True)
class ColumnFormatter:
    """Formats one column's name, categories and thresholds."""

    name: str
    column_type: ColumnType
    encoder: Any
    is_boolean: bool
    digits: int | None

    def format_category(self, category: int) -> str:
        if isinstance(self.encoder, TextCategoryEncoder):
            return format_name(self.encoder.levels[category])
        assert isinstance(self.encoder, NumericCategoryEncoder)
        value = self.encoder.levels[category]
        return (
            str(bool(value))
            if self.is_boolean
            else self._format_value(_extended_to_decimal(value), None)
        )

    def format_threshold(self, threshold: float, double: bool) -> str:
        value = _to_decimal(shorten_threshold(threshold, double))
        if isinstance(self.encoder, OffsetEncoder):
            value = _DECIMAL_CONTEXT.add(_to_decimal(self.encoder.origin), value)
        elif isinstance(self.encoder, RankEncoder):
            lower_index = min(int(value), len(self.encoder.known) - 2)
            low, high = map(_extended_to_decimal, self.encoder.known[lower_index : lower_index + 2])
            value = _DECIMAL_CONTEXT.fma(
                _DECIMAL_CONTEXT.subtract(high, low),
                _DECIMAL_CONTEXT.subtract(value, lower_index),
                low,
            )
        return self._format_value(value, self.digits)

    def _format_value(self, value: Decimal, digits: int | None) -> str:
        is_time = self.column_type in (ColumnType.DATE, ColumnType.DURATION, ColumnType.TIME)
        return _format_time(value, self.column_type) if is_time else format_decimal(value, digits)
