"""The records of batched k-NN and SVM members.

A *feature group* (the file key "teams") is a set of members that have the same features.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.engine.sampling.sampler import MAX_SAMPLE_SIZE
from bagwood.kernels.learners.neighbor_votes import SamplingMembers
from bagwood.members.base.fit_task import MemberSpec
from bagwood.members.distance import neighbors, svm
from bagwood.members.distance.feature_groups import make_feature_keys
from bagwood.members.distance.neighbor_search import ShuffledNeighborSearch
from bagwood.members.distance.svm_kernel import KernelEvaluator, make_kernel_parameters
from bagwood.members.distance.svm_training import SVMSetup
from bagwood.storage.model_file.codec.array_fields import (
    MATRIX,
    ArrayField,
    is_partition,
    make_finite_field,
    make_float_field,
    make_index_field,
)
from bagwood.storage.model_file.codec.fields import (
    Field,
    FloatField,
    IntegerField,
    ListField,
    Record,
    require_condition,
)
from bagwood.storage.model_file.records.sklearn_estimators import is_storable_svm

_MEMBER_INDICES = make_index_field("teammates", below="members")


def _check_feature_groups(spec: MemberSpec, groups: list[dict[str, Any]]) -> None:
    members = [group["members"] for group in groups]
    require_condition(
        all(map(len, members)) and is_partition(members, len(spec)), "a member has no team"
    )
    keys = make_feature_keys(spec)
    require_condition(
        all(
            len({keys[member_index] for member_index in group_members}) == 1
            for group_members in members
        ),
        "a team's columns differ",
    )


def list_group_column_counts(members: Any) -> list[tuple[int, int]]:
    """Return (index of a member, number of stored columns) for each feature group."""
    if isinstance(members, svm.BatchedSVMs):
        return [(group.members[0], group.kernel.rows.shape[1]) for group in members.teams]
    return [(group.members[0], group.search.n_columns) for group in members.teams]


def _make_neighbor_group(
    spec: MemberSpec, n_value_columns: int, rows: Any, y: NDArray, **group: Any
) -> Any:
    values = rows.data if scipy.sparse.issparse(rows) else rows
    require_condition(
        rows.dtype == np.float64 and np.isfinite(values).all(), "its rows are not finite numbers"
    )
    require_condition(
        rows.shape[0] == len(y) > 0 < rows.shape[1], "its rows don't match its targets"
    )
    if spec.classes is None:
        is_valid = y.dtype == np.float64 and y.ndim <= 2 and y.size == len(y) * n_value_columns
    else:
        is_valid = y.dtype == np.intp and y.ndim == 1 and 0 <= y.min() <= y.max() < n_value_columns
    require_condition(is_valid, "its targets don't match its classes or outputs")
    row_starts = np.concatenate([[0], group["n_drawers"].cumsum()])
    require_condition(row_starts[-1] == len(group["drawers"]), "its rows' draws don't add up")
    sampling_members = SamplingMembers(row_starts, group["drawers"], group["copies"])
    sample_sizes = np.bincount(
        sampling_members.members, sampling_members.sample_counts, len(group["members"])
    )
    require_condition(sample_sizes.min() >= spec.learner.n_neighbors, "a member drew too few rows")
    search = ShuffledNeighborSearch(spec.learner, rows)
    return neighbors._NeighborFeatureGroup(
        group["members"], search, np.ascontiguousarray(y), sampling_members, group["depth"]
    )


def make_batched_neighbors(recipe: MemberSpec, width: int, teams: list[dict[str, Any]]) -> Any:
    _check_feature_groups(recipe, teams)
    return neighbors.BatchedNeighbors(
        recipe, width, [_make_neighbor_group(recipe, width, **group) for group in teams]
    )


_NEIGHBOR_GROUP = Record(
    dict,
    {
        "members": _MEMBER_INDICES,
        "rows": MATRIX,
        "n_drawers": make_index_field("rows", below=2**31),
        "y": ArrayField(None, ..., kinds="if"),
        "drawers": make_index_field("draws", below="teammates", dtype=np.int32),
        "copies": ArrayField(np.int32, "draws", minimum=1, below=MAX_SAMPLE_SIZE + 1),
        "depth": IntegerField(1),
    },
    take=lambda group: {
        "rows": group.search.get_training_rows(),
        "n_drawers": np.diff(group.sampling_members.row_offsets),
        "drawers": group.sampling_members.members,
        "copies": group.sampling_members.sample_counts,
        "depth": group.initial_depth,
    },
    check=lambda group: require_condition(
        group["y"].shape[:1] == group["n_drawers"].shape, "y has another length"
    ),
)
NEIGHBOR_FIELDS: dict[str, Field] = {"teams": ListField(_NEIGHBOR_GROUP, min_length=1)}


def _make_svm_group(
    spec: MemberSpec,
    n_value_columns: int,
    members: NDArray,
    gamma: float,
    rows: NDArray,
    stretches: list,
) -> tuple[Any, NDArray]:
    """Return the feature group, and the number of support vectors of each of its members."""
    segments = []
    start = 0
    n_vectors = np.zeros(len(members), np.intp)
    for label, coefficients in stretches:
        n_rows, segment_size = coefficients.shape
        is_valid = label < n_value_columns and n_rows == max(n_value_columns - 1, 1) * len(members)
        require_condition(
            is_valid and 0 < segment_size <= len(rows), "its coefficients don't match its classes"
        )
        segments.append(
            svm._SupportVectorChunk(
                label, slice(start, start := start + segment_size), coefficients
            )
        )
        coefficient_rows, vector_indices = coefficients.nonzero()
        member_vector_pairs = np.unique(
            coefficient_rows.astype(np.intp) % len(members) * segment_size + vector_indices
        )
        n_vectors += np.bincount(member_vector_pairs // segment_size, minlength=len(members))
    require_condition(start == len(rows), "its coefficients don't match its vectors")
    return svm._SVMFeatureGroup(
        members, KernelEvaluator(make_kernel_parameters(spec.learner, gamma), rows), segments
    ), n_vectors


def make_batched_svms(
    recipe: MemberSpec, width: int, teams: list, intercepts: NDArray, records: list
) -> Any:
    learner = recipe.learner
    is_batchable = is_storable_svm(learner) and learner.kernel != "sigmoid"
    require_condition(
        is_batchable and learner.degree < 2**31,
        "its kernel can't be shared",
    )
    require_condition(
        width == 1 if recipe.classes is None else width > 1,
        "it has too few classes, or several outputs",
    )
    require_condition(
        len(intercepts) == max(math.comb(width, 2), 1), "its intercepts don't match its classes"
    )
    _check_feature_groups(recipe, teams)
    groups_and_counts = [_make_svm_group(recipe, width, **group) for group in teams]
    for group, vector_counts in groups_and_counts:  # `estimators_` passes these to libsvm.
        for member, vector_count in zip(group.members, vector_counts, strict=True):
            setup, support, n_support, _ = records[member]
            require_condition(
                len(support) == n_support.sum() == vector_count
                and len(n_support) == width
                and setup.shape[1:] == group.kernel.rows.shape[1:],
                "a member's support vectors don't match its coefficients",
            )
    return svm.BatchedSVMs(
        recipe, width, [group for group, _ in groups_and_counts], intercepts, records
    )


_CLASS_SEGMENT = Record(
    tuple,
    {"label": IntegerField(), "coefficients": MATRIX},
    make=lambda label, coefficients: (label, coefficients),
    check=lambda segment: require_condition(
        segment[1].dtype == np.float64, "its coefficients are not float64"
    ),
)
_SVM_GROUP = Record(
    dict,
    {
        "members": _MEMBER_INDICES,
        "gamma": FloatField(0),
        "rows": make_finite_field(None, None),
        "stretches": ListField(_CLASS_SEGMENT),
    },
    take=lambda group: {"gamma": group.kernel.kernel_parameters.gamma, "rows": group.kernel.rows},
)
_SVM_SETUP = Record(
    SVMSetup,
    {
        "shape": ListField(IntegerField(), into=tuple),
        "gamma": FloatField(0),
        "class_weights": make_float_field(None),
    },
)
_SVM_FIT_RECORD = Record(
    svm._SVMAttributes,
    {
        "setup": _SVM_SETUP,
        "support": make_index_field(None, dtype=np.int32),
        "n_support": make_index_field(None, dtype=np.int32),
        "n_steps": make_index_field("pairs", dtype=np.int32),
    },
)
SVM_FIELDS: dict[str, Field] = {
    "teams": ListField(_SVM_GROUP, min_length=1),
    "intercepts": make_float_field("pairs", "members"),
    "records": ListField(_SVM_FIT_RECORD, "members"),
}
