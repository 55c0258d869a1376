"""Leaf ids, decision paths, node values and partial dependence, for trees of binary splits.

A *node id* is scikit-learn's number for a node within its tree.
"""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils._sparse import _align_api_if_sparse

from bagwood.data import Table
from bagwood.engine.prediction.predict import find_leaves, gather_leaf_entries
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.tree.node_statistics import (
    WEIGHTED_NODE_FRAME,
    PartialDependenceInputs,
    accumulate_partial_dependence,
    compute_node_values,
    write_decision_paths,
)
from bagwood.parallel.threads import make_slices, map_tasks

_TREES_PER_TASK = 4


def find_leaf_ids(trees: Trees, table: Table, n_jobs: int | None) -> NDArray[np.intp]:
    """Return the node id of the leaf that each row reaches, shaped (n_rows, n_trees)."""
    return gather_leaf_entries(trees, table, trees.node_ids, np.intp, n_jobs)


def compute_decision_paths(
    trees: Trees, table: Table, n_jobs: int | None
) -> scipy.sparse.csr_matrix:
    """Return an (n_rows, n_nodes) indicator matrix of the nodes that each row passes through.

    Each tree's columns are consecutive, and ordered by node id.
    """
    nodes = trees.arrays.nodes
    node_starts = trees.node_starts
    node_columns = trees.node_ids + np.repeat(node_starts[:-1], np.diff(node_starts))
    split_indices = np.flatnonzero(nodes["child"])
    parent_columns = np.full(len(nodes), -1)
    for side in (0, 1):
        parent_columns[node_columns[split_indices + nodes["child"][split_indices] + side]] = (
            node_columns[split_indices]
        )
    leaves = (find_leaves(trees, table, n_jobs) + node_starts[:-1]).ravel()
    path_ends = np.cumsum(trees.depths[leaves] + 1, dtype=np.intp)
    path_columns = np.empty(path_ends[-1], np.intp)
    write_decision_paths(node_columns[leaves], parent_columns, path_ends, path_columns)
    csr_components = (
        np.ones(len(path_columns), np.intp),
        path_columns,
        np.r_[0, path_ends[len(trees) - 1 :: len(trees)]],
    )
    return _align_api_if_sparse(scipy.sparse.csr_array(csr_components, (table.n_rows, len(nodes))))


def derive_node_values(
    trees: Trees, tree_index: int
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return each node's prediction as a leaf, and its number of distinct rows, for one tree."""
    tree = trees.get_annotated_tree(tree_index)
    values = np.zeros((len(tree.nodes), trees.n_value_columns))
    row_counts = np.empty(len(tree.nodes), np.intp)
    compute_node_values(tree, values, row_counts)
    return values, row_counts


def compute_partial_dependence(
    trees: Trees, features: NDArray, points: NDArray, n_threads: int
) -> NDArray:
    """Return the mean prediction if only `features` are known, shaped (n_points, n_value_columns).

    `points` has their values, shaped (n_points, len(features)).
    """
    feature_columns = np.full(len(trees.n_levels), -1)
    feature_columns[features] = np.arange(len(features))
    points = np.array(points, np.float64, order="C")
    capacity = np.diff(trees.node_starts).max()

    def sum_partial_dependence(tree_slice: slice) -> NDArray[np.float64]:
        query = PartialDependenceInputs(
            points, feature_columns, np.empty(capacity, WEIGHTED_NODE_FRAME)
        )
        sums = np.zeros((len(points), trees.n_value_columns))
        for tree_index in range(tree_slice.start, tree_slice.stop):
            accumulate_partial_dependence(trees.arrays, trees.categories, tree_index, query, sums)
        return sums

    return np.sum(
        map_tasks(sum_partial_dependence, make_slices(len(trees), _TREES_PER_TASK), n_threads),
        axis=0,
    ) / len(trees)
