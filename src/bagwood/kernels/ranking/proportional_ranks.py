"""Proportional ranks for random splits: keys whose differences follow those of the values.

A uniform draw between two such keys is a uniform draw between their values. A value's *position* is
its offset in the column's range, scaled to `PROPORTIONAL_KEY_RANGE`, and a *gap* is the difference
between consecutive sorted values. The key is the position rounded down, unless distinct values
would collide, or a sentinel such as 1e9 would compress most values into few keys. Only those cases
need a sort.
"""

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    bit_length,
    convert_lanes,
    count_set_bits,
    count_true,
    load,
    maximum,
    splat,
    store,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY

_RANGE_BITS = 30
PROPORTIONAL_KEY_RANGE = 2.0**_RANGE_BITS
MAX_GAP_RATIO = 64  # Caps a gap at this multiple of the sum of all but the two largest gaps.
MAX_ROWS_WITHOUT_SORT = 2**15  # With more rows, two positions nearly always collide.
_MIN_OCCUPIED_INTERVALS = 7


@inline_function
def compute_half_gap(lower: float, upper: float | Vector) -> float | Vector:
    """Return `(upper - lower) / 2`."""
    return upper * 0.5 - lower * 0.5  # The full difference could overflow.


@inline_function
def compute_key_scale(half_range: float) -> float:
    """Return the number of keys per unit of half gap, for values that span `2 * half_range`."""
    return PROPORTIONAL_KEY_RANGE / max(half_range, 1e-290)


@inline_function
def _is_collision_free(
    column: Pointer, keys: Pointer, n_unchecked: int, hash_table: Pointer, unchecked_rows: Pointer
) -> bool:
    """Return whether rows in `unchecked_rows[:n_unchecked]` with equal keys have equal values.

    Each row is compared with the last row written to its slot in `hash_table`. If that row has a
    different key, the row is retried with a new hash function. `unchecked_rows` is overwritten.
    """
    hash_shift = 32 - bit_length(max(2 * n_unchecked - 1, 1))
    hash_multiplier = 0x9E3779B9
    while n_unchecked:
        for i in range(n_unchecked):
            hash_table[(keys[unchecked_rows[i]] * hash_multiplier & 0xFFFFFFFF) >> hash_shift] = (
                unchecked_rows[i]
            )
        n_remaining = 0
        has_collision = False
        for i in range(n_unchecked):
            unchecked_rows[n_remaining] = row = unchecked_rows[i]
            other_row = hash_table[(keys[row] * hash_multiplier & 0xFFFFFFFF) >> hash_shift]
            n_remaining += keys[other_row] != keys[row]
            has_collision |= (keys[other_row] == keys[row]) & (
                abs(column[other_row] - column[row]) > 0
            )
        if has_collision:
            return False
        n_unchecked = n_remaining
        hash_multiplier = hash_multiplier * 0x85EBCA6B & 0xFFFFFFFF
    return True


@inline_function
def try_rank_without_sort(
    column: Pointer,
    row_count: int,
    low: float,
    high: float,
    keys: Pointer,
    hash_table: Pointer,
    candidate_rows: Pointer,
) -> bool:
    """Fill `keys` with the positions of `column[:row_count]`. Return whether they are valid keys.

    `low` and `high` are the column's minimum and maximum. `hash_table` and `candidate_rows` are
    temporary buffers of `2 * MAX_ROWS_WITHOUT_SORT` and `row_count` elements.
    """
    scale = compute_key_scale(compute_half_gap(low, high))
    start_row = 0
    n_float64_values = 0
    while start_row < row_count:
        values = load(column, start_row)
        positions = maximum(
            splat(MISSING_KEY, np.float64), 1 + compute_half_gap(low, values) * scale
        )
        store(keys, start_row, convert_lanes(positions, np.int32))
        float32_error = convert_lanes(convert_lanes(values, np.float32), np.float64) - values
        n_float64_values = n_float64_values + count_true((float32_error < 0) | (float32_error > 0))
        start_row = start_row + VECTOR_LANES
    # Above this magnitude, distinct float32 values are always at least two keys apart.
    max_collision_magnitude = np.inf if n_float64_values else 2.0**26 / scale
    occupied_intervals = 0
    n_candidates = 0
    for row in range(row_count):
        candidate_rows[n_candidates] = row
        n_candidates += abs(column[row]) <= max_collision_magnitude
        occupied_intervals |= 1 << (to_int64(keys[row]) >> _RANGE_BITS - 5)
    # If 7 of the range's 32 equal intervals contain values, three disjoint ranges between values
    # each span an interval. The two largest gaps cannot be in all three, so they are below the cap.
    return count_set_bits(occupied_intervals) >= _MIN_OCCUPIED_INTERVALS and _is_collision_free(
        column, keys, n_candidates, hash_table, candidate_rows
    )
