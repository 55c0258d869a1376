"""Build the row sampler of a forest or bagging estimator from its parameters.

A unit is what is sampled: a row, or a group of rows if `groups` was passed to `fit`.
"""

import math
import warnings
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.engine.sampling.sampler import MAX_SAMPLE_SIZE, RowSampler, SimpleSampler
from bagwood.engine.sampling.structured_samplers import (
    DisjointSampler,
    GroupSampler,
    StratifiedSampler,
    apportion_quotas,
)
from bagwood.estimators.base.fit_targets import FitTargets


def uses_row_sampling(model: Any) -> bool:
    """Return whether each member is fitted on a sample of the rows rather than on all."""
    sampling = getattr(model, "sampling", None)
    return bool(
        model.bootstrap
        or sampling in ("balanced", "disjoint")
        or getattr(model, "max_samples", None) is not None
    )


def make_row_sampler(model: Any, fit_targets: FitTargets, replace: bool, seed: int) -> RowSampler:
    """Return the sampler of a `model` that uses row sampling. `seed` shuffles disjoint parts."""
    strategy = getattr(model, "sampling", None)
    groups = fit_targets.group_indices
    labels = None
    if fit_targets.n_classes and fit_targets.n_outputs == 1:
        labels = fit_targets.y
    elif strategy in ("stratified", "balanced"):
        raise ValueError(
            f"sampling={strategy!r} samples by class, so it needs one output of classes."
        )
    n_units = len(fit_targets.y) if groups is None else int(groups.max()) + 1
    if groups is not None and labels is not None:
        labels = _find_group_majority_classes(groups, labels, fit_targets.sample_weight)

    def make_unit_sampler(weights: NDArray | None) -> RowSampler:
        n_active_rows = n_units if weights is None else int(np.count_nonzero(weights))
        # Integer weights represent repeated rows, but not additional groups or parts.
        frequency_weights = weights if groups is None and strategy != "disjoint" else None
        sample_size = resolve_sample_size(model.max_samples, n_active_rows, frequency_weights)
        if strategy == "disjoint":
            if model.max_samples is None and (model.warm_start or model.n_estimators == "auto"):
                raise ValueError(
                    "With warm_start or n_estimators='auto', sampling='disjoint' needs "
                    "max_samples. Otherwise the subsets would change with the number of members, "
                    "and new ones would overlap the old."
                )
            n_parts_for_size = math.ceil(n_active_rows / sample_size)
            n_parts = model.n_estimators if model.max_samples is None else n_parts_for_size
            return DisjointSampler(n_units, n_parts, labels, weights, seed)
        if not replace and sample_size > n_active_rows:
            raise ValueError(
                f"Effective max_samples={sample_size} must be <= n_samples={n_active_rows} to be "
                "able to sample without replacement."
            )
        if strategy in (None, "uniform"):
            return SimpleSampler(n_units, sample_size, weights, replace)
        assert labels is not None
        class_sizes = np.bincount(labels, None if weights is None else weights > 0).astype(np.intp)
        if strategy == "stratified":
            quotas = apportion_quotas(sample_size, np.bincount(labels, weights))
            quotas = quotas if replace else np.minimum(quotas, class_sizes)
        else:
            per_class_size = max(1, sample_size // int(np.count_nonzero(class_sizes)))
            quotas = (class_sizes > 0) * (
                class_sizes[class_sizes > 0].min() if model.max_samples is None else per_class_size
            )
            if not replace and (quotas > class_sizes).any():
                raise ValueError(
                    f"max_samples={model.max_samples} requires {per_class_size:,} of each class "
                    "without replacement, but the smallest has "
                    f"{class_sizes[class_sizes > 0].min():,}."
                )
        return StratifiedSampler(labels, quotas, weights, replace)

    weights = fit_targets.sample_weight
    return (
        make_unit_sampler(weights)
        if groups is None
        else GroupSampler(groups, weights, make_unit_sampler)
    )


def _find_group_majority_classes(
    groups: NDArray, labels: NDArray, weights: NDArray | None
) -> NDArray:
    """Return the class with the largest total weight in each group, for sampling by class."""
    weights = np.ones(len(labels)) if weights is None else weights
    return scipy.sparse.csr_array((weights, (groups, labels))).argmax(axis=1)


def resolve_sample_size(max_samples: float | None, n_rows: int, weights: NDArray | None) -> int:
    """Return the size of each bootstrap sample. `n_rows` excludes zero-weight rows."""
    if max_samples is None:
        return n_rows
    sample_size = max_samples
    if not isinstance(max_samples, Integral):
        # Integer weights represent repeated rows, but weights that sum to 1 don't represent a
        # single row.
        with np.errstate(over="ignore"):
            sample_size = float(max_samples) * max(n_rows, 0 if weights is None else weights.sum())
        if sample_size < max(10, n_rows ** (1 / 3)):
            warnings.warn(
                f"Using the fractional value {max_samples=} when the number of samples is "
                f"{n_rows} results in a low number ({max(1, int(sample_size))}) of bootstrap "
                "samples. We recommend passing `max_samples` as an integer instead.",
                stacklevel=2,
            )
    if sample_size > MAX_SAMPLE_SIZE:
        raise ValueError(
            f"{max_samples=} gives a sample size of {sample_size:,.0f}, and the limit is "
            f"{MAX_SAMPLE_SIZE:,}. Pass a smaller number, or scale sample_weight down."
        )
    return max(1, int(sample_size))
