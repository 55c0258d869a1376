"""Compute an ensemble's out-of-bag attributes: predictions, score and calibration."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import r2_score

from bagwood.engine.prediction.member_predictor import MemberStatistics
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.estimators.oob.conformal import Calibration, IntervalCalibration, SetCalibration
from bagwood.estimators.oob.evaluator import OOBEvaluator, compute_error_scale

Metric = Callable[[NDArray, NDArray], float]


def _compute_accuracy(labels: NDArray, predicted_labels: NDArray) -> float:
    return float((predicted_labels == labels).reshape(len(labels), -1).all(axis=1).mean())


def _compute_r2(y_true: NDArray, predictions: NDArray) -> float:
    # Prevents overflow and underflow of the squares.
    max_magnitude = np.abs(y_true).max(axis=0).clip(1e-300)
    return float(r2_score(y_true / max_magnitude, predictions / max_magnitude))


def make_mean_only_statistics(predictions: NDArray) -> MemberStatistics:
    """Wrap `predictions` (n_rows, n_value_columns) whose variance is unknown or not needed."""
    return MemberStatistics(
        predictions, np.broadcast_to(0.0, predictions.shape), np.ones(len(predictions), int)
    )


class _ScoredRows:
    """The rows that have a positive weight and an out-of-bag prediction."""

    def __init__(self, statistics: MemberStatistics, fit_targets: FitTargets) -> None:
        is_scored = fit_targets.is_active & ~np.isnan(statistics.means[:, 0])
        # A slice avoids a copy.
        rows = slice(None) if is_scored.all() else np.flatnonzero(is_scored)
        self.statistics = MemberStatistics._make(field[rows] for field in statistics)
        self.fit_targets = fit_targets
        self.y_true = fit_targets.y[rows]
        self._probabilities = np.split(
            self.statistics.means, fit_targets.output_starts[1:-1], axis=1
        )
        # Shape (n_rows, n_outputs).
        self._predicted = self.statistics.means
        if fit_targets.n_classes:
            self._predicted = np.column_stack(
                [
                    output_probabilities.argmax(axis=1)
                    for output_probabilities in self._probabilities
                ]
            )

    def score(self, metric: bool | Metric) -> float:
        if not len(self.y_true):
            return np.nan
        predicted = self._predicted.reshape(self.y_true.shape)
        if callable(metric):  # A custom metric may modify its arguments.
            return metric(self.y_true.copy(), predicted.copy())
        return (_compute_accuracy if self.fit_targets.n_classes else _compute_r2)(
            self.y_true, predicted
        )

    def calibrate(self, votes: bool) -> Calibration:
        targets = self.y_true.reshape(self._predicted.shape)
        if self.fit_targets.n_classes:
            return SetCalibration.learn(self._probabilities, self._predicted, targets, votes)
        return IntervalCalibration.learn(
            self.statistics, targets, compute_error_scale(self.fit_targets)
        )


def calibrate_predictions(
    statistics: MemberStatistics, fit_targets: FitTargets, votes: bool
) -> Calibration:
    return _ScoredRows(statistics, fit_targets).calibrate(votes)


def compute_oob_statistics(evaluator: OOBEvaluator) -> MemberStatistics:
    return (
        make_mean_only_statistics(evaluator.compute_means())
        if evaluator.fit_targets.n_classes
        else evaluator.compute_statistics()
    )


def compute_oob_attributes(
    statistics: MemberStatistics,
    fit_targets: FitTargets,
    metric: bool | Metric,
    votes: bool,
    calibration: Calibration | None = None,
) -> dict[str, Any]:
    """Return the out-of-bag predictions, `oob_score_` and `_calibration`, by attribute name.

    `statistics.means` contains regression values or the class probabilities of all outputs, and is
    NaN for a row that every member sampled. If `calibration` is given, it is used instead of
    calibrating on these predictions.
    """
    predictions = (
        statistics.means
        if fit_targets.n_classes or fit_targets.output_starts
        else statistics.means[:, 0]
    )
    attribute_name = "oob_decision_function_" if fit_targets.n_classes else "oob_prediction_"
    scored_rows = _ScoredRows(statistics, fit_targets)
    n_active_rows = np.count_nonzero(fit_targets.is_active)
    if n_unscored_rows := n_active_rows - len(scored_rows.y_true):
        warnings.warn(
            "Some inputs do not have OOB scores. This probably means too few estimators were used "
            f"to compute any reliable oob estimates. Every member sampled {n_unscored_rows} of "
            f"the {n_active_rows} rows. They are NaN in {attribute_name} and excluded from "
            "oob_score_.",
            stacklevel=3,
        )
    if fit_targets.n_classes and fit_targets.output_starts:
        outputs = np.split(predictions, fit_targets.output_starts[1:-1], axis=1)
        predictions = np.stack(
            [np.c_[probabilities, 0 * probabilities][:, :2] for probabilities in outputs], axis=2
        )
    calibration = calibration or scored_rows.calibrate(votes)
    return {
        attribute_name: predictions,
        "oob_score_": scored_rows.score(metric),
        "_calibration": calibration,
    }
