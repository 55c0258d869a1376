"""Grow a forest: rank the table once, then distribute batches of trees among threads.

*Sample counts* say how often each tree sampled each row. *Category ranks* give each category's
position in one tree's order of its feature, so that a threshold on them is a set of categories.
With `order_each_node`, each split stores a *category list* instead.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.grower import strategy_selection
from bagwood.engine.grower.category_ordering import CategoryOrderer
from bagwood.engine.grower.ranking import rank_dense_table, rank_sparse_table
from bagwood.engine.grower.strategy_selection import MAX_ROWS
from bagwood.engine.grower.workspace import (
    make_feature_parallel_workspace,
    make_growth_workspace,
    make_small_node_queue,
    make_sparse_workspace,
)
from bagwood.engine.sampling.sampler import RowSampler, SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.tree.kernel_arguments import find_categorical_columns, to_kernel_matrix
from bagwood.engine.tree.parameters import TrainingTarget, TreeParameters
from bagwood.engine.tree.pruning import prune_trees
from bagwood.engine.tree.trees import Trees, concatenate_tree_arrays, trim_tree_arrays
from bagwood.kernels.criteria.growth_context import (
    CategorySubsetSearch,
    GrowthContext,
    MultiOutputCriterion,
)
from bagwood.kernels.grower.depth_first import grow_trees
from bagwood.kernels.ranking.ranked_table import SparseRanks
from bagwood.kernels.tree.category_orders import pack_category_orders
from bagwood.kernels.tree.layout import (
    CATEGORY_ORDER,
    FIRST_WORD,
    LEAF_ENTRY,
    N_STARTS,
    NODE,
    NODE_ANNOTATION,
    TreeArrays,
)
from bagwood.kernels.tree.thresholds import ThresholdWorkspace, set_thresholds
from bagwood.parallel.executor import current_executor
from bagwood.parallel.threads import cache_per_thread, make_decreasing_slices, map_ordered

MAX_CLASSES = 1_000_000  # Keeps histogram indices within 32 bits.
# Trees times rows in a batch. Larger batches reduce the fraction of time spent in Python.
_MAX_BATCH_ROWS = 2**17
_MIN_BATCH_ROWS = 2**15
_THRESHOLD_BATCH_SPLITS = 512
_MIN_FOREST_WORK_FOR_THREADS = (
    2**14
)  # Trees times rows times `max_features`. Below this, threads only add latency.
# The same limit for a single tree, whose thread only lets the caller handle Ctrl-C.
_MIN_TREE_WORK_FOR_THREAD = 2**17
_INITIAL_CATEGORY_WORDS_PER_ROW = (
    64  # Initial capacity of a tree's category lists, in 32-bit words per row.
)
_MAX_WEIGHT_EXPONENT = 24  # Weights are rescaled if the largest has a more extreme binary exponent.
_MIN_WEIGHT = 1e-200


def _rescale_weights(weights: NDArray) -> NDArray:
    """Rescale extreme `weights` so that their sums, products and reciprocals are finite."""
    exponent = int(np.frexp(weights.max())[1])
    return np.maximum(
        np.ldexp(weights, -exponent if abs(exponent) > _MAX_WEIGHT_EXPONENT else 0), _MIN_WEIGHT
    )


class _ForestGrower:
    """The state that the threads of one fit share."""

    def __init__(
        self,
        table: Table,
        target: TrainingTarget,
        sampler: RowSampler,
        parameters: TreeParameters,
        n_threads: int,
    ) -> None:
        self.target = target
        self.sampler = sampler
        self.parameters = parameters
        self.n_levels = table.n_levels
        self.categories = find_categorical_columns(table.n_levels)
        self.matrix = to_kernel_matrix(table.values)
        self.row_order = strategy_selection.order_rows(sampler.active_rows, target, parameters)
        self.y = target.values[self.row_order]
        self.weights = np.empty((0, 0))
        if target.weights:
            weight_factors = [
                _rescale_weights(weights[self.row_order]) for weights in target.weights
            ]
            self.weights = _rescale_weights(np.prod(weight_factors, axis=0))[None]
        self.max_tree_rows = min(len(self.row_order), sampler.n_draws or MAX_ROWS)
        self.n_outputs = max(len(target.output_starts) - 1, 1)
        self.criterion = strategy_selection.make_criterion(
            self.y, target, parameters.criterion, self.max_tree_rows
        )
        rank_function = rank_sparse_table if table.is_sparse else rank_dense_table
        self.ranks = rank_function(table, self.row_order, parameters.random_splits, n_threads)
        self.category_orderer = CategoryOrderer(
            self.criterion, self.ranks, self.categories, sampler, self.row_order
        )
        self.strategy_limits = strategy_selection.select_search_strategy(
            parameters, target, self.ranks, self.max_tree_rows
        )
        self.limits = strategy_selection.make_growth_limits(
            parameters, self.strategy_limits, self.max_tree_rows
        )
        self.cancel_flag = np.zeros(1, np.int32)

    def create_thread_context(self, has_given_category_ranks: bool) -> GrowthContext:
        """Return a `GrowthContext` with one thread's buffers, without category ranks or weights."""
        parameters = self.parameters
        ranks = self.ranks
        n_rows = self.max_tree_rows
        n_segments = min(max(self.target.n_classes, 1), n_rows)
        n_target_channels = 1
        if isinstance(self.criterion, MultiOutputCriterion):
            n_segments = n_target_channels = int(self.criterion.output_starts[-1])
        if isinstance(ranks, SparseRanks):
            ranks = ranks._replace(
                workspace=make_sparse_workspace(ranks, n_rows, n_segments, n_target_channels)
            )
        elif not has_given_category_ranks:  # Given category ranks may overflow a copy of `ranks`.
            ranks = strategy_selection.create_thread_ranks(parameters, ranks)
        # A search strategy that is part of the context's type is disabled by a limit of 0 rows.
        has_feature_parallel = not strategy_selection.uses_only_sequential_search(parameters, ranks)
        has_small_nodes = has_feature_parallel and not isinstance(
            self.criterion, MultiOutputCriterion
        )
        return GrowthContext(
            strategy_selection.create_thread_criterion(self.criterion, n_rows),
            strategy_selection.create_thread_search(
                parameters, n_rows, self.n_outputs, int(self.n_levels.max())
            ),
            self.limits,
            strategy_selection.create_thread_constraints(parameters, n_rows),
            make_feature_parallel_workspace(
                min(self.strategy_limits.max_feature_parallel_rows, n_rows)
            )
            if has_feature_parallel
            else None,
            make_small_node_queue(self.strategy_limits.max_node_parallel_rows, n_segments)
            if has_small_nodes
            else None,
            ranks,
            None if isinstance(ranks, SparseRanks) else self.ranks,
            None,
            False,
            None,
            make_growth_workspace(
                parameters,
                n_rows,
                ranks.n_features,
                n_segments,
                n_target_channels,
                self.limits.max_splits,
            ),
            self.cancel_flag,
        )

    def _compute_tree_weights(self, sample_counts: NDArray[np.int32]) -> NDArray:
        """Return row weights, shaped (n_trees, n_active_rows) if each tree balances its classes.

        Otherwise the result has one row for all trees, or no rows if the fit is unweighted.
        """
        if not self.target.balance_each_tree:
            return self.weights
        balanced_weights = np.ones((len(sample_counts), len(self.row_order)))
        for tree_weights, tree_counts in zip(
            balanced_weights, sample_counts[:, self.row_order], strict=True
        ):
            for labels in self.y.reshape(len(tree_weights), -1).T:
                class_counts = np.bincount(labels, tree_counts)
                tree_weights *= (
                    class_counts.sum() / np.count_nonzero(class_counts) / class_counts.clip(1)
                )[labels]
                tree_weights[:] = _rescale_weights(tree_weights)
        return balanced_weights

    def _allocate_tree_arrays(self, n_trees: int, n_category_words: int) -> TreeArrays:
        """Allocate the worst-case capacity for `n_trees` trees with `n_category_words` each.

        Only the pages that are written use physical memory.
        """
        n_rows = n_trees * self.max_tree_rows
        n_outputs = self.n_outputs
        n_classes = self.target.n_classes
        annotates_all_nodes = self.parameters.signs or self.parameters.criterion == "absolute_error"
        return TreeArrays(
            nodes=np.empty(2 * n_rows, NODE),
            weights=np.empty(2 * n_rows),
            shares=np.empty(
                n_rows * n_outputs if n_classes > 2 or n_outputs > 1 else 2, LEAF_ENTRY
            ),
            orders=np.zeros(n_trees * self.categories.n_categorical, CATEGORY_ORDER),
            words=np.empty(n_trees * n_category_words, np.uint32),
            notes=np.empty(
                2 * n_rows * n_outputs if annotates_all_nodes else 0 if n_classes else n_rows,
                NODE_ANNOTATION,
            ),
            starts=np.zeros((n_trees + 1, N_STARTS), np.intp),
        )

    def _raise_if_canceled(self) -> None:
        """Raise InterruptedError if canceled: incomplete output must not reach another kernel."""
        if self.cancel_flag[0]:
            raise InterruptedError

    def _grow_with_category_orders(
        self,
        context: GrowthContext,
        seeds: Seeds,
        sample_counts: NDArray,
        category_ranks: NDArray | None,
    ) -> tuple[TreeArrays, NDArray]:
        """Grow a batch of trees, and return their arrays and their category ranks.

        The ranks are computed here if `category_ranks` is None.
        """
        n_category_words = int(self.categories.first_slot[-1]) + self.categories.n_categorical
        forest = self._allocate_tree_arrays(len(sample_counts), n_category_words)
        if category_ranks is None:
            category_ranks = self.category_orderer.compute_category_ranks(
                seeds.orders, sample_counts, forest.orders
            )
        grow_trees(
            context._replace(category_ranks=category_ranks),
            seeds.splits,
            sample_counts,
            self.row_order,
            forest,
        )
        return forest, category_ranks

    def _grow_with_category_lists(
        self, context: GrowthContext, seeds: Seeds, sample_counts: NDArray
    ) -> tuple[TreeArrays, NDArray]:
        """Grow one tree with category lists, and return its arrays and identity category ranks.

        If the lists exceed the capacity, the tree is grown again with the size that they required.
        """
        assert isinstance(context.search, CategorySubsetSearch)
        identity_ranks = np.concatenate(
            [np.arange(n_slots) for n_slots in np.diff(self.categories.first_slot)]
        )
        category_ranks = identity_ranks.astype(np.int32)[None]
        capacity = 0
        required_capacity = _INITIAL_CATEGORY_WORDS_PER_ROW * self.max_tree_rows
        while capacity < required_capacity:
            capacity = required_capacity
            forest = self._allocate_tree_arrays(1, required_capacity)
            sized_context = context._replace(
                category_ranks=category_ranks,
                search=context.search._replace(category_data_capacity=capacity),
            )
            grow_trees(sized_context, seeds.splits, sample_counts, self.row_order, forest)
            required_capacity = int(forest.starts[1, FIRST_WORD])
        return forest, category_ranks

    def grow_batch(
        self, seeds: Seeds, context: GrowthContext, given_category_ranks: NDArray | None
    ) -> TreeArrays:
        """Sample, grow, finalize and prune a tree for each of `seeds`, and return their arrays."""
        parameters = self.parameters
        sample_counts = self.sampler.draw_sample_counts(seeds.draws, self.cancel_flag)
        self._raise_if_canceled()
        weights = self._compute_tree_weights(sample_counts)
        context = context._replace(is_weighted=len(weights) > 0, weights=weights)
        if parameters.order_each_node:
            forest, category_ranks = self._grow_with_category_lists(context, seeds, sample_counts)
        else:
            forest, category_ranks = self._grow_with_category_orders(
                context, seeds, sample_counts, given_category_ranks
            )
        self._raise_if_canceled()
        slot_starts = self.ranks.category_offsets
        random_splits = parameters.random_splits
        threshold_workspace = ThresholdWorkspace(
            np.empty(_THRESHOLD_BATCH_SPLITS, np.intp), np.empty(2 * _THRESHOLD_BATCH_SPLITS)
        )
        set_thresholds(
            forest,
            self.matrix,
            self.row_order,
            slot_starts,
            category_ranks,
            random_splits,
            threshold_workspace,
        )
        if (
            self.categories.n_categorical
            and not parameters.order_each_node
            and given_category_ranks is None
        ):
            pack_category_orders(
                forest, self.categories, category_ranks, np.empty(category_ranks.shape[1], np.int64)
            )
        return (
            prune_trees(self.to_trees(trim_tree_arrays(forest)), parameters)
            if parameters.requires_pruning
            else trim_tree_arrays(forest)
        )

    def to_trees(self, arrays: TreeArrays) -> Trees:
        return Trees(arrays, self.n_levels, self.target.n_classes, self.target.output_starts)


