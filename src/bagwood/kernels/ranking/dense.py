"""Convert the columns of a dense table to ranks.

Columns with a small range of integers or decimals are ranked by counting sort. For the others, each
value is *packed*: its leading bits and its row index are combined in one uint64. The caller sorts
those with NumPy's vectorized sort, which is many times faster than any argsort.

Random splits need `proportional` ranks, whose differences are proportional to those of the values:
see kernels/ranking/proportional_ranks.py.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import DenseMatrix
from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, cast_pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.jit.simd import VECTOR_LANES, bit_length, convert_lanes, load, store
from bagwood.kernels.ranking.counting_sort import (
    find_decimal_scale,
    find_value_range,
    rank_by_counting,
)
from bagwood.kernels.ranking.proportional_ranks import (
    MAX_GAP_RATIO,
    MAX_ROWS_WITHOUT_SORT,
    PROPORTIONAL_KEY_RANGE,
    compute_half_gap,
    compute_key_scale,
    try_rank_without_sort,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, Ranks, make_rank_mask, write_rank

_TILE_SIZE = 64  # Rows per cache block in a transposition.


class RankingWorkspace(NamedTuple):
    """One thread's buffers for ranking a batch of columns."""

    columns: Array2D[np.float64]  # (n_columns, padded_rows)
    packed: Array2D[np.uint64]  # (n_columns, n_rows), for the columns that need a sort.
    packed_features: Array1D[np.int64]  # The feature index of each packed column.
    is_lossless: Array1D[np.bool_]  # For each packed column, whether no value bits were lost.
    keys: Array1D[np.int32]  # (padded_rows,)
    counts: Array1D[np.int32]  # (MAX_COUNTING_RANGE + 2,)
    padded_rows: int  # At least n_rows + VECTOR_LANES.
    row_bits: int  # The low bits of a packed value that contain its row index.


def compute_max_rank_bytes(
    dtype: np.dtype, n_rows: int, max_categories: int, proportional: bool
) -> int:
    """Return an upper bound on the bytes per rank for a table of `dtype` with `n_rows` rows."""
    max_key = int(PROPORTIONAL_KEY_RANGE) if proportional else max(n_rows, 2**8)
    if dtype == np.uint8:  # Always ranked by counting sort.
        max_key = 2**8
    return (max(max_key, max_categories + 1).bit_length() + 7) // 8


@kernel
def copy_columns(
    matrix: DenseMatrix,
    row_order: Array1D[np.int32],
    start_feature: int,
    end_feature: int,
    columns: Array2D[np.float64],
) -> None:
    """Copy `matrix[row_order, start_feature:end_feature]`, transposed, to `columns` as float64.

    `columns` has shape (at least end_feature - start_feature, at least len(row_order)).
    """
    n_rows = len(row_order)
    column_stride = columns.shape[1]
    matrix, row_order, columns = to_pointers((matrix, row_order, columns))
    for start_row in range(0, n_rows, _TILE_SIZE):
        for column_index in range(end_feature - start_feature):
            source = matrix.values + (start_feature + column_index) * matrix.column_stride
            for row in range(start_row, min(start_row + _TILE_SIZE, n_rows)):
                # Adding zero turns -0.0 into 0.0.
                columns[column_index * column_stride + row] = (
                    source[row_order[row] * matrix.row_stride] + 0.0
                )


@inline_function
def _write_column_ranks(ranks: Ranks, feature: int, keys: Pointer, max_key: int) -> None:
    """Store `keys` as column `feature` of `ranks.by_column`, in just enough bytes for `max_key`."""
    column = ranks.by_column + feature * ranks.column_stride
    ranks.column_rank_bytes[feature] = rank_bytes = bit_length(max_key | 1) + 7 >> 3
    start_row = 0
    while start_row < ranks.n_rows:
        key_vector = load(keys, start_row)
        if rank_bytes == 1:
            store(column, start_row, convert_lanes(key_vector, np.uint8))
        elif rank_bytes == 2:
            store(cast_pointer(column, np.uint16), start_row, convert_lanes(key_vector, np.uint16))
        elif rank_bytes == 3:
            # Each 4-byte store overwrites the excess byte of the previous one.
            for row in range(start_row, start_row + VECTOR_LANES):
                cast_pointer(column + 3 * row, np.int32)[0] = keys[row]
        else:
            store(cast_pointer(column, np.int32), start_row, key_vector)
        start_row += VECTOR_LANES


@inline_function
def pack_sort_keys(column: Pointer, n_rows: int, row_bits: int, packed: Pointer) -> bool:
    """Fill `packed` with each value's sort key, with the low `row_bits` replaced by the row index.

    NaN sorts last. Return whether the replaced bits were zero in every value, as they are for
    float32 input.
    """
    bits = cast_pointer(column, np.int64)
    combined_bits = 0
    for row in range(n_rows):
        sort_key = bits[row] ^ (bits[row] >> 63 | -(2**63)) if column[row] == column[row] else -1
        packed[row] = sort_key >> row_bits << row_bits | row
        combined_bits |= bits[row]
    return combined_bits & (1 << row_bits) - 1 == 0


