"""Compute the increase in a tree's loss when a row takes a group of features from a *donor* row.

Each row is traversed once with its own values. At the first node where the donor's value for a
feature group takes the other branch, a *permuted path* starts for that group. Only the permuted
paths are traversed again. Rows and permuted paths both advance many at a time, so that their loads
overlap.

A *position* is an index into `PermutationWorkspace.rows`. A *cursor* is node_id << 32 | position.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import CompressedMatrix, DenseMatrix, read_value
from bagwood.kernels.inspection.member_statistics import EncodedTargets
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.tree.impurity import BinaryTreeArrays, count_leaf_entries, get_leaf_entry
from bagwood.kernels.tree.layout import FEATURE_SHIFT, CategoricalColumns, TreeArrays
from bagwood.kernels.tree.split_decision import CategorySplitData, get_tree_pointers, goes_right

PERMUTED_PATH_BATCH_SIZE = 256


class PermutationWorkspace(NamedTuple):
    """The rows and feature groups of one tree's permutation test, and its buffers."""

    # (n_rows + 1,): each row's donor is the next entry. The last entry is only a donor.
    rows: Array1D[np.int32]
    feature_groups: Array1D[np.int32]  # (n_features,): the group of each feature.
    # (batch_size, n_groups): the last position that started a permuted path. Initially -1.
    last_divergence: Array2D[np.int32]
    row_cursors: Array1D[np.int64]  # (batch_size,): the cursors of the rows in the batch.
    # A permuted path is two elements: a cursor and a group. Each of these two lists has capacity
    # for PERMUTED_PATH_BATCH_SIZE + last_divergence.size + 1 paths.
    active_paths: Array1D[np.int64]
    finished_paths: Array1D[np.int64]
    baseline_losses: Array1D[np.float64]  # The unpermuted loss at each position.
    errors: Array1D[np.float64]  # (n_value_columns,). All 0 between leaves.


@inline_function
def _compute_leaf_loss(
    tree: BinaryTreeArrays,
    leaf_id: int,
    y_true: EncodedTargets,
    row: int,
    errors: Pointer,
    n_value_columns: int,
) -> float:
    """Return the scaled sum of squared errors of `leaf_id` on `row`, in O(leaf entries) time."""
    node = tree.nodes[leaf_id]
    target_offset = row * y_true.n_outputs
    if n_value_columns == 1:
        # With two classes, the leaf value is the probability of class 1, and the target's column is
        # the class index.
        target = (
            y_true.columns[target_offset] if y_true.has_classes else y_true.values[target_offset]
        )
        return ((node.value - target) * y_true.scale) ** 2
    for output in range(y_true.n_outputs):
        errors[y_true.columns[target_offset + output]] = -y_true.values[target_offset + output]
    loss = 0.0
    for entry_index in range(count_leaf_entries(tree, n_value_columns, node)):
        column, value = get_leaf_entry(tree, n_value_columns, node, entry_index)
        loss = loss + ((value + errors[column]) * y_true.scale) ** 2
        errors[column] = 0
    for output in range(y_true.n_outputs):
        column = to_int64(y_true.columns[target_offset + output])
        loss = loss + (errors[column] * y_true.scale) ** 2
        errors[column] = 0
    return loss


@inline_function
def _start_permuted_paths(
    table: DenseMatrix,
    tree: BinaryTreeArrays,
    category_lookup: CategorySplitData,
    workspace: PermutationWorkspace,
    batch: tuple[int, int, int],
    n_paths: int,
) -> int:
    """Traverse a batch of rows to their leaves, appending the permuted paths that they start.

    `batch` is (start_position, row count, n_groups). The rows' leaf indices are written to
    `workspace.finished_paths`. Return the new `n_paths`.
    """
    (start_position, n_active, n_groups) = batch
    cursors = workspace.row_cursors
    for i in range(n_active):
        cursors[i] = start_position + i
        workspace.finished_paths[i] = 0
    while n_active and tree.nodes[0].child:
        n_previous = n_active
        n_active = 0
        for i in range(n_previous):
            node_id = cursors[i] >> 32
            position = to_int64(np.int32(cursors[i]))
            node = tree.nodes[node_id]
            feature = node.test >> FEATURE_SHIFT
            left_id = node_id + node.child
            row_branch = goes_right(
                category_lookup, node, read_value(table, workspace.rows[position], feature)
            )
            donor_branch = goes_right(
                category_lookup, node, read_value(table, workspace.rows[position + 1], feature)
            )
            group = workspace.feature_groups[feature]
            last_position = (
                workspace.last_divergence + (position - start_position) * n_groups + group
            )
            starts_path = to_int64((row_branch != donor_branch) & (last_position[0] != position))
            last_position[0] += (position - last_position[0]) * starts_path
            workspace.active_paths[2 * n_paths] = left_id + donor_branch << 32 | position
            workspace.active_paths[2 * n_paths + 1] = group
            n_paths = n_paths + starts_path
            cursors[n_active] = left_id + row_branch << 32 | position
            workspace.finished_paths[position - start_position] = left_id + row_branch
            n_active += to_int64(tree.nodes[left_id + row_branch].child != 0)
    return n_paths


