"""The interface of fitted members, and helpers that align their prediction columns."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

lazy from bagwood.members.base.fit_task import MemberSpec  # Worker processes must not load Numba.

PredictionMethod = Literal["predict", "predict_proba", "decision_function"]

_UNSEEN_CLASS_SCORE = -1.0  # The negative side of the margin.


@dataclass(frozen=True)
class PredictionRequest:
    """A call of one prediction method on all members."""

    method: PredictionMethod  # A classifier's `predict` returns a one-hot vote.
    n_threads: int
    # A bit for each member and row to exclude, in the layout of `compute_in_bag_mask`.
    exclusion_mask: NDArray[np.uint16] | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    has_explicit_n_jobs: bool = False  # If True, prediction may start processes.

    def get_inclusion_mask(self, members: slice, rows: slice) -> NDArray[np.bool_]:
        """Return a (members, rows) mask that is True where `exclusion_mask` has no bit set."""
        assert self.exclusion_mask is not None
        packed = self.exclusion_mask.view(np.uint8)[members, rows.start // 8 : (rows.stop + 7) // 8]
        is_excluded = np.unpackbits(packed, axis=1, bitorder="little")
        return is_excluded[:, rows.start % 8 :][:, : rows.stop - rows.start] == 0


class FittedMembers(abc.ABC):
    """Fitted members, stored in the form that is fastest for prediction."""

    recipe: MemberSpec

    @abc.abstractmethod
    def build_estimators(self) -> list[Any]:
        """Return each member as the estimator that the individual backend would have fitted."""

    @abc.abstractmethod
    def sum_predictions(self, X: Any, request: PredictionRequest) -> NDArray[np.float64]:
        """Sum the members' predictions, with a column per item of `recipe.classes` or output."""

    @abc.abstractmethod
    def predict_members(self, X: Any, request: PredictionRequest) -> NDArray[np.float64]:
        """Return predictions of shape (rows, members, columns). Excluded entries are finite."""


def expand_class_columns(
    sums: NDArray,
    columns: NDArray,
    n_value_columns: int,
    method: PredictionMethod,
    n_members: int = 1,
) -> NDArray:
    """Expand the last axis of `sums`, which covers the classes in `columns`, to all classes."""
    if len(columns) == n_value_columns and (columns == np.arange(n_value_columns)).all():
        return sums
    unseen_score = _UNSEEN_CLASS_SCORE * n_members * (method == "decision_function")
    expanded = np.full((*sums.shape[:-1], n_value_columns), unseen_score)
    expanded[..., columns] = sums
    return expanded


def expand_binary_scores(scores: NDArray) -> NDArray:
    """Return `decision_function` scores with one column per class, also for two classes."""
    return np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores
