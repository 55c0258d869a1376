"""Fit additional members of a bagged model: convert X for the learner, and select a backend."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import _check_method_params

from bagwood.data import Schema
from bagwood.data.indexing import EncodedInput
from bagwood.data.input_adapters import InputAdapter
from bagwood.estimators.bagging.input_converters import (
    EncodingConverter,
    InputConverter,
    PassthroughConverter,
    TableConverter,
)
from bagwood.estimators.bagging.state import MemberGroup
from bagwood.estimators.bagging.tree_members import BaggedTrees, to_bagwood_tree
from bagwood.estimators.base.estimator import BaseTreeModel
from bagwood.estimators.tree.multiway import C45Classifier, ID3Classifier
from bagwood.members.base.fit_task import FitTask
from bagwood.members.base.fitted_members import FittedMembers
lazy from bagwood.estimators.bagging.named_learners import (
    adapt_learner_to_task,
    scale_parameters_to_target,
)
lazy from bagwood.estimators.bagging.table_encoder import TableEncoder
lazy from bagwood.members.base.individual import is_meta_estimator
lazy from bagwood.members.dispatch import fit_members

_MULTIWAY_TREES = ID3Classifier, C45Classifier


def _lists_categorical_features(learner: Any) -> bool:
    return np.ndim(getattr(learner, "categorical_features", "")) > 0


class MemberFitResult(NamedTuple):
    groups: list[MemberGroup]
    inputs: Any  # All training rows, converted for the groups.


@dataclass(frozen=True)
class MemberFitRequest:
    """A request to fit members. `task.X` is the user's X with all rows, and features index it."""

    task: FitTask
    learner_name: str | None  # None unless `estimator` is a string.
    source: InputAdapter
    columns: Schema
    weights: NDArray | None
    params: Mapping[str, Any]
    has_explicit_n_jobs: bool
    # Rows to fit the schema and encoder on, if X is only part of the table.
    schema_sample: EncodedInput | None = None

    def fit(self) -> MemberFitResult:
        spec = self.task.recipe
        learner = spec.learner
        tree = learner if type(learner) in _MULTIWAY_TREES else to_bagwood_tree(spec)
        # A `categorical_features` list refers to a member's features, not to the columns of X.
        if (
            tree is not None
            and not self.params
            and not (spec.features and _lists_categorical_features(tree))
        ):
            return self._fit_trees(tree)
        if self.learner_name is not None and tree is None:
            return self._fit_encoded(self.learner_name)
        # As in scikit-learn, a simple learner receives an all-numeric dataframe as an array.
        needs_frame = _lists_categorical_features(learner) or is_meta_estimator(learner)
        converter = PassthroughConverter(
            self.columns, needs_frame or self.source.to_numeric_array() is None
        )
        return self._fit_converted(
            replace(self.task, X=converter.convert_source(self.task.X, self.source)), converter
        )

    def _fit_converted(self, task: FitTask, converter: InputConverter) -> MemberFitResult:
        sampling = task.recipe.sampling
        X = task.X
        if sampling.n_present < sampling.n_rows:
            task = task.select_rows(sampling.active_rows)
        params = _check_method_params(self.task.y, self.params, sampling.active_rows)
        return MemberFitResult(
            self._make_groups(fit_members(task, params, self.has_explicit_n_jobs), converter), X
        )

    def _fit_trees(self, tree: BaseTreeModel) -> MemberFitResult:
        tree._validate_params()
        is_multiway = type(tree) in _MULTIWAY_TREES
        if self.schema_sample is None:
            X = EncodedInput(*tree._learn_table(self.task.X, self.weights), keeps_names=is_multiway)
        else:
            X = TableConverter(self.schema_sample.schema, is_multiway).convert_input(
                self.task.X, type(tree).__name__
            )
        task = replace(self.task, X=X, recipe=replace(self.task.recipe, learner=tree))
        converter = TableConverter(X.schema, X.keeps_names)
        if not is_multiway and (trees := BaggedTrees.fit(task, self.weights)) is not None:
            return MemberFitResult(self._make_groups([trees], converter), X)
        return self._fit_converted(task, converter)

    def _fit_encoded(self, learner_name: str) -> MemberFitResult:
        task = self.task
        spec = self.task.recipe
        active_rows = None if self.weights is None else self.weights > 0
        encoder = TableEncoder(for_bayes=learner_name == "naive_bayes")
        if self.schema_sample is None:
            schema, table = Schema.learn(task.X, "auto", active_rows)
            encoder.fit_table(schema, table, active_rows)
        else:
            schema = self.schema_sample.schema
            table = self.schema_sample.schema.read(task.X, learner_name)
            encoder.fit_table(schema, self.schema_sample.table)
        X = encoder.encode_table(table)
        learner = adapt_learner_to_task(learner_name, task, encoder.gives_counts_)
        spec = replace(
            spec,
            learner=learner,
            features=spec.features and list(map(encoder.get_encoded_columns, spec.features)),
            overrides=scale_parameters_to_target(learner, task),
        )
        return self._fit_converted(
            replace(task, X=X, recipe=spec), EncodingConverter(schema, encoder)
        )

    def _make_groups(
        self, fitted: list[FittedMembers] | list[BaggedTrees], converter: InputConverter
    ) -> list[MemberGroup]:
        full_spec = self.task.recipe
        groups = []
        all_features = None if full_spec.features is None else np.array(full_spec.features)
        for members in fitted:
            member_indices = members.recipe.numbers
            features = (
                None
                if all_features is None
                else all_features[member_indices - full_spec.numbers[0]]
            )
            groups.append(
                MemberGroup(members, converter, member_indices, features, members.recipe.classes)
            )
        return groups
