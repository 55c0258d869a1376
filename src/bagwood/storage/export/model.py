"""The view of a model that all exporters use, and the validation that they share."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Schema
from bagwood.data.encoders import NumericCategoryEncoder, OffsetEncoder, RankEncoder
from bagwood.data.schema_union import map_category_codes
from bagwood.estimators import IsolationForest, RandomForestQuantileRegressor, RandomTreesEmbedding
from bagwood.estimators.bagging.base_bagging import BaseBagging
from bagwood.estimators.base.classifier import BaseClassifier
from bagwood.estimators.base.estimator import BaseTreeModel
from bagwood.estimators.tree.multiway import BaseMultiwayTree
from bagwood.inspection.model_access import get_tree_groups, make_unsupported_model_error
from bagwood.storage.export.tree import ExportTree

_SCORE_ROUNDING = 1e-14


class ExportTask(Enum):
    CLASSIFICATION = auto()
    REGRESSION = auto()
    OUTLIER_DETECTION = auto()
    EMBEDDING = auto()


@dataclass(frozen=True)
class ExportModel:
    """A fitted model with its task, its schema and its trees in exportable form."""

    model: Any
    function_name: str  # The name of the export function, for error messages.
    task: ExportTask
    schema: Schema
    trees: list[ExportTree]
    split_columns: list[int]  # The columns that some tree splits on.

    @classmethod
    def from_model(cls, function_name: str, model: Any) -> ExportModel:
        schema = get_export_schema(function_name, model)
        task = _get_export_task(model)
        if isinstance(model, RandomForestQuantileRegressor):
            _check_predicts_mean(function_name, model)
        trees = (
            _extract_bagged_trees(function_name, model, schema)
            if isinstance(model, BaseBagging)
            else _extract_trees(model)
        )
        features = np.concatenate([np.unique(tree.features) for tree in trees])
        split_columns = np.unique(features[features >= 0]).tolist()
        exported = cls(model, function_name, task, schema, trees, split_columns)
        exported._check_precision()
        return exported

    @property
    def classes(self) -> list[NDArray]:
        """The classes of each output. Empty unless the model is a classifier."""
        return self.model._classes_by_output if self.task is ExportTask.CLASSIFICATION else []

    @property
    def n_classes(self) -> NDArray[np.intp]:
        """The number of classes of each output, which is 1 unless the model is a classifier."""
        return np.array(list(map(len, self.classes)) or [1] * self.model._fitted.n_outputs, np.intp)

    @property
    def average_path_length(self) -> float:
        """The isolation forest's path length normalizer, c(n). 0 if each tree sampled one row."""
        return self.model._fitted.scorer.average_path_length

    @property
    def outlier_above(self) -> float:
        """The anomaly score threshold, with a margin for rounding.

        `offset_` often equals a row's score exactly, and rounding must not make that row an
        outlier.
        """
        return _SCORE_ROUNDING - float(self.model.offset_)

    def compute_node_values(self, tree: ExportTree) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return node values, shaped (n_nodes, n_outputs, n_classes), and node row counts."""
        return tree.compute_node_values(int(self.n_classes.max()), self.model._votes)

    def make_export_error(self, reason: str) -> ValueError:
        name = type(self.model).__name__
        return ValueError(f"{self.function_name} can't export this {name}. {reason}")

    def require_binary_splits(self) -> None:
        if isinstance(self.model, BaseMultiwayTree):
            raise TypeError(
                f"{self.function_name} can't export {type(self.model).__name__}, which shares a "
                "row among branches where a value is missing or new, as no tree of that format "
                "does. Use to_onnx, or fit a DecisionTreeClassifier."
            )

    def _check_precision(self) -> None:
        for column in self.split_columns:
            encoder = self.schema.encoders.get(column)
            has_extended_precision = isinstance(
                encoder, NumericCategoryEncoder
            ) and np.iscomplexobj(encoder.levels)
            if has_extended_precision or isinstance(encoder, OffsetEncoder | RankEncoder):
                raise self.make_export_error(
                    f"{self.schema.describe_column(column)} has values that are too fine for "
                    "float64, and an export takes nothing finer. Round or shift the column, or "
                    "give its categories as text, and fit again."
                )


def get_export_schema(function_name: str, model: Any) -> Schema:
    """Return a schema for all trees of `model`. Merged bagging has one for each member group."""
    if isinstance(model, BaseTreeModel):
        return model._require_fitted().schema
    if not isinstance(model, BaseBagging):
        raise make_unsupported_model_error(
            model, function_name, "bagwood's forests, single trees and bagged CART trees"
        )
    return model._require_fitted().merge_schemas()


def _get_export_task(model: Any) -> ExportTask:
    if isinstance(model, IsolationForest):
        return ExportTask.OUTLIER_DETECTION
    if isinstance(model, RandomTreesEmbedding):
        return ExportTask.EMBEDDING
    return ExportTask.CLASSIFICATION if isinstance(model, BaseClassifier) else ExportTask.REGRESSION


def _check_predicts_mean(function_name: str, model: RandomForestQuantileRegressor) -> None:
    if not (isinstance(model.default_quantiles, str) and model.default_quantiles == "mean"):
        raise ValueError(
            f"{function_name} can't export quantiles, which come from the training targets "
            'and are no sum over trees. To export the mean, set default_quantiles to "mean" first.'
        )


def _extract_trees(model: Any) -> list[ExportTree]:
    state = model._fitted
    columns = np.arange(model.n_features_in_)
    criteria = getattr(state, "criteria", ["squared_error"] * len(state))
    return [
        ExportTree(state.trees.select_trees([tree_index]), criterion, columns)
        for tree_index, criterion in enumerate(criteria)
    ]


def _extract_bagged_trees(
    function_name: str, model: BaseBagging, schema: Schema
) -> list[ExportTree]:
    """Return the trees of a bagging model, in member order."""
    names = schema.column_names
    all_columns = np.arange(schema.n_features)
    missing_row = np.full((1, schema.n_features), np.nan)  # All-NaN input is valid for any model.
    tree_groups = get_tree_groups(
        function_name, model, dict(zip(names, missing_row.T, strict=True)) if names else missing_row
    )
    members = (
        (tree_group, tree_index)
        for tree_group in tree_groups
        for tree_index in range(len(tree_group.trees))
    )
    trees = {}
    for member_group in model._fitted.parts:
        category_maps = map_category_codes(member_group.reader.schema, schema)
        criterion = member_group.members.recipe.learner.criterion
        for member_index in member_group.places.tolist():
            tree_group, tree_index = next(members)
            source_tree = tree_group.trees.select_trees([tree_index])
            columns = all_columns
            if tree_group.features is not None:
                columns = tree_group.features
            trees[member_index] = ExportTree(
                source_tree, criterion, columns, tree_group.classes, category_maps
            )
    return [trees[member_index] for member_index in sorted(trees)]
