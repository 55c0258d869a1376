"""Compute the Shapley values of a table's rows, in blocks of rows that run on threads."""

import functools
import math

import numpy as np
import scipy.special
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.tree.kernel_arguments import allocate_aligned_array
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.inspection.tree_shap import (
    N_COEFFICIENTS,
    PATH_EDGE,
    QuadratureRules,
    ShapleyWorkspace,
    add_shapley_values,
    measure_paths,
)
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.parallel.threads import cache_per_thread, make_slices, map_ordered

_MAX_BLOCK_ROWS = 256
_MIN_ROWS_FOR_CACHE_LIMIT = 64  # The L1 cache limit never reduces a block below this.
# Limits rows times quadrature points, so that the deepest entries of a path stay in the L1 cache.
_MAX_PATH_ELEMENTS = 768
_MAX_BLOCK_ELEMENTS = 2**22  # Limits rows times features times value columns.
_NODES_PER_CALL = 2**17  # The nodes processed between checks for cancellation.


@functools.cache
def _compute_gauss_legendre_rule(n_points: int) -> NDArray[np.float64]:
    """Return the points and weights of the Gauss-Legendre rule on [0, 1], shape (2, n_points)."""
    return np.array(scipy.special.roots_sh_legendre(n_points))


class TreeShapExplainer:
    """Path-dependent TreeSHAP for trees with binary splits."""

    def __init__(self, trees: Trees) -> None:
        self._trees = trees
        self._max_nodes = int(np.diff(trees.node_starts).max())
        path_limits = np.zeros((len(trees), 2), np.intp)
        feature_counts = np.zeros(len(trees.n_levels), np.intp)
        stack = np.empty(self._max_nodes, np.intp)
        measure_paths(trees.arrays, feature_counts, stack, path_limits)
        point_counts = np.maximum((path_limits[:, 1] + 1) // 2, 1)
        unique_counts, rule_indices = np.unique(point_counts, return_inverse=True)
        points, weights = np.hstack(list(map(_compute_gauss_legendre_rule, unique_counts.tolist())))
        starts = (unique_counts.cumsum() - unique_counts)[rule_indices]
        self._quadrature = QuadratureRules(starts, point_counts, points.copy(), weights.copy())
        self._n_depths = int(path_limits[:, 0].max()) + 1
        self._n_points = int(point_counts.max())

    def _allocate_workspace(self, n_rows: int) -> ShapleyWorkspace:
        n_depths = self._n_depths
        n_points = self._n_points
        return ShapleyWorkspace(
            edges=np.empty(n_depths, PATH_EDGE),
            coefficients=np.empty(n_depths * n_points * N_COEFFICIENTS),
            follows=allocate_aligned_array(n_depths * n_rows, np.float64),
            products=allocate_aligned_array(n_depths * n_points * n_rows, np.float64),
            last_depth=np.zeros(len(self._trees.n_levels), np.intp),
            diverged_integrals=allocate_aligned_array(n_rows, np.float64),
            integrals=allocate_aligned_array(n_rows, np.float64),
        )

    def _choose_block_rows(self, n_rows: int, n_threads: int) -> int:
        """Return a block size, a multiple of VECTOR_LANES, that balances `n_rows` over threads."""
        elements_per_row = len(self._trees.n_levels) * self._trees.n_value_columns
        max_rows = min(
            _MAX_BLOCK_ROWS,
            max(_MAX_PATH_ELEMENTS // self._n_points, _MIN_ROWS_FOR_CACHE_LIMIT),
            _MAX_BLOCK_ELEMENTS // elements_per_row + 1,
        )
        n_blocks = n_threads * math.ceil(n_rows / max_rows / n_threads)
        return VECTOR_LANES * math.ceil(n_rows / n_blocks / VECTOR_LANES)

    def __call__(self, table: Table, n_threads: int) -> tuple[NDArray, NDArray]:
        """Return the Shapley values and the expected values, both summed over the trees.

        Their shapes are (n_rows, n_features, n_value_columns) and (n_value_columns,).
        """
        trees = self._trees
        (n_rows, n_features) = table.values.shape
        shapley_values = np.empty((n_rows, n_features, trees.n_value_columns))
        block_rows = self._choose_block_rows(n_rows, n_threads)
        tree_chunks = make_slices(len(trees), _NODES_PER_CALL // self._max_nodes + 1)
        get_workspace = cache_per_thread(lambda: self._allocate_workspace(block_rows))
        cancel_flag = np.zeros(1, bool)

        def explain_block(rows: slice) -> NDArray:
            block = table.values[rows]
            row_count = rows.stop - rows.start
            values = np.zeros((n_features, row_count + -row_count % VECTOR_LANES))
            values[:, :row_count] = (block.toarray() if table.is_sparse else block).T
            expected_values = np.zeros(trees.n_value_columns)
            out = np.zeros((trees.n_value_columns, *values.shape))
            buffers = values, values.copy(), get_workspace(), expected_values, out
            for tree_chunk in tree_chunks:
                if not cancel_flag[0]:
                    tree_range = tree_chunk.start, tree_chunk.stop
                    add_shapley_values(
                        trees.arrays, trees.categories, tree_range, self._quadrature, *buffers
                    )
            shapley_values[rows] = out.T[:row_count]
            return expected_values

        blocks = make_slices(n_rows, block_rows)
        is_below_thread_threshold = len(blocks) == 1 and len(trees.arrays.nodes) < _NODES_PER_CALL
        with map_ordered(
            explain_block,
            blocks,
            0 if is_below_thread_threshold else n_threads,
            lambda: cancel_flag.fill(1),
        ) as results:
            return shapley_values, list(results).pop()
