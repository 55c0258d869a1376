"""Find each row's nearest neighbors by proximity.

The proximity of two rows is the fraction of trees in which they reach the same leaf.
"""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.kernels.inspection.proximity import (
    MAX_ROW,
    TILE_ROWS,
    ProximityIndex,
    ProximityWorkspace,
    find_proximity_neighbors,
)
from bagwood.parallel.threads import cache_per_thread, make_slices, map_tasks

# A leaf with more than this fraction of the rows is large: reading its row list would take longer
# than comparing all rows' codes.
_LARGE_LEAF_FRACTION = 1 / 64
_MAX_TASK_WORK = 2**29  # Limits queries times trees times rows.
_MAX_TASK_QUERIES = 1024


def _build_index(leaves: NDArray[np.intp], n_nodes: int) -> ProximityIndex:
    """Build the search index from `leaves`, the (n_rows, n_trees) leaf indices."""
    n_rows = len(leaves)
    is_large = np.bincount(leaves.ravel(), minlength=n_nodes) > _LARGE_LEAF_FRACTION * n_rows
    # A tree has fewer than 255 large leaves, numbered consecutively, so their codes are distinct.
    node_codes = ((is_large.cumsum() % 255 + 1) * is_large).astype(np.uint8)
    row_codes = node_codes[leaves]
    is_in_small_leaf = row_codes == 0
    row_offsets = np.r_[0, np.count_nonzero(is_in_small_leaf, axis=1).cumsum()]
    csr_components = np.ones(row_offsets[-1], bool), leaves[is_in_small_leaf], row_offsets
    rows_by_leaf = scipy.sparse.csr_array(csr_components, (n_rows, n_nodes)).tocsc()
    starts = rows_by_leaf.indptr.astype(np.intp)
    rows = rows_by_leaf.indices.astype(np.int32)
    return ProximityIndex(starts, rows, node_codes, np.ascontiguousarray(row_codes.T))


def compute_nearest_proximities(
    leaves: NDArray[np.intp],
    reference_leaves: NDArray | None,
    n_nodes: int,
    n_neighbors: int,
    n_threads: int,
) -> scipy.sparse.csr_array:
    """Return a sparse matrix of each query's proximities to its `n_neighbors` nearest rows.

    `leaves` (the queries) and `reference_leaves` are leaf indices of shape (n_rows, n_trees). If
    `reference_leaves` is None, the neighbors are the other rows of `leaves`.
    """
    leaf_index = _build_index(leaves if reference_leaves is None else reference_leaves, n_nodes)
    n_trees, n_rows = leaf_index.row_codes.shape
    keys = np.zeros((len(leaves), min(n_neighbors, n_rows)), np.int64)
    get_workspace = cache_per_thread(
        lambda: ProximityWorkspace(
            counts=np.zeros(n_rows, np.int32),
            matched_rows=np.empty(n_rows + 1, np.int32),
            large_leaf_trees=np.empty(n_trees + 1, np.intp),
            matches=np.empty(TILE_ROWS, np.uint8),
            totals=np.empty(TILE_ROWS, np.int32),
        )
    )

    def search_chunk(rows: slice) -> None:
        start_row = rows.start if reference_leaves is None else n_rows
        find_proximity_neighbors(leaf_index, leaves[rows], start_row, get_workspace(), keys[rows])

    chunk_size = min(_MAX_TASK_WORK // leaf_index.row_codes.size + 1, _MAX_TASK_QUERIES)
    map_tasks(search_chunk, make_slices(len(leaves), chunk_size), n_threads)
    neighbor_keys = keys[keys > 0]
    row_offsets = np.r_[0, np.count_nonzero(keys, axis=1).cumsum()]
    csr_components = (
        (neighbor_keys >> 32) / n_trees,
        MAX_ROW - (neighbor_keys & MAX_ROW),
        row_offsets,
    )
    return scipy.sparse.csr_array(csr_components, (len(leaves), n_rows)).sorted_indices()
