"""The base class of the backends that fit all members at once from a numeric matrix."""

import abc
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.members.base.fit_task import FitTask
from bagwood.members.base.fitted_members import FittedMembers, PredictionMethod, PredictionRequest
from bagwood.members.base.individual import IndividualMembers
from bagwood.parallel.thread_limits import map_with_thread_limits
from bagwood.parallel.threads import make_slices

_BLOCK_ELEMENTS = 2**18  # Members times rows times prediction columns. Fits in the CPU cache.


class BatchedMembers(FittedMembers):
    """Gives the same results as `IndividualMembers`, from arrays that cover all members."""

    learners: ClassVar[tuple[type, ...]]  # Exact types, since a subclass may override anything.
    accepts_sparse: ClassVar[bool] = False
    # If False, each member has sampled every class.
    accepts_unsampled_classes: ClassVar[bool] = False

    width: int  # The number of classes, or of outputs in regression.

    @classmethod
    def to_matrix(cls, X: Any) -> Any:
        """Return `X` as finite float64, in C order or CSR.

        None defers to the learner's validation.
        """
        is_sparse = cls.accepts_sparse and scipy.sparse.issparse(X)
        if not (is_sparse or type(X) is np.ndarray) or X.dtype.kind not in "biuf":
            return None
        X = scipy.sparse.csr_array(X, dtype=float) if is_sparse else np.ascontiguousarray(X, float)
        return X if np.isfinite(X.data if is_sparse else X).all() else None

    @classmethod
    @abc.abstractmethod
    def fit(cls, task: FitTask) -> Self | None:
        """Fit the members, or return None if this backend doesn't support the learner's parameters.

        `task.X` comes from `to_matrix`, and the parameters are valid. BLAS is limited to one
        thread.
        """

    @abc.abstractmethod
    def predict_block(self, X: Any, method: PredictionMethod) -> NDArray:
        """Return all members' predictions for a block of rows, of shape (rows, members, width).

        For a classifier's `predict`, return (rows, members) indices into `recipe.classes` instead.
        """

    def get_block_row_count(self) -> int:
        """Return the number of rows to pass to `predict_block` at once."""
        return max(16, _BLOCK_ELEMENTS // (len(self.recipe) * self.width))

    def sum_block(self, X: Any, method: PredictionMethod, is_included: NDArray | None) -> NDArray:
        """Sum `predict_block` over all members, or over those in `is_included` (rows, members)."""
        predictions = self.predict_block(X, method)
        if predictions.ndim == 2:
            flat_indices = predictions + np.arange(len(predictions))[:, None] * self.width
            votes = flat_indices.ravel() if is_included is None else flat_indices[is_included]
            return np.bincount(votes, minlength=len(predictions) * self.width).reshape(
                -1, self.width
            )
        if is_included is not None:
            predictions = np.where(is_included[:, :, None], predictions, 0)
        return np.einsum("rmw->rw", predictions)

    def to_individual_members(self) -> IndividualMembers:
        return IndividualMembers(self.recipe, self.build_estimators(), self.width)

    def predict_members(self, X: Any, request: PredictionRequest) -> NDArray[np.float64]:
        if (matrix := self.to_matrix(X)) is None:
            return self.to_individual_members().predict_members(X, request)
        all_predictions = np.empty((matrix.shape[0], len(self.recipe), self.width))

        def fill_block(rows: slice) -> None:
            predictions = self.predict_block(matrix[rows], request.method)
            all_predictions[rows] = (
                predictions
                if predictions.ndim == 3
                else predictions[..., None] == np.arange(self.width)
            )

        with map_with_thread_limits(
            fill_block,
            make_slices(len(all_predictions), self.get_block_row_count()),
            request.n_threads,
        ) as results:
            list(results)
        return all_predictions

    def sum_predictions(self, X: Any, request: PredictionRequest) -> NDArray[np.float64]:
        matrix = None if request.params else self.to_matrix(X)
        if matrix is None:
            return self.to_individual_members().sum_predictions(X, request)

        def sum_rows(rows: slice) -> NDArray:
            is_included = (
                None
                if request.exclusion_mask is None
                else request.get_inclusion_mask(slice(None), rows).T
            )
            return self.sum_block(matrix[rows], request.method, is_included)

        blocks = make_slices(matrix.shape[0], self.get_block_row_count())
        with map_with_thread_limits(sum_rows, blocks, request.n_threads) as sums:
            return np.concatenate(list(sums), dtype=float)
