"""Compute node impurities and impurity decreases from leaf values and node annotations.

A *leaf entry* is a (column, value) pair of a leaf's prediction. *Annotations* store the node
statistics that can't be derived from those entries.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.tree.layout import FEATURE_SHIFT, LEAF_ENTRY, NO_COLUMN, NODE, NODE_ANNOTATION


class ImpurityCriterion(NamedTuple):
    """The shape of a tree's leaf values, and the impurity function to apply to them."""

    n_value_columns: int
    n_outputs: int
    is_classification: bool
    is_logarithmic: bool  # True for entropy in bits, or half the Poisson deviance.


class BinaryTreeArrays(NamedTuple):
    """The arrays of one tree whose splits are all binary."""

    nodes: Annotated[Array1D, NODE]
    weights: Array1D[np.float64]
    leaf_entries: Annotated[Array1D, LEAF_ENTRY]
    annotations: Annotated[Array1D, NODE_ANNOTATION]


class ImpurityWorkspace(NamedTuple):
    """Stacks of a post-order traversal.

    Each finished subtree pushes one list of (column, weighted sum) pairs.
    """

    pending: Array1D[np.int64]  # Nodes to visit; ~node_id once its children have been pushed.
    list_starts: Array1D[np.int64]
    columns: Array1D[np.int64]
    sums: Array1D[np.float64]
    right_sums: Array1D[np.float64]  # Indexed by column. All 0 between merges.


@inline_function
def count_leaf_entries(tree: BinaryTreeArrays, n_value_columns: int, node: Any) -> int:
    """Return how many of the `n_value_columns` values of the leaf `node` are stored."""
    if n_value_columns == 1 or node.value >= 0:
        return 1
    return tree.leaf_entries[int(-1 - node.value)].remaining + 1


@inline_function
def get_leaf_entry(
    tree: BinaryTreeArrays, n_value_columns: int, node: Any, entry_index: int
) -> tuple[int, float]:
    """Return the (column, value) of stored entry `entry_index` of the leaf `node`."""
    if n_value_columns == 1:
        return 0, node.value
    if node.value >= 0:
        return int(node.value), 1.0
    entry = tree.leaf_entries[int(-1 - node.value) + entry_index]
    return to_int64(entry.column), entry.value


@inline_function
def has_value_annotations(tree: BinaryTreeArrays, n_annotations: int) -> bool:
    """Return whether the annotations of `tree` contain every node's value."""
    return n_annotations > 0 and tree.annotations[0].column != NO_COLUMN


@inline_function
def _compute_column_decrease(
    is_logarithmic: bool, left_sum: float, right_sum: float, child_weights: Pointer
) -> float:
    """Return one column's term of a split's decrease in weighted impurity.

    `child_weights` points to the weights of the left and the right child.
    """
    left_mean = left_sum / child_weights[0]
    right_mean = right_sum / child_weights[1]
    total_weight = child_weights[0] + child_weights[1]
    if not is_logarithmic:
        return (left_mean - right_mean) ** 2 * (child_weights[0] / total_weight * child_weights[1])
    mean = (left_sum + right_sum) / total_weight
    left_decrease = left_sum * np.log(left_mean / mean) if left_sum > 0 else 0.0
    return left_decrease + (right_sum * np.log(right_mean / mean) if right_sum > 0 else 0.0)


@inline_function
def _merge_child_sums(
    workspace: ImpurityWorkspace,
    is_logarithmic: bool,
    start: int,
    middle: int,
    stop: int,
    child_weights: Pointer,
) -> tuple[int, float]:
    """Merge the left child's list [start, middle) with the right child's [middle, stop), in place.

    Return the end of the merged list and the split's impurity decrease.
    """
    for list_index in range(middle, stop):
        workspace.right_sums[workspace.columns[list_index]] = workspace.sums[list_index]
    merged_end = start
    decrease = 0.0
    for list_index in range(start, stop):
        column = workspace.columns[list_index]
        left_sum = workspace.sums[list_index] if list_index < middle else 0.0
        right_sum = workspace.right_sums[column]
        if left_sum or right_sum:
            decrease += _compute_column_decrease(is_logarithmic, left_sum, right_sum, child_weights)
            workspace.columns[merged_end] = column
            workspace.sums[merged_end] = left_sum + right_sum
            workspace.right_sums[column] = 0
            merged_end += 1
    return merged_end, max(decrease, 0.0)


