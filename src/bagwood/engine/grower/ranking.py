"""Convert a dense or sparse table to ranks, once for all the trees of a forest.

A *rank* is a positive integer that preserves the order of a column's values. Dense ranks take 1
to 4 bytes. A sparse table is never densified: only its nonzero entries are ranked, and each
column has one more rank for its zeros. Both forms are stored by column and by row.
"""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.tree.kernel_arguments import find_categorical_columns, to_kernel_matrix
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.ranking.counting_sort import MAX_COUNTING_RANGE
from bagwood.kernels.ranking.dense import (
    RankingWorkspace,
    compute_max_rank_bytes,
    copy_columns,
    fill_row_major_ranks,
    rank_or_pack_columns,
    rank_sorted_columns,
)
from bagwood.kernels.ranking.ranked_table import (
    RANK_PADDING_BYTES,
    CompressedKeys,
    Ranks,
    SparseRanks,
    make_rank_mask,
)
from bagwood.kernels.ranking.sparse import (
    SparseRankingWorkspace,
    rank_or_pack_sparse_columns,
    rank_sorted_sparse_columns,
)
from bagwood.parallel.threads import cache_per_thread, make_slices, map_tasks

_MIN_VALUES_PER_TASK = 2**16  # Enough work to amortize the overhead of a thread.
_MAX_VALUES_PER_BATCH = 2**21  # Bounds the size of each thread's workspace.
_MIN_ROWS_PER_TASK = 256  # A task then reads several cache lines from each column.
_CACHE_LINE_BYTES = 64


