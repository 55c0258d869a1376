"""Fit one member. Worker processes import this, so it must not load Numba."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.dummy import DummyClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.validation import _check_method_params

from bagwood.data.indexing import take_subset


@contextlib.contextmanager
def annotate_member_errors(action: str, member_index: int) -> Iterator[None]:
    """Add a note with `action` and `member_index` to any exception."""
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised while {action} member {member_index} of the ensemble.")
        raise


def shuffle_sampled_rows(rows: NDArray, random_state: int) -> NDArray:
    """Shuffle the ascending `rows`. In table order, all members would break ties identically."""
    return np.random.default_rng(random_state).permutation(rows)


def _fit_constant_classifier(y: NDArray) -> DummyClassifier:
    """Return a placeholder for a member that sampled a single class."""
    return DummyClassifier().fit(y[:, None], y)


class MemberFitArguments(NamedTuple):
    make_member: Callable[[], Any]
    member_index: int
    random_state: int
    sample_counts: NDArray[np.int32]
    columns: NDArray[np.intp] | None


@dataclass(frozen=True)
class MemberFitter:
    X: Any
    y: NDArray
    params: Mapping[str, Any]
    n_classes: int
    accepts_weights: bool
    accepts_unsampled_rows: bool

    def _select_rows(self, sample_counts: NDArray, random_state: int) -> NDArray | None:
        """Return the indices of the rows to pass to the member's `fit`, or None for all rows."""
        if not self.accepts_weights:
            return shuffle_sampled_rows(
                np.arange(len(sample_counts)).repeat(sample_counts), random_state
            )
        if not self.accepts_unsampled_rows:
            return np.flatnonzero(sample_counts)
        if self.n_classes:
            is_class_sampled = np.bincount(self.y, sample_counts) > 0
            return None if is_class_sampled.all() else np.flatnonzero(is_class_sampled[self.y])
        return None

    def fit(self, arguments: MemberFitArguments) -> Any:
        make_member, member_index, random_state, sample_counts, columns = arguments
        member = make_member()
        rows = self._select_rows(sample_counts, random_state)
        y = self.y
        params = dict(self.params)
        if rows is not None:
            params = _check_method_params(y, params, rows)
            y = y[rows]
            sample_counts = sample_counts[rows]
        if self.accepts_weights:
            params["sample_weight"] = sample_counts
        has_one_class = self.n_classes and y.min() == y.max()
        # It would predict two probabilities for one class.
        if has_one_class and isinstance(member, OneVsRestClassifier):
            return _fit_constant_classifier(y)
        with annotate_member_errors("fitting", member_index):
            try:
                member.fit(take_subset(self.X, rows, columns), y, **params)
            except ValueError as error:
                if not (has_one_class and "class" in str(error)):
                    raise
                return _fit_constant_classifier(y)
        if isinstance(member, GaussianNB) and member.epsilon_ == 0 < member.var_smoothing:
            member.var_[:] = 1  # All columns are constant. Predict the priors, not NaN.
        return member

    def fit_batch(self, argument_batch: list[MemberFitArguments]) -> list[Any]:
        return list(map(self.fit, argument_batch))
