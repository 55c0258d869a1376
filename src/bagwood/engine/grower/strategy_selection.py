"""Choose the criterion, search strategy and limits that the grower kernel uses for a fit.

A node's split is searched in one of three ways: node-parallel (sixteen small nodes at a time),
feature-parallel (sixteen features at a time), or sequentially (one feature at a time).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.grower.workspace import compute_channel_stride, make_sorter
from bagwood.engine.tree.kernel_arguments import allocate_aligned_array
from bagwood.engine.tree.parameters import TrainingTarget, TreeParameters
from bagwood.kernels.criteria import growth_context
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.ranking.ranked_table import Ranks, SparseRanks, has_32_bit_offsets
from bagwood.kernels.splitter.feature_priority import MAX_PRIORITY_FEATURES

MAX_ROWS = 2**28  # Keeps the sum of a node's quantized statistics, rounded up, within 32 bits.
_MAX_COPIED_BYTES = 2**24  # The largest row-major ranks that each thread copies.

# Placeholders for options that are disabled at run time. Kernels never write to them.
_UNUSED_SORTER = make_sorter(0)
_UNCONSTRAINED = growth_context.MonotonicConstraints(
    False, np.empty(0, np.int32), np.empty(0), np.empty(0)
)


def order_rows(
    active_rows: NDArray, target: TrainingTarget, parameters: TreeParameters
) -> NDArray[np.int32]:
    """Return the row indices `active_rows`, in the order that the criterion requires."""
    row_order = active_rows.astype(np.int32)
    if parameters.criterion == "absolute_error":
        first_output = target.values.reshape(len(target.values), -1)[row_order, 0]
        return row_order[np.argsort(first_output, kind="stable")]
    if target.n_classes and not target.output_starts:
        labels = target.values[row_order].astype(np.min_scalar_type(target.n_classes))
        # NumPy uses radix sort for narrow integer dtypes.
        return row_order[np.argsort(labels, kind="stable")]
    return row_order


def make_criterion(
    target_values: NDArray, target: TrainingTarget, criterion_name: str, max_tree_rows: int
) -> growth_context.Criterion:
    """Return the kernel's criterion for `criterion_name`.

    `target_values` are in the order of `order_rows`. A tree has at most `max_tree_rows` distinct
    rows.
    """
    if criterion_name in ("absolute_error", "poisson") or target.output_starts:
        columns = np.array(target_values.reshape(len(target_values), -1).T, np.float64, order="C")
        n_outputs, n_rows = columns.shape
        if criterion_name == "absolute_error":
            ranks = np.zeros(columns.shape, np.int32)
            for output_ranks, column in zip(ranks[1:], columns[1:], strict=True):
                output_ranks[np.argsort(column, kind="stable")] = np.arange(n_rows)
            return growth_context.AbsoluteError(
                columns, n_rows, n_outputs, ranks, ranks, make_sorter(0)
            )
        output_starts = np.array(target.output_starts or (0, 1))
        return growth_context.MultiOutputCriterion(
            columns,
            n_rows,
            n_outputs,
            output_starts,
            is_classification=target.n_classes > 0,
            is_binary_gini=bool(criterion_name == "gini" and np.diff(output_starts).max() <= 2),
            is_logarithmic=criterion_name not in ("gini", "squared_error"),
            use_gain_ratio=criterion_name == "gain_ratio",
            channel_stride=compute_channel_stride(max_tree_rows),
        )
    if criterion_name == "squared_error":
        return growth_context.SquaredError(target_values)
    class_ends = np.bincount(target_values, minlength=max(target.n_classes, VECTOR_LANES)).cumsum(
        dtype=np.int32
    )
    return growth_context.ClassImpurity(
        target_values,
        class_ends,
        target.n_classes,
        use_entropy=criterion_name != "gini",
        use_gain_ratio=criterion_name == "gain_ratio",
    )


def create_thread_criterion(
    criterion: growth_context.Criterion, n_rows: int
) -> growth_context.Criterion:
    """Return `criterion` with one thread's own buffers, if it needs any."""
    if not isinstance(criterion, growth_context.AbsoluteError):
        return criterion
    return criterion._replace(
        target_order=np.empty_like(criterion.ranks), sorter=make_sorter(n_rows)
    )


def create_thread_search(
    parameters: TreeParameters, n_rows: int, n_outputs: int, max_categories: int
) -> growth_context.Search:
    """Return one thread's threshold search, for trees of up to `n_rows` distinct rows."""
    search: growth_context.MedianSearch | growth_context.HistogramSearch
    if parameters.criterion == "absolute_error":
        search = growth_context.MedianSearch(
            parameters.random_splits,
            thresholds=allocate_aligned_array(0),
            links=allocate_aligned_array(n_outputs * (n_rows + 2), growth_context.TARGET_LINK),
            link_indices=allocate_aligned_array(n_outputs * n_rows),
            errors=allocate_aligned_array(n_rows, np.float64),
            medians=allocate_aligned_array(2 * n_rows, np.float64),
        )
    elif parameters.random_splits:
        return growth_context.RandomSearch(allocate_aligned_array(0))
    elif parameters.max_bins is not None:
        return growth_context.HistogramSearch(min(parameters.max_bins, MAX_ROWS), _UNUSED_SORTER)
    else:
        search = growth_context.HistogramSearch(0, make_sorter(n_rows))
    if not parameters.order_each_node:
        return search
    return growth_context.CategorySubsetSearch(
        search,
        make_sorter(max_categories),
        local_codes=np.zeros(max_categories + 1, np.int32),
        categories=allocate_aligned_array(max_categories),
        sums=allocate_aligned_array(2 * max_categories, np.intp),
        sides=np.zeros(max_categories + 1, np.int32),
        keys=allocate_aligned_array(n_rows),
        category_data_capacity=0,
    )


