"""Decompose a loss into bias, variance and noise (Domingos 2000) from repeated fits."""

import abc
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bagwood.data import read_classes, read_regression_targets, split_outputs


class DecomposableLoss(abc.ABC):
    """A loss with a bias-variance decomposition. Predictions have shape (n_rounds, 2, n_rows).

    The two fits of a round have disjoint training rows. Fits of different rounds may overlap.
    """

    name: ClassVar[str]
    _variance_exponent: ClassVar[
        int
    ]  # Variance is proportional to this power of the loss between two fits.
    _bias_limits: ClassVar[tuple[float, float]]

    def read(self, y: Any) -> NDArray:
        """Validate and encode `y`, which contains targets or predictions."""
        outputs = split_outputs(y, warn_of_column=False)
        if len(outputs) > 1:
            raise ValueError(f"y has {len(outputs)} columns, but bias_variance takes one output.")
        return self._read(outputs[0])

    def decompose(
        self, predictions: NDArray, y: NDArray, truth: NDArray | None, all_independent: bool
    ) -> tuple[float, float, float | None]:
        """Return (bias, variance, noise). The noise is None if `truth` is None."""
        fit_predictions = predictions.reshape(-1, len(y))
        targets = y if truth is None else truth
        loss = self._compute_mean_loss(fit_predictions, targets)
        main_loss, pairwise_loss = self._summarize_predictions(fit_predictions, targets)
        # The fits are more correlated than independent ones, because they share rows and each is
        # also paired with itself, which inflates the bias. Independent pairs give the correction.
        if all_independent:
            scale = len(fit_predictions) / (len(fit_predictions) - 1)
        else:
            scale = (
                self._compute_mean_loss(predictions[:, 0], predictions[:, 1]) / pairwise_loss
                if pairwise_loss
                else 1
            )
        bias = float(
            np.clip(loss - (loss - main_loss) * scale**self._variance_exponent, *self._bias_limits)
        )
        return (
            bias,
            loss - bias,
            None if truth is None else self._compute_noise(fit_predictions, y, truth),
        )

    @abc.abstractmethod
    def _read(self, output: Any) -> NDArray: ...

    @abc.abstractmethod
    def _compute_mean_loss(self, predictions: NDArray, targets: NDArray) -> float:
        """Return the mean loss between `predictions` and `targets`."""

    @abc.abstractmethod
    def _summarize_predictions(
        self, fit_predictions: NDArray, targets: NDArray
    ) -> tuple[float, float]:
        """Return the main prediction's loss, and the mean loss between two fits.

        The two fits are sampled with replacement.
        """

    @abc.abstractmethod
    def _compute_noise(self, fit_predictions: NDArray, y: NDArray, truth: NDArray) -> float: ...


class SquaredLoss(DecomposableLoss):
    name = "squared"
    _variance_exponent = 1
    _bias_limits = (-np.inf, np.inf)  # Clipping would bias the estimate.

    def _read(self, output: Any) -> NDArray:
        return read_regression_targets(output)

    def _compute_mean_loss(self, predictions: NDArray, targets: NDArray) -> float:
        return float(np.mean((predictions - targets) ** 2))

    def _summarize_predictions(
        self, fit_predictions: NDArray, targets: NDArray
    ) -> tuple[float, float]:
        main_prediction = fit_predictions.mean(axis=0)
        return self._compute_mean_loss(main_prediction, targets), 2 * self._compute_mean_loss(
            fit_predictions, main_prediction
        )

    def _compute_noise(self, fit_predictions: NDArray, y: NDArray, truth: NDArray) -> float:
        return self._compute_mean_loss(y, truth)


class ZeroOneLoss(DecomposableLoss):
    name = "0-1"
    # To first order: if a decision boundary moves by d, two fits disagree on a fraction of the rows
    # proportional to d, while the error grows with d².
    _variance_exponent = 2
    _bias_limits = (0, 1)

    def __init__(self) -> None:
        self._class_indices: dict[Any, int] = {}  # A fit may predict a class that no test row has.

    def _read(self, output: Any) -> NDArray:
        classes, labels = read_classes(output)
        class_indices = [
            self._class_indices.setdefault(label, len(self._class_indices))
            for label in classes.tolist()
        ]
        if len({isinstance(label, str) for label in self._class_indices}) > 1:
            raise ValueError(
                f"The labels mix text and numbers: {list(self._class_indices)}. "
                "Give them one type in y, the test set and the truth."
            )
        return np.array(class_indices, dtype=np.int32)[labels]

    def _compute_mean_loss(self, predictions: NDArray, targets: NDArray) -> float:
        return float(np.mean(predictions != targets))

    def _summarize_predictions(
        self, fit_predictions: NDArray, targets: NDArray
    ) -> tuple[float, float]:
        rows = np.arange(len(targets))
        votes = np.zeros((len(targets), len(self._class_indices)), np.int32)
        for labels in fit_predictions:
            votes[rows, labels] += 1
        is_main = votes == votes.max(axis=1, keepdims=True)  # Tied classes get equal credit.
        accuracy = is_main[rows, targets] / is_main.sum(axis=1)
        agreement = ((votes / len(fit_predictions)) ** 2).sum(axis=1)
        return float(1 - accuracy.mean()), float(1 - agreement.mean())

    def _compute_noise(self, fit_predictions: NDArray, y: NDArray, truth: NDArray) -> float:
        # Less than the label noise rate, because some noisy labels match a wrong prediction.
        return self._compute_mean_loss(fit_predictions, y) - self._compute_mean_loss(
            fit_predictions, truth
        )
