"""C4.5's error-based pruning, applied to each subtree as soon as it is grown.

A subtree is kept, replaced by a leaf, or replaced by its branch of largest weight (*subtree
raising*), whichever has the fewest estimated errors. To evaluate raising, only the rows of the
other branches traverse the largest one. Using all rows would take O(n_rows * depth**2) time.
"""

from typing import Any

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.multiway.partition import push_frame
from bagwood.kernels.multiway.splitter import WEIGHT_TOLERANCE
from bagwood.kernels.multiway.state import (
    MODE_EVALUATE_RAISING,
    MODE_GROW,
    MODE_REDISTRIBUTE,
    STEP_PRUNE,
    MultiwayContext,
    MultiwayStacks,
    NodeWorkspace,
)

# A subtree is collapsed unless it reduces the training errors by more than this.
_MIN_TRAINING_ERROR_DECREASE = 1e-3
# A larger tree is preferred only if it reduces the estimated errors by more than this.
_MIN_ESTIMATED_ERROR_DECREASE = 0.1


@inline_function
def _compute_wilson_bound(context: MultiwayContext, weight: float, errors: float) -> float:
    """Return the Wilson upper bound on `errors` out of `weight`, with continuity correction."""
    errors = errors + 0.5
    z = context.z_score
    if errors >= weight:
        return weight
    margin = z * np.sqrt(errors * (1 - errors / weight) + z * z / 4)
    return weight * (errors + z * z / 2 + margin) / (weight + z * z)


@inline_function
def estimate_leaf_errors(context: MultiwayContext, weight: float, errors: float) -> float:
    """Return the upper confidence limit on the errors of a leaf with `errors` out of `weight`."""
    upper_limit = _compute_wilson_bound(context, weight, max(errors, 1.0))
    if errors >= 1:
        return upper_limit
    # For 0 errors, use the exact binomial limit. Between 0 and 1, interpolate linearly.
    zero_error_limit = -weight * np.expm1(np.log(context.confidence) / weight)
    return zero_error_limit + errors * (max(upper_limit, 1.0) - zero_error_limit)


@inline_function
def _find_largest_child(stacks: MultiwayStacks, node: Any) -> int:
    """Return the index of the child of `node` with the largest weight; the last one on a tie."""
    largest_child_id = node.first_child
    for child_id in range(node.first_child, node.first_child + node.n_children):
        if (
            stacks.drafts[child_id].weight
            >= stacks.drafts[largest_child_id].weight - WEIGHT_TOLERANCE
        ):
            largest_child_id = child_id
    return largest_child_id


@inline_function
def _merge_leaf_rows(
    stacks: MultiwayStacks, workspace: NodeWorkspace, start: int, end: int, row_count: int
) -> int:
    """Append `stacks.settled[start:end]` to the `row_count` rows above the top of `pending`.

    Fractions of the same row are merged. Return the new `row_count`.
    """
    merged_rows = stacks.pending + workspace.progress[0].pending
    for i in range(start, end):
        fractional_row = stacks.settled[i]
        position = to_int64(workspace.merge_positions[fractional_row.row])
        if position < row_count and merged_rows[position].row == fractional_row.row:
            merged_rows[position].share += fractional_row.share
        else:
            merged_rows[row_count] = fractional_row
            workspace.merge_positions[fractional_row.row] = row_count
            row_count += 1
    return row_count


@inline_function
def _schedule_redistribution(stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any) -> None:
    """Replace `frame` with one that redistributes the subtree's rows, starting at its root."""
    node = stacks.drafts[frame.node]
    progress = workspace.progress[0]
    row_count = _merge_leaf_rows(stacks, workspace, node.start, node.stop, 0)
    progress.settled, progress.visits = node.start, progress.visits - 1
    push_frame(stacks, workspace, frame.node, MODE_REDISTRIBUTE, row_count, frame.depth)


@inline_function
def sum_subtree_errors(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> None:
    """Sum the error counts of a split whose children are finished.

    Collapse the split if it does not reduce the training errors. Otherwise, if enabled, push a
    frame that evaluates subtree raising.
    """
    node = stacks.drafts[frame.node]
    progress = workspace.progress[0]
    node.stop = progress.settled
    node.estimate = 0.0
    grown_errors = 0.0
    for child_id in range(node.first_child, node.first_child + node.n_children):
        node.estimate += stacks.drafts[child_id].estimate
        grown_errors += stacks.drafts[child_id].grown_errors if frame.purpose == MODE_GROW else 0.0
    if frame.purpose == MODE_GROW:
        node.grown_errors = grown_errors
        if grown_errors >= node.errors - _MIN_TRAINING_ERROR_DECREASE:
            node.n_children = 0
    frame.step, progress.trial = STEP_PRUNE, np.inf
    if node.n_children and context.prune and context.raise_subtrees:
        largest_child_id = _find_largest_child(stacks, node)
        largest_child = stacks.drafts[largest_child_id]
        # Raising a leaf is equivalent to replacing the subtree by a leaf.
        if largest_child.n_children:
            row_count = _merge_leaf_rows(stacks, workspace, node.start, largest_child.start, 0)
            row_count = _merge_leaf_rows(
                stacks, workspace, largest_child.stop, node.stop, row_count
            )
            progress.trial = largest_child.estimate
            push_frame(
                stacks, workspace, largest_child_id, MODE_EVALUATE_RAISING, row_count, frame.depth
            )


@inline_function
def prune_subtree(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> None:
    """Keep the subtree of `frame`, or replace it by a leaf or by its largest branch."""
    node = stacks.drafts[frame.node]
    progress = workspace.progress[0]
    leaf_errors = (
        estimate_leaf_errors(context, node.weight, node.errors) if context.prune else np.inf
    )
    if (
        node.n_children == 0
        or leaf_errors <= min(node.estimate, progress.trial) + _MIN_ESTIMATED_ERROR_DECREASE
    ):
        node.n_children = 0
    elif progress.trial <= node.estimate + _MIN_ESTIMATED_ERROR_DECREASE:
        largest_child = stacks.drafts[_find_largest_child(stacks, node)]
        node.feature, node.cut = largest_child.feature, largest_child.cut
        node.value, node.test = largest_child.value, largest_child.test
        node.first_child, node.n_children = largest_child.first_child, largest_child.n_children
    else:
        progress.visits -= 1
        return
    _schedule_redistribution(stacks, workspace, frame)
