"""Conformal prediction intervals and sets, calibrated on out-of-bag predictions.

A nonconformity score measures how far a prediction is from the true target.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.engine.prediction.member_predictor import MemberStatistics

# Both constants are fixed, so that a row's target can't influence how that row is scored.
_PRIOR_MEMBERS = 2  # Pseudo-count that shrinks a row's variance toward the median.
_MIN_UNIT_FRACTION = 0.15  # Of the mean error. Applies where the members agree.

_TIE_BREAK_WEIGHT = 1e-6  # Less than one member's vote.


def _compute_score_thresholds(scores: NDArray[np.float64], coverage: float) -> NDArray[np.float64]:
    """Return the conformal threshold at `coverage` for each column of the sorted `scores`.

    The thresholds are infinite if there are too few scores for that coverage.
    """
    rank = math.ceil((len(scores) + 1) * coverage * (1 - 1e-12))
    return scores[rank - 1] if rank <= len(scores) else np.full(scores.shape[1], np.inf)


@dataclass(frozen=True)
class IntervalCalibration:
    """Regression scores: absolute errors, divided by a unit that varies by row.

    The unit is the members' regularized standard deviation on the row, plus `floor`.
    """

    scale: float  # The other fields are computed from errors multiplied by this.
    usual_variance: NDArray[np.float64]  # (n_outputs,): the median member variance.
    floor: NDArray[np.float64]
    scores: NDArray[np.float64]  # (n_rows, n_outputs), each column sorted.

    @classmethod
    def learn(cls, statistics: MemberStatistics, targets: NDArray, scale: float) -> Self:
        """Calibrate on `targets`. `statistics` must contain a prediction for every row."""
        errors = np.abs(statistics.means - targets) * scale
        variances = (
            statistics.squared_deviations / np.maximum(statistics.member_counts - 1, 1)[:, None]
        )
        median_variance, floor = np.zeros((2, targets.shape[1]))
        if len(errors):
            median_variance = np.median(variances, axis=0)
            floor = _MIN_UNIT_FRACTION * errors.mean(axis=0)
        partial_calibration = cls(scale, median_variance, floor.clip(1e-150), errors)
        return cls(
            scale,
            median_variance,
            partial_calibration.floor,
            np.sort(errors / partial_calibration._compute_error_units(statistics), axis=0),
        )

    def _compute_error_units(self, statistics: MemberStatistics) -> NDArray[np.float64]:
        squared_deviations = statistics.squared_deviations + _PRIOR_MEMBERS * self.usual_variance
        return (
            np.sqrt(squared_deviations / (statistics.member_counts[:, None] - 1 + _PRIOR_MEMBERS))
            + self.floor
        )

    def compute_intervals(
        self, statistics: MemberStatistics, coverage: float
    ) -> NDArray[np.float64]:
        """Return the lower and upper bounds, with shape (n_rows, n_outputs, 2)."""
        half_width = (
            self._compute_error_units(statistics)
            * _compute_score_thresholds(self.scores, coverage)
            / self.scale
        )
        return np.stack([statistics.means - half_width, statistics.means + half_width], axis=2)


def _compute_nonconformity(
    probabilities: NDArray, pair_counts: NDArray, confusion_counts: NDArray[np.intp]
) -> NDArray:
    """Return the nonconformity scores of classes other than the predicted class.

    Hard voting leaves many classes tied at probability 0. `pair_counts` breaks the tie: a class
    scores lower if it was more often the true class when this class was predicted.
    """
    return (
        1 - probabilities - pair_counts * (_TIE_BREAK_WEIGHT / (confusion_counts[:, 2].sum() or 1))
    )


def _compute_nonconformity_matrix(
    probabilities: NDArray, confusion_counts: NDArray[np.intp]
) -> NDArray:
    """Return scores of shape (n_rows, n_classes).

    The predicted class scores -1, so it is always in the prediction set.
    """
    rows = np.arange(len(probabilities))
    predicted_classes = probabilities.argmax(axis=1)
    n_classes = probabilities.shape[1]
    pair_counts = scipy.sparse.csr_array(
        (confusion_counts[:, 2], tuple(confusion_counts[:, :2].T)), (n_classes, n_classes)
    )
    nonconformity_scores = _compute_nonconformity(
        probabilities, pair_counts[predicted_classes].toarray(), confusion_counts
    )
    nonconformity_scores[rows, predicted_classes] = -1
    return nonconformity_scores


@dataclass(frozen=True)
class SetCalibration:
    """Classification scores, from which prediction sets are computed."""

    votes: bool  # Whether the probabilities came from hard voting.
    scores: NDArray[np.float64]  # (n_rows, n_outputs), each column sorted.
    # Per output, rows of (predicted class, true class, count).
    mixups: list[NDArray[np.intp]]

    @classmethod
    def learn(
        cls, probabilities: list[NDArray], predicted_classes: NDArray, labels: NDArray, votes: bool
    ) -> Self:
        """Calibrate on `probabilities`, which has one array per output.

        `predicted_classes` and the true `labels` have shape (n_rows, n_outputs).
        """
        scores = np.full(labels.shape, -1.0)
        confusion_counts = []
        for output, (output_probabilities, y_pred, y_true) in enumerate(
            zip(probabilities, predicted_classes.T, labels.T, strict=True)
        ):
            misclassified_rows = np.flatnonzero(y_pred != y_true)
            n_classes = output_probabilities.shape[1]
            missed_classes = y_true[misclassified_rows]
            pair_codes = y_pred[misclassified_rows] * n_classes + missed_classes
            unique_pair_codes, pair_counts = np.unique(pair_codes, return_counts=True)
            confusion_counts.append(
                np.column_stack([*divmod(unique_pair_codes, n_classes), pair_counts])
            )
            # Exclude the row itself from the count.
            leave_one_out_counts = pair_counts[unique_pair_codes.searchsorted(pair_codes)] - 1
            nonconformity_scores = _compute_nonconformity(
                output_probabilities[misclassified_rows, missed_classes],
                leave_one_out_counts,
                confusion_counts[-1],
            )
            scores[len(scores) - len(misclassified_rows) :, output] = np.sort(nonconformity_scores)
        return cls(votes, scores, confusion_counts)

    def compute_sets(
        self, probabilities: list[NDArray], coverage: float
    ) -> list[NDArray[np.bool_]]:
        outputs = zip(
            probabilities,
            self.mixups,
            _compute_score_thresholds(self.scores, coverage),
            strict=True,
        )
        return [
            _compute_nonconformity_matrix(output_probabilities, confusion_counts) <= threshold
            for output_probabilities, confusion_counts, threshold in outputs
        ]


type Calibration = IntervalCalibration | SetCalibration