def create_thread_ranks(parameters: TreeParameters, ranks: Ranks) -> Ranks:
    """Return `ranks`, or a copy for one thread if that is faster.

    With a copy, each tree looks up a row's category ranks once, instead of in every node.
    """
    is_read_often = (
        3 * parameters.max_features > ranks.n_features and not parameters.order_each_node
    )
    if (
        ranks.category_offsets.max() < 0
        or not is_read_often
        or len(ranks.by_row) > _MAX_COPIED_BYTES
    ):
        return ranks
    return ranks._replace(
        by_column=ranks.by_column.copy(),
        by_row=ranks.by_row.copy(),
        category_offsets=np.full_like(ranks.category_offsets, -1),
    )


def create_thread_constraints(
    parameters: TreeParameters, n_rows: int
) -> growth_context.MonotonicConstraints:
    """Return the monotonic constraints, with one thread's buffers for node bounds."""
    if not parameters.signs:
        return _UNCONSTRAINED
    monotonic_cst = np.array([*parameters.signs, 0], np.int32)
    return growth_context.MonotonicConstraints(
        True,
        monotonic_cst,
        allocate_aligned_array(4 * n_rows, np.float64),
        allocate_aligned_array(0, np.float64),
    )


class SearchStrategyLimits(NamedTuple):
    """The largest row count of a node for each parallel search strategy, or 0 if it is disabled.

    `use_priority_order` tries features in order of priority instead of shuffling them.
    Node-parallel search requires it, and feature-parallel search allows it only if it reads every
    feature.
    """

    max_node_parallel_rows: int
    max_feature_parallel_rows: int
    use_priority_order: bool


def _should_use_node_parallel(
    parameters: TreeParameters, target: TrainingTarget, n_features: int
) -> bool:
    """Return whether node-parallel search supports this fit, and is the faster strategy for it."""
    is_supported = parameters.criterion not in ("absolute_error", "poisson") and not (
        target.output_starts or parameters.signs or parameters.max_leaves or parameters.min_decrease
    )
    fills_feature_lanes = parameters.max_features >= VECTOR_LANES and not parameters.random_splits
    return is_supported and n_features <= MAX_PRIORITY_FEATURES and not fills_feature_lanes


def uses_only_sequential_search(parameters: TreeParameters, ranks: Ranks | SparseRanks) -> bool:
    """Return whether the grower is compiled without feature-parallel and node-parallel search."""
    is_sparse = isinstance(ranks, SparseRanks)
    return is_sparse or parameters.order_each_node or parameters.criterion == "absolute_error"


def select_search_strategy(
    parameters: TreeParameters, target: TrainingTarget, ranks: Ranks | SparseRanks, n_rows: int
) -> SearchStrategyLimits:
    """Return the strategy limits for trees of up to `n_rows` distinct rows.

    Each limit is the node size at which the next strategy was measured to become faster.
    """
    is_narrow = ranks.n_features <= VECTOR_LANES
    use_node_parallel = _should_use_node_parallel(parameters, target, ranks.n_features)
    if uses_only_sequential_search(parameters, ranks):
        # A sparse table must draw the same features as its dense copy.
        return SearchStrategyLimits(0, 0, is_narrow or use_node_parallel)
    useful_lanes = min(parameters.max_features, VECTOR_LANES)
    random_splits = parameters.random_splits
    if random_splits and parameters.max_features == ranks.n_features:
        max_node_parallel_rows = 12
        max_feature_parallel_rows = 4096
        use_both_strategies = True
    elif random_splits:
        max_node_parallel_rows = 40
        max_feature_parallel_rows = min(16 * useful_lanes, 128)
        use_both_strategies = False
    else:
        # Both strategies are exact, so they must end where sequential search stops being exact.
        max_node_parallel_rows = 24
        max_feature_parallel_rows = min(3 + 3 * useful_lanes, growth_context.MAX_PAIRWISE_ROWS)
        use_both_strategies = False
    if not (use_node_parallel and has_32_bit_offsets(ranks)):
        return SearchStrategyLimits(0, max_feature_parallel_rows, is_narrow)
    # A small tree has too few nodes near the size limit to fill a batch.
    return SearchStrategyLimits(
        min(max_node_parallel_rows, 4 + n_rows // (2 * VECTOR_LANES)),
        max_feature_parallel_rows * use_both_strategies,
        True,
    )


def make_growth_limits(
    parameters: TreeParameters, strategy: SearchStrategyLimits, n_rows: int
) -> growth_context.GrowthLimits:
    """Return the kernel's growth limits, for trees of up to `n_rows` distinct rows."""
    max_splits = (
        parameters.max_leaves - 1 if parameters.max_leaves and parameters.max_leaves < n_rows else 0
    )
    must_score_two_row_splits = (
        parameters.min_weight_leaf
        or parameters.min_decrease
        or max_splits
        or parameters.signs
        or parameters.criterion == "poisson"
    )
    return growth_context.GrowthLimits(
        parameters.max_features,
        min(parameters.max_depth or MAX_ROWS, MAX_ROWS),
        min(max(parameters.min_rows_split, 2 * parameters.min_rows_leaf), MAX_ROWS + 1),
        min(parameters.min_rows_leaf, MAX_ROWS),
        float(parameters.min_weight_leaf),
        strategy.use_priority_order,
        strategy.max_node_parallel_rows + strategy.max_feature_parallel_rows > 0
        and not must_score_two_row_splits,
        float(parameters.min_decrease),
        max_splits,
    )