@inline_function
def _compute_value_scale(
    tree: BinaryTreeArrays, n_nodes: int, criterion: ImpurityCriterion
) -> tuple[float, float]:
    """Return an origin and a scale for the leaf values, so that their squares lose no precision."""
    if criterion.is_classification:
        return 0.0, 1.0
    is_centered = criterion.n_value_columns == 1 and not criterion.is_logarithmic
    origin = tree.nodes[n_nodes - 1].value * is_centered
    max_magnitude = 1e-300
    for node_id in range(n_nodes):
        node = tree.nodes[node_id]
        for entry_index in range(
            0 if node.child else count_leaf_entries(tree, criterion.n_value_columns, node)
        ):
            max_magnitude = max(
                max_magnitude,
                abs(get_leaf_entry(tree, criterion.n_value_columns, node, entry_index)[1] - origin),
            )
    return origin, max_magnitude


@inline_function
def _compute_class_impurity(
    workspace: ImpurityWorkspace, criterion: ImpurityCriterion, start: int, stop: int
) -> float:
    """Return the Gini impurity or entropy of the leaf whose list is [start, stop).

    The list must still contain probabilities, not yet multiplied by the leaf's weight.
    """
    impurity = 0.0
    for list_index in range(start, stop):
        probability = workspace.sums[list_index]
        if 0 < probability < 1:
            impurity += probability * (
                -np.log2(probability) if criterion.is_logarithmic else 1 - probability
            )
    return impurity / criterion.n_outputs


@kernel
def compute_tree_impurities(
    tree: BinaryTreeArrays,
    criterion: ImpurityCriterion,
    workspace: ImpurityWorkspace,
    impurities: Array1D[np.float64],
    decreases: Array1D[np.float64],
    feature_decreases: Array1D[np.float64],
) -> float:
    """Compute each node's impurity and each split's decrease in weighted impurity.

    `impurities` and `decreases` are (n_nodes,). `feature_decreases` is (n_features,), and receives
    the sum of the decreases for each feature. All three must be zeros on entry.

    Return the unit of the decreases: multiply them by it for the true values. It may have
    overflowed.
    """
    n_nodes = len(tree.nodes)
    n_annotations = len(tree.annotations)
    tree, workspace, impurities, decreases, feature_decreases = to_pointers(
        (tree, workspace, impurities, decreases, feature_decreases)
    )
    is_annotated = has_value_annotations(tree, n_annotations)
    (origin, max_magnitude) = _compute_value_scale(tree, n_nodes, criterion)
    for item_index in range(n_annotations):
        impurities[tree.annotations[item_index].node] += tree.annotations[item_index].impurity / (
            criterion.n_outputs if is_annotated else 1
        )
    unit = max_magnitude if criterion.is_logarithmic else max_magnitude * max_magnitude
    unit /= criterion.n_outputs * (
        np.log(2) if criterion.is_classification and criterion.is_logarithmic else 1
    )
    unit = 1.0 if is_annotated else unit
    workspace.pending[0] = 0
    n_pending = 1
    n_lists = 0
    end = 0
    while n_pending:
        node_id = workspace.pending[n_pending - 1]
        node = tree.nodes[node_id if node_id >= 0 else ~node_id]
        if node_id < 0:
            node_id = ~node_id
            n_pending = n_pending - 1
            n_lists = n_lists - 1
            start = workspace.list_starts[n_lists - 1]
            middle = workspace.list_starts[n_lists]
            child_weights = tree.weights + node_id + node.child
            child_impurities = impurities + node_id + node.child
            end, decrease = _merge_child_sums(
                workspace, criterion.is_logarithmic, start, middle, end, child_weights
            )
            weighted_child_impurity = (
                child_weights[0] * child_impurities[0] + child_weights[1] * child_impurities[1]
            )
            if is_annotated:
                decrease = max(
                    tree.weights[node_id] * impurities[node_id] - weighted_child_impurity, 0.0
                )
            else:
                impurities[node_id] = (weighted_child_impurity + decrease * unit) / tree.weights[
                    node_id
                ]
            decreases[node_id] = decrease
            feature_decreases[node.test >> FEATURE_SHIFT] += decrease
        elif node.child:
            left_id = node_id + node.child
            workspace.pending[n_pending - 1] = ~node_id
            workspace.pending[n_pending] = left_id + 1
            workspace.pending[n_pending + 1] = left_id
            n_pending += 2
        else:
            start = workspace.list_starts[n_lists] = end
            n_pending = n_pending - 1
            n_lists = n_lists + 1
            for item_index in range(count_leaf_entries(tree, criterion.n_value_columns, node)):
                workspace.columns[end], workspace.sums[end] = get_leaf_entry(
                    tree, criterion.n_value_columns, node, item_index
                )
                end += 1
            if criterion.is_classification and criterion.n_value_columns == 1:
                workspace.columns[end], workspace.sums[end] = 1, 1 - node.value
                end += 1
            if criterion.is_classification and not is_annotated:
                impurities[node_id] = _compute_class_impurity(workspace, criterion, start, end)
            for list_index in range(start, end):
                workspace.sums[list_index] = tree.weights[node_id] * (
                    (workspace.sums[list_index] - origin) / max_magnitude
                )
    return unit