@kernel
def rank_or_pack_columns(
    ranks: Ranks,
    workspace: RankingWorkspace,
    start_feature: int,
    end_feature: int,
    proportional: bool,
) -> int:
    """Rank the features in range(start_feature, end_feature) that need no sort; pack the others.

    `workspace.columns` must contain those features, from `copy_columns`. Return the number of
    packed columns, or -1 if a value is infinite.
    """
    ranks, workspace = to_pointers((ranks, workspace))
    n_rows = ranks.n_rows
    n_packed = 0
    may_skip_sort = proportional and ranks.n_rows <= MAX_ROWS_WITHOUT_SORT
    for feature in range(start_feature, end_feature):
        column = workspace.columns + (feature - start_feature) * workspace.padded_rows
        low, high, is_integral = find_value_range(column, n_rows)
        if low == -np.inf or high == np.inf:
            return -1
        is_categorical = ranks.category_offsets[feature] >= 0
        if is_categorical or low > high:
            low = 0.0
            high = max(high, 0.0)
        keys = workspace.keys
        counts = workspace.counts
        packed = workspace.packed + n_packed * n_rows
        decimal_scale = (
            1.0
            if is_categorical
            else find_decimal_scale(column, n_rows, high - low, is_integral, n_rows)
        )
        if decimal_scale:
            make_consecutive = not (proportional or is_categorical)
            max_key = rank_by_counting(
                keys, counts, column, n_rows, low, decimal_scale, make_consecutive
            )
        elif may_skip_sort and try_rank_without_sort(
            column, n_rows, low, high, keys, counts, cast_pointer(packed, np.int32)
        ):
            max_key = int(PROPORTIONAL_KEY_RANGE)
        else:
            workspace.is_lossless[n_packed] = pack_sort_keys(
                column, n_rows, workspace.row_bits, packed
            )
            workspace.packed_features[n_packed] = feature
            n_packed += 1
            continue
        _write_column_ranks(ranks, feature, keys, max_key)
    return n_packed


@inline_function
def _shell_sort(column: Pointer, packed: Pointer, row_count: int, row_mask: int) -> None:
    """Sort `packed[:row_count]` in place, by the exact values of its rows in `column`."""
    gap = row_count
    while gap > 1:
        gap = max(gap * 7 >> 4, 1)
        for i in range(gap, row_count):
            item = packed[i]
            j = i
            while j >= gap and column[packed[j - gap] & row_mask] > column[item & row_mask]:
                packed[j] = packed[j - gap]
                j -= gap
            packed[j] = item


class _SortedColumn(NamedTuple):
    """The non-missing rows of a column, sorted by their packed values."""

    column: Pointer
    packed: Pointer
    row_count: int
    row_mask: int
    is_lossless: bool


@inline_function
def _get_sorted_value(sorted_column: _SortedColumn, index: int) -> float:
    """Return the exact value at `index` in the order of `sorted_column`."""
    if not sorted_column.is_lossless:
        return sorted_column.column[sorted_column.packed[index] & sorted_column.row_mask]
    # Decoding the packed value avoids a cache miss in `column`.
    sort_key = sorted_column.packed[index]
    return np.int64((sort_key ^ (~sort_key >> 63 | -(2**63))) & ~sorted_column.row_mask).view(
        np.float64
    )


@inline_function
def _compute_key_spacing(sorted_column: _SortedColumn) -> tuple[float, float]:
    """Return the number of keys per unit of half gap, and the cap on a single half gap.

    Without the cap, a sentinel value such as 1e9 at either end would use up the key range.
    """
    largest_gap = second_gap = other_gaps_sum = 0.0
    low = previous = _get_sorted_value(sorted_column, 0)
    for i in range(1, sorted_column.row_count):
        value = _get_sorted_value(sorted_column, i)
        gap = compute_half_gap(previous, value)
        previous = value
        if gap > second_gap:
            gap, second_gap, largest_gap = second_gap, min(gap, largest_gap), max(gap, largest_gap)
        other_gaps_sum += gap
    max_gap = MAX_GAP_RATIO * other_gaps_sum
    if other_gaps_sum == 0 or largest_gap <= max_gap:
        return compute_key_scale(compute_half_gap(low, previous)), np.inf
    return compute_key_scale(other_gaps_sum + min(second_gap, max_gap) + max_gap), max_gap


