"""The table of ranks, and the functions with which the grower reads it.

A *key* is the integer that a tree splits on: a numeric value's rank in its column, or a category's
rank in that tree's category order, which is looked up in `category_ranks`. Keys are positive int32
values, and `MISSING_KEY` marks a missing value. A *tile* is a buffer with one vector of keys per
row.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.gather_scatter import gather, gather_indirect
from bagwood.kernels.jit.pointer import Pointer, cast_pointer
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    any_true,
    convert_lanes,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
    store,
    to_vector_pointer,
    where,
)

MISSING_KEY = 0
MAX_KEY = 2**31 - 1
RANK_PADDING_BYTES = 4 * VECTOR_LANES  # Bytes that a read may extend past the last rank.
_ROW_MAJOR_SIZE_RATIO = (
    32  # A node with fewer than n_rows / this many rows reads the row-major ranks.
)


class Ranks(NamedTuple):
    """The ranks of a dense table, in 1 to 4 bytes each, stored column-major and row-major.

    Large nodes read `by_column`, and small nodes read `by_row`.
    """

    n_rows: int
    n_features: int
    by_column: Array1D[np.uint8]
    column_stride: int  # In bytes.
    column_rank_bytes: Array1D[
        np.int64
    ]  # (n_features,): bytes per rank in each column of `by_column`.
    by_row: Array1D[np.uint8]
    row_rank_bytes: int  # Bytes per rank in `by_row`, for all columns.
    # For each feature, the offset of its categories in a tree's `category_ranks`, or -1.
    category_offsets: Array1D[np.int32]


class CompressedKeys(NamedTuple):
    """The keys of a sparse table's nonzero values, in CSC or CSR form."""

    starts: Array1D[np.int64]
    indices: Array1D[np.int32]  # In CSC form, padded with one vector of zeros.
    keys: Array1D[np.int32]  # Padded like `indices`.


class SparseRanks[WorkspaceT](NamedTuple):
    """The ranks of a sparse table. `zero_keys` contains each feature's key for the value 0."""

    n_rows: int
    n_features: int
    by_column: CompressedKeys
    by_row: CompressedKeys
    zero_keys: Array1D[np.int32]
    category_offsets: Array1D[np.int32]  # All -1.
    workspace: WorkspaceT  # A thread's `SparseWorkspace`, or None in the shared instance.


class KeyRange(NamedTuple):
    """The range of a node's keys: scalars for one feature, or vectors for 16.

    `low` and `high` exclude missing values.
    """

    low: Vector
    high: Vector
    low_or_missing: Vector  # `MISSING_KEY` if any value is missing, otherwise `low`.


@inline_function
def make_rank_mask(rank_bytes: int) -> int:
    """Return the bit mask that selects the low `rank_bytes` bytes of an integer."""
    return (1 << 8 * rank_bytes) - 1


@inline_function
def has_32_bit_offsets(ranks: Ranks) -> bool:
    """Return whether every byte offset into `ranks.by_row` fits in 32 bits."""
    return ranks.n_rows * ranks.n_features * ranks.row_rank_bytes < 2**32


class KeyRangeAccumulator(NamedTuple):
    """Per-lane running minima and maxima, from which a `KeyRange` is computed."""

    low: Vector  # Biased by `MAX_KEY`, which wraps to negative for all keys but `MISSING_KEY`.
    high: Vector
    low_or_missing: Vector


@inline_function
def make_key_range_accumulator(max_key: int) -> KeyRangeAccumulator:
    """Return a `KeyRangeAccumulator` that contains no keys. Its minima start at `max_key`."""
    return KeyRangeAccumulator(
        splat(max_key, np.int32), splat(MISSING_KEY, np.int32), splat(max_key, np.int32)
    )


@inline_function
def accumulate_key_range(accumulator: KeyRangeAccumulator, keys: Vector) -> KeyRangeAccumulator:
    """Return `accumulator` updated with the vector `keys`."""
    biased_low = minimum(accumulator.low, keys + MAX_KEY)
    return KeyRangeAccumulator(
        biased_low, maximum(accumulator.high, keys), minimum(accumulator.low_or_missing, keys)
    )


