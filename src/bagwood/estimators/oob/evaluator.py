"""Evaluate an ensemble's members on their out-of-bag training rows."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.prediction.member_predictor import MemberPredictor, MemberStatistics
from bagwood.engine.sampling.in_bag_mask import count_oob_members
from bagwood.engine.sampling.sampler import RowSampler
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.kernels.inspection.member_statistics import EncodedTargets, accumulate_running_losses


def compute_error_scale(fit_targets: FitTargets) -> float:
    """Return a power of two that scales errors to about 1, so squares stay in float64 range."""
    if fit_targets.n_classes:
        return 1.0
    return math.ldexp(1, -max(math.frexp(np.ptp(fit_targets.y, axis=0).max())[1], -1000))


def unscale_losses(losses: NDArray[np.float64], scale: float) -> NDArray[np.float64]:
    """Convert `losses` back to the target's squared units, which may overflow to infinity."""
    with np.errstate(over="ignore"):
        return losses / scale / scale


def collect_active_rows(samplers: Iterable[RowSampler]) -> NDArray[np.intp]:
    """Return the rows with a positive weight in any of `samplers`, which differ after merges."""
    first, *others = samplers
    if first.n_present == first.n_rows:
        return first.active_rows
    return functools.reduce(
        np.union1d, (sampler.active_rows for sampler in others), first.active_rows
    )


@dataclass
class OOBEvaluator:
    """Computes out-of-bag statistics. Losses use errors times `encoded_targets.scale`."""

    predictor: MemberPredictor
    fit_targets: FitTargets
    in_bag_mask: NDArray[np.uint16]  # As returned by `compute_in_bag_mask`.
    active_rows: NDArray[np.intp]  # Indices of the rows with a nonzero weight.

    @functools.cached_property
    def encoded_targets(self) -> EncodedTargets:
        fit_targets = self.fit_targets
        values = fit_targets.y.reshape(len(fit_targets.y), -1)
        columns = np.full(values.shape, fit_targets.output_starts[:-1] or 0, np.int32)
        if fit_targets.n_classes:
            columns += values
            values = np.ones(values.shape)
        target_properties = (
            fit_targets.n_outputs,
            fit_targets.n_classes > 0,
            compute_error_scale(fit_targets),
        )
        return EncodedTargets(columns, np.array(values, order="C"), *target_properties)

    @functools.cached_property
    def _exclusion_mask(self) -> NDArray[np.uint16]:
        """A bit per member and row, set if the row is in bag or has zero weight."""
        is_inactive = np.ones(16 * self.in_bag_mask.shape[1], bool)
        is_inactive[self.active_rows] = False
        return self.in_bag_mask | np.packbits(is_inactive, bitorder="little").view(np.uint16)

    def _get_oob_rows(self, member_index: int) -> NDArray[np.int32]:
        is_excluded = np.unpackbits(
            self._exclusion_mask[member_index].view(np.uint8), bitorder="little"
        )
        return np.flatnonzero(is_excluded == 0).astype(np.int32)

    def compute_means(self) -> NDArray[np.float64]:
        """Return out-of-bag means (n_rows, n_value_columns); NaN for rows always in bag."""
        oob_member_counts = count_oob_members(
            self.in_bag_mask, len(self.fit_targets.y), self.predictor.n_threads
        )
        return self.predictor.sum_predictions(self.in_bag_mask, oob_member_counts) / np.where(
            oob_member_counts, oob_member_counts, np.nan
        )

    def compute_statistics(self) -> MemberStatistics:
        return self.predictor.compute_statistics(self.encoded_targets.scale, self.in_bag_mask)

    def compute_running_losses(self) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return the mean loss of the first 1, 2, ... members, and the row count of each mean."""
        fit_targets = self.fit_targets
        exclusion_mask = self._exclusion_mask
        encoded_targets = self.encoded_targets
        class_starts = np.array(fit_targets.output_starts or (0, fit_targets.n_classes))

        def sum_block_losses(rows: slice, predictions: NDArray) -> NDArray:
            sums = np.empty(predictions.shape[2])
            totals = np.zeros((2, len(exclusion_mask)))
            accumulate_running_losses(
                predictions, exclusion_mask, rows.start, encoded_targets, class_starts, sums, totals
            )
            return totals

        losses, n_rows = sum(
            self.predictor.map_predictions(sum_block_losses, exclusion_mask),
            np.zeros((2, len(exclusion_mask))),
        )
        if not n_rows[-1]:
            raise _make_no_oob_rows_error()
        return losses / np.where(n_rows, n_rows, np.nan), n_rows.astype(np.intp)

    def compute_importances(
        self,
        feature_groups: NDArray[np.int32],
        n_repeats: int,
        seed: int,
        max_rows: int | None = None,
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the mean and standard deviation, over members, of the permutation importances.

        A feature group's importance is the increase in squared error when it is permuted. For
        classification it is halved, so it is the error rate for a member with one-hot
        probabilities.
        """
        encoded_targets = self.encoded_targets
        n_terms = n_repeats * self.fit_targets.n_outputs
        n_terms *= 2 if self.fit_targets.n_classes else 1

        def evaluate_member(member_index: int) -> NDArray | None:
            rows = self._get_oob_rows(member_index)
            rng = np.random.default_rng([seed, member_index])
            if max_rows is not None and len(rows) > max_rows:
                rows = rng.choice(rows, max_rows, replace=False)
            if len(rows) < 2:
                return None
            permutations = (
                rng.permutation(rows) for _ in range(n_repeats) if not self.predictor.is_canceled
            )
            cycles = (np.append(permutation, permutation[0]) for permutation in permutations)
            sums = sum(
                self.predictor.compute_loss_increases(
                    member_index, cycle, feature_groups, encoded_targets
                )
                for cycle in cycles
            )
            return np.divide(sums, n_terms * len(rows))

        (means, squared_deviations) = np.zeros((2, feature_groups.max() + 1))
        n_evaluated = 0
        with (
            self.predictor.map_members_ordered(
                evaluate_member, range(len(self._exclusion_mask))
            ) as results,
            self.predictor.cancel_on_error(),
        ):
            for n_evaluated, increases in enumerate(
                (result for result in results if result is not None), 1
            ):
                deviations = increases - means  # Welford's update.
                means += deviations / n_evaluated
                squared_deviations += deviations * (increases - means)
        if not n_evaluated:
            raise _make_no_oob_rows_error()
        return means, np.sqrt(squared_deviations / n_evaluated)


def _make_no_oob_rows_error() -> ValueError:
    return ValueError(
        "Too few rows are out of bag: every member sampled all or nearly all of them. Use "
        "more rows or groups, or reduce the sample size with bootstrap or max_samples."
    )
