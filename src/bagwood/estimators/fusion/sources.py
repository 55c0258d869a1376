"""Split X into named sources, and find the rows that have each source."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils import indexable

from bagwood.data import Schema
from bagwood.data.column import ColumnType
from bagwood.data.frame_columns import read_column, to_column_like
from bagwood.data.indexing import take_subset
from bagwood.data.input_adapters import InputAdapter, SparseAdapter, make_input_adapter
from bagwood.estimators.bagging.input_converters import PassthroughConverter


@contextlib.contextmanager
def annotate_source_errors(name: str) -> Iterator[None]:
    """Add a note with the source's `name` to any exception, since its model only reports "X"."""
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised for the source {name!r}.")
        raise


def is_dict(X: Any) -> bool:
    return isinstance(X, Mapping) and not scipy.sparse.issparse(X)  # A DOK matrix is a dict too.


class SourceData(NamedTuple):
    X: Any  # The input of the source's model.
    has_source: NDArray[np.bool_]  # Which rows have the source.
    n_columns: int

    @classmethod
    def open(cls, X: Any) -> SourceData:
        table = _open_as_table(X)
        return cls(indexable(X)[0], ~_find_all_missing_rows(table), table.n_columns)

    def select_rows(self, mask: NDArray[np.bool_]) -> Any:
        return self.X if mask.all() else take_subset(self.X, np.flatnonzero(mask))


def _open_as_table(X: Any) -> InputAdapter:
    """Open `X` as a table.

    It may also be a vector, such as texts, or have more axes, like images.
    """
    if scipy.sparse.issparse(X) or isinstance(X, Mapping) or nw.dependencies.is_into_dataframe(X):
        return make_input_adapter(X)
    values = to_column_like(X)
    if not isinstance(values, np.ndarray):
        return make_input_adapter({0: values})
    is_flattened = values.ndim and values.size and not values.dtype.names
    return make_input_adapter(values.reshape(len(values), -1) if is_flattened else X)


def _find_all_missing_rows(table: InputAdapter) -> NDArray[np.bool_]:
    if isinstance(table, SparseAdapter):
        # Implicit entries are zeros, not missing values, so only stored NaNs mark a row as missing.
        starts = table.data.indptr
        n_stored = np.diff(starts)
        n_missing = np.diff(np.searchsorted(np.flatnonzero(np.isnan(table.data.data)), starts))
        return (n_stored > 0) & (n_missing == n_stored)
    if (numeric_values := table.to_numeric_array()) is not None:
        return np.isnan(numeric_values).all(axis=1)
    is_all_missing = np.full(table.n_rows, True)
    for index, column in enumerate(table.iter_columns()):
        is_all_missing &= read_column(column, f"Column {index} of X").get_missing_row_mask()
        if not is_all_missing.any():
            break
    return is_all_missing


@dataclass(frozen=True)
class SourceLayout:
    """The columns or dict key of each source in X."""

    schema: Schema
    columns: dict[str, NDArray[np.intp]] | None  # None if X is a dict with an entry for each.
    names: tuple[str, ...]

    @classmethod
    def from_input(
        cls, X: Any, sources: Mapping[str, Any] | None, estimator_name: str
    ) -> tuple[SourceLayout, dict[str, SourceData]]:
        if sources is None and is_dict(X):
            _check_source_names(X, "X")
            source_data = _open_sources(X)
            n_columns = sum(source.n_columns for source in source_data.values())
            return cls(
                Schema(None, [ColumnType.BLANK] * n_columns, {}), None, tuple(X)
            ), source_data
        sources = {"all": slice(None)} if sources is None else sources
        _check_source_names(sources, "sources")
        table = make_input_adapter(X)
        columns = {
            name: _find_columns(name, column_spec, table) for name, column_spec in sources.items()
        }
        layout = cls(Schema.from_column_names(table), columns, tuple(columns))
        return layout, layout.split_sources(X, estimator_name)

    def split_sources(self, X: Any, estimator_name: str) -> dict[str, SourceData]:
        """Return the sources in `X` by name. `estimator_name` is for error messages."""
        if self.columns is not None:
            X = PassthroughConverter(self.schema, keeps_frames=True).convert_input(
                X, estimator_name
            )
            if isinstance(X, np.ndarray) and X.dtype.names:
                X = {name: X[name] for name in X.dtype.names}
            return _open_sources(
                {
                    name: take_subset(X, columns=source_columns)
                    for name, source_columns in self.columns.items()
                }
            )
        if not is_dict(X):
            raise TypeError(
                f"{estimator_name} was fitted on a dict of sources, "
                f"but X is of type {type(X).__name__}. "
                f"Pass a dict with some of the keys {list(self.names)}."
            )
        if unknown := [name for name in X if name not in self.names]:
            raise ValueError(
                f"X has the source {unknown[0]!r}, "
                f"but {estimator_name} was fitted on {list(self.names)}."
            )
        return _open_sources(X)


def _check_source_names(sources: Mapping[Any, Any], parameter_name: str) -> None:
    if not sources or not all(isinstance(name, str) for name in sources):
        raise ValueError(
            f"{parameter_name} needs at least one source, each named by a string. "
            f"Its keys are {list(sources)}."
        )


def _open_sources(sources: Mapping[str, Any]) -> dict[str, SourceData]:
    opened = {}
    for name, X in sources.items():
        if X is not None:
            with annotate_source_errors(name):
                opened[name] = SourceData.open(X)
    if not opened:
        raise ValueError("X has no source. Pass data for at least one.")
    row_counts = {name: len(source.has_source) for name, source in opened.items()}
    if len(set(row_counts.values())) > 1:
        raise ValueError(
            f"The sources differ in their number of rows: {row_counts}. Give each the same rows in "
            "the same order, with missing values where a row lacks it."
        )
    return opened


def _find_columns(source: str, column_spec: Any, table: InputAdapter) -> NDArray[np.intp]:
    """Return the indices of `column_spec` in the given order, which the model may depend on."""
    if isinstance(column_spec, slice):
        if not all(
            isinstance(end, Integral | None) for end in (column_spec.start, column_spec.stop)
        ):
            raise ValueError(
                f"The source {source!r} is {column_spec}, but slice bounds must be integers."
            )
        column_spec = range(table.n_columns)[column_spec]
    position_by_name = {name: position for position, name in enumerate(table.names or ())}

    def find_position(column: Any) -> int:
        if isinstance(column, str):
            if column in position_by_name:
                return position_by_name[column]
            cause = (
                "X has no such column" if table.names else "X has no names, so use column indices"
            )
        elif isinstance(column, bool) or not isinstance(column, Integral):
            cause = "a column must be a name or an integer index"
        elif -table.n_columns <= int(column) < table.n_columns:
            return int(column) % table.n_columns
        else:
            cause = f"X has only {table.n_columns} columns"
        raise ValueError(f"The source {source!r} lists {column!r}, but {cause}.")

    positions = [find_position(column) for column in np.array(column_spec, dtype=object, ndmin=1)]
    if not positions:
        raise ValueError(
            f"The source {source!r} has no columns. Add columns, or remove the source."
        )
    return np.array(positions, dtype=np.intp)
