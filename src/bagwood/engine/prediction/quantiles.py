"""Store the training targets in each leaf of a forest, and predict their quantiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.prediction.predict import find_leaves, map_leaf_blocks
from bagwood.engine.tree.kernel_arguments import to_read_only
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.prediction.quantiles import (
    FIXED_POINT_ONE,
    LeafTargetLists,
    QuantileWorkspace,
    build_leaf_target_lists,
    find_quantiles,
)
from bagwood.parallel.threads import cache_per_thread, make_slices, map_tasks

_TRAVERSALS_PER_BATCH = 2**16  # Trees times rows in one task.
_ROUNDING_FACTOR = 1 - 1e-13  # Offsets rounding: 0.1 in float64 is slightly above 1/10.


def _concatenate_lists(batch_lists: Sequence[LeafTargetLists]) -> LeafTargetLists:
    """Concatenate the leaf lists of consecutive batches of trees."""
    entry_offsets = np.cumsum([0, *(len(lists.ranks) for lists in batch_lists)])
    starts = [
        lists.starts[:-1] + offset
        for lists, offset in zip(batch_lists, entry_offsets, strict=False)
    ]
    _, ranks, cumulative_fractions = zip(*batch_lists, strict=True)
    return LeafTargetLists(
        *map(np.concatenate, ([*starts, entry_offsets[-1:]], ranks, cumulative_fractions))
    )


@dataclass(frozen=True)
class LeafTargets:
    """The distinct training targets, and each leaf's list of their ranks.

    `kernels/prediction/quantiles.py` describes the lists.
    """

    values: NDArray[np.float64]  # Distinct and ascending.
    lists: LeafTargetLists

    @classmethod
    def from_training_data(
        cls, trees: Trees, table: Table, y: NDArray, weights: NDArray | None, n_threads: int
    ) -> LeafTargets:
        """Build the lists from every training row in every tree, whether in bag or out of bag.

        Rows with a weight of 0 are excluded.
        """
        active_rows = np.arange(len(y)) if weights is None else np.flatnonzero(weights)
        row_order = active_rows[np.argsort(y[active_rows], kind="stable")]
        values, ranks = np.unique(y[row_order], return_inverse=True)
        relative_weights = (
            np.ones(len(row_order)) if weights is None else weights[row_order] / weights.max()
        )
        columns = ranks.astype(np.int32), relative_weights.clip(1e-300)

        def build_batch_lists(batch: slice) -> LeafTargetLists:
            batch_trees = trees.select_trees(range(batch.start, batch.stop))
            leaves = (
                find_leaves(batch_trees, table, 1)[row_order] + batch_trees.node_starts[:-1]
            ).T.ravel()
            starts = np.zeros(len(batch_trees.arrays.nodes) + 1, np.intp)
            capacity = len(leaves)
            lists = LeafTargetLists(
                starts, np.empty(capacity, np.int32), np.empty(capacity, np.uint32)
            )
            tiled_columns = (np.tile(column, len(batch_trees)) for column in columns)
            entry_count = build_leaf_target_lists(leaves, *tiled_columns, np.empty(capacity), lists)
            return LeafTargetLists(
                starts, lists.ranks[:entry_count].copy(), lists.shares[:entry_count].copy()
            )

        batches = make_slices(len(trees), _TRAVERSALS_PER_BATCH // table.n_rows + 1)
        return cls(values, _concatenate_lists(map_tasks(build_batch_lists, batches, n_threads)))

    def concatenate(self, *others: LeafTargets) -> LeafTargets:
        """Return the lists of these trees followed by `others`, whose target values may differ."""
        all_targets = self, *others
        values = np.unique(np.concatenate([targets.values for targets in all_targets]))

        def remap_ranks(targets: LeafTargets) -> LeafTargetLists:
            ranks = values.searchsorted(targets.values).astype(np.int32)
            return targets.lists._replace(ranks=ranks[targets.lists.ranks])

        return LeafTargets(values, _concatenate_lists(list(map(remap_ranks, all_targets))))

    def predict_quantiles(
        self, trees: Trees, table: Table, quantiles: NDArray, n_jobs: int | None
    ) -> NDArray[np.float64]:
        """Return the smallest target at which each row's cumulative weight reaches each quantile.

        The result has shape (n_rows, len(quantiles)).
        """
        quantile_order = np.argsort(quantiles)
        predictions = np.empty((table.n_rows, len(quantiles)))
        scaled_quantiles = (
            np.ceil(quantiles[quantile_order] * (len(trees) * FIXED_POINT_ONE * _ROUNDING_FACTOR))
            .astype(np.int64)
            .clip(1)
        )
        lists = LeafTargetLists(*map(to_read_only, self.lists))
        n_values = len(self.values)

        def create_workspace() -> QuantileWorkspace:
            counters = (
                np.zeros((n_values >> shift) + (shift > 0), np.int64) for shift in (0, 6, 12)
            )
            return QuantileWorkspace._make([*counters, np.empty(2 * len(trees), np.intp)])

        get_thread_workspace = cache_per_thread(create_workspace)

        def predict_block(rows: slice, leaves: NDArray[np.intp]) -> None:
            ranks = np.empty((len(leaves), len(scaled_quantiles)), np.intp)
            # Makes similar rows consecutive, which improves cache locality.
            row_order = leaves[:, 0].argsort()
            find_quantiles(
                lists, leaves[row_order], scaled_quantiles, get_thread_workspace(), ranks
            )
            predictions[rows][row_order[:, None], quantile_order] = self.values[ranks]

        map_leaf_blocks(trees, table, n_jobs, predict_block)
        return predictions
