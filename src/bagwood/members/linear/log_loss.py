"""The logistic and softmax losses, summed over weighted rows and without any penalty."""

import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bagwood.members.linear.linear_members import sigmoid, softmax
from bagwood.parallel.threads import make_slices

_BLOCK_ELEMENTS = 2**16  # Scores per block. Fits in the CPU cache.
_MIN_BLOCK_ROWS = 256
_MAX_EXPONENT = 700.0


@dataclass(frozen=True)
class LogLoss(abc.ABC):
    """A loss over `table`. A point is a model's coefficients, concatenated score by score."""

    table: NDArray
    labels: NDArray
    n_scores: int
    raise_if_canceled: Callable[[], object] = int

    def _iter_row_blocks(self, elements_per_row: int) -> Iterator[slice]:
        for rows in make_slices(
            len(self.table), max(_BLOCK_ELEMENTS // elements_per_row, _MIN_BLOCK_ROWS)
        ):
            self.raise_if_canceled()
            yield rows

    @abc.abstractmethod
    def evaluate(
        self, points: NDArray, weights: NDArray, active_indices: NDArray[np.intp]
    ) -> tuple[NDArray, NDArray]:
        """Return the loss and gradient at each point, weighted by `weights[active_indices]`."""

    @abc.abstractmethod
    def compute_hessian(self, point: NDArray, weights: NDArray) -> NDArray: ...


class BinaryLoss(LogLoss):
    def evaluate(
        self, points: NDArray, weights: NDArray, active_indices: NDArray[np.intp]
    ) -> tuple[NDArray, NDArray]:
        losses = np.zeros(len(points))
        gradients = np.zeros(points.shape)
        for rows in self._iter_row_blocks(len(points)):
            table = self.table[rows]
            block_weights = weights[active_indices, rows]
            signs = np.where(self.labels[rows], -1.0, 1.0)
            scores = points @ table.T
            scores *= signs
            if scores.max() > _MAX_EXPONENT:  # Beyond this, the loss is linear.
                losses += np.vecdot((scores - _MAX_EXPONENT).clip(0), block_weights)
                scores = scores.clip(None, _MAX_EXPONENT)
            odds_against = np.exp(scores, out=scores)
            totals = odds_against + 1
            errors = np.divide(odds_against, totals, out=odds_against)
            losses += np.vecdot(np.log(totals, out=totals), block_weights)
            errors *= block_weights
            errors *= signs
            gradients += errors @ table
        return losses, gradients

    def compute_hessian(self, point: NDArray, weights: NDArray) -> NDArray:
        hessian = np.zeros((len(point), len(point)))
        for rows in self._iter_row_blocks(len(point)):
            min_probabilities = sigmoid(-np.abs(self.table[rows] @ point))
            scaled = (
                self.table[rows]
                * np.sqrt(weights[rows] * min_probabilities * (1 - min_probabilities))[:, None]
            )
            hessian += scaled.T @ scaled
        return hessian


class SoftmaxLoss(LogLoss):
    def evaluate(
        self, points: NDArray, weights: NDArray, active_indices: NDArray[np.intp]
    ) -> tuple[NDArray, NDArray]:
        n_points = len(points)
        coefs = points.reshape(-1, self.table.shape[1])
        losses = np.zeros(n_points)
        gradients = np.zeros(coefs.shape)
        for rows in self._iter_row_blocks(len(coefs)):
            table = self.table[rows]
            block_weights = weights[active_indices, rows]
            true_class_index = slice(None), self.labels[rows], np.arange(len(table))
            scores = (coefs @ table.T).reshape(n_points, self.n_scores, -1)
            scores -= scores.max(axis=1, keepdims=True)
            true_class_scores = scores[true_class_index]
            errors = np.exp(scores, out=scores)
            totals = errors.sum(axis=1)
            losses += np.vecdot(np.log(totals) - true_class_scores, block_weights)
            errors *= (block_weights / totals)[:, None]
            errors[true_class_index] -= block_weights
            gradients += errors.reshape(len(coefs), -1) @ table
        return losses, gradients.reshape(points.shape)

    def compute_hessian(self, point: NDArray, weights: NDArray) -> NDArray:
        """Return the Hessian at `point`, made invertible.

        The loss is invariant to adding one vector to every class's coefficients. The gradient has
        no component in that direction, so adding curvature there is harmless.
        """
        coefs = point.reshape(self.n_scores, -1)
        cross_products = np.zeros((len(point), len(point)))
        diagonal_blocks = np.zeros((len(point), coefs.shape[1]))
        for rows in self._iter_row_blocks(len(point)):
            table = self.table[rows]
            root_weights = np.sqrt(weights[rows])
            probabilities = softmax(coefs @ table.T) * root_weights
            weighted_features = (probabilities[:, None] * np.ascontiguousarray(table.T)).reshape(
                len(point), -1
            )
            cross_products += weighted_features @ weighted_features.T
            diagonal_blocks += weighted_features @ (table * root_weights[:, None])
        hessian = -cross_products.reshape(coefs.shape * 2)
        classes = np.arange(self.n_scores)
        columns = np.arange(coefs.shape[1])
        hessian[classes, :, classes] += diagonal_blocks.reshape(self.n_scores, len(columns), -1)
        mean_curvatures = (
            hessian.reshape(cross_products.shape).diagonal().reshape(coefs.shape).mean(axis=0)
        )
        hessian[:, columns, :, columns] += mean_curvatures[:, None, None] / self.n_scores
        return hessian.reshape(cross_products.shape)