@inline_function
def _advance_permuted_paths(
    table: DenseMatrix,
    tree: BinaryTreeArrays,
    category_lookup: CategorySplitData,
    workspace: PermutationWorkspace,
    n_paths: int,
) -> tuple[int, int]:
    """Move the permuted paths that are at a leaf to `finished_paths`, and advance the others.

    Each advances by one node. Return (n_active, n_finished).
    """
    active_paths = workspace.active_paths
    finished_paths = workspace.finished_paths
    n_active = 0
    n_finished = 0
    for i in range(n_paths):
        cursor = active_paths[2 * i]
        group = active_paths[2 * i + 1]
        active_paths[2 * n_active] = cursor
        active_paths[2 * n_active + 1] = group
        finished_paths[2 * n_finished] = cursor
        finished_paths[2 * n_finished + 1] = group
        is_leaf = to_int64(tree.nodes[cursor >> 32].child == 0)
        n_active = n_active + 1 - is_leaf
        n_finished = n_finished + is_leaf
    for i in range(n_active):
        cursor = active_paths[2 * i]
        node = tree.nodes[cursor >> 32]
        feature = node.test >> FEATURE_SHIFT
        uses_donor = workspace.feature_groups[feature] == active_paths[2 * i + 1]
        value = read_value(table, workspace.rows[np.int32(cursor) + uses_donor], feature)
        active_paths[2 * i] = cursor + (
            to_int64(node.child) + goes_right(category_lookup, node, value) << 32
        )
    return n_active, n_finished


@kernel
def add_loss_increases(
    forest: TreeArrays,
    categories: CategoricalColumns,
    tree_index: int,
    table: DenseMatrix | CompressedMatrix,
    y_true: EncodedTargets,
    workspace: PermutationWorkspace,
    loss_increases: Array1D[np.float64],
) -> None:
    """Add to `loss_increases[group]` the rows' total loss increase from permuting that group.

    `table` is dense or CSR, and `loss_increases` is (n_groups,). Only tree `tree_index` of `forest`
    is evaluated.
    """
    n_rows = len(workspace.rows) - 1
    n_value_columns = len(workspace.errors)
    batch_size, n_groups = workspace.last_divergence.shape
    forest, categories, table, y_true = to_pointers((forest, categories, table, y_true))
    workspace, loss_increases = to_pointers((workspace, loss_increases))
    tree, category_lookup = get_tree_pointers(forest, categories, tree_index)
    position = n_paths = 0
    while n_paths or position < n_rows:
        while n_paths < PERMUTED_PATH_BATCH_SIZE and position < n_rows:
            row_count = min(batch_size, n_rows - position)
            n_paths = _start_permuted_paths(
                table, tree, category_lookup, workspace, (position, row_count, n_groups), n_paths
            )
            for i in range(row_count):
                leaf_id = workspace.finished_paths[i]
                row = workspace.rows[position]
                workspace.baseline_losses[position] = _compute_leaf_loss(
                    tree, leaf_id, y_true, row, workspace.errors, n_value_columns
                )
                position += 1
        n_paths, n_finished = _advance_permuted_paths(
            table, tree, category_lookup, workspace, n_paths
        )
        for i in range(n_finished):
            leaf_id = workspace.finished_paths[2 * i] >> 32
            path_position = np.int32(workspace.finished_paths[2 * i])
            loss = _compute_leaf_loss(
                tree,
                leaf_id,
                y_true,
                workspace.rows[path_position],
                workspace.errors,
                n_value_columns,
            )
            loss_increases[workspace.finished_paths[2 * i + 1]] += (
                loss - workspace.baseline_losses[path_position]
            )
