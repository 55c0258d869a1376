"""Compute each tree's order of the categories of each categorical feature.

kernels/grower/category_ordering.py describes the method.
"""

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.sampling.sampler import RowSampler
from bagwood.engine.tree.kernel_arguments import allocate_aligned_array
from bagwood.kernels.criteria.growth_context import Criterion
from bagwood.kernels.grower.category_ordering import (
    ACCUMULATORS_PER_SLOT,
    CategoryWorkspace,
    assign_category_ranks,
    compute_category_sort_keys,
)
from bagwood.kernels.ranking.ranked_table import Ranks, SparseRanks
from bagwood.kernels.tree.layout import CategoricalColumns
from bagwood.parallel.threads import cache_per_thread


def _compute_inclusion_probabilities(
    sampler: RowSampler, row_order: NDArray[np.int32]
) -> NDArray[np.float64]:
    """Return the probability that each row, in `row_order`, contributes to a category order.

    This keeps low-weight rows from determining an order. Values above 1 act as 1. The result is
    empty if the weights are equal, or if `sampler` already applies them by drawing rows.
    """
    if sampler.n_draws is not None or sampler.relative_weights is None:
        return np.empty(0)
    weights = sampler.relative_weights[row_order]
    return weights / np.average(weights, weights=weights)


class CategoryOrderer:
    """Orders the categories of one ranked table, for any trees and from any thread."""

    def __init__(
        self,
        criterion: Criterion,
        ranks: Ranks | SparseRanks,
        categories: CategoricalColumns,
        sampler: RowSampler,
        row_order: NDArray[np.int32],
    ) -> None:
        self._kernel_arguments = (criterion, ranks, categories)
        self._row_order = row_order
        self._n_columns = categories.n_categorical
        slot_counts = np.diff(categories.first_slot)
        self._slot_columns = np.repeat(np.arange(categories.n_categorical), slot_counts)
        inclusion_probabilities = _compute_inclusion_probabilities(sampler, row_order)
        self._get_thread_workspace = cache_per_thread(
            lambda: CategoryWorkspace(
                inclusion_probabilities=inclusion_probabilities,
                rows=allocate_aligned_array(ranks.n_rows),
                targets=allocate_aligned_array(ranks.n_rows, np.float64),
                packed_terms=allocate_aligned_array(ranks.n_rows, np.int64),
                accumulator_offsets=allocate_aligned_array(ranks.n_rows),
                accumulator_indices=allocate_aligned_array(ranks.n_rows),
                sums=allocate_aligned_array(
                    ACCUMULATORS_PER_SLOT * int(slot_counts.max()), np.int64
                ),
            )
        )

    def compute_category_ranks(
        self, seeds: NDArray[np.uint64], sample_counts: NDArray[np.int32], orders: NDArray
    ) -> NDArray[np.int32]:
        """Return the category ranks, (n_trees, n_slots), of the trees with these `seeds`.

        `sample_counts` has one row for each tree. The fields `salt` and `hashed` of `orders` are
        written.
        """
        category_ranks = np.empty((len(seeds), len(self._slot_columns)), np.int32)
        if self._n_columns:
            workspace = self._get_thread_workspace()
            sort_keys = np.empty(category_ranks.shape, np.int64)
            compute_category_sort_keys(
                *self._kernel_arguments,
                seeds,
                sample_counts,
                self._row_order,
                workspace,
                orders,
                sort_keys,
            )
            sort_keys.sort()
            n_ranked = np.empty(self._n_columns, np.intp)
            assign_category_ranks(sort_keys, self._slot_columns, n_ranked, category_ranks)
        return category_ranks
