"""Training sets for repeated fits. Each round predicts each test row with two independent fits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import indexable
from sklearn.utils.validation import _num_samples

from bagwood.data import encode_groups
from bagwood.data.indexing import take_subset
from bagwood.data.table import check_lengths
from bagwood.estimators.base.folds import assign_folds
from bagwood.estimators.fusion.sources import is_dict


def _make_indexable(X: Any, n_rows: int) -> Any:
    """Return `X` in a form that supports row indexing. A dict has columns or fusion sources."""
    if is_dict(X):
        return {
            name: _make_indexable(entry, n_rows) for name, entry in X.items() if entry is not None
        }
    check_lengths(_num_samples(X), n_rows)
    return indexable(X)[0]


@dataclass(frozen=True)
class Dataset:
    X: Any
    y: Any
    groups: NDArray | None
    n_rows: int

    @classmethod
    def from_arrays(cls, X: Any, y: Any, groups: Any = None) -> Dataset:
        n_rows = _num_samples(y)
        groups = None if groups is None else encode_groups(groups, n_rows)
        return cls(_make_indexable(X, n_rows), indexable(y)[0], groups, n_rows)

    @classmethod
    def from_pair(cls, pair: Any, description: str) -> Dataset:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{description} must be a pair (X, y).")
        return cls.from_arrays(*pair)

    def take_rows(self, mask: NDArray[np.bool_]) -> Dataset:
        rows = np.flatnonzero(mask)
        groups = None if self.groups is None else self.groups[rows]
        return Dataset(take_subset(self.X, rows), take_subset(self.y, rows), groups, len(rows))

    def assign_folds(self, n_folds: int, rng: np.random.Generator) -> list[NDArray[np.bool_]]:
        # Not stratified, because class proportions also vary between real training sets.
        folds = assign_folds(self.n_rows, n_folds, int(rng.integers(2**63)), self.groups)
        if len(folds) < n_folds:
            unit = "rows" if self.groups is None else "groups"
            raise ValueError(f"bias_variance needs {n_folds} {unit} or more, but has {len(folds)}.")
        return folds


class Replicate(NamedTuple):
    train: Dataset
    X_test: Any
    prediction_mask: NDArray[np.bool_]  # (2, n_test_rows): its entries in the round's predictions.


def generate_three_fold_replicates(
    dataset: Dataset, rng: np.random.Generator
) -> Iterator[Replicate]:
    """Yield a replicate for each of three folds, which trains on it and predicts the other two."""
    folds = dataset.assign_folds(3, rng)
    for index, fold in enumerate(folds):
        prediction_mask = np.array([folds[index - 1], folds[index - 2]])
        rows = prediction_mask.nonzero()[1]
        yield Replicate(dataset.take_rows(fold), take_subset(dataset.X, rows), prediction_mask)


def generate_two_fold_replicates(
    dataset: Dataset, test: Dataset, rng: np.random.Generator
) -> Iterator[Replicate]:
    return _pair_with_test_set(test, map(dataset.take_rows, dataset.assign_folds(2, rng)))


def generate_independent_replicates(
    draw: Callable[..., Any], test: Dataset, rng: np.random.Generator
) -> Iterator[Replicate]:
    return _pair_with_test_set(
        test, (Dataset.from_pair(draw(rng), "What draw returns") for _ in range(2))
    )


def _pair_with_test_set(test: Dataset, training_sets: Iterator[Dataset]) -> Iterator[Replicate]:
    for replicate_mask, train in zip(np.eye(2, dtype=bool), training_sets, strict=True):
        yield Replicate(train, test.X, replicate_mask[:, None].repeat(test.n_rows, axis=1))
