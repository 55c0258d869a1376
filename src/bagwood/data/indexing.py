"""Index the rows and columns of X while preserving its container type."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing

from bagwood.data.schema import Schema
from bagwood.data.table import Table


@dataclass(frozen=True)
class EncodedInput:
    """An encoded table with its schema. Trees accept it as X, so X is encoded only once."""

    schema: Schema
    table: Table
    keeps_names: bool  # Whether a column subset without duplicates keeps its names.

    def __len__(self) -> int:
        return self.table.n_rows

    def take(self, rows: NDArray | slice | None, columns: NDArray | None) -> EncodedInput:
        schema = self.schema
        values = take_subset(self.table.values, rows, columns)
        if columns is not None:
            schema, names = schema.take(columns.tolist()), schema.column_names
            if names and self.keeps_names and len(set(columns)) == len(columns):
                schema.column_names = tuple(names[column] for column in columns)
        if self.table.is_sparse:
            values.sort_indices()
        return replace(
            self, schema=schema, table=Table(values, schema.n_levels, schema.column_names)
        )


def take_subset(X: Any, rows: NDArray | slice | None = None, columns: NDArray | None = None) -> Any:
    """Select `rows` and `columns` of `X` by position.

    `X` is an array, a CSR or CSC matrix, a dataframe, a dict of columns or an `EncodedInput`.
    """
    if isinstance(X, EncodedInput):
        return X.take(rows, columns)
    if isinstance(X, Mapping):
        named_columns = (
            dict(X)
            if columns is None
            else dict(_select_with_unique_names(list(X), columns, list(X.values())))
        )
        return {name: take_subset(column, rows) for name, column in named_columns.items()}
    if isinstance(X, np.ndarray):
        if isinstance(rows, np.ndarray) and rows.dtype != bool and X.flags.c_contiguous:
            X = X.take(rows, axis=0)  # Several times faster than fancy indexing.
        elif rows is not None:
            X = X[rows]
        return X if columns is None else X.take(columns, axis=1)
    if rows is not None:
        X = _safe_indexing(X, rows)
    if columns is None:
        return X
    if not nw.dependencies.is_into_dataframe(X):
        return X[:, columns]
    frame = nw.from_native(X, eager_only=True)
    if len(set(columns.tolist())) == len(columns):
        return frame[:, columns.tolist()].to_native()
    selected_columns = _select_with_unique_names(frame.columns, columns, list(frame.iter_columns()))
    return frame.select(*(series.alias(str(name)) for name, series in selected_columns)).to_native()


def replace_columns(X: Any, donor_X: Any, columns: NDArray[np.intp]) -> Any:
    """Return a copy of `X` with `columns` taken from `donor_X`, of the same type and shape."""
    if isinstance(X, EncodedInput):
        values = replace_columns(X.table.values, donor_X.table.values, columns)
        return replace(X, table=replace(X.table, values=values))
    if isinstance(X, Mapping):
        names = list(X)
        return dict(X) | {names[column]: donor_X[names[column]] for column in columns.tolist()}
    if isinstance(X, np.ndarray):
        result = X.copy(order="K")
        result[:, columns] = donor_X[:, columns]
        return result
    if scipy.sparse.issparse(X):
        column_indices = np.arange(X.shape[1])
        column_indices[columns] += X.shape[1]
        return scipy.sparse.hstack([X, donor_X], format=X.format)[
            :, column_indices
        ].sorted_indices()
    frame, donor = (nw.from_native(data, eager_only=True) for data in (X, donor_X))
    return frame.with_columns(donor[:, column] for column in columns.tolist()).to_native()


def _select_with_unique_names(names: list, columns: NDArray, values: list) -> list[tuple[Any, Any]]:
    """Return (name, values) for `columns`. A second "age" is renamed to "age (2)".

    Dataframes require unique column names.
    """
    selected_columns = []
    occurrences = Counter[int]()
    for column in columns.tolist():
        occurrences[column] += 1
        name = (
            names[column]
            if occurrences[column] == 1
            else f"{names[column]} ({occurrences[column]})"
        )
        selected_columns.append((name, values[column]))
    return selected_columns
