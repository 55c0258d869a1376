"""Assign rows to cross-validation folds."""

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.sampling.structured_samplers import DisjointSampler
from bagwood.estimators.base.fit_targets import FitTargets


def assign_folds(
    n_rows: int,
    n_folds: int,
    seed: int,
    groups: NDArray | None = None,
    labels: NDArray | None = None,
) -> list[NDArray[np.bool_]]:
    """Return a row mask per fold, at most `n_folds` and at most one per row or group.

    The rows of a group share a fold. Without `groups`, the folds are stratified by `labels`.
    """
    unit_indices = (
        np.arange(n_rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    )
    n_units = int(unit_indices.max()) + 1
    n_folds = min(n_folds, n_units)
    sampler = DisjointSampler(n_units, n_folds, labels if groups is None else None, None, seed)
    return list(sampler.compute_in_bag(np.arange(n_folds, dtype=np.uint64))[:, unit_indices])


def make_fold_masks(
    fit_targets: FitTargets, row_mask: NDArray[np.bool_], n_folds: int, seed: int
) -> NDArray[np.bool_]:
    """Split the rows in `row_mask` into folds, and return masks of shape (n_folds, n_rows).

    The result has no folds if all those rows belong to one group.
    """
    groups = None if fit_targets.group_indices is None else fit_targets.group_indices[row_mask]
    labels = fit_targets.y[row_mask] if fit_targets.n_classes else None
    folds = assign_folds(int(row_mask.sum()), n_folds, seed, groups, labels)
    masks = np.zeros((len(folds), len(row_mask)), dtype=bool)
    masks[:, row_mask] = folds
    return masks if len(masks) > 1 else masks[:0]
