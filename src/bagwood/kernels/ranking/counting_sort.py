"""Rank a column by counting sort, if its values are integers or decimals in a small range.

A column's *decimal scale* is a power of ten whose product with each value is an integer, up to
rounding error.
"""

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    any_true,
    convert_lanes,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    round_lanes,
    splat,
    store,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY

MAX_COUNTING_RANGE = 2**16 - 1
_MAX_DECIMAL_SCALE = 1e6
_MAX_RANGE_PER_ROW = 8
_MIN_RANGE_LIMIT = 2**8


@inline_function
def find_value_range(column: Pointer, n_rows: int) -> tuple[float, float, bool]:
    """Return the minimum and maximum of `column[:n_rows]`, and whether all values are integers.

    NaN is ignored. One vector of NaN padding is written after the last row.
    """
    store(column, n_rows, np.nan)
    low = splat(np.inf, np.float64)
    high = splat(-np.inf, np.float64)
    start_row = 0
    min_remainder = max_remainder = splat(0, np.float64)
    while start_row < n_rows:
        values = load(column, start_row)
        low = minimum(low, values)
        high = maximum(high, values)
        remainder = values - round_lanes(values)
        min_remainder = minimum(min_remainder, remainder)
        max_remainder = maximum(max_remainder, remainder)
        start_row += VECTOR_LANES
    return reduce_min(low), reduce_max(high), reduce_max(max_remainder - min_remainder) == 0


@inline_function
def _are_decimals(column: Pointer, n_rows: int, decimal_scale: float) -> bool:
    """Return whether every value is the float nearest to a multiple of `1 / decimal_scale`.

    That must hold in float64 for all values, or in float32 for all. Distinct values then round to
    distinct multiples.
    """
    start_row = 0
    match_float64 = True
    match_float32 = True
    while start_row < n_rows and match_float64 | match_float32:
        values = load(column, start_row)
        nearest = round_lanes(values * decimal_scale) / decimal_scale
        is_number = values == values
        match_float64 &= not any_true(is_number & (nearest != values))
        nearest = convert_lanes(convert_lanes(nearest, np.float32), np.float64)
        match_float32 &= not any_true(is_number & (nearest != values))
        start_row += VECTOR_LANES
    return match_float64 | match_float32


@inline_function
def find_decimal_scale(
    column: Pointer, value_count: int, value_range: float, is_integral: bool, n_rows: int
) -> float:
    """Return the decimal scale of `column[:value_count]`, or 0 if counting sort does not apply.

    `column` must have been padded by `find_value_range`. `value_range` is its maximum minus its
    minimum. The limit on the scaled range depends on `n_rows`.
    """
    max_range = min(MAX_COUNTING_RANGE, max(_MAX_RANGE_PER_ROW * n_rows, _MIN_RANGE_LIMIT))
    decimal_scale = 1.0
    if is_integral:
        return 1.0 if value_range < max_range else 0.0
    while decimal_scale < _MAX_DECIMAL_SCALE and value_range * decimal_scale * 10 < max_range - 2:
        decimal_scale *= 10
    return (
        decimal_scale
        if decimal_scale > 1 and _are_decimals(column, value_count, decimal_scale)
        else 0.0
    )


@inline_function
def rank_by_counting(
    keys: Pointer,
    counts: Pointer,
    column: Pointer,
    n_rows: int,
    low: float,
    decimal_scale: float,
    make_consecutive: bool,
) -> int:
    """Fill `keys` with `1 + (value - low) * decimal_scale`, rounded. Return the maximum key.

    NaN becomes `MISSING_KEY`. If `make_consecutive`, the keys are then renumbered 1, 2, ..., with
    `counts` as a temporary buffer.
    """
    origin = round_lanes(splat(low * decimal_scale, np.float64))
    max_keys = splat(MISSING_KEY, np.int32)
    start_row = 0
    while start_row < n_rows:
        offsets = round_lanes(load(column, start_row) * decimal_scale) - origin + 1
        key_vector = convert_lanes(maximum(splat(MISSING_KEY, np.float64), offsets), np.int32)
        store(keys, start_row, key_vector)
        max_keys = maximum(max_keys, key_vector)
        start_row = start_row + VECTOR_LANES
    max_key = to_int64(reduce_max(max_keys))
    if not make_consecutive:
        return max_key
    for key in range(max_key + 1):
        counts[key] = 0
    for row in range(n_rows):
        counts[keys[row]] = 1
    counts[MISSING_KEY] = n_distinct = MISSING_KEY
    for key in range(1, max_key + 1):
        counts[key] = n_distinct = n_distinct + counts[key]
    if n_distinct < max_key:
        for row in range(n_rows):
            keys[row] = counts[keys[row]]
    return n_distinct