@inline_function
def to_lane_key_ranges(accumulator: KeyRangeAccumulator) -> KeyRange:
    """Return the `KeyRange` of each lane of `accumulator`."""
    return KeyRange(accumulator.low - MAX_KEY, accumulator.high, accumulator.low_or_missing)


@inline_function
def _gather_with_stride(source: Pointer, rows: Pointer, stride: int) -> Vector:
    """Call `gather`, with a `stride` of 1 or 2 as a constant, which avoids a multiplication."""
    if stride == 1:
        return gather(source, rows, 1)
    if stride == 2:
        return gather(source, rows, 2)
    return gather(source, rows, stride)


@inline_function
def read_column_keys(
    ranks: Ranks,
    category_ranks: Pointer,
    feature: int,
    rows: Pointer,
    row_count: int,
    keys: Pointer,
) -> KeyRange:
    """Fill `keys` with the keys of `feature` for `rows[:row_count]`, and return their range.

    `rows` must be padded to a multiple of `VECTOR_LANES`.
    """
    # For a small fraction of the rows, column-major reads would miss the cache on every value.
    if row_count * _ROW_MAJOR_SIZE_RATIO < ranks.n_rows:
        rank_bytes = ranks.row_rank_bytes
        stride = ranks.row_rank_bytes * ranks.n_features
        source = cast_pointer(ranks.by_row + feature * rank_bytes, np.int32)
    else:
        rank_bytes = stride = ranks.column_rank_bytes[feature]
        source = cast_pointer(ranks.by_column + feature * ranks.column_stride, np.int32)
    category_offset = ranks.category_offsets[feature]
    accumulator = make_key_range_accumulator(MAX_KEY)
    start = 0
    while start < row_count:
        if category_offset < 0:
            key_vector = _gather_with_stride(source, rows + start, stride) & make_rank_mask(
                rank_bytes
            )
        else:
            key_vector = gather_indirect(
                category_ranks + category_offset,
                make_rank_mask(rank_bytes),
                source,
                rows + start,
                stride,
            )
        store(keys, start, key_vector)
        accumulator = accumulate_key_range(accumulator, key_vector)
        start += VECTOR_LANES
    low = np.int32(reduce_min(accumulator.low) - MAX_KEY)
    return KeyRange(low, reduce_max(accumulator.high), reduce_min(accumulator.low_or_missing))


@inline_function
def _map_categories_to_keys(
    category_ranks: Pointer, category_offsets: Vector, tile: Pointer, row_count: int
) -> KeyRangeAccumulator:
    """Replace category codes in `tile` with keys, in the lanes where `category_offsets >= 0`.

    Return the accumulated key range of all lanes.
    """
    accumulator = make_key_range_accumulator(MAX_KEY)
    vectors = to_vector_pointer(tile)
    is_categorical = category_offsets >= 0
    i = 0
    while i < row_count:
        stored_ranks = vectors[i]
        vectors[i] = is_categorical & category_offsets + stored_ranks
        keys = where(
            is_categorical, gather(category_ranks, tile + i * VECTOR_LANES, 4), stored_ranks
        )
        vectors[i], accumulator, i = keys, accumulate_key_range(accumulator, keys), i + 1
    return accumulator


@inline_function
def read_feature_tile(
    ranks: Ranks,
    category_ranks: Pointer,
    features: Pointer,
    are_consecutive: bool,
    rows: Pointer,
    row_count: int,
    tile: Pointer,
) -> KeyRange:
    """Fill `tile` with the keys of 16 `features` for `rows[:row_count]`, one feature per lane.

    Return the key range of each lane. `are_consecutive` states that `features` are consecutive
    indices. Lanes past the last feature are undefined.
    """
    rank_bytes = ranks.row_rank_bytes
    row_stride = ranks.row_rank_bytes * ranks.n_features
    vectors = to_vector_pointer(tile)
    category_offsets = gather(ranks.category_offsets, features, 4)
    byte_offsets = tile + row_count * VECTOR_LANES
    store(byte_offsets, 0, load(features, 0) * rank_bytes)
    use_vector_load = are_consecutive & (rank_bytes != 3)  # No dtype has 3-byte lanes.
    accumulator = make_key_range_accumulator(MAX_KEY)
    source = ranks.by_row + use_vector_load * features[0] * rank_bytes
    i = 0
    while i < row_count:
        row_pointer = source + rows[i] * row_stride
        if not use_vector_load:
            keys = gather(cast_pointer(row_pointer, np.int32), byte_offsets, 1) & make_rank_mask(
                rank_bytes
            )
        elif rank_bytes == 1:
            keys = convert_lanes(load(row_pointer, 0), np.int32)
        elif rank_bytes == 2:
            keys = convert_lanes(load(cast_pointer(row_pointer, np.uint16), 0), np.int32)
        else:
            keys = load(cast_pointer(row_pointer, np.int32), 0)
        vectors[i], accumulator, i = keys, accumulate_key_range(accumulator, keys), i + 1
    if any_true(category_offsets >= 0):
        accumulator = _map_categories_to_keys(category_ranks, category_offsets, tile, row_count)
    return to_lane_key_ranges(accumulator)


