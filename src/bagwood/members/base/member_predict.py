"""Predict with members one at a time. Worker processes import this, so it must not load Numba."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils.validation import _num_samples

from bagwood.data.indexing import take_subset
from bagwood.members.base.fitted_members import (
    PredictionRequest,
    expand_binary_scores,
    expand_class_columns,
)
from bagwood.members.base.member_fit import annotate_member_errors

_MAX_COLUMNS_FOR_FORTRAN_ORDER = 64


class MemberEntry(NamedTuple):
    member: Any
    index_in_request: int
    member_index: int
    columns: NDArray[np.intp] | None
    is_placeholder: bool  # Replaces a member that sampled a single class.


def count_rows(X: Any) -> int:
    return _num_samples(next(iter(X.values())) if isinstance(X, Mapping) else X)


def _copy_input(X: Any) -> Any:
    """Copy `X`, since a member may modify it. NumPy is faster on narrow arrays in Fortran order."""
    if isinstance(X, np.ndarray):
        return np.array(
            X, order="F" if X.ndim == 2 and X.shape[1] <= _MAX_COLUMNS_FOR_FORTRAN_ORDER else "K"
        )
    return X.copy() if scipy.sparse.issparse(X) else X


def _to_one_hot_votes(labels: Any, classes: NDArray, member: Any) -> NDArray[np.bool_]:
    votes = np.asarray(labels).reshape(-1, 1) == classes
    if np.count_nonzero(votes) < len(votes):
        raise ValueError(
            f"{type(member).__name__} predicted a value that is not a class label. "
            "Use BaggingRegressor for a regressor."
        )
    return votes


@dataclass(frozen=True)
class MemberCaller:
    """Runs one `PredictionRequest` on `X` for individual members."""

    X: Any
    request: PredictionRequest
    classes: NDArray[np.intp] | None
    n_outputs: int

    def _predict_member(self, entry: MemberEntry, X: Any) -> NDArray:
        member = entry.member
        classes = self.classes
        method = self.request.method
        params = self.request.params
        X = _copy_input(X) if entry.columns is None else take_subset(X, columns=entry.columns)
        if classes is None:
            return np.asarray(member.predict(X, **params), float).reshape(-1, self.n_outputs)
        if entry.is_placeholder:
            member_classes = member.classes_
            prediction = np.ones((count_rows(X), 1))
        elif method == "predict":
            return _to_one_hot_votes(member.predict(X, **params), classes, member)
        else:
            member_classes = getattr(member, "classes_", classes)
            prediction = expand_binary_scores(getattr(member, method)(X, **params))
        # For example, a score for each pair of classes.
        if prediction.shape[1] != len(member_classes):
            if len(member_classes) < len(classes):
                raise ValueError(
                    f"Member {entry.member_index} sampled only some of the classes, so its "
                    f"{method} can't be averaged. Use sampling='stratified'."
                )
            return prediction
        return expand_class_columns(
            prediction, classes.searchsorted(member_classes), len(classes), method
        )

    def sum_predictions(self, entries: Iterable[MemberEntry]) -> NDArray[np.float64]:
        """Return the sum of the predictions of `entries`, of shape (n_rows, n_value_columns)."""
        n_rows = count_rows(self.X)
        sums = None
        for entry in entries:
            rows: NDArray | slice = slice(None)
            X = self.X
            index = entry.index_in_request
            if self.request.exclusion_mask is not None:
                rows = np.flatnonzero(
                    self.request.get_inclusion_mask(slice(index, index + 1), slice(0, n_rows))
                )
                if not len(rows):
                    continue
                X = take_subset(X, rows)
            with annotate_member_errors("predicting with", entry.member_index):
                prediction = self._predict_member(entry, X)
            sums = np.zeros((n_rows, prediction.shape[1])) if sums is None else sums
            sums[rows] += prediction
        return np.zeros((n_rows, self.n_value_columns)) if sums is None else sums

    @property
    def n_value_columns(self) -> int:
        return self.n_outputs if self.classes is None else len(self.classes)

    def sum_groups(self, groups: Iterable[Iterable[MemberEntry]]) -> list[NDArray[np.float64]]:
        return list(map(self.sum_predictions, groups))
