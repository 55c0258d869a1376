"""The fitted state of a bagged model, whose members may come from several backends and fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Schema
from bagwood.data.schema_union import merge_schemas
from bagwood.estimators.bagging.input_converters import InputConverter
from bagwood.estimators.base.estimator import FittedState
from bagwood.members.base.fitted_members import (
    FittedMembers,
    PredictionRequest,
    expand_class_columns,
)


@dataclass(frozen=True)
class MemberGroup:
    """Members that were fitted together."""

    members: FittedMembers
    reader: InputConverter
    places: NDArray[np.intp]  # Each member's index in the ensemble.
    features: NDArray[np.intp] | None  # Each member's columns of the user's X. None means all.
    columns: NDArray[np.intp] | None  # The index in `classes_` of each of the group's classes.
    data_print: int = 0

    def restrict_request(self, ensemble_request: PredictionRequest) -> PredictionRequest:
        """Return `ensemble_request` for this group. A learner without `predict_proba` votes."""
        has_predict_proba = hasattr(self.members.recipe.learner, "predict_proba")
        method = (
            "predict"
            if ensemble_request.method == "predict_proba" and not has_predict_proba
            else ensemble_request.method
        )
        exclusion_mask = (
            None
            if ensemble_request.exclusion_mask is None
            else ensemble_request.exclusion_mask[self.places]
        )
        return replace(ensemble_request, method=method, exclusion_mask=exclusion_mask)

    def iter_estimators(self) -> Iterator[Any]:
        for index, member in enumerate(self.members.build_estimators()):
            yield self.reader.wrap_member(
                member, None if self.features is None else self.features[index]
            )


@dataclass
class BaggingState(FittedState):
    parts: tuple[MemberGroup, ...]
    n_classes: int
    n_outputs: int

    def __len__(self) -> int:
        return sum(len(group.places) for group in self.parts)

    def collect_by_member(self, list_for_group: Any) -> list[Any]:
        """Return one item per member in ensemble order, given a function that lists a group's."""
        by_member = {
            member_index: item
            for group in self.parts
            for member_index, item in zip(group.places.tolist(), list_for_group(group), strict=True)
        }
        return [by_member[member_index] for member_index in range(len(self))]

    def merge_schemas(self) -> Schema:
        """Return the union of the converters' schemas. `self.schema` has only the column names."""
        first, *others = dict.fromkeys(group.reader for group in self.parts)
        return (
            merge_schemas([other_converter.schema for other_converter in (first, *others)])
            if others
            else first.schema
        )

    def convert_input(self, X: Any, estimator_name: str) -> dict[InputConverter, Any]:
        """Return `X` converted by each group's converter."""
        return {
            converter: converter.convert_input(X, estimator_name)
            for converter in {group.reader for group in self.parts}
        }

    def sum_predictions(self, inputs: dict[InputConverter, Any], request: PredictionRequest) -> Any:
        """Sum the members' predictions, with a column for each class or output."""
        return sum(
            self._sum_group(group, inputs[group.reader], group.restrict_request(request))
            for group in self.parts
        )

    def _sum_group(self, group: MemberGroup, inputs: Any, request: PredictionRequest) -> Any:
        sums = group.members.sum_predictions(inputs, request)
        if group.columns is None or (len(group.columns) == self.n_classes != sums.shape[1]):
            return sums
        return expand_class_columns(
            sums, group.columns, self.n_classes, request.method, len(group.places)
        )


def get_column_schema(fitted: FittedState) -> Schema:
    """Return the schema, with column types, for reading or displaying any model's input."""
    if not isinstance(fitted, BaggingState):
        return fitted.schema
    try:
        return fitted.merge_schemas()
    # The groups encode a column differently. Any of their schemas can display it.
    except ValueError:
        return fitted.parts[0].reader.schema
