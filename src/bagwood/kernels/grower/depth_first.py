"""Grow CART trees depth first, on the ranked table.

The row buffer has two halves, each used as a stack. A split leaves the left child's rows in place
and moves the right child's to the top of the other half. So the next node's rows are always at the
top of a half, and vector stores may write past their end.
"""

import numpy as np

from bagwood.kernels.criteria import multi_output  # noqa: F401  Registers overloads.
from bagwood.kernels.criteria.gain import compute_impurity_decrease
from bagwood.kernels.criteria.growth_context import (
    WEIGHT_CHANNEL,
    AbsoluteError,
    CategorySubsetSearch,
    ClassImpurity,
    FeatureParallelWorkspace,
    GrowthContext,
    HistogramSearch,
    MedianSearch,
    MultiOutputCriterion,
    NodeRows,
    NodeSample,
    RandomSearch,
    SmallNodeQueue,
    Split,
    SquaredError,
    TreeWriter,
)
from bagwood.kernels.criteria.leaf_values import is_pure, sum_row_weights
from bagwood.kernels.criteria.monotonic_constraints import propagate_bounds
from bagwood.kernels.criteria.node_annotations import annotate_node
from bagwood.kernels.criteria.quantization import (
    SCALE_TARGET_UNIT,
    SCALE_WEIGHT_FACTOR,
    quantize_node_statistics,
)
from bagwood.kernels.grower.node_writer import (
    NO_MISSING_SIDE,
    can_split_node,
    derive_child_seed,
    write_leaf,
    write_split,
)
from bagwood.kernels.grower.partition import partition_node_rows
from bagwood.kernels.grower.small_nodes import enqueue_if_small, grow_small_nodes
from bagwood.kernels.jit.decorators import inline_function, kernel_without_unrolling
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.ranking.ranked_table import Ranks, SparseRanks, write_category_ranks
from bagwood.kernels.splitter import (
    absolute_error,  # noqa: F401  Registers overloads.
    feature_parallel,  # noqa: F401  Registers overloads.
    sparse,
)
from bagwood.kernels.splitter.categorical import write_category_subset
from bagwood.kernels.splitter.feature_search import find_best_split
from bagwood.kernels.tree.layout import (
    FIRST_ANNOTATION,
    FIRST_LEAF_ENTRY,
    FIRST_NODE,
    FIRST_WORD,
    N_STARTS,
    TreeArrays,
)

type _SumCriterion = ClassImpurity | SquaredError | MultiOutputCriterion
type _SumSearch = HistogramSearch | RandomSearch

# Every context type that engine/grower/forest.py builds. Each takes several seconds to compile.
type AnyGrowthContext = (
    GrowthContext[
        ClassImpurity | SquaredError,
        _SumSearch,
        FeatureParallelWorkspace,
        SmallNodeQueue,
        Ranks,
        Ranks,
    ]
    | GrowthContext[MultiOutputCriterion, _SumSearch, FeatureParallelWorkspace, None, Ranks, Ranks]
    | GrowthContext[_SumCriterion, CategorySubsetSearch[HistogramSearch], None, None, Ranks, Ranks]
    | GrowthContext[
        AbsoluteError, MedianSearch | CategorySubsetSearch[MedianSearch], None, None, Ranks, Ranks
    ]
    | GrowthContext[
        _SumCriterion, _SumSearch, None, None, SparseRanks[sparse.SparseWorkspace], None
    ]
    | GrowthContext[
        AbsoluteError, MedianSearch, None, None, SparseRanks[sparse.SparseWorkspace], None
    ]
)

_ROUNDING_FACTOR = 1.001  # Far larger than the relative rounding error of a gain.


@inline_function
def _initialize_root_rows(
    context: GrowthContext, sample_counts: Pointer, row_order: Pointer
) -> int:
    """Fill the row buffer with the rows whose sample count is positive, and return their number.

    Also reset the feature permutation, and write the tree's category ranks to the thread's copy of
    the ranks, if it has one.
    """
    workspace = context.workspace
    row_count = 0
    for row in range(context.ranks.n_rows):
        workspace.rows[row_count], workspace.sample_counts[row_count] = (
            row,
            sample_counts[row_order[row]],
        )
        row_count += workspace.sample_counts[row_count] > 0
    for feature in range(context.ranks.n_features):
        workspace.features[feature] = feature
    write_category_ranks(
        context.shared_ranks, context.ranks, context.category_ranks, workspace.rows, row_count
    )
    return row_count


