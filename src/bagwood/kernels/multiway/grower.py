"""Grow an ID3 or C4.5 tree depth first, as a resumable state machine.

The size of such a tree has no useful bound, and a kernel cannot allocate. So the grower keeps all
its state in arrays, and returns to Python when it needs more capacity or a feature's values, or has
used its work budget. `kernels/multiway/state.py` defines the state and its terms.
"""

from typing import Any

from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import to_pointers
from bagwood.kernels.multiway.histogram import (
    compute_weight_and_errors,
    compute_x_log_x,
    load_node_rows,
)
from bagwood.kernels.multiway.partition import (
    count_branch_rows,
    partition_fractional_rows,
    plan_branches,
)
from bagwood.kernels.multiway.pruning import estimate_leaf_errors, prune_subtree, sum_subtree_errors
from bagwood.kernels.multiway.splitter import (
    NO_FEATURE,
    WEIGHT_TOLERANCE,
    record_root_scores,
    score_feature,
    select_split_feature,
)
from bagwood.kernels.multiway.state import (
    MODE_EVALUATE_RAISING,
    MODE_GROW,
    NO_NODE,
    STEP_COUNT_ROWS,
    STEP_LOAD_ROWS,
    STEP_PARTITION,
    STEP_PLAN_BRANCHES,
    STEP_SEARCH,
    STEP_SET_THRESHOLD,
    STEP_SUM_ERRORS,
    MultiwayContext,
    MultiwayStacks,
    NodeWorkspace,
)
from bagwood.kernels.tree.thresholds import set_node_threshold

FINISHED = -1
PAUSED = -2
NEEDS_CAPACITY = -3