def rank_dense_table(
    table: Table, row_order: NDArray[np.int32], proportional: bool, n_threads: int
) -> Ranks:
    """Rank the rows listed in `row_order`, which become rows 0, 1, ... of the result.

    With `proportional`, differences between ranks are proportional to those between values.
    """
    n_rows = len(row_order)
    n_features = table.values.shape[1]
    categories = find_categorical_columns(table.n_levels)
    # Vector lanes beyond the last feature read one extra entry.
    slot_starts = np.full(n_features + 1, -1, np.int32)
    slot_starts[categories.features] = categories.first_slot[:-1]
    max_rank_bytes = compute_max_rank_bytes(
        table.values.dtype, n_rows, int(table.n_levels.max()), proportional
    )
    column_stride = (n_rows + VECTOR_LANES) * max_rank_bytes
    by_column = np.empty(n_features * column_stride + RANK_PADDING_BYTES, np.uint8)
    rank_bytes = np.empty(n_features, np.intp)
    ranks = Ranks(
        n_rows, n_features, by_column, column_stride, rank_bytes, by_column, 0, slot_starts
    )

    _fill_column_ranks(table, row_order, ranks, proportional, n_threads)
    row_rank_bytes = int(rank_bytes.max())
    by_row = np.empty(n_rows * n_features * row_rank_bytes + RANK_PADDING_BYTES, np.uint8)
    ranks = ranks._replace(by_row=by_row, row_rank_bytes=row_rank_bytes)
    row_tasks = make_slices(n_rows, max(8 * _MIN_VALUES_PER_TASK // n_features, _MIN_ROWS_PER_TASK))
    map_tasks(lambda rows: fill_row_major_ranks(ranks, rows.start, rows.stop), row_tasks, n_threads)
    return ranks


def read_column_ranks(ranks: Ranks, feature: int) -> NDArray[np.uint32]:
    """Return the ranks of `feature` as uint32, shaped (n_rows,)."""
    rank_bytes = int(ranks.column_rank_bytes[feature])
    byte_offset = feature * ranks.column_stride
    return np.ndarray(
        ranks.n_rows, "<u4", ranks.by_column, byte_offset, (rank_bytes,)
    ) & make_rank_mask(rank_bytes)


def _fill_column_ranks(
    table: Table, row_order: NDArray[np.int32], ranks: Ranks, proportional: bool, n_threads: int
) -> None:
    """Write the column-major ranks and each column's rank size into `ranks`.

    Raises the table's error if a value is infinite.
    """
    n_rows = ranks.n_rows
    n_features = ranks.n_features
    matrix = to_kernel_matrix(table.values)
    padded_rows = n_rows + VECTOR_LANES
    # In a row-major table, read a full cache line of each row if memory and thread count allow.
    columns_per_read = (
        _CACHE_LINE_BYTES // table.values.itemsize if table.values.flags.c_contiguous else 1
    )
    batch_size = min(
        columns_per_read, _MAX_VALUES_PER_BATCH // n_rows, n_features // (4 * n_threads)
    )
    batch_size = min(max(batch_size, _MIN_VALUES_PER_TASK // n_rows, 1), n_features)
    get_thread_workspace = cache_per_thread(
        lambda: RankingWorkspace(
            columns=np.empty((batch_size, padded_rows)),
            packed=np.empty((batch_size, n_rows), np.uint64),
            packed_features=np.empty(batch_size, np.intp),
            is_lossless=np.empty(batch_size, np.bool_),
            keys=np.zeros(padded_rows, np.int32),
            counts=np.empty(MAX_COUNTING_RANGE + 2, np.int32),
            padded_rows=padded_rows,
            row_bits=n_rows.bit_length(),
        )
    )

    def rank_columns(features: slice) -> None:
        workspace = get_thread_workspace()
        copy_columns(matrix, row_order, features.start, features.stop, workspace.columns)
        n_packed = rank_or_pack_columns(
            ranks, workspace, features.start, features.stop, proportional
        )
        if n_packed < 0:
            raise table.make_infinity_error()
        workspace.packed[:n_packed].sort()
        rank_sorted_columns(ranks, workspace, features.start, n_packed, proportional)

    map_tasks(rank_columns, make_slices(n_features, batch_size), n_threads)


_SPARSE_VALUES_PER_TASK = 2**18


def _make_sparse_entries(matrix: Any, keys: NDArray[np.int32], indices: NDArray) -> CompressedKeys:
    """Return `keys` and `indices` in the compressed structure of the CSR or CSC `matrix`."""
    return CompressedKeys(matrix.indptr.astype(np.intp), indices.astype(np.int32, copy=False), keys)


def rank_sparse_table(
    table: Table, row_order: NDArray[np.int32], proportional: bool, n_threads: int
) -> SparseRanks:
    """Like `rank_dense_table`, for a sparse `table`.

    The result has no workspace: each thread must attach its own.
    """
    matrix = table.values[row_order].tocsc()
    matrix.eliminate_zeros()
    (n_rows, n_features) = matrix.shape
    kernel_matrix = to_kernel_matrix(matrix)
    n_values = matrix.nnz
    column_capacity = int(np.diff(matrix.indptr).max()) + 1 + VECTOR_LANES
    row_bits = n_rows.bit_length()
    packed = np.empty(n_values + n_features, np.uint64)
    n_packed = np.empty(n_features, np.intp)
    keys = np.zeros(n_values + VECTOR_LANES, np.int32)
    zero_keys = np.empty(n_features, np.int32)
    get_thread_workspace = cache_per_thread(
        lambda: SparseRankingWorkspace(
            n_rows,
            np.empty(column_capacity),
            np.zeros(column_capacity, np.int32),
            np.empty(MAX_COUNTING_RANGE + 2, np.int32),
            packed,
            n_packed,
            keys,
            zero_keys,
        )
    )

    def rank_columns(features: slice) -> None:
        arguments = (
            kernel_matrix,
            get_thread_workspace(),
            features.start,
            features.stop,
            proportional,
            row_bits,
        )
        if not rank_or_pack_sparse_columns(*arguments):
            raise table.make_infinity_error()
        unsorted_features = np.flatnonzero(n_packed[features]) + features.start
        starts = matrix.indptr[unsorted_features] + unsorted_features
        for start, end in zip(
            starts.tolist(), (starts + n_packed[unsorted_features]).tolist(), strict=True
        ):
            packed[start:end].sort()
        if len(unsorted_features):
            rank_sorted_sparse_columns(*arguments)

    features_per_task = _SPARSE_VALUES_PER_TASK * n_features // (n_values + n_features) + 1
    map_tasks(rank_columns, make_slices(n_features, features_per_task), n_threads)
    csc_components = keys[:n_values], matrix.indices, matrix.indptr
    csr_keys = scipy.sparse.csc_array(csc_components, matrix.shape).tocsr()
    padded_indices = np.append(matrix.indices, np.zeros(VECTOR_LANES, np.int32))
    column_and_row_entries = (
        _make_sparse_entries(matrix, keys, padded_indices),
        _make_sparse_entries(csr_keys, csr_keys.data, csr_keys.indices),
    )
    return SparseRanks(
        n_rows,
        n_features,
        *column_and_row_entries,
        zero_keys,
        np.full(n_features, -1, np.int32),
        None,
    )
