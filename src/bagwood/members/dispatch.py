"""Assign each member to the fastest backend that can fit it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from bagwood.members import distance, linear
from bagwood.members.base.batched import BatchedMembers
from bagwood.members.base.fit_task import FitTask
from bagwood.members.base.fitted_members import FittedMembers
from bagwood.members.base.individual import fit_individually
from bagwood.parallel.thread_limits import single_blas_thread

BACKENDS = [*linear.BACKENDS, *distance.BACKENDS]


def _find_sampled_classes(task: FitTask) -> NDArray[np.bool_]:
    """Return a (members, classes) mask of the classes that each member sampled."""
    return np.array(
        [
            np.bincount(task.y, sample_counts, task.n_classes) > 0
            for sample_counts in task.iter_member_counts()
        ]
    )


def _fit_batched(backend: type[BatchedMembers], task: FitTask) -> list[FittedMembers]:
    """Fit the members that `backend` supports, grouped by the set of classes that they sampled."""
    tasks = [task]
    if task.n_classes and not backend.accepts_unsampled_classes:
        class_sets, set_indices = np.unique(
            _find_sampled_classes(task), axis=0, return_inverse=True
        )
        tasks = [
            task.select_members(np.flatnonzero(set_indices == set_index)).select_classes(class_mask)
            for set_index, class_mask in enumerate(class_sets)
            if np.count_nonzero(class_mask) > 1
        ]
    with single_blas_thread:
        return [members for members in map(backend.fit, tasks) if members is not None]


def fit_members(
    task: FitTask, params: Mapping[str, Any], has_explicit_n_jobs: bool
) -> list[FittedMembers]:
    """Fit all members of `task`, in batches where possible. `params` go to each member's `fit`."""
    learner = task.recipe.learner
    groups = []
    for backend in BACKENDS:
        if (
            type(learner) in backend.learners
            and not params
            and is_classifier(learner) == bool(task.n_classes)
        ):
            learner._validate_params()
            if (matrix := backend.to_matrix(task.X)) is not None:
                groups = _fit_batched(backend, replace(task, X=matrix))
    fitted_indices = [member_index for group in groups for member_index in group.recipe.numbers]
    if len(remaining := np.flatnonzero(~np.isin(task.recipe.numbers, fitted_indices))):
        groups.append(fit_individually(task.select_members(remaining), params, has_explicit_n_jobs))
    return groups
