"""Per-node statistics, decision paths and partial dependence of binary trees, for inspection."""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import kernel
from bagwood.kernels.jit.pointer import to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.tree.impurity import (
    BinaryTreeArrays,
    count_leaf_entries,
    get_leaf_entry,
    has_value_annotations,
)
from bagwood.kernels.tree.layout import (
    FEATURE_SHIFT,
    FIRST_NODE,
    N_STARTS,
    ROW_COUNT_SHIFT,
    CategoricalColumns,
    TreeArrays,
)
from bagwood.kernels.tree.split_decision import get_tree_pointers, goes_right


@kernel
def compute_preorder_ids(
    forest: TreeArrays, preorder_ids: Array1D[np.int32], depths: Array1D[np.int32]
) -> None:
    """Number each tree's nodes in preorder, as scikit-learn does, and compute their depths.

    `preorder_ids` and `depths` are outputs with one element per node of `forest`. Both are 0 at
    each root.
    """
    n_trees = len(forest.starts) - 1
    forest, preorder_ids, depths = to_pointers((forest, preorder_ids, depths))
    for tree in range(n_trees):
        root_id = forest.starts[tree * N_STARTS + FIRST_NODE]
        end_id = forest.starts[(tree + 1) * N_STARTS + FIRST_NODE]
        # The first pass stores subtree sizes in `preorder_ids`.
        for node_id in range(end_id - 1, root_id - 1, -1):
            left_id = node_id + forest.nodes[node_id].child
            preorder_ids[node_id] = (
                1 if left_id == node_id else 1 + preorder_ids[left_id] + preorder_ids[left_id + 1]
            )
        preorder_ids[root_id] = depths[root_id] = 0
        for node_id in range(root_id, end_id):
            left_id = node_id + forest.nodes[node_id].child
            if left_id != node_id:
                preorder_ids[left_id + 1] = preorder_ids[node_id] + 1 + preorder_ids[left_id]
                preorder_ids[left_id] = preorder_ids[node_id] + 1
                depths[left_id] = depths[left_id + 1] = depths[node_id] + 1


@kernel
def write_decision_paths(
    leaf_ids: Array1D[np.int64],
    parent_ids: Array1D[np.int64],
    path_ends: Array1D[np.int64],
    paths: Array1D[np.int64],
) -> None:
    """Write the node ids from the root to each leaf into `paths`.

    `leaf_ids` and `path_ends` are (n_paths,). Path `i` ends at `paths[path_ends[i] - 1]`.
    `parent_ids` is (n_nodes,), with -1 for a root.
    """
    for path_index in range(len(leaf_ids)):
        node_id = leaf_ids[path_index]
        write_index = path_ends[path_index]
        while node_id >= 0:
            write_index -= 1
            paths[write_index], node_id = node_id, parent_ids[node_id]


@kernel
def compute_node_values(
    tree: BinaryTreeArrays, values: Array2D[np.float64], row_counts: Array1D[np.int64]
) -> None:
    """Compute each node's values and its number of distinct rows.

    `values` is (n_nodes, n_value_columns) and must be zeros on entry. `row_counts` is (n_nodes,). A
    split's values are the weighted mean of its children's, unless annotations override them.
    """
    (n_nodes, n_value_columns) = values.shape
    n_annotations = len(tree.annotations)
    tree, values, row_counts = to_pointers((tree, values, row_counts))
    for node_id in range(n_nodes - 1, -1, -1):
        node = tree.nodes[node_id]
        node_values = values + node_id * n_value_columns
        if node.child == 0:
            row_counts[node_id] = -(node.test >> ROW_COUNT_SHIFT)
            for item_index in range(count_leaf_entries(tree, n_value_columns, node)):
                column, value = get_leaf_entry(tree, n_value_columns, node, item_index)
                node_values[column] = value
            continue
        left_id = node_id + node.child
        row_counts[node_id] = row_counts[left_id] + row_counts[left_id + 1]
        child_values = values + left_id * n_value_columns
        for column in range(n_value_columns):
            weighted_sum = (
                child_values[column] * tree.weights[left_id]
                + child_values[n_value_columns + column] * tree.weights[left_id + 1]
            )
            node_values[column] = weighted_sum / tree.weights[node_id]
    for item_index in range(n_annotations * has_value_annotations(tree, n_annotations)):
        values[
            tree.annotations[item_index].node * n_value_columns
            + tree.annotations[item_index].column
        ] = tree.annotations[item_index].value


WEIGHTED_NODE_FRAME = np.dtype([("node", "i8"), ("share", "f8")], align=True)


class PartialDependenceInputs(NamedTuple):
    """Grid points that have values for only the target features, and a traversal stack."""

    points: Array2D[np.float64]  # (n_points, n_target_features)
    point_columns: Array1D[np.int64]  # (n_features,): the feature's column in `points`, or -1.
    pending: Annotated[
        Array1D, WEIGHTED_NODE_FRAME
    ]  # A stack with capacity for all of a tree's nodes.


@kernel
def accumulate_partial_dependence(
    forest: TreeArrays,
    categories: CategoricalColumns,
    tree: int,
    inputs: PartialDependenceInputs,
    predictions: Array2D[np.float64],
) -> None:
    """Add the expected prediction of tree number `tree` at each of `inputs.points`.

    `predictions` is (n_points, n_value_columns). A split on a non-target feature follows both
    children, in proportion to their training weights.
    """
    (n_points, n_value_columns) = predictions.shape
    n_target_features = inputs.points.shape[1]
    forest, categories, inputs, predictions = to_pointers((forest, categories, inputs, predictions))
    (tree_arrays, split_data) = get_tree_pointers(forest, categories, tree)
    pending = inputs.pending
    for point in range(n_points):
        pending[0].node = 0
        pending[0].share = 1.0
        n_pending = 1
        while n_pending:
            top_frame = pending[n_pending - 1]
            node_id = top_frame.node
            node = tree_arrays.nodes[top_frame.node]
            left_id = node_id + node.child
            if node.child == 0:
                for entry_index in range(count_leaf_entries(tree_arrays, n_value_columns, node)):
                    column, value = get_leaf_entry(tree_arrays, n_value_columns, node, entry_index)
                    predictions[point * n_value_columns + column] += top_frame.share * value
                n_pending -= 1
                continue
            point_column = inputs.point_columns[node.test >> FEATURE_SHIFT]
            if point_column >= 0:
                feature_value = inputs.points[point * n_target_features + point_column]
                top_frame.node = left_id + goes_right(split_data, node, feature_value)
            else:
                fraction_per_weight = top_frame.share / tree_arrays.weights[node_id]
                right_frame = pending[n_pending]
                top_frame.node, top_frame.share = (
                    left_id,
                    fraction_per_weight * tree_arrays.weights[left_id],
                )
                right_frame.node, right_frame.share = (
                    left_id + 1,
                    fraction_per_weight * tree_arrays.weights[left_id + 1],
                )
                n_pending += 1
