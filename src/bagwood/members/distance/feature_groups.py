"""Feature groups: members that compute the same distances, and can therefore share them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.members.base.fit_task import FitTask, MemberSpec


def group_members_by_key(keys: Iterable[Hashable]) -> list[NDArray[np.intp]]:
    """Return an array of member indices for each distinct value in `keys`."""
    feature_groups = defaultdict(list)
    for member, key in enumerate(keys):
        feature_groups[key].append(member)
    return [np.array(members) for members in feature_groups.values()]


def make_feature_keys(spec: MemberSpec) -> list[bytes]:
    """Return a key for each member. Members with the same features have equal keys."""
    if spec.features is None:
        return [b""] * len(spec)
    return [features.tobytes() for features in spec.features]


def count_sampling_members(task: FitTask, members: NDArray[np.intp]) -> NDArray[np.int32]:
    """Return, for each row, how many of `members` sampled it."""
    n_sampling_members = np.zeros(len(task.y), np.int32)
    for sample_counts in task.select_members(members).iter_count_batches():
        n_sampling_members += (sample_counts > 0).sum(axis=0, dtype=np.int32)
    return n_sampling_members


def copy_member_rows(task: FitTask, member: int, rows: NDArray) -> Any:
    """Return `rows` of `task.X`, restricted to the features of `member`."""
    return task.recipe.select_columns(member, task.X[rows])