def compute_category_ranks(
    table: Table, target: TrainingTarget, parameters: TreeParameters, seeds: NDArray[np.uint64]
) -> tuple[NDArray[np.int32], NDArray]:
    """Return the category ranks of a tree for each of `seeds`, as if it sampled every row once.

    The ranks have shape (n_trees, n_slots). The second result has shape (n_trees, n_categorical),
    and is nonzero where an order is random.
    """
    categories = find_categorical_columns(table.n_levels)
    orders = np.zeros(len(seeds) * categories.n_categorical, CATEGORY_ORDER)
    category_ranks = np.zeros((len(seeds), categories.first_slot[-1]), np.int32)
    if len(orders) and table.n_rows:
        grower = _ForestGrower(
            table, target, SimpleSampler(table.n_rows, None, None), parameters, 1
        )
        category_ranks = grower.category_orderer.compute_category_ranks(
            seeds, grower.sampler.draw_sample_counts(seeds), orders
        )
    return category_ranks, orders["hashed"].reshape(len(seeds), categories.n_categorical)


def _grow_tree_slice(
    table: Table,
    target: TrainingTarget,
    sampler: RowSampler,
    parameters: TreeParameters,
    seeds: Seeds,
    tree_slice: slice,
    n_threads: int,
) -> TreeArrays:
    """Grow the trees in `tree_slice`. This is the task that a `RemoteExecutor` runs."""
    return grow_forest(
        table, target, sampler, parameters, seeds.select_trees(tree_slice), n_threads
    ).arrays


