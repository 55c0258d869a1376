"""Grow an isolation forest, distributing batches of trees among threads."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.prediction.isolation import compute_average_path_lengths
from bagwood.engine.sampling.sampler import SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.tree.kernel_arguments import find_categorical_columns, to_kernel_matrix
from bagwood.engine.tree.trees import Trees, concatenate_tree_arrays
from bagwood.kernels.isolation.category_ordering import rank_categories_by_frequency
from bagwood.kernels.isolation.grower import (
    PENDING_NODE,
    IsolationContext,
    compute_row_buffer_capacity,
    grow_isolation_trees,
)
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.tree.layout import (
    CATEGORY_ORDER,
    FEATURE_SHIFT,
    FIRST_NODE,
    FIRST_WORD,
    LEAF_ENTRY,
    N_STARTS,
    NODE,
    NODE_ANNOTATION,
    TreeArrays,
)
from bagwood.parallel.threads import count_threads, make_slices, map_ordered

# In sampled rows. This takes a few milliseconds, below which threads only add latency.
_BATCH_COST = 2**17
_SPARSE_ROW_COST = 8  # The relative cost of a sparse row, in which each read is a search.
# With more categories than this, a category rank takes 4 bits instead of 8.
_MAX_CATEGORIES_FOR_BYTE_RANKS = 1024


def build_average_path_length_table(max_rows: int) -> NDArray[np.float64]:
    """Return the average path length c(n) for each n from 0 to `max_rows` inclusive."""
    return compute_average_path_lengths(np.arange(max_rows + 1))


def compute_isolation_max_depth(sample_size: int) -> int:
    """Return ceil(log2(sample_size)), and at least 1."""
    return max(sample_size - 1, 1).bit_length()


def sample_tree_features(feature_sampler: SimpleSampler, seeds: Seeds) -> NDArray[np.int32]:
    """Return each tree's candidate features, ascending, as (n_trees, n_sampled_features)."""
    return np.sort(feature_sampler.draw_rows(seeds.thresholds), axis=1)


class _IsolationGrower:
    """The state that the threads of one fit share."""

    def __init__(
        self, table: Table, row_sampler: SimpleSampler, feature_sampler: SimpleSampler
    ) -> None:
        assert row_sampler.n_draws is not None
        self.row_sampler = row_sampler
        self.feature_sampler = feature_sampler
        self.n_draws = row_sampler.n_draws
        self.matrix = to_kernel_matrix(table.values)
        self.categories = find_categorical_columns(table.n_levels)
        self.average_path_lengths = build_average_path_length_table(self.n_draws)
        self.stop_flag = np.zeros(1, np.int32)
        self.orders = np.zeros(self.categories.n_categorical, CATEGORY_ORDER)
        self.n_words = 0
        if self.categories.n_categorical:
            n_categories = table.n_levels[self.categories.features]
            self.orders["bits"] = np.where(n_categories > _MAX_CATEGORIES_FOR_BYTE_RANKS, 4, 8)
            # Reads extend one word past the end.
            word_counts = n_categories * self.orders["bits"] // 32 + 2
            self.orders["start"], self.n_words = (
                word_counts.cumsum() - word_counts,
                int(word_counts.sum()),
            )

    def _allocate_tree_arrays(self, n_trees: int) -> TreeArrays:
        """Allocate arrays for `n_trees` trees of the largest possible size.

        Only the pages that are written use physical memory.
        """
        n_nodes = n_trees * self.n_draws * (4 if self.categories.n_categorical else 2)
        starts = np.zeros((n_trees + 1, N_STARTS), np.intp)
        starts[:, FIRST_WORD] = np.arange(n_trees + 1) * self.n_words
        return TreeArrays(
            nodes=np.empty(n_nodes, NODE),
            weights=np.empty(n_nodes),
            shares=np.empty(0, LEAF_ENTRY),
            orders=self.orders[None].repeat(n_trees, axis=0).ravel(),
            words=np.zeros(n_trees * self.n_words, np.uint32),
            notes=np.empty(0, NODE_ANNOTATION),
            starts=starts,
        )

    def _create_context(self) -> IsolationContext:
        return IsolationContext(
            self.categories,
            compute_isolation_max_depth(self.n_draws),
            self.row_sampler.replace,
            self.average_path_lengths,
            self.stop_flag,
            row_buffers=np.empty((2, compute_row_buffer_capacity(self.n_draws)), np.int32),
            pending_nodes=np.empty(self.n_draws + 1, PENDING_NODE),
            feature_values=np.empty(self.n_draws + VECTOR_LANES),
        )

    def grow_batch(self, seeds: Seeds) -> TreeArrays:
        """Grow one tree for each entry of `seeds`, on the calling thread."""
        rows = self.row_sampler.draw_rows(seeds.draws)
        forest = self._allocate_tree_arrays(len(seeds.draws))
        if self.row_sampler.replace:
            rows.sort(axis=1)
        if self.feature_sampler.n_draws is None:
            features = np.arange(self.feature_sampler.n_rows, dtype=np.int32)[None]
        else:
            features = sample_tree_features(self.feature_sampler, seeds)
        missing_ranks = np.empty(len(forest.orders), np.intp)
        if self.categories.n_categorical:
            slot_counts = np.zeros(np.diff(self.categories.first_slot).max(), np.intp)
            rank_categories_by_frequency(
                self.matrix, self.categories, seeds.orders, rows, slot_counts, forest, missing_ranks
            )
        grow_isolation_trees(
            self.matrix, self._create_context(), seeds.splits, rows, features, missing_ranks, forest
        )
        for array in forest.nodes, forest.weights:
            array.resize(forest.starts[-1, FIRST_NODE], refcheck=False)
        return forest


