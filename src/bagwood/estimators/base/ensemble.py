"""Base classes of ensembles: access to the members, and warm starts."""

import abc
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from sklearn.base import MetaEstimatorMixin

from bagwood.estimators.base.estimator import BaseModel, BaseTreeModel


class ReadOnlyMemberList(list):
    """A list that rejects in-place changes, because they would not update the ensemble."""

    def _raise_read_only(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("estimators_ can't be changed in place. Assign a new list to it.")

    append = extend = insert = pop = remove = clear = sort = reverse = _raise_read_only
    __setitem__ = __delitem__ = __imul__ = _raise_read_only

    def __iadd__(self, others: Any) -> list:  # type: ignore[override, misc]
        return [*self, *others]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class BaseEnsembleModel(MetaEstimatorMixin, BaseModel, abc.ABC):
    n_estimators: Any  # An integer or, for supervised ensembles, "auto".

    @abc.abstractmethod
    def _make_members(self) -> list[Any]:
        """Return a fitted estimator for each member."""

    @property
    def estimators_(self) -> list[Any]:
        """The members as standalone estimators, built on first access."""
        cache_key = "hard_voting_members" if self._votes else "members"
        return self._require_fitted().get_or_compute(
            cache_key, lambda: ReadOnlyMemberList(self._make_members())
        )

    @estimators_.setter
    def estimators_(self, members: list[Any]) -> None:
        self._replace_members(list(members))

    def _replace_members(self, members: list[Any]) -> None:
        raise AttributeError(f"The estimators_ of {type(self).__name__} can't be replaced.")

    def _count_kept_members(self) -> int:
        """Return the number of existing members that a warm start keeps, or 0 without one."""
        n_kept = len(self) if self._starts_warm else 0
        if self.n_estimators == "auto":
            return n_kept
        if self.n_estimators < n_kept:
            raise ValueError(
                f"n_estimators={self.n_estimators} must be larger or equal to "
                f"len(estimators_)={n_kept} when warm_start==True"
            )
        if self.n_estimators == n_kept:
            warnings.warn(
                "Warm-start fitting without increasing n_estimators does not fit new trees.",
                stacklevel=3,
            )
        return n_kept

    @property
    def n_estimators_(self) -> int:
        """The number of members."""
        return len(self)

    def __len__(self) -> int:
        return len(self._require_fitted())

    def __getitem__(self, index: int | slice) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.estimators_)


class BaseTreeEnsemble(BaseEnsembleModel, BaseTreeModel):
    @property
    @abc.abstractmethod
    def estimator(self) -> Any:
        """An unfitted tree with the members' parameters."""

    @property
    def estimator_(self) -> Any:
        """An unfitted tree with the members' parameters."""
        self._require_fitted()
        return self.estimator


def to_member_random_state(seed: np.uint64) -> int:
    """Reduce a 64-bit `seed` to a member's `random_state`, in range(2**31)."""
    return int(seed) % 2**31