@inline_function
def _finalize_leaf(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> None:
    """Make the node of `frame` a leaf, push its rows onto `stacks.settled`, and pop `frame`."""
    node = stacks.drafts[frame.node]
    progress = workspace.progress[0]
    leaf_rows = stacks.settled + node.start
    for i in range(frame.size):
        leaf_rows[i].row, leaf_rows[i].share = workspace.rows[i], workspace.row_fractions[i]
    node.n_children = 0
    node.stop = progress.settled = node.start + frame.size
    node.estimate = (
        estimate_leaf_errors(context, node.weight, node.errors) if context.prune else 0.0
    )
    progress.visits -= 1


@inline_function
def _evaluate_raised_leaf(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> None:
    """Add a leaf's change in estimated errors to the subtree raising estimate, and pop `frame`.

    `frame.node` is NO_NODE for a category that has no branch yet.
    """
    progress = workspace.progress[0]
    n_classes = progress.n_classes
    if frame.node != NO_NODE:
        leaf = stacks.drafts[frame.node]
        leaf_rows = stacks.settled + leaf.start
        n_classes = load_node_rows(context, workspace, leaf_rows, leaf.stop - leaf.start, n_classes)
        progress.trial -= leaf.estimate
    weight, errors = compute_weight_and_errors(workspace, n_classes)
    progress.trial += estimate_leaf_errors(context, weight, errors)
    progress.visits -= 1


@inline_function
def _begin_node(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> bool:
    """Load the rows of `frame` and set its next step. Return whether to finalize a leaf."""
    progress = workspace.progress[0]
    progress.pending -= frame.size
    progress.n_classes = load_node_rows(
        context, workspace, stacks.pending + progress.pending, frame.size, 0
    )
    frame.step = STEP_PLAN_BRANCHES
    if frame.purpose == MODE_EVALUATE_RAISING:
        if frame.node == NO_NODE or stacks.drafts[frame.node].n_children == 0:
            _evaluate_raised_leaf(context, stacks, workspace, frame)
        return False
    node = stacks.drafts[frame.node]
    node.start = progress.settled
    node.weight, node.errors = compute_weight_and_errors(workspace, progress.n_classes)
    node.information = compute_x_log_x(context, node.weight)
    for class_position in range(progress.n_classes):
        node.information -= compute_x_log_x(context, workspace.classes[class_position].weight)
    if frame.purpose != MODE_GROW:
        return node.n_children == 0
    node.grown_errors = node.errors
    frame.step = STEP_SEARCH
    progress.cursor = 0
    is_below_min_weight = node.weight < 2 * context.min_cases - WEIGHT_TOLERANCE
    return progress.n_classes == 1 or is_below_min_weight or frame.depth >= context.max_depth


@inline_function
def _search_next_feature(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, frame: Any
) -> bool:
    """Score the next feature, and select the split after the last one.

    Return True if all features are scored and none has a valid split.
    """
    node = stacks.drafts[frame.node]
    progress = workspace.progress[0]
    score_feature(context, workspace, progress.cursor, frame.size, node.weight)
    progress.cursor += 1
    if progress.cursor < context.ranks.n_features:
        return False
    if frame.depth == 0:
        record_root_scores(context, workspace, node.weight)
    node.feature = select_split_feature(context, workspace)
    node.cut = 0
    node.test = 0
    if node.feature == NO_FEATURE:
        return True
    frame.step = STEP_PLAN_BRANCHES if context.n_levels[node.feature] else STEP_SET_THRESHOLD
    return False


@inline_function
def _set_node_threshold(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, node: Any
) -> None:
    """Set the threshold of `node`, as a value and as a key.

    ID3 uses the midpoint of the two adjacent values in the node. C4.5 uses the largest training
    value at or below that midpoint.
    """
    values = stacks.values + workspace.value_starts[node.feature]
    score = workspace.scores[node.feature]
    low = to_int64(score.low)
    high = to_int64(score.high)
    set_node_threshold(node, values[low], values[high], 0.5)
    if context.is_c45:
        while high - low > 1:
            middle = (low + high) >> 1
            low, high = (middle, high) if values[middle] <= node.value else (low, middle)
        node.test = 0
        # Called only to set the flags.
        set_node_threshold(node, values[low], values[high], 0.0)
        node.value = values[low]
    node.cut = low


@kernel
def resume_growth(
    context: MultiwayContext, stacks: MultiwayStacks, workspace: NodeWorkspace, work_budget: int
) -> int:
    """Resume growth, and process about `work_budget` fractional rows.

    Return FINISHED, PAUSED, NEEDS_CAPACITY, or the index of a feature whose value table the caller
    must append to `stacks.values` and register in `workspace.value_starts`.

    A step runs only if each stack has `len(workspace.rows)` free elements, and `stacks.pending`
    also has capacity for all the fractional rows of the planned split.
    """
    min_free_capacity = len(workspace.rows)
    max_pending = len(stacks.pending)
    max_nodes = len(stacks.drafts) - min_free_capacity
    max_frames = len(stacks.visits) - min_free_capacity
    max_settled = len(stacks.settled) - min_free_capacity
    context, stacks, workspace = to_pointers((context, stacks, workspace))
    progress = workspace.progress[0]
    while progress.visits:
        if work_budget < 0:
            return PAUSED
        if (
            progress.drafts > max_nodes
            or progress.visits > max_frames
            or progress.settled > max_settled
            or progress.pending + max(min_free_capacity, progress.n_dealt) > max_pending
        ):
            return NEEDS_CAPACITY
        frame = stacks.visits[progress.visits - 1]
        is_leaf = False
        work_budget -= frame.size
        if frame.step == STEP_SEARCH:
            is_leaf = _search_next_feature(context, stacks, workspace, frame)
        elif frame.step == STEP_LOAD_ROWS:
            is_leaf = _begin_node(context, stacks, workspace, frame)
        elif frame.step == STEP_SET_THRESHOLD:
            node = stacks.drafts[frame.node]
            if workspace.value_starts[node.feature] < 0:
                return to_int64(node.feature)
            _set_node_threshold(context, stacks, workspace, node)
            frame.step = STEP_PLAN_BRANCHES
        elif frame.step == STEP_PLAN_BRANCHES:
            is_leaf = not plan_branches(context, stacks, workspace, frame)
            work_budget -= progress.n_branches
        elif frame.step == STEP_COUNT_ROWS:
            work_budget -= count_branch_rows(context, stacks, workspace, frame)
        elif frame.step == STEP_PARTITION:
            work_budget -= partition_fractional_rows(context, stacks, workspace, frame)
        elif frame.purpose == MODE_EVALUATE_RAISING or not context.is_c45:
            progress.visits -= 1
        elif frame.step == STEP_SUM_ERRORS:
            sum_subtree_errors(context, stacks, workspace, frame)
        else:
            prune_subtree(context, stacks, workspace, frame)
        if is_leaf:
            _finalize_leaf(context, stacks, workspace, frame)
    return FINISHED
