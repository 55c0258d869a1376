"""Traverse one ID3 or C4.5 tree.

Where a row's value is missing, or its category has no branch, the row is distributed among the
split's branches by their training weights.
"""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import DenseMatrix
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.multiway.fractional_rows import BRANCH_FRACTION, BranchWeights, distribute_row
from bagwood.kernels.tree.layout import FEATURE_SHIFT, MULTIWAY_SPLIT, SPLIT_TYPE_MASK, TreeArrays
from bagwood.kernels.tree.split_decision import find_category_branch


class MultiwayTraversalWorkspace(NamedTuple):
    max_fractional_rows: float
    # For each node, the sum of its weight and those of its preceding siblings.
    cumulative_weights: Array1D[np.float64]
    # (n_nodes,): the stack of the current row's fractions that have not reached a leaf. Here, the
    # field `branch` is a node index.
    fraction_stack: Annotated[Array1D, BRANCH_FRACTION]


@inline_function
def _count_branches(tree: TreeArrays, node_id: int) -> int:
    node = tree.nodes[node_id]
    return (
        to_int64(tree.words[int(node.value)])
        if node.test & SPLIT_TYPE_MASK == MULTIWAY_SPLIT
        else 2
    )


@kernel
def accumulate_sibling_weights(tree: TreeArrays, cumulative_weights: Array1D[np.float64]) -> None:
    """Convert `cumulative_weights` in place to prefix sums within each group of siblings.

    On entry it must be a copy of `tree.weights`, shape (n_nodes,).
    """
    n_nodes = len(tree.nodes)
    tree, cumulative_weights = to_pointers((tree, cumulative_weights))
    for node_id in range(n_nodes):
        first_child = node_id + tree.nodes[node_id].child
        for child_id in range(
            first_child + 1,
            first_child + _count_branches(tree, node_id) if first_child > node_id else 0,
        ):
            cumulative_weights[child_id] += cumulative_weights[child_id - 1]


@inline_function
def _traverse_known_values(tree: TreeArrays, row: Pointer, column_stride: int, node_id: int) -> int:
    """Return the first node from `node_id` down that is a leaf or has no branch for `row`."""
    while tree.nodes[node_id].child:
        node = tree.nodes[node_id]
        feature_value = np.float64(row[(node.test >> FEATURE_SHIFT) * column_stride])
        if feature_value != feature_value:
            break
        if node.test & SPLIT_TYPE_MASK == MULTIWAY_SPLIT:
            branch = find_category_branch(node, tree.words, int(feature_value))
            if branch < 0:
                break
        else:
            branch = to_int64(feature_value > node.value)
        node_id += node.child + branch
    return node_id


@inline_function
def _add_leaf_probabilities(
    tree: TreeArrays, leaf_value: float, row_fraction: float, n_classes: int, out: Pointer
) -> None:
    """Add `row_fraction` times the class probabilities that `leaf_value` encodes to `out`."""
    if n_classes == 2:
        out[0] += row_fraction * (1 - leaf_value)
        out[1] += row_fraction * leaf_value
    elif leaf_value >= 0:
        out[int(leaf_value)] += row_fraction
    else:
        leaf_entries = tree.shares + int(-1 - leaf_value)
        for k in range(leaf_entries[0].remaining + 1):
            out[leaf_entries[k].column] += row_fraction * leaf_entries[k].value


@kernel
def add_class_probabilities(
    tree: TreeArrays,
    workspace: MultiwayTraversalWorkspace,
    matrix: DenseMatrix,
    start_row: int,
    out: Array2D[np.float64],
) -> None:
    """Add the class probabilities of row `start_row + i` of `matrix` to `out[i]`.

    `out` has shape (n_rows, n_classes), and `tree` contains one tree.
    """
    n_rows, n_classes = out.shape
    tree, workspace, matrix, out = to_pointers((tree, workspace, matrix, out))
    stack = workspace.fraction_stack
    for i in range(n_rows):
        row = matrix.values + (start_row + i) * matrix.row_stride
        stack[0].branch = 0
        stack[0].share = 1.0
        stack_size = 1
        while stack_size:
            stack_size -= 1
            row_fraction = stack[stack_size].share
            node_id = _traverse_known_values(
                tree, row, matrix.column_stride, stack[stack_size].branch
            )
            if tree.nodes[node_id].child == 0:
                _add_leaf_probabilities(
                    tree, tree.nodes[node_id].value, row_fraction, n_classes, out + i * n_classes
                )
                continue
            first_child = node_id + tree.nodes[node_id].child
            branch_fractions = stack + stack_size
            n_branches = _count_branches(tree, node_id)
            branches = BranchWeights(
                n_branches,
                tree.weights + first_child,
                workspace.cumulative_weights + first_child,
                float(n_branches),
            )
            n_fractions = distribute_row(
                branches, row_fraction, workspace.max_fractional_rows, 0.5, branch_fractions
            )
            for fraction_index in range(n_fractions):
                branch_fractions[fraction_index].branch += first_child
            stack_size += n_fractions


@kernel
def find_multiway_leaves(
    tree: TreeArrays,
    largest_children: Array1D[np.int64],
    matrix: DenseMatrix,
    start_row: int,
    out: Array1D[np.int64],
) -> None:
    """Write the leaf index of row `start_row + i` of `matrix` to `out[i]`, shape (n_rows,).

    A row that matches no branch follows the one with the largest weight. `largest_children`, shape
    (n_nodes,), caches that child for each node, and is 0 where it is not yet computed.
    """
    n_rows = len(out)
    tree, largest_children, matrix, out = to_pointers((tree, largest_children, matrix, out))
    for i in range(n_rows):
        row = matrix.values + (start_row + i) * matrix.row_stride
        node_id = _traverse_known_values(tree, row, matrix.column_stride, 0)
        while tree.nodes[node_id].child:
            if largest_children[node_id] == 0:
                largest_children[node_id] = first_child = node_id + tree.nodes[node_id].child
                for child_id in range(first_child, first_child + _count_branches(tree, node_id)):
                    if tree.weights[child_id] >= tree.weights[largest_children[node_id]]:
                        largest_children[node_id] = child_id
            node_id = _traverse_known_values(
                tree, row, matrix.column_stride, largest_children[node_id]
            )
        out[i] = node_id