@inline_function
def read_node_tile(
    ranks: Ranks,
    category_ranks: Pointer,
    features: Vector,
    rows: Pointer,
    row_count: int,
    tile: Pointer,
) -> KeyRange:
    """Like `read_feature_tile`, but `rows` contains `row_count` vectors, with one row per lane.

    Requires `has_32_bit_offsets(ranks)`.
    """
    rank_bytes = ranks.row_rank_bytes
    source = cast_pointer(ranks.by_row, np.int32)
    vectors = to_vector_pointer(tile)
    store(tile, 0, features)
    category_offsets = gather(ranks.category_offsets, tile, 4)
    feature_offsets = features * rank_bytes
    i = 0
    # A separate loop, because loading a lane immediately after storing its vector is slow.
    while i < row_count:
        vectors[i] = to_vector_pointer(rows)[i] * (rank_bytes * ranks.n_features) + feature_offsets
        i = i + 1
    accumulator = make_key_range_accumulator(MAX_KEY)
    i = 0
    while i < row_count:
        keys = gather(source, tile + i * VECTOR_LANES, 1) & make_rank_mask(rank_bytes)
        vectors[i], accumulator, i = keys, accumulate_key_range(accumulator, keys), i + 1
    if any_true(category_offsets >= 0):
        accumulator = _map_categories_to_keys(category_ranks, category_offsets, tile, row_count)
    return to_lane_key_ranges(accumulator)


@inline_function
def write_rank(destination: Pointer, rank_bytes: int, rank: int) -> None:
    """Write `rank` as `rank_bytes` bytes at the byte pointer `destination`."""
    if rank_bytes == 1:
        destination[0] = rank
    elif rank_bytes == 4:
        cast_pointer(destination, np.int32)[0] = rank
    else:
        # For 2 bytes, the uint16 store overwrites this byte.
        destination[rank_bytes - 1] = rank >> 16
        cast_pointer(destination, np.uint16)[0] = rank


@inline_function
def write_category_ranks(
    shared_ranks: Ranks | None,
    thread_ranks: Ranks,
    category_ranks: Pointer,
    rows: Pointer,
    row_count: int,
) -> None:
    """Write a tree's category keys for `rows[:row_count]` into the thread's copy of the ranks.

    The category codes are read from `shared_ranks`. If that is None, `thread_ranks` is not a copy,
    and nothing is written.
    """


@write_category_ranks.register(Ranks)
def _write_category_ranks_thread_copy(
    shared_ranks: Ranks, thread_ranks: Ranks, category_ranks: Pointer, rows: Pointer, row_count: int
) -> None:
    for feature in range(thread_ranks.n_features):
        category_offset = shared_ranks.category_offsets[feature]
        rank_bytes = thread_ranks.column_rank_bytes[feature]
        if category_offset == thread_ranks.category_offsets[feature]:
            continue
        for i in range(row_count):
            byte_offset = feature * thread_ranks.column_stride + rows[i] * rank_bytes
            category = cast_pointer(shared_ranks.by_column + byte_offset, np.int32)[
                0
            ] & make_rank_mask(rank_bytes)
            key = category_ranks[category_offset + category]
            write_rank(thread_ranks.by_column + byte_offset, rank_bytes, key)
            flat_index = rows[i] * thread_ranks.n_features + feature
            write_rank(
                thread_ranks.by_row + flat_index * thread_ranks.row_rank_bytes,
                thread_ranks.row_rank_bytes,
                key,
            )