@inline_function
def _assign_keys(sorted_column: _SortedColumn, proportional: bool, keys: Pointer) -> int:
    """Fill `keys` for the rows of `sorted_column`. Return the maximum key, or -1 if unsorted."""
    scale, max_gap = _compute_key_spacing(sorted_column) if proportional else (0.0, 0.0)
    key = 1
    origin_position = 1.0
    origin = previous = _get_sorted_value(sorted_column, 0)
    for i in range(sorted_column.row_count):
        value = _get_sorted_value(sorted_column, i)
        if value < previous:
            return -1
        key += value > previous
        if proportional:
            if compute_half_gap(previous, value) > max_gap:  # Cap the gap; restart after it.
                origin_position = (
                    origin_position + (compute_half_gap(origin, previous) + max_gap) * scale
                )
                origin = value
            key = max(
                key,
                int(
                    min(
                        origin_position + compute_half_gap(origin, value) * scale,
                        PROPORTIONAL_KEY_RANGE + 1,
                    )
                ),
            )
        keys[sorted_column.packed[i] & sorted_column.row_mask] = key
        previous = value
    return key


@inline_function
def _sort_tied_rows(sorted_column: _SortedColumn) -> None:
    """Sort each unsorted group of rows with equal leading bits by the rows' exact values."""
    tie_start = 0
    is_unsorted = False
    for i in range(1, sorted_column.row_count + 1):
        if (
            i == sorted_column.row_count
            or (sorted_column.packed[i] ^ sorted_column.packed[tie_start]) & ~sorted_column.row_mask
        ):
            if is_unsorted:
                _shell_sort(
                    sorted_column.column,
                    sorted_column.packed + tie_start,
                    i - tie_start,
                    sorted_column.row_mask,
                )
            tie_start = i
            is_unsorted = False
        else:
            is_unsorted |= _get_sorted_value(sorted_column, i) < _get_sorted_value(
                sorted_column, i - 1
            )


@inline_function
def assign_sorted_keys(
    column: Pointer,
    packed: Pointer,
    row_count: int,
    row_bits: int,
    is_lossless: bool,
    proportional: bool,
    keys: Pointer,
) -> int:
    """Fill `keys`, indexed by row, from the sorted `packed[:row_count]`. Return the maximum key."""
    row_mask = (1 << row_bits) - 1
    while packed[row_count - 1] | row_mask == -1:
        row_count -= 1
        keys[packed[row_count] & row_mask] = MISSING_KEY
    sorted_column = _SortedColumn(column, packed, row_count, row_mask, is_lossless)
    max_key = -1
    while max_key < 0:
        max_key = _assign_keys(sorted_column, proportional, keys)
        if max_key < 0:
            _sort_tied_rows(sorted_column)
    return max_key


@kernel
def rank_sorted_columns(
    ranks: Ranks, workspace: RankingWorkspace, start_feature: int, n_packed: int, proportional: bool
) -> None:
    """Rank the `n_packed` columns that `rank_or_pack_columns` packed.

    Each of `workspace.packed[:n_packed]` must be sorted, and `workspace.columns` must still contain
    the features from `start_feature` on.
    """
    ranks, workspace = to_pointers((ranks, workspace))
    for packed_index in range(n_packed):
        feature = workspace.packed_features[packed_index]
        row_count = ranks.n_rows
        keys = workspace.keys
        column = workspace.columns + (feature - start_feature) * workspace.padded_rows
        packed = cast_pointer(workspace.packed + packed_index * row_count, np.int64)
        max_key = assign_sorted_keys(
            column,
            packed,
            row_count,
            workspace.row_bits,
            workspace.is_lossless[packed_index],
            proportional,
            keys,
        )
        _write_column_ranks(ranks, feature, keys, max_key)


@inline_function
def _transpose_ranks(ranks: Ranks, start_row: int, end_row: int, row_rank_bytes: int) -> None:
    """Copy `ranks.by_column` to `ranks.by_row` in square tiles, so that both stay in the cache."""
    n_features = ranks.n_features
    tile_start_feature = 0
    while tile_start_feature < n_features:
        for tile_start_row in range(start_row, end_row, _TILE_SIZE):
            for feature in range(
                tile_start_feature, min(tile_start_feature + _TILE_SIZE, n_features)
            ):
                column = ranks.by_column + feature * ranks.column_stride
                rank_bytes = ranks.column_rank_bytes[feature]
                row = tile_start_row
                tile_end_row = min(tile_start_row + _TILE_SIZE, end_row)
                rank_mask = make_rank_mask(rank_bytes)
                while row < tile_end_row:
                    destination = ranks.by_row + (row * n_features + feature) * row_rank_bytes
                    write_rank(
                        destination,
                        row_rank_bytes,
                        cast_pointer(column + row * rank_bytes, np.int32)[0] & rank_mask,
                    )
                    row += 1
        tile_start_feature += _TILE_SIZE


@kernel
def fill_row_major_ranks(ranks: Ranks, start_row: int, end_row: int) -> None:
    """Fill the rows in range(start_row, end_row) of `ranks.by_row` from `ranks.by_column`."""
    ranks = to_pointers(ranks)
    if ranks.row_rank_bytes == 1:  # A constant argument specializes the loop, without branches.
        _transpose_ranks(ranks, start_row, end_row, 1)
    elif ranks.row_rank_bytes == 2:
        _transpose_ranks(ranks, start_row, end_row, 2)
    else:
        _transpose_ranks(ranks, start_row, end_row, ranks.row_rank_bytes)
