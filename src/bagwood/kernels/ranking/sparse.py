"""Rank the stored values of a CSC matrix, giving the same keys as for the dense equivalent.

Each column is ranked as its stored values, followed by a single zero if it has implicit zeros.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import CompressedMatrix
from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import cast_pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.ranking.counting_sort import (
    find_decimal_scale,
    find_value_range,
    rank_by_counting,
)
from bagwood.kernels.ranking.dense import assign_sorted_keys, pack_sort_keys


class SparseRankingWorkspace(NamedTuple):
    """Per-thread column buffers, and the shared `packed`, `n_packed`, `keys` and `zero_keys`."""

    n_rows: int
    column: Array1D[np.float64]  # Capacity: the longest column plus one vector.
    column_keys: Array1D[np.int32]  # The same capacity as `column`.
    counts: Array1D[np.int32]
    packed: Array1D[np.uint64]  # A column starts at its first entry's index plus its feature index.
    n_packed: Array1D[np.int64]  # (n_features,). 0 for a column that needs no sort.
    keys: Array1D[np.int32]  # One for each stored entry.
    zero_keys: Array1D[np.int32]  # (n_features,): the key of the value 0.


@inline_function
def _copy_column_values(
    matrix: CompressedMatrix, workspace: SparseRankingWorkspace, feature: int
) -> int:
    """Copy the stored values of `feature`, and a zero, to `workspace.column`.

    Return the number of values to rank, which includes the zero only if there are implicit zeros.
    """
    start_entry = matrix.starts[feature]
    entry_count = matrix.starts[feature + 1] - matrix.starts[feature]
    for i in range(entry_count):
        workspace.column[i] = matrix.values[start_entry + i]
    workspace.column[entry_count] = 0
    return entry_count + (entry_count < workspace.n_rows)


@inline_function
def _store_column_keys(
    matrix: CompressedMatrix, workspace: SparseRankingWorkspace, feature: int
) -> None:
    """Copy `workspace.column_keys` to the entries of `feature` in `keys` and `zero_keys`."""
    start_entry = matrix.starts[feature]
    entry_count = matrix.starts[feature + 1] - matrix.starts[feature]
    for i in range(entry_count):
        workspace.keys[start_entry + i] = workspace.column_keys[i]
    workspace.zero_keys[feature] = workspace.column_keys[entry_count]


@kernel
def rank_or_pack_sparse_columns(
    matrix: CompressedMatrix,
    workspace: SparseRankingWorkspace,
    start_feature: int,
    end_feature: int,
    proportional: bool,
    row_bits: int,
) -> bool:
    """Rank the features in range(start_feature, end_feature) that need no sort; pack the others.

    `matrix` is CSC, and `row_bits` is the bit length of its row count. Return False if a value is
    infinite.
    """
    matrix, workspace = to_pointers((matrix, workspace))
    for feature in range(start_feature, end_feature):
        value_count = _copy_column_values(matrix, workspace, feature)
        workspace.n_packed[feature] = 0
        low, high, is_integral = find_value_range(workspace.column, value_count)
        if low == -np.inf or high == np.inf:
            return False
        low, high = (low, high) if low <= high else (0.0, 0.0)
        # Both methods give the same consecutive ranks, so for those only the cost decides.
        n_rows = workspace.n_rows if proportional else value_count
        decimal_scale = find_decimal_scale(
            workspace.column, value_count, high - low, is_integral, n_rows
        )
        if decimal_scale:
            rank_by_counting(
                workspace.column_keys,
                workspace.counts,
                workspace.column,
                value_count,
                low,
                decimal_scale,
                not proportional,
            )
            _store_column_keys(matrix, workspace, feature)
        else:
            pack_sort_keys(
                workspace.column,
                value_count,
                row_bits,
                workspace.packed + matrix.starts[feature] + feature,
            )
            workspace.n_packed[feature] = value_count
    return True


@kernel
def rank_sorted_sparse_columns(
    matrix: CompressedMatrix,
    workspace: SparseRankingWorkspace,
    start_feature: int,
    end_feature: int,
    proportional: bool,
    row_bits: int,
) -> None:
    """Rank the columns that `rank_or_pack_sparse_columns` packed, given the same arguments.

    Each column's slice of `workspace.packed` must be sorted.
    """
    matrix, workspace = to_pointers((matrix, workspace))
    for feature in range(start_feature, end_feature):
        if workspace.n_packed[feature]:
            value_count = _copy_column_values(matrix, workspace, feature)
            packed = cast_pointer(workspace.packed + matrix.starts[feature] + feature, np.int64)
            assign_sorted_keys(
                workspace.column,
                packed,
                value_count,
                row_bits,
                False,
                proportional,
                workspace.column_keys,
            )
            _store_column_keys(matrix, workspace, feature)
