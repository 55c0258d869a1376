"""Extended-precision representation of numbers and timestamps.

An *exact* array is a float array if that is lossless. Otherwise it is complex: the real part is the
nearest float64 (whole seconds for a timestamp) and the imaginary part is the remainder. NumPy
orders complex numbers by real and then imaginary part, so exact arrays sort and search by true
value, to about 32 digits, and a value's representation does not depend on its input dtype.
"""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

MAX_SAFE_INTEGER = 2**53  # float64 represents every integer up to this value exactly.
_TICKS_PER_SECOND = {
    unit: 1000**power for power, unit in enumerate(["ms", "us", "ns", "ps", "fs", "as"], start=1)
}


def select_float_dtype(dtype: np.dtype) -> type[np.floating]:
    """Return float32 if it represents every value of the numeric `dtype`, else float64."""
    return np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else np.float64


def may_have_rounded(floats: NDArray) -> bool:
    """Return whether any of `floats` is large enough to be a rounded integer."""
    return bool(
        np.fmax.reduce(floats, axis=None, initial=0) >= MAX_SAFE_INTEGER
        or np.fmin.reduce(floats, axis=None, initial=0) <= -MAX_SAFE_INTEGER
    )


def try_cast_to_floats(values: NDArray) -> NDArray | None:
    """Return numeric `values` as float32 or float64, or None if the cast may be lossy."""
    dtype = values.dtype
    if dtype.itemsize > 8:
        return None
    floats = values.astype(select_float_dtype(dtype), copy=False)
    is_wide_integer = dtype.kind != "f" and dtype.itemsize == 8
    return None if is_wide_integer and may_have_rounded(floats) else floats


def convert_numbers(values: NDArray) -> NDArray:
    """Convert numeric `values` to an exact array. Raise OverflowError beyond float64's range."""
    if (floats := try_cast_to_floats(values)) is not None:
        return floats
    with np.errstate(all="ignore"):
        nearest = values.astype(np.float64)
        if values.dtype.kind != "f":
            # Each half of a 64-bit integer is exact as a float, and so is each step here.
            low_bits = values & 0xFFFFFFFF
            return _combine_parts(
                nearest, ((values - low_bits).astype(np.float64) - nearest) + low_bits
            )
        if np.any((np.isinf(nearest) | (nearest == 0)) & (nearest != values)):
            raise OverflowError
        return _combine_parts(nearest, np.where(np.isfinite(nearest), values - nearest, 0))


def convert_rational(number: int | Decimal | Fraction) -> complex:
    """Convert `number` to an exact scalar. Raise OverflowError beyond float64's range."""
    nearest = float(number)
    if isinstance(number, Decimal) and not number.is_finite():
        return nearest
    if math.isinf(nearest) or (nearest == 0 and number != 0):
        raise OverflowError
    if isinstance(number, Decimal) and abs(nearest) < MAX_SAFE_INTEGER:
        # Subtracting the float's repr makes Decimal("0.1") equal to 0.1.
        return complex(nearest, number - Decimal(repr(nearest)))
    return complex(nearest, Fraction(number) - Fraction(nearest))


def convert_times(times: NDArray) -> NDArray:
    """Convert datetime64 or timedelta64 `times` to exact seconds (since 1970 for dates)."""
    unit, _ = np.datetime_data(times.dtype)
    # Never cast to a finer unit than seconds: distant dates would overflow.
    ticks = times.astype(f"{times.dtype.kind}8[{unit if unit in _TICKS_PER_SECOND else 's'}]")
    ticks_per_second = _TICKS_PER_SECOND.get(unit, 1)
    seconds, subsecond_ticks = np.divmod(ticks.view(np.int64), ticks_per_second)
    is_missing = np.isnat(ticks)
    return _combine_parts(
        np.where(is_missing, np.nan, seconds),
        np.where(is_missing, 0, subsecond_ticks / ticks_per_second),
    )


def drop_zero_remainders(exact_values: NDArray) -> NDArray:
    """Return only the real part of `exact_values` if all remainders are zero."""
    return exact_values if exact_values.imag.any() else exact_values.real


def round_to_floats(exact_values: NDArray, origin: float = 0) -> NDArray:
    """Return `exact_values - origin`, rounded to floats."""
    if exact_values.dtype.kind == "c":
        return (exact_values.real - origin) + exact_values.imag
    return exact_values - np.float64(origin) if origin else exact_values


def _combine_parts(nearest: NDArray, remainder: NDArray) -> NDArray:
    exact_values = nearest.astype(np.complex128)
    exact_values.imag = remainder
    return drop_zero_remainders(exact_values)