@inline_function
def _admit_split(context: GrowthContext, min_path_decrease: float) -> bool:
    """Return whether best-first pruning can keep a split with this `min_path_decrease`.

    Best-first growth keeps the splits whose smallest impurity decrease on the path from the root is
    largest. So depth-first growth can omit a split that `max_splits` others outrank, and the tree
    is pruned to size afterward.

    `top_decreases` is a min-heap of the `max_splits` largest values so far. A value above its
    minimum replaces that minimum. `max_splits` is 0 if the number of leaves is unlimited.
    """
    heap = context.workspace.top_decreases
    heap_size = context.limits.max_splits
    parent = 0
    if min_path_decrease <= heap[0] or heap_size == 0:
        return min_path_decrease * _ROUNDING_FACTOR >= heap[0]
    while 2 * parent + 1 < heap_size:
        child = 2 * parent + 1
        child += (child + 1 < heap_size) & (heap[child + 1] < heap[child])
        if heap[child] >= min_path_decrease:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = min_path_decrease
    return True


@inline_function
def _compute_weighted_decrease(context: GrowthContext, sample: NodeSample, split: Split) -> float:
    """Return the impurity decrease of `split`, multiplied by the node's weight."""
    split_gain = np.float64(split.threshold.gain)
    scale = context.workspace.scale
    scaled_decrease = compute_impurity_decrease(
        context.criterion,
        split_gain,
        sample.totals[WEIGHT_CHANNEL],
        sample.n_segments,
        scale[SCALE_TARGET_UNIT],
    )
    return scaled_decrease / scale[SCALE_WEIGHT_FACTOR]


@inline_function
def _apply_split(
    context: GrowthContext, tree: TreeWriter, stack_top: Pointer, split: Split
) -> None:
    """Apply `split` to the node at `stack_top`, and replace it on the stack with its children."""
    left = stack_top[0]
    right = stack_top[1]
    workspace = context.workspace
    node_id = left.node
    row_count = left.size
    right_offset = left.spare - left.start
    rows = workspace.rows + left.start
    sample_counts = workspace.sample_counts + left.start
    n_left, row_below, row_above = partition_node_rows(
        rows, sample_counts, split.keys, row_count, split.threshold, right_offset
    )
    missing_side = split.threshold.missing_right if split.has_missing else NO_MISSING_SIDE
    child_row_counts = n_left, row_count - n_left
    left_child_id = write_split(
        tree,
        node_id,
        split.feature,
        missing_side,
        child_row_counts,
        (row_below, row_above),
        left.seed,
    )
    left_rows = NodeRows(rows, sample_counts, n_left)
    right_rows = NodeRows(rows + right_offset, sample_counts + right_offset, row_count - n_left)
    write_category_subset(context, tree, node_id, left_rows, right_rows)
    if context.monotonic_constraints.enabled:
        propagate_bounds(context, tree, node_id, left_rows, right_rows)
    left.node = left_child_id
    right.node = left_child_id + 1
    left.size, right.size = left_rows.row_count, right_rows.row_count
    right.start, right.spare = left.spare, left.start + n_left
    left.seed, right.seed = derive_child_seed(left.seed, 0), derive_child_seed(left.seed, 1)
    left.depth = right.depth = left.depth + 1
    left.constant = right.constant = split.constant_features
    right.worth = left.worth


@inline_function
def _process_node(
    context: GrowthContext, tree: TreeWriter, stack_top: Pointer, min_weight: float
) -> bool:
    """Split, queue or finalize the node at `stack_top`. Return whether two children replaced it."""
    node = stack_top[0]
    limits = context.limits
    workspace = context.workspace
    rows = workspace.rows + node.start
    sample_counts = workspace.sample_counts + node.start
    row_count = node.size
    if enqueue_if_small(context, node, rows, sample_counts):
        return False
    annotate_node(context, tree, node.node, rows, sample_counts, row_count)
    can_split = can_split_node(limits, row_count, node.depth) & (
        node.worth * _ROUNDING_FACTOR >= workspace.top_decreases[0]
    )
    if can_split and not is_pure(context.criterion, rows, row_count):
        sample = quantize_node_statistics(
            context, rows, sample_counts, row_count, min_weight, node.seed
        )
        split = find_best_split(context, sample, rows, node.constant)
        can_split = split.feature >= 0
        if can_split & (limits.max_splits + limits.min_impurity_decrease > 0):
            node.worth = min(node.worth, _compute_weighted_decrease(context, sample, split))
            can_split = _admit_split(context, node.worth)
        if can_split:
            _apply_split(context, tree, stack_top, split)
            return True
    write_leaf(context, tree, node.node, rows, sample_counts, row_count)
    return False


