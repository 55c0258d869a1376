"""Predict with one ID3 or C4.5 tree.

Where a split's value is missing, a row is distributed among the branches by their weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.tree.kernel_arguments import to_kernel_matrix, to_read_only
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.multiway.fractional_rows import BRANCH_FRACTION
from bagwood.kernels.multiway.traversal import (
    MultiwayTraversalWorkspace,
    accumulate_sibling_weights,
    add_class_probabilities,
    find_multiway_leaves,
)
from bagwood.parallel.threads import cache_per_thread, count_threads, make_slices, map_tasks

MAX_FRACTIONAL_ROWS = 256.0  # Bounds the number of leaves that one row reaches.
# Keeps KeyboardInterrupt prompt, even if every row goes to several branches.
_MAX_TASK_ROWS = 2**12
_MAX_TASK_ELEMENTS = 2**21


@dataclass(frozen=True)
class MultiwayPredictor:
    """Predicts on dense tables with one tree of threshold and multiway categorical splits."""

    trees: Trees
    cumulative_weights: NDArray[np.float64]

    @classmethod
    def from_trees(cls, trees: Trees) -> Self:
        cumulative_weights = trees.arrays.weights.copy()
        accumulate_sibling_weights(trees.arrays, cumulative_weights)
        return cls(trees, cumulative_weights)

    def predict_probabilities(self, table: Table, n_jobs: int | None) -> NDArray[np.float64]:
        """Return the class probabilities of `table`, shape (n_rows, n_classes)."""
        probabilities = np.empty((table.n_rows, self.trees.n_classes))
        self._predict_chunks(table, probabilities.__setitem__, n_jobs)
        return probabilities

    def predict_labels(self, table: Table, n_jobs: int | None) -> NDArray[np.intp]:
        """Return each row's most probable class, without storing all probabilities at once."""
        labels = np.empty(table.n_rows, np.intp)
        self._predict_chunks(
            table, lambda rows, probabilities: probabilities.argmax(1, out=labels[rows]), n_jobs
        )
        return labels

    def find_leaves(self, table: Table, n_jobs: int | None) -> NDArray[np.intp]:
        """Return each row's leaf. A row that matches no branch follows the largest by weight."""
        leaves = np.empty(table.n_rows, np.intp)
        matrix = to_kernel_matrix(table.values)
        get_largest_children = cache_per_thread(
            lambda: np.zeros(len(self.cumulative_weights), np.intp)
        )

        def traverse_rows(rows: slice) -> None:
            find_multiway_leaves(
                self.trees.arrays, get_largest_children(), matrix, rows.start, leaves[rows]
            )

        self._run_in_chunks(table, traverse_rows, n_jobs)
        return leaves

    def _predict_chunks(
        self, table: Table, store_chunk: Callable[[slice, NDArray], object], n_jobs: int | None
    ) -> None:
        """Call `store_chunk(rows, probabilities)` for each chunk of the rows of `table`."""
        matrix = to_kernel_matrix(table.values)
        cumulative_weights = to_read_only(self.cumulative_weights)
        get_workspace = cache_per_thread(
            lambda: MultiwayTraversalWorkspace(
                MAX_FRACTIONAL_ROWS,
                cumulative_weights,
                np.empty(len(cumulative_weights), BRANCH_FRACTION),
            )
        )

        def traverse_rows(rows: slice) -> None:
            probabilities = np.zeros((rows.stop - rows.start, self.trees.n_classes))
            add_class_probabilities(
                self.trees.arrays, get_workspace(), matrix, rows.start, probabilities
            )
            # Rounding can make the sum of a row's fractions exceed 1.
            store_chunk(rows, np.minimum(probabilities, 1, out=probabilities))

        self._run_in_chunks(table, traverse_rows, n_jobs)

    def _run_in_chunks(
        self, table: Table, traverse_rows: Callable[[slice], None], n_jobs: int | None
    ) -> None:
        """Call `traverse_rows` on chunks of `table` on threads. Raise if a value is infinite."""

        def validate_and_traverse(rows: slice) -> None:
            if np.isinf(table.values[rows]).any():
                raise table.make_infinity_error()
            traverse_rows(rows)

        elements_per_row = self.trees.n_classes + len(table.n_levels)
        chunks = make_slices(
            table.n_rows, min(_MAX_TASK_ROWS, _MAX_TASK_ELEMENTS // elements_per_row + 1)
        )
        map_tasks(validate_and_traverse, chunks, count_threads(n_jobs) if len(chunks) > 1 else 1)
