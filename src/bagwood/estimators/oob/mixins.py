"""Mixins for uncertainty: per-member predictions, prediction intervals and prediction sets."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.prediction.member_predictor import MemberPredictor, MemberStatistics
from bagwood.estimators.base.classifier import BaseClassifier
from bagwood.estimators.base.estimator import BaseModel


def _require_calibration(model: BaseModel, coverage: Any) -> Any:
    model._require_fitted()
    if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
        raise ValueError(f"coverage must lie between 0 and 1, exclusive. Got {coverage!r}.")
    if "_calibration" not in vars(model):
        raise ValueError(
            "Intervals and sets are calibrated on out-of-bag predictions, and this "
            f"{type(model).__name__} has none. Fit it with oob_score=True."
        )
    return vars(model)["_calibration"]


def check_method(method: Any) -> None:
    if method not in ("predict", "predict_proba"):
        raise ValueError(f"method must be 'predict' or 'predict_proba'. Got {method!r}.")


def _squeeze_single_output(array: NDArray, axis: int) -> NDArray:
    return array.squeeze(axis) if array.shape[axis] == 1 else array


class MemberPredictionMixin(BaseModel):
    _panel: Callable[[Any, bool], MemberPredictor]  # Takes X and a hard-voting flag.

    def predict_members(self, X: Any) -> NDArray[np.float64]:
        """Return the prediction of each member.

        Returns
        -------
        ndarray of shape (n_samples, n_members), or (n_samples, n_members, n_outputs)
        """
        prediction_blocks = self._panel(X, False).map_predictions(
            lambda rows, predictions: predictions
        )
        return _squeeze_single_output(np.concatenate(prediction_blocks), axis=2)


class PredictionIntervalMixin(MemberPredictionMixin):
    def _moments(self, X: Any, scale: float) -> MemberStatistics:
        return self._panel(X, False).compute_statistics(scale)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> NDArray[np.float64]:
        """Return conformal prediction intervals. Requires `oob_score=True`.

        An interval contains a new row's target with probability `coverage`, on average over rows
        distributed like the training data. Intervals are narrower where the members agree, and
        infinite if there were too few training rows for that coverage.

        Returns
        -------
        ndarray of shape (n_samples, 2), or (n_samples, n_outputs, 2)
            The lower and the upper bound.
        """
        calibration = _require_calibration(self, coverage)
        intervals = calibration.compute_intervals(self._moments(X, calibration.scale), coverage)
        return _squeeze_single_output(intervals, axis=1)


class PredictionSetMixin(BaseClassifier):
    _panel: Callable[[Any, bool], MemberPredictor]

    def predict_members(self, X: Any, method: str = "predict") -> Any:
        """Return each member's label or, with method="predict_proba", its class probabilities.

        Returns
        -------
        ndarray of shape (n_samples, n_members), or (n_samples, n_members, n_classes)
            For multi-output, labels have a last axis of outputs, and probabilities are a list.
        """
        check_method(method)
        predictor = self._panel(X, method == "predict")
        output_boundaries = np.cumsum(list(map(len, self._classes_by_output)))[:-1]
        if method == "predict_proba":
            probabilities = np.concatenate(
                predictor.map_predictions(lambda rows, predictions: predictions)
            )
            return (
                np.split(probabilities, output_boundaries, axis=2)
                if len(output_boundaries)
                else probabilities
            )

        def select_classes(rows: slice, votes: NDArray) -> NDArray:
            return np.stack(
                [
                    output_votes.argmax(axis=2)
                    for output_votes in np.split(votes, output_boundaries, axis=2)
                ],
                axis=2,
            )

        return self._decode_labels(
            _squeeze_single_output(
                np.concatenate(predictor.map_predictions(select_classes)), axis=2
            )
        )

    def predict_set(self, X: Any, coverage: float = 0.9) -> Any:
        """Return conformal prediction sets. Requires `oob_score=True`.

        A set contains a new row's label with probability `coverage`, on average over the classes
        and over rows distributed like the training data. It always contains the predicted class,
        and contains every class if there were too few training rows for that coverage.

        Returns
        -------
        boolean ndarray of shape (n_samples, n_classes), in the order of `classes_`
            For multi-output, a list of such arrays.
        """
        calibration = _require_calibration(self, coverage)
        if calibration.votes != self._votes:
            raise ValueError("voting has changed since the prediction sets were calibrated. Refit.")
        probabilities = self.predict_proba(X)
        if isinstance(probabilities, list):
            return calibration.compute_sets(probabilities, coverage)
        return calibration.compute_sets([probabilities], coverage)[0]
