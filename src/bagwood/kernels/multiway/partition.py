"""Partition the current node's fractional rows among the branches of its split.

`plan_branches` finds the branches, `count_branch_rows` computes their sizes, the caller enlarges
the stacks, and `partition_fractional_rows` writes the rows. A row with a missing value can go to
several branches, which multiplies the fractional rows, so counting and writing run in chunks.
"""

from typing import Any

import numpy as np

from bagwood.kernels.common.rng import hash_counter, to_unit_interval
from bagwood.kernels.common.sorting import radix_sort_items
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import cast_pointer
from bagwood.kernels.multiway.fractional_rows import BranchWeights, distribute_row
from bagwood.kernels.multiway.histogram import read_node_keys
from bagwood.kernels.multiway.state import (
    MODE_EVALUATE_RAISING,
    NO_NODE,
    STEP_COUNT_ROWS,
    STEP_LOAD_ROWS,
    STEP_PARTITION,
    STEP_SUM_ERRORS,
    MultiwayContext,
    MultiwayStacks,
    NodeWorkspace,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, make_rank_mask

_MAX_FRACTIONS_PER_STEP = 2**18  # The fractional rows created from missing values in one step.


@inline_function
def push_frame(
    stacks: MultiwayStacks,
    workspace: NodeWorkspace,
    node_id: int,
    mode: int,
    row_count: int,
    depth: int,
) -> None:
    """Push a frame for `node_id`, whose `row_count` rows are just above the top of `pending`."""
    progress = workspace.progress[0]
    frame = stacks.visits[progress.visits]
    frame.node = node_id
    frame.purpose = mode
    frame.step = STEP_LOAD_ROWS
    frame.size = row_count
    frame.depth = depth
    progress.visits += 1
    progress.pending += row_count


@inline_function
def _distribute_missing_row(
    context: MultiwayContext, workspace: NodeWorkspace, node: Any, position: int
) -> int:
    """Distribute the fractional row at `position` among the branches of `node`.

    Fill `workspace.branch_fractions` and return the number of entries. The random offset is a hash
    of the row's ranks, so identical rows take the same branches.
    """
    ranks = context.ranks
    row = to_int64(workspace.rows[position])
    if workspace.row_hashes[row] == 0:
        for element_index in range(row * ranks.n_features, (row + 1) * ranks.n_features):
            rank = cast_pointer(ranks.by_row + element_index * ranks.row_rank_bytes, np.int32)[0]
            workspace.row_hashes[row] = hash_counter(
                workspace.row_hashes[row], rank & make_rank_mask(ranks.row_rank_bytes)
            )
    offset = to_unit_interval(
        hash_counter(workspace.row_hashes[row], to_int64(node.feature) << 32 | node.cut)
    )
    # This cost keeps every fraction at or above 1 / max_fractional_rows. Each fractional row adds
    # work at every depth below.
    exact_split_cost = 1 / workspace.progress[0].lightest
    branches = BranchWeights(
        workspace.progress[0].n_branches,
        workspace.branch_weights,
        workspace.cumulative_weights,
        exact_split_cost,
    )
    return distribute_row(
        branches,
        workspace.row_fractions[position],
        context.max_fractional_rows,
        offset,
        workspace.branch_fractions,
    )


@inline_function
def _add_branch_weight(workspace: NodeWorkspace, key: int, weight: float, n_branches: int) -> int:
    """Add `weight` to the branch for `key`, registering it if new. Return the branch count."""
    branch = workspace.branches[key]
    branch.weight += weight
    if branch.listed:
        return n_branches
    branch.listed = True
    branch.node = NO_NODE
    workspace.branch_keys[n_branches] = key
    return n_branches + 1


@inline_function
def _clear_branches(workspace: NodeWorkspace, n_branches: int) -> None:
    for branch_index in range(n_branches):
        branch = workspace.branches[workspace.branch_keys[branch_index]]
        branch.weight = 0.0
        branch.size = 0
        branch.listed = False


@inline_function
def plan_branches(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> bool:
    """Find the branches, their weights and their counts of rows with a known value.

    Return whether there are at least two branches. In MODE_EVALUATE_RAISING, the rows' weights are
    added to those of the node's existing children. In other modes they replace them.
    """
    node = stacks.drafts[frame.node]
    progress = workspace.progress[0]
    row_count = frame.size
    n_branches = 0
    children = stacks.drafts + node.first_child
    n_categories = context.n_levels[node.feature]
    read_node_keys(context, workspace, node.feature, row_count)
    for i in range(0 if n_categories else row_count):
        workspace.keys[i] = to_int64(workspace.keys[i] != MISSING_KEY) + (
            workspace.keys[i] > node.cut
        )
    for child_offset in range(node.n_children if frame.purpose == MODE_EVALUATE_RAISING else 0):
        n_branches = _add_branch_weight(
            workspace, children[child_offset].branch, children[child_offset].weight, n_branches
        )
    n_known = 0
    for i in range(row_count):
        if workspace.keys[i] != MISSING_KEY:
            n_branches = _add_branch_weight(
                workspace, workspace.keys[i], workspace.weights[i], n_branches
            )
            workspace.branches[workspace.keys[i]].size += 1
            n_known += 1
    if n_branches < 2:
        _clear_branches(workspace, n_branches)
        return False
    for child_offset in range(node.n_children):
        workspace.branches[children[child_offset].branch].node = node.first_child + child_offset
    for branch_index in range(n_branches):
        workspace.sorter.items[branch_index] = to_int64(workspace.branch_keys[branch_index]) << 32
    sorted_items = radix_sort_items(workspace.sorter, n_branches, max(n_categories, 2))
    cumulative_weight = 0.0
    min_branch_weight = np.inf
    for branch_index in range(n_branches):
        workspace.branch_keys[branch_index] = key = sorted_items[branch_index] >> 32
        workspace.branch_weights[branch_index] = weight = workspace.branches[key].weight
        workspace.cumulative_weights[branch_index] = cumulative_weight = cumulative_weight + weight
        min_branch_weight = min(min_branch_weight, weight)
    progress.n_branches = n_branches
    progress.n_dealt = n_known
    progress.lightest = min_branch_weight / cumulative_weight
    frame.step = STEP_COUNT_ROWS
    progress.cursor = 0 if n_known < row_count else row_count
    return True


@inline_function
def count_branch_rows(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> int:
    """Add one chunk of the rows with missing values to the branches' sizes.

    Return the number of fractional rows counted. After the last chunk, convert each branch's size
    to its write index in `stacks.pending`.
    """
    node = stacks.drafts[frame.node]
    progress = workspace.progress[0]
    fraction_count = 0
    while progress.cursor < frame.size and fraction_count < _MAX_FRACTIONS_PER_STEP:
        if workspace.keys[progress.cursor] == MISSING_KEY:
            for fraction_index in range(
                _distribute_missing_row(context, workspace, node, progress.cursor)
            ):
                workspace.branches[
                    workspace.branch_keys[workspace.branch_fractions[fraction_index].branch]
                ].size += 1
                fraction_count += 1
        progress.cursor += 1
    progress.n_dealt += fraction_count
    if progress.cursor == frame.size:
        write_index = progress.pending
        for branch_index in range(progress.n_branches):
            branch = workspace.branches[workspace.branch_keys[branch_index]]
            branch.size, write_index = write_index, write_index + branch.size
        frame.step = STEP_PARTITION
        progress.cursor = 0
    return fraction_count


@inline_function
def _attach_children(stacks: MultiwayStacks, workspace: NodeWorkspace, node: Any) -> None:
    """Make the planned branches the children of `node`. New children start as leaves."""
    progress = workspace.progress[0]
    new_child_count = 0
    for branch_index in range(progress.n_branches):
        new_child_count += workspace.branches[workspace.branch_keys[branch_index]].node == NO_NODE
    if new_child_count:  # Siblings must be contiguous, so all of them are relocated.
        node.first_child = progress.drafts
        progress.drafts += progress.n_branches
    node.n_children = progress.n_branches
    for branch_index in range(progress.n_branches):
        branch = workspace.branches[workspace.branch_keys[branch_index]]
        child_id = node.first_child + branch_index
        if branch.node == NO_NODE:
            stacks.drafts[child_id].branch = workspace.branch_keys[branch_index]
            stacks.drafts[child_id].n_children = 0
        else:
            stacks.drafts[child_id] = stacks.drafts[branch.node]
        branch.node = child_id


@inline_function
def _append_to_branch(stacks: MultiwayStacks, branch: Any, row: int, row_fraction: float) -> None:
    """Write a fractional row to `stacks.pending` at the write index of `branch`."""
    stacks.pending[branch.size].row = row
    stacks.pending[branch.size].share = row_fraction
    branch.size += 1


@inline_function
def _push_branch_frames(stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any) -> None:
    """Push a frame for each branch that received at least one fractional row."""
    progress = workspace.progress[0]
    if frame.purpose != MODE_EVALUATE_RAISING:
        _attach_children(stacks, workspace, stacks.drafts[frame.node])
    for branch_index in range(progress.n_branches):
        branch = workspace.branches[workspace.branch_keys[branch_index]]
        row_count = branch.size - progress.pending
        if row_count:
            push_frame(stacks, workspace, branch.node, frame.purpose, row_count, frame.depth + 1)
    _clear_branches(workspace, progress.n_branches)
    frame.step = STEP_SUM_ERRORS
    progress.n_dealt = 0


@inline_function
def partition_fractional_rows(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> int:
    """Write one chunk of rows to their branches' ranges above the top of `stacks.pending`.

    Return the number of fractional rows created from rows with missing values.
    """
    node = stacks.drafts[frame.node]
    position = workspace.progress[0].cursor
    fraction_count = 0
    while position < frame.size and fraction_count < _MAX_FRACTIONS_PER_STEP:
        if workspace.keys[position] != MISSING_KEY:
            _append_to_branch(
                stacks,
                workspace.branches[workspace.keys[position]],
                workspace.rows[position],
                workspace.row_fractions[position],
            )
        else:
            for fraction_index in range(
                _distribute_missing_row(context, workspace, node, position)
            ):
                branch = workspace.branches[
                    workspace.branch_keys[workspace.branch_fractions[fraction_index].branch]
                ]
                _append_to_branch(
                    stacks,
                    branch,
                    workspace.rows[position],
                    workspace.branch_fractions[fraction_index].share,
                )
                fraction_count += 1
        position += 1
    workspace.progress[0].cursor = position
    if position == frame.size:
        _push_branch_frames(stacks, workspace, frame)
    return fraction_count