def grow_isolation_forest(
    table: Table,
    row_sampler: SimpleSampler,
    feature_sampler: SimpleSampler,
    seeds: Seeds,
    n_jobs: int | None,
    progress: Callable[[int], object] = lambda n_trees: None,
) -> Trees:
    """Grow one tree for each entry of `seeds`. A leaf's value is the path length of its rows.

    `row_sampler` draws each tree's rows, and `feature_sampler` its features. `progress` is called
    with the number of newly finished trees.
    """
    grower = _IsolationGrower(table, row_sampler, feature_sampler)
    n_trees = len(seeds.draws)
    row_cost = _SPARSE_ROW_COST if table.is_sparse else 1 + grower.categories.n_categorical // 2
    total_cost = n_trees * (grower.n_draws * row_cost + len(table.n_levels) // 2)
    if total_cost <= _BATCH_COST:
        forest = grower.grow_batch(seeds)
        progress(n_trees)
        return Trees(forest, table.n_levels, 0)

    n_threads = count_threads(n_jobs)
    n_batches = n_threads * math.ceil(total_cost / _BATCH_COST / n_threads)
    batches = [
        seeds.select_trees(batch) for batch in make_slices(n_trees, math.ceil(n_trees / n_batches))
    ]
    with map_ordered(
        grower.grow_batch, batches, n_threads, lambda: grower.stop_flag.fill(1)
    ) as batch_results:
        return Trees(concatenate_tree_arrays(batch_results, n_trees, progress), table.n_levels, 0)


def remap_to_sampled_features(tree: Trees, features: NDArray[np.intp]) -> Trees:
    """Return `tree` renumbered for a table that contains only the ascending `features`.

    Raise ValueError if it splits on any other feature.
    """
    nodes = tree.arrays.nodes.copy()
    is_split = nodes["child"] > 0
    split_features = nodes["test"][is_split] >> FEATURE_SHIFT
    if not np.isin(split_features, features).all():
        raise ValueError("A tree splits on a column that it didn't draw: the model is damaged.")
    nodes["test"][is_split] += (
        np.searchsorted(features, split_features) - split_features << FEATURE_SHIFT
    )
    orders = tree.arrays.orders[np.isin(tree.categories.features, features)]
    return Trees(tree.arrays._replace(nodes=nodes, orders=orders), tree.n_levels[features], 0)
