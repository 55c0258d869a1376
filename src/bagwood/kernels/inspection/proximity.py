"""Find, for each query row, the rows that are in the same leaf in the most trees.

An inverted index lists the rows of each small leaf. A *large* leaf, of which a tree has few, has a
one-byte code instead, and its rows are found by a SIMD comparison of all rows' codes. A *tile* is a
block of consecutive rows.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D

TILE_ROWS = 4096  # The number of rows whose matches are counted at once, in the L1 cache.
_CHUNK_ROWS = 64
_MAX_UINT8_MATCHES = 255
MAX_ROW = 2**31 - 1


class ProximityIndex(NamedTuple):
    """The leaf membership of the rows that are searched."""

    starts: Array1D[np.int64]  # (n_nodes + 1,): each node's offset in `rows`.
    rows: Array1D[np.int32]
    # (n_nodes,): a large leaf's non-zero code, unique within its tree; 0 for other nodes.
    node_codes: Array1D[np.uint8]
    row_codes: Array2D[np.uint8]  # (n_trees, n_rows): the code of each row's leaf.


class ProximityWorkspace(NamedTuple):
    """One thread's buffers."""

    # (n_rows,): matches in small leaves. All 0 between queries.
    counts: Array1D[np.int32]
    # The rows with a non-zero count, and one element of padding.
    matched_rows: Array1D[np.int32]
    large_leaf_trees: Array1D[np.int64]  # The trees in which the query's leaf is large.
    matches: Array1D[np.uint8]  # (TILE_ROWS,)
    totals: Array1D[np.int32]  # (TILE_ROWS,)


@inline_function
def _push_neighbor(heap: Pointer, heap_size: int, match_count: int, row: int) -> None:
    """Replace the minimum of the min-heap `heap` with the key of `row`, if that key is larger.

    Keys are ordered by `match_count`, and the lower row index wins a tie. A `match_count` of 0 is
    ignored.
    """
    key = match_count << 32 | MAX_ROW - row
    position = 0
    if match_count == 0 or key <= heap[0]:
        return
    while 2 * position + 1 < heap_size:
        child = 2 * position + 1
        child += child + 1 < heap_size and heap[child + 1] < heap[child]
        if key <= heap[child]:
            break
        heap[position] = heap[child]
        position = child
    heap[position] = key


@inline_function
def _count_tile_matches(
    leaf_index: ProximityIndex,
    workspace: ProximityWorkspace,
    query_leaves: Pointer,
    n_large: int,
    tile_bounds: tuple[int, int, int],
) -> None:
    """Write the match counts of one tile, from small and large leaves, to `workspace.totals`.

    `tile_bounds` is (the tile's first row, its row count, the row count of `leaf_index`).
    """
    start_row, row_count, n_rows = tile_bounds
    matches = workspace.matches
    totals = workspace.totals
    for i in range(row_count):
        totals[i] = workspace.counts[start_row + i]
    for batch_start in range(0, n_large, _MAX_UINT8_MATCHES):
        for i in range(row_count):
            matches[i] = 0
        for k in range(batch_start, min(batch_start + _MAX_UINT8_MATCHES, n_large)):
            tree_index = workspace.large_leaf_trees[k]
            code = leaf_index.node_codes[query_leaves[tree_index]]
            codes = leaf_index.row_codes + tree_index * n_rows + start_row
            for i in range(row_count):
                matches[i] += codes[i] == code
        for i in range(row_count):
            totals[i] += matches[i]


@inline_function
def _push_tile_neighbors(
    totals: Pointer, start_row: int, row_count: int, query_row: int, heap: Pointer, n_neighbors: int
) -> None:
    """Push the rows of one tile, except `query_row`, onto `heap`, given their match `totals`."""
    for chunk_start in range(0, row_count, _CHUNK_ROWS):
        chunk_end = min(chunk_start + _CHUNK_ROWS, row_count)
        max_count = np.int32(0)
        for i in range(chunk_start, chunk_end):
            max_count = max(max_count, totals[i])
        # Rows are in ascending order, so a tie never wins.
        if max_count > heap[0] >> 32:
            for i in range(chunk_start, chunk_end):
                _push_neighbor(
                    heap, n_neighbors, totals[i] * (start_row + i != query_row), start_row + i
                )


@kernel
def find_proximity_neighbors(
    leaf_index: ProximityIndex,
    leaves: Array2D[np.int64],
    start_row: int,
    workspace: ProximityWorkspace,
    out: Array2D[np.int64],
) -> None:
    """Fill each row of `out` with its query's neighbors, as keys `count << 32 | MAX_ROW - row`.

    `out`, shape (n_queries, n_neighbors), must be zero. `leaves`, shape (n_queries, n_trees),
    contains the leaf indices of consecutive rows from `start_row`. A query is not its own neighbor.
    For queries that are not in `leaf_index`, `start_row` must be at least its row count.
    """
    (n_queries, n_trees) = leaves.shape
    n_neighbors = out.shape[1]
    n_rows = len(workspace.counts)
    leaf_index, leaves, workspace, out = to_pointers((leaf_index, leaves, workspace, out))
    counts = workspace.counts
    matched_rows = workspace.matched_rows
    for query in range(n_queries):
        query_leaves = leaves + query * n_trees
        heap = out + query * n_neighbors
        n_matched = 0
        n_large = 0
        for tree_index in range(n_trees):
            workspace.large_leaf_trees[n_large] = tree_index
            n_large += leaf_index.node_codes[query_leaves[tree_index]] > 0
            for entry_index in range(
                leaf_index.starts[query_leaves[tree_index]],
                leaf_index.starts[query_leaves[tree_index] + 1],
            ):
                matched_rows[n_matched] = row = leaf_index.rows[entry_index]
                n_matched = n_matched + (counts[row] == 0)
                counts[row] = counts[row] + 1
        for tile_start in range(0, n_rows if n_large else 0, TILE_ROWS):
            row_count = min(TILE_ROWS, n_rows - tile_start)
            _count_tile_matches(
                leaf_index, workspace, query_leaves, n_large, (tile_start, row_count, n_rows)
            )
            _push_tile_neighbors(
                workspace.totals, tile_start, row_count, start_row + query, heap, n_neighbors
            )
        for k in range(n_matched):
            row = to_int64(matched_rows[k])
            if n_large == 0 and row != start_row + query:
                _push_neighbor(heap, n_neighbors, counts[row], row)
            counts[row] = 0
