"""Per-member predictions of a bagged model on a fixed X."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data.indexing import replace_columns, take_subset
from bagwood.engine.prediction.member_predictor import MemberPredictor, PredictionConsumer
from bagwood.engine.prediction.predict import NO_EXCLUSIONS
from bagwood.estimators.bagging.input_converters import InputConverter
from bagwood.estimators.bagging.state import BaggingState, MemberGroup
from bagwood.estimators.bagging.tree_members import BaggedTrees
from bagwood.kernels.inspection.member_statistics import EncodedTargets
from bagwood.members.base.fitted_members import PredictionRequest, expand_class_columns
from bagwood.members.base.member_predict import count_rows
from bagwood.parallel.thread_limits import map_with_thread_limits
from bagwood.parallel.threads import make_slices
lazy from bagwood.members.base.individual import IndividualMembers

_BLOCK_ELEMENTS = 2**22


@dataclass
class _IndividualPermutationScorer:
    """Computes permutation losses by predicting again on a permuted copy of the rows."""

    group: MemberGroup
    members: IndividualMembers
    X: Any
    request: PredictionRequest
    n_value_columns: int
    predictor: MemberPredictor

    def _compute_loss(self, index: int, X: Any, y_true: EncodedTargets, rows: NDArray) -> float:
        errors = self.members.predict_member(index, X, self.request)
        if self.group.columns is not None:
            errors = expand_class_columns(
                errors, self.group.columns, self.n_value_columns, self.request.method
            )
        errors[np.arange(len(rows))[:, None], y_true.columns[rows]] -= y_true.values[rows]
        return float(np.square(errors * y_true.scale).sum())

    def compute_loss_increases(
        self, index: int, rows: NDArray, feature_groups: NDArray, y_true: EncodedTargets
    ) -> NDArray:
        member_group = self.group
        increases = np.zeros(feature_groups.max() + 1)
        original = take_subset(self.X, rows[:-1])
        donors = take_subset(self.X, rows[1:])
        baseline_loss = self._compute_loss(index, original, y_true, rows[:-1])
        column_groups = feature_groups[member_group.reader.get_source_columns()]
        for group in np.unique(
            feature_groups
            if member_group.features is None
            else feature_groups[member_group.features[index]]
        ):
            if self.predictor.is_canceled:
                break
            permuted = replace_columns(original, donors, np.flatnonzero(column_groups == group))
            increases[group] = (
                self._compute_loss(index, permuted, y_true, rows[:-1]) - baseline_loss
            )
        return increases


@dataclass
class BaggingMemberPredictor(MemberPredictor):
    state: BaggingState
    inputs: dict[InputConverter, Any]
    request: PredictionRequest

    def __post_init__(self) -> None:
        self.n_threads, self._n_value_columns = (
            self.request.n_threads,
            self.state.n_classes or self.state.n_outputs,
        )

    def sum_predictions(
        self, exclusion_mask: NDArray, member_counts: NDArray | int
    ) -> NDArray[np.float64]:
        return self.state.sum_predictions(
            self.inputs, replace(self.request, exclusion_mask=exclusion_mask)
        )

    def map_predictions[Result](
        self, consumer: PredictionConsumer[Result], exclusion_mask: NDArray = NO_EXCLUSIONS
    ) -> list[Result]:
        n_rows = count_rows(next(iter(self.inputs.values())))
        blocks = make_slices(
            n_rows, 16 * (_BLOCK_ELEMENTS // (16 * len(self.state) * self._n_value_columns) + 1)
        )

        def predict_block(rows: slice) -> NDArray:
            predictions = np.empty((rows.stop - rows.start, len(self.state), self._n_value_columns))
            block_mask = (
                exclusion_mask[:, rows.start // 16 : (rows.stop + 15) // 16].copy()
                if len(exclusion_mask)
                else None
            )
            for group in self.state.parts:
                X = self.inputs[group.reader]
                request = group.restrict_request(replace(self.request, exclusion_mask=block_mask))
                group_predictions = group.members.predict_members(
                    take_subset(X, rows) if len(blocks) > 1 else X, request
                )
                if group.columns is not None:
                    group_predictions = expand_class_columns(
                        group_predictions, group.columns, self._n_value_columns, request.method
                    )
                predictions[:, group.places] = group_predictions
            return predictions

        return [consumer(rows, predict_block(rows)) for rows in blocks]

    def map_members_ordered[Result](
        self, function: Callable[[int], Result], member_indices: range
    ) -> AbstractContextManager[Iterator[Result]]:
        _ = self._permutation_scorers  # Compute it once here, not on each thread.
        return map_with_thread_limits(function, member_indices, self.n_threads)

    @functools.cached_property
    def _permutation_scorers(self) -> list[Callable[..., NDArray]]:
        def make_scorers(group: MemberGroup) -> list[Callable[..., NDArray]]:
            members: Any = group.members
            scorer: Callable[..., NDArray]
            X = self.inputs[group.reader]
            request = group.restrict_request(self.request)
            trees = members.grown.trees if isinstance(members, BaggedTrees) else None
            if trees and (trees.n_classes, trees.n_outputs) == (
                self.state.n_classes,
                self.state.n_outputs,
            ):
                scorer = members.create_predictor(X, request).compute_loss_increases
            else:
                individual_members = IndividualMembers(
                    members.recipe, members.build_estimators(), self.state.n_outputs
                )
                scorer = _IndividualPermutationScorer(
                    group, individual_members, X, request, self._n_value_columns, self
                ).compute_loss_increases
            return [functools.partial(scorer, index) for index in range(len(group.places))]

        return self.state.collect_by_member(make_scorers)

    def compute_loss_increases(
        self,
        member_index: int,
        rows: NDArray[np.int32],
        feature_groups: NDArray[np.int32],
        y_true: EncodedTargets,
    ) -> NDArray[np.float64]:
        return self._permutation_scorers[member_index](rows, feature_groups, y_true)
