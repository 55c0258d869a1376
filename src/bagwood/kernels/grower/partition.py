"""Partition a node's rows between its two children, stably and without data-dependent branches."""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.criteria.growth_context import ThresholdCandidate
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.gather_scatter import compress_store
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    compare_in_range,
    count_true,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
    where,
)
from bagwood.kernels.ranking.ranked_table import MAX_KEY, MISSING_KEY
from bagwood.kernels.tree.thresholds import NO_ROW


class NearestRows(NamedTuple):
    """In each lane, the rows whose keys are closest to a threshold, from below and from above.

    `key_below` and `key_above` are rotated: adding TOP_KEY - threshold overflows int32 for keys
    above the threshold. So the key just above it is the smallest, and the key at or just below it
    the largest.
    """

    key_below: Vector
    key_above: Vector
    row_below: Vector
    row_above: Vector


@inline_function
def make_empty_nearest_rows(threshold: int | Vector) -> NearestRows:
    """Return the initial `NearestRows`, with NO_ROW on each side. MISSING keys never update it."""
    rotated_missing = splat(MISSING_KEY, np.int32) + (MAX_KEY - threshold)
    no_row = splat(NO_ROW, np.int32)
    return NearestRows(
        rotated_missing, splat(MAX_KEY, np.int32) + (MAX_KEY - threshold), no_row, no_row
    )


@inline_function
def update_nearest_rows(
    nearest: NearestRows, threshold: int | Vector, keys: Vector, rows: Vector
) -> NearestRows:
    """Return `nearest`, updated in the lanes where `keys` are closer to `threshold`."""
    rotated_keys = keys + (MAX_KEY - threshold)
    return NearestRows(
        maximum(nearest.key_below, rotated_keys),
        minimum(nearest.key_above, rotated_keys),
        where(rotated_keys > nearest.key_below, rows, nearest.row_below),
        where(rotated_keys < nearest.key_above, rows, nearest.row_above),
    )


@inline_function
def compute_left_mask(keys: Vector, threshold: int | Vector, missing_right: int | Vector) -> Vector:
    """Return a mask of the `keys` that go left. `missing_right` is 0 or 1."""
    return compare_in_range(keys, MISSING_KEY + missing_right, threshold)


@inline_function
def partition_node_rows(
    rows: Pointer,
    sample_counts: Pointer,
    keys: Pointer,
    row_count: int,
    threshold: ThresholdCandidate,
    right_start: int,
) -> tuple[int, int, int]:
    """Compact the left child's rows in place, and move the right child's to `right_start`.

    `rows` and `keys` must be padded with their last element. Return the left child's row count, and
    a row with the closest key below and above `threshold`, each NO_ROW if there is none.
    """
    nearest = make_empty_nearest_rows(threshold.key)
    n_left = 0
    start = 0
    while start < row_count:
        block_keys = load(keys, start)
        block_rows = load(rows, start)
        block_counts = load(sample_counts, start)
        is_left = compute_left_mask(block_keys, threshold.key, threshold.missing_right)
        compress_store(rows, n_left, block_rows, is_left)
        compress_store(sample_counts, n_left, block_counts, is_left)
        compress_store(rows, right_start + start - n_left, block_rows, ~is_left)
        compress_store(sample_counts, right_start + start - n_left, block_counts, ~is_left)
        nearest = update_nearest_rows(nearest, threshold.key, block_keys, block_rows)
        n_left = n_left + count_true(is_left)
        start = start + VECTOR_LANES
    n_left -= (start - row_count) * (
        MISSING_KEY + threshold.missing_right <= keys[row_count - 1] <= threshold.key
    )
    row_below = reduce_max(
        where(nearest.key_below == reduce_max(nearest.key_below), nearest.row_below, NO_ROW)
    )
    row_above = reduce_max(
        where(nearest.key_above == reduce_min(nearest.key_above), nearest.row_above, NO_ROW)
    )
    return n_left, row_below, row_above