def grow_forest(
    table: Table,
    target: TrainingTarget,
    sampler: RowSampler,
    parameters: TreeParameters,
    seeds: Seeds,
    n_threads: int,
    progress: Callable[[int], object] = lambda n_trees: None,
    places: NDArray[np.int32] | None = None,
) -> Trees:
    """Grow a tree for each of `seeds`.

    `progress` is called on the calling thread with the number of newly finished trees.

    `places` optionally gives each tree's category ranks, shaped (n_trees, n_slots). Categorical
    thresholds then remain ranks, and the caller must pack the category orders.
    """
    if (executor := current_executor.get()) and len(seeds.draws) > 1:
        shared_arguments = table, target, sampler, parameters, seeds
        remote_arrays = executor.map_members(_grow_tree_slice, shared_arguments, len(seeds.draws))
        arrays = concatenate_tree_arrays(remote_arrays, len(seeds.draws), progress)
        return Trees(arrays, table.n_levels, target.n_classes, target.output_starts)
    grower = _ForestGrower(table, target, sampler, parameters, n_threads)
    n_trees = len(seeds.draws)
    get_thread_context = cache_per_thread(lambda: grower.create_thread_context(places is not None))
    n_rows = max(sampler.n_rows, int(grower.categories.first_slot[-1]))
    max_batch_trees = 1 if parameters.order_each_node else math.ceil(_MAX_BATCH_ROWS / n_rows)
    batches = make_decreasing_slices(
        n_trees, math.ceil(_MIN_BATCH_ROWS / n_rows), max_batch_trees, n_threads
    )
    estimated_work = n_trees * max(n_rows, sampler.n_draws or 0) * parameters.max_features
    is_below_thread_threshold = estimated_work < (
        _MIN_FOREST_WORK_FOR_THREADS if n_trees > 1 else _MIN_TREE_WORK_FOR_THREAD
    )

    def grow_tree_batch(batch: slice) -> TreeArrays:
        return grower.grow_batch(
            seeds.select_trees(batch),
            get_thread_context(),
            None if places is None else places[batch],
        )

    with map_ordered(
        grow_tree_batch,
        batches,
        0 if is_below_thread_threshold else n_threads,
        lambda: grower.cancel_flag.fill(1),
    ) as batch_arrays:
        return grower.to_trees(concatenate_tree_arrays(batch_arrays, n_trees, progress))
