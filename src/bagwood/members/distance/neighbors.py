"""Batched k-nearest neighbors: one search serves all members with the same features.

The depth of a search is the number of neighbors that it returns for each query.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.special import gammainccinv
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from bagwood.engine.tree.kernel_arguments import to_read_only
from bagwood.kernels.learners.neighbor_votes import (
    NeighborVoteInputs,
    NeighborVoteWorkspace,
    SamplingMembers,
    accumulate_neighbor_votes,
    append_sampling_members,
)
from bagwood.members.base.batched import BatchedMembers
from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.members.base.fitted_members import PredictionMethod
from bagwood.members.base.member_fit import shuffle_sampled_rows
from bagwood.members.distance.feature_groups import (
    copy_member_rows,
    count_sampling_members,
    group_members_by_key,
    make_feature_keys,
)
from bagwood.members.distance.neighbor_search import NeighborSearch, ShuffledNeighborSearch
from bagwood.parallel.thread_limits import map_with_thread_limits
from bagwood.parallel.threads import make_slices

_RETRY_FRACTION = 0.05  # Target fraction of queries that need a second, deeper search.
_DEPTH_GROWTH_FACTOR = 3
_MAX_EXTRA_DEPTH_FOR_TIES = (
    256  # This many are an unbiased sample of the rows tied at the last distance.
)
_MIN_OVERLAP = 2  # Minimum members per sampled row for a large group to share its search.
_MAX_NEIGHBOR_ELEMENTS = 2**20  # Queries times depth, per search call.
_BLOCK_ROWS = 512  # Amortizes the call overhead, but keeps Ctrl-C responsive.
_MAX_PREDICTION_ELEMENTS = 2**21
# Without `metric_params`, these estimate their scales from the training rows.
_FITTED_METRICS = ("seuclidean", "mahalanobis")


@dataclass
class _NeighborFeatureGroup:
    """Members that share one search, over the rows that at least one of them sampled."""

    members: NDArray[np.intp]
    search: NeighborSearch
    y: NDArray
    sampling_members: SamplingMembers
    initial_depth: int

    @classmethod
    def fit(cls, task: FitTask, members: NDArray[np.intp]) -> Self | None:
        n_sampling_members = count_sampling_members(task, members)
        learner = task.recipe.learner
        offsets = np.concatenate([[0], n_sampling_members.cumsum(dtype=np.intp)])
        sampling_members = SamplingMembers(
            offsets[:-1].copy(), *np.empty((2, offsets[-1]), np.int32)
        )
        sample_sizes: list[int] = []
        for sample_counts in task.select_members(members).iter_count_batches():
            append_sampling_members(sample_counts, len(sample_sizes), sampling_members)
            sample_sizes += sample_counts.sum(axis=1).tolist()
        if min(sample_sizes) < learner.n_neighbors:
            return None
        rows = np.flatnonzero(n_sampling_members)
        try:
            search = ShuffledNeighborSearch(learner, copy_member_rows(task, members[0], rows))
        except TypeError, ValueError:  # The individual backend reports the invalid metric.
            return None
        # A member's sample counts along the neighbor list are nearly a Poisson process.
        required_samples = gammainccinv(learner.n_neighbors, _RETRY_FRACTION / len(members))
        depth = math.ceil(required_samples * len(rows) / np.mean(sample_sizes))
        if len(members) == 1:  # The member sampled every stored row.
            depth = int(learner.n_neighbors)
        y = task.y[rows].astype(np.intp if task.n_classes else float, order="C")
        sampling_members = sampling_members._replace(row_offsets=offsets[np.append(rows, -1)])
        # The extra neighbor shows where a tie ends.
        return cls(members, search, y, sampling_members, depth + 1)

    def predict_members(
        self, X: Any, vote_inputs: NeighborVoteInputs, depth: int
    ) -> NDArray[np.float64]:
        depth = min(depth, len(self.y))
        n_members = len(self.members)
        predictions = np.zeros((X.shape[0], n_members, vote_inputs.n_value_columns))
        needs_deeper_search = np.empty(X.shape[0], bool)
        is_final_depth = depth >= min(len(self.y), self.initial_depth + _MAX_EXTRA_DEPTH_FOR_TIES)
        sampling_members = SamplingMembers._make(map(to_read_only, self.sampling_members))
        workspace = NeighborVoteWorkspace(*np.zeros((3, n_members)))
        for queries in make_slices(X.shape[0], _MAX_NEIGHBOR_ELEMENTS // depth + 1):
            distances, rows = self.search.find_neighbors(X[queries], depth)
            accumulate_neighbor_votes(
                sampling_members,
                vote_inputs,
                rows,
                distances,
                is_final_depth,
                workspace,
                predictions[queries],
                needs_deeper_search[queries],
            )
        if depth < len(self.y) and len(retry_rows := np.flatnonzero(needs_deeper_search)):
            predictions[retry_rows] = self.predict_members(
                X[retry_rows], vote_inputs, depth * _DEPTH_GROWTH_FACTOR
            )
        return predictions


def _split_if_low_overlap(task: FitTask, members: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """Split `members` into singletons if they share few rows, since shallow searches are faster."""
    if len(members) > 1:
        n_sampling_members = count_sampling_members(task, members)
        if n_sampling_members.sum() < min(_MIN_OVERLAP, len(members) / 4) * np.count_nonzero(
            n_sampling_members
        ):
            return list(members[:, None])
    return [members]


@dataclass
class BatchedNeighbors(BatchedMembers):
    learners = (KNeighborsClassifier, KNeighborsRegressor)
    accepts_sparse = True
    accepts_unsampled_classes = True

    recipe: MemberSpec
    width: int
    teams: list[_NeighborFeatureGroup]

    @classmethod
    def fit(cls, task: FitTask) -> Self | None:
        spec = task.recipe
        learner = task.recipe.learner
        if (
            callable(learner.weights)
            or learner.n_neighbors is None
            or learner.metric == "precomputed"
            or (learner.metric in _FITTED_METRICS and not learner.metric_params)
            or (type(learner) is KNeighborsClassifier) != bool(task.n_classes)
        ):
            return None
        members = [
            subgroup
            for feature_group in group_members_by_key(make_feature_keys(spec))
            for subgroup in _split_if_low_overlap(task, feature_group)
        ]
        with map_with_thread_limits(
            partial(_NeighborFeatureGroup.fit, task), members, task.n_threads
        ) as fitted:
            feature_groups = [
                feature_group for feature_group in fitted if feature_group is not None
            ]
        if len(feature_groups) < len(members):
            return None
        task.progress(len(spec))
        return cls(spec, task.n_classes or task.y[0].size, feature_groups)

    def get_block_row_count(self) -> int:
        return min(_BLOCK_ROWS, _MAX_PREDICTION_ELEMENTS // (len(self.recipe) * self.width) + 1)

    def _make_vote_inputs(self, feature_group: _NeighborFeatureGroup) -> NeighborVoteInputs:
        learner = self.recipe.learner
        y = feature_group.y.ravel()
        is_classification = self.recipe.classes is not None
        labels, values = map(
            to_read_only, (y, np.empty(0)) if is_classification else (np.empty(0, np.intp), y)
        )
        weight_by_distance = learner.weights == "distance"
        return NeighborVoteInputs(
            labels,
            values,
            is_classification,
            self.width,
            int(learner.n_neighbors),
            weight_by_distance,
        )

    def _predict_group(self, feature_group: _NeighborFeatureGroup, X: Any) -> NDArray[np.float64]:
        X = self.recipe.select_columns(feature_group.members[0], X)
        return feature_group.predict_members(
            X, self._make_vote_inputs(feature_group), feature_group.initial_depth
        )

    def predict_block(self, X: Any, method: PredictionMethod) -> NDArray:
        if len(self.teams) == 1:
            predictions = self._predict_group(self.teams[0], X)
        else:
            predictions = np.empty((X.shape[0], len(self.recipe), self.width))
            for feature_group in self.teams:
                predictions[:, feature_group.members] = self._predict_group(feature_group, X)
        returns_labels = method == "predict" and self.recipe.classes is not None
        return predictions.argmax(axis=2) if returns_labels else predictions

    def build_estimators(self) -> list[Any]:
        fitted = {}
        classes = self.recipe.classes
        for feature_group in self.teams:
            X = feature_group.search.get_training_rows()
            y = feature_group.y if classes is None else classes[feature_group.y]
            offsets, members, sample_counts = feature_group.sampling_members
            counts_by_member = scipy.sparse.csr_array((sample_counts, members, offsets)).tocsc()
            for position, member in enumerate(feature_group.members.tolist()):
                entries = slice(*counts_by_member.indptr[position : position + 2])
                sorted_rows = counts_by_member.indices[entries].repeat(
                    counts_by_member.data[entries]
                )
                rows = shuffle_sampled_rows(sorted_rows, self.recipe.states[member])
                fitted[member] = self.recipe.create_member(member).fit(X[rows], y[rows])
        return [fitted[member] for member in range(len(self.recipe))]
