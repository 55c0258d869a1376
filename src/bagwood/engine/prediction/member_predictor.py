"""The predictions of an ensemble's individual members on a fixed set of rows.

An *exclusion mask* has a bit for each member and row, in the format of `compute_in_bag_mask`.
Where a bit is set, that member is not included for that row.
"""

import abc
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.prediction.predict import (
    NO_EXCLUSIONS,
    map_tree_predictions,
    sum_tree_predictions,
    to_class_columns,
    to_voting_trees,
)
from bagwood.engine.tree.kernel_arguments import to_kernel_matrix
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.common.table_access import CompressedMatrix, DenseMatrix
from bagwood.kernels.inspection.member_statistics import EncodedTargets, compute_member_statistics
from bagwood.kernels.inspection.permutation_importance import (
    PERMUTED_PATH_BATCH_SIZE,
    PermutationWorkspace,
    add_loss_increases,
)
from bagwood.parallel.threads import map_ordered

_MAX_INTERLEAVED_ROWS = 128
_MAX_ROW_GROUP_PAIRS = 2**15
# Up to this many rows, permuting features for one tree is mostly Python time, and threads only
# add latency.
_MAX_ROWS_WITHOUT_THREADS = 1500

type PredictionConsumer[Result] = Callable[[slice, NDArray[np.float64]], Result]


class MemberStatistics(NamedTuple):
    """The statistics of each row's predictions, over the members that are included for it."""

    means: NDArray[np.float64]  # (n_rows, n_columns). NaN if no member is included.
    # Sums of squared deviations from the mean, each multiplied by `scale` before squaring.
    squared_deviations: NDArray[np.float64]
    member_counts: NDArray[np.intp]


class MemberPredictor(abc.ABC):
    """An ensemble bound to fixed rows. A prediction has a column for each class or output."""

    n_threads: int
    is_canceled = False  # If True, the results are unused, so long-running work may return early.

    @contextmanager
    def cancel_on_error(self) -> Iterator[None]:
        """Return a context manager that sets `is_canceled` on an exception, including Ctrl-C."""
        try:
            yield
        except BaseException:
            self.is_canceled = True
            raise

    @abc.abstractmethod
    def map_predictions[Result](
        self, consumer: PredictionConsumer[Result], exclusion_mask: NDArray = NO_EXCLUSIONS
    ) -> list[Result]:
        """Return `consumer(rows, predictions)` for each block of rows. Any thread may call it.

        `predictions` has shape (n_block_rows, n_members, n_columns).
        """

    @abc.abstractmethod
    def sum_predictions(
        self, exclusion_mask: NDArray, member_counts: NDArray | int
    ) -> NDArray[np.float64]:
        """Return the sum of each row's predictions over the members that are included for it.

        `member_counts` is the number of those members, as a scalar or shaped (n_rows, 1).
        """

    @abc.abstractmethod
    def compute_loss_increases(
        self,
        member_index: int,
        rows: NDArray[np.int32],
        feature_groups: NDArray[np.int32],
        y_true: EncodedTargets,
    ) -> NDArray[np.float64]:
        """Return the increase in one member's squared error from permuting each feature group.

        Each of `rows` takes the group's values from the next, so the last is only a donor.
        `feature_groups` has each feature's group index, starting at 0.
        """

    @abc.abstractmethod
    def map_members_ordered[Result](
        self, function: Callable[[int], Result], member_indices: range
    ) -> AbstractContextManager[Iterator[Result]]:
        """Like `map_ordered`, for a `function` that calls `compute_loss_increases`."""

    def compute_statistics(
        self, scale: float, exclusion_mask: NDArray = NO_EXCLUSIONS
    ) -> MemberStatistics:
        """Return each row's statistics. Deviations are multiplied by `scale` before squaring."""

        def compute_block_statistics(rows: slice, predictions: NDArray) -> MemberStatistics:
            means, squared_deviations = np.empty((2, len(predictions), predictions.shape[2]))
            statistics = MemberStatistics(
                means, squared_deviations, np.empty(len(predictions), np.intp)
            )
            compute_member_statistics(predictions, exclusion_mask, rows.start, scale, *statistics)
            return statistics

        return MemberStatistics(
            *map(
                np.concatenate,
                zip(*self.map_predictions(compute_block_statistics, exclusion_mask), strict=True),
            )
        )


@dataclass
class TreeMemberPredictor(MemberPredictor):
    """A `MemberPredictor` for `trees` on `table`. With `votes`, each tree predicts one class."""

    trees: Trees
    table: Table
    votes: bool
    n_threads: int

    def map_predictions[Result](
        self, consumer: PredictionConsumer[Result], exclusion_mask: NDArray = NO_EXCLUSIONS
    ) -> list[Result]:
        return map_tree_predictions(
            self.trees, self.table, self.n_threads, self.votes, exclusion_mask, consumer
        )

    def sum_predictions(
        self, exclusion_mask: NDArray, member_counts: NDArray | int
    ) -> NDArray[np.float64]:
        sums = sum_tree_predictions(
            self.trees, self.table, self.n_threads, self.votes, exclusion_mask
        )
        return to_class_columns(self.trees, sums, member_counts)

    def map_members_ordered[Result](
        self, function: Callable[[int], Result], member_indices: range
    ) -> AbstractContextManager[Iterator[Result]]:
        return map_ordered(
            function,
            member_indices,
            self.n_threads if self.table.n_rows > _MAX_ROWS_WITHOUT_THREADS else 0,
        )

    @functools.cached_property
    def _row_major_inputs(self) -> tuple[Trees, DenseMatrix | CompressedMatrix]:
        """The trees, converted for voting if `votes` is set, and the table in row-major layout."""
        values = self.table.values
        return (
            to_voting_trees(self.trees) if self.votes else self.trees,
            to_kernel_matrix(values if self.table.is_sparse else np.ascontiguousarray(values)),
        )

    def compute_loss_increases(
        self,
        member_index: int,
        rows: NDArray[np.int32],
        feature_groups: NDArray[np.int32],
        y_true: EncodedTargets,
    ) -> NDArray[np.float64]:
        (trees, matrix) = self._row_major_inputs
        increases = np.zeros(feature_groups.max() + 1)
        n_interleaved_rows = min(_MAX_INTERLEAVED_ROWS, _MAX_ROW_GROUP_PAIRS // len(increases) + 1)
        last_diverged_rows = np.full((n_interleaved_rows, len(increases)), -1, np.int32)
        active_paths, finished_paths = np.empty(
            (2, 2 * (PERMUTED_PATH_BATCH_SIZE + last_diverged_rows.size + 1)), np.int64
        )
        active_traversals = np.empty(n_interleaved_rows, np.int64)
        losses = np.empty(len(rows))
        buffers = (
            last_diverged_rows,
            active_traversals,
            active_paths,
            finished_paths,
            losses,
            np.zeros(trees.n_value_columns),
        )
        workspace = PermutationWorkspace(rows, feature_groups, *buffers)
        add_loss_increases(
            trees.arrays, trees.categories, member_index, matrix, y_true, workspace, increases
        )
        # Binary trees store only the second class's probability. The first has the same error.
        return increases * (2 if trees.n_classes and trees.n_value_columns == 1 else 1)