@inline_function
def _grow_tree(context: GrowthContext, seed: np.uint64, row_count: int, tree: TreeWriter) -> None:
    """Grow `tree` from the first `row_count` rows of the row buffer, until done or canceled."""
    workspace = context.workspace
    limits = context.limits
    root = context.workspace.stack[0]
    tree_weight = sum_row_weights(context, workspace.rows, workspace.sample_counts, 0, row_count)
    for heap_index in range(limits.max_splits + 1):
        workspace.top_decreases[heap_index] = limits.min_impurity_decrease * tree_weight
    root.node = root.start = root.depth = root.constant = 0
    root.spare, root.size, root.seed, root.worth = (
        workspace.second_half_start,
        row_count,
        seed,
        np.inf,
    )
    n_pending = tree.used_counts[FIRST_NODE] = 1
    min_weight = limits.min_weight_fraction_leaf * tree_weight
    while n_pending and not context.stop[0]:
        n_pending += (
            1 if _process_node(context, tree, workspace.stack + (n_pending - 1), min_weight) else -1
        )
        grow_small_nodes(context, tree, min_weight, n_pending == 0)


@kernel_without_unrolling
def grow_trees(
    context: AnyGrowthContext,
    seeds: Array1D[np.uint64],
    sample_counts: Array2D[np.int32],
    row_order: Array1D[np.int32],
    forest: TreeArrays,
) -> None:
    """Grow one tree for each seed into `forest`.

    - `context`: its `category_ranks` have one row for each tree, and its `weights` have one row for
      each tree or a single row for all.
    - `seeds`: (n_trees,).
    - `sample_counts`: (n_trees, n_input_rows). `sample_counts[tree, row_order[row]]` is how often a
      tree drew `row` of the ranked table.
    - `row_order`: (n_rows,), the input row of each row of the ranked table.
    - `forest`: has capacity for the largest possible trees, and its `starts` are all zero.
    """
    n_trees = len(seeds)
    counts_stride = sample_counts.shape[1]
    category_ranks_stride = context.category_ranks.shape[1]
    weights_stride = context.weights.shape[1] if len(context.weights) > 1 else 0
    shared_context, seeds, sample_counts, row_order, forest = to_pointers(
        (context, seeds, sample_counts, row_order, forest)
    )
    for tree_index in range(n_trees):
        tree_context = GrowthContext(
            shared_context.criterion,
            shared_context.search,
            shared_context.limits,
            shared_context.monotonic_constraints,
            shared_context.feature_parallel,
            shared_context.small_nodes,
            shared_context.ranks,
            shared_context.shared_ranks,
            shared_context.category_ranks + tree_index * category_ranks_stride,
            shared_context.is_weighted,
            shared_context.weights + tree_index * weights_stride,
            shared_context.workspace,
            shared_context.stop,
        )
        starts = forest.starts + tree_index * N_STARTS
        tree_writer = TreeWriter(
            forest.nodes + starts[FIRST_NODE],
            forest.weights + starts[FIRST_NODE],
            forest.shares + starts[FIRST_LEAF_ENTRY],
            forest.words + starts[FIRST_WORD],
            forest.notes + starts[FIRST_ANNOTATION],
            starts + N_STARTS,
        )
        tree_context = to_pointers(tree_context)
        _grow_tree(
            tree_context,
            seeds[tree_index],
            _initialize_root_rows(
                tree_context, sample_counts + tree_index * counts_stride, row_order
            ),
            tree_writer,
        )
        for field_index in range(N_STARTS):
            tree_writer.used_counts[field_index] += starts[field_index]
