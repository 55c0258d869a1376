"""The feature values of explained rows, for display with their attributions."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Schema, Table
from bagwood.estimators.bagging.state import BaggingState, get_column_schema
from bagwood.estimators.tree.value_formatting import ColumnFormatter
from bagwood.inspection.formatting import get_feature_names, truncate_label
from bagwood.inspection.model_access import TreeGroup

_SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class FeatureValues:
    schema: Schema
    table: Table

    @classmethod
    def from_model(cls, model: Any, X: Any, tree_group: TreeGroup) -> FeatureValues:
        """Copy the encoded `X`, because the table may share memory with the caller's array."""
        schema = get_column_schema(model._fitted)
        is_bagging = isinstance(model._fitted, BaggingState)
        table = schema.read(X, type(model).__name__) if is_bagging else tree_group.table
        return cls(schema, replace(table, values=table.values.copy()))

    @property
    def names(self) -> list[str]:
        return get_feature_names(self.schema)

    def get_column(self, feature: int, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        values = self.table.values[np.ix_(rows, [feature])]
        return (values.toarray() if self.table.is_sparse else values)[:, 0].astype(np.float64)

    def describe_value(self, row: int, feature: int) -> str:
        """Format the value at (`row`, `feature`), such as "age = 42"."""
        schema = self.schema
        name = truncate_label(self.names[feature])
        value = float(self.table.values[row, feature])
        is_categorical = schema.n_levels[feature] > 0
        if np.isnan(value):
            return f"{name} is missing or new" if is_categorical else f"{name} is missing"
        is_boolean = feature in schema.booleans
        formatter = ColumnFormatter(
            name, schema.kinds[feature], schema.encoders.get(feature), is_boolean, None
        )
        if is_categorical:
            return f"{name} = {truncate_label(formatter.format_category(int(value)))}"
        if feature in schema.recoded_columns and np.isfinite(value):
            return f"{name} = {formatter.format_threshold(value, double=True)}"
        if is_boolean:
            return f"{name} = {bool(value)}"
        return f"{name} = {value:.{15 if value.is_integer() else _SIGNIFICANT_DIGITS}g}"
