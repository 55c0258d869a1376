"""The column types and encoders inferred at fit time, and their application to later input."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import extended_precision
from bagwood.data.array_columns import read_array
from bagwood.data.column import Column, ColumnType
from bagwood.data.encoders import (
    CategoryEncoder,
    Encoder,
    NumericCategoryEncoder,
    TextCategoryEncoder,
    fit_category_encoder,
    fit_precision_encoder,
)
from bagwood.data.feature_names import (
    FeatureNames,
    check_feature_names,
    check_unique_names,
    resolve_column_indices,
)
from bagwood.data.frame_columns import read_column
from bagwood.data.input_adapters import (
    InputAdapter,
    SparseAdapter,
    is_table_ready,
    make_input_adapter,
)
from bagwood.data.small_input import CategoryCodes, read_small_input
from bagwood.data.table import Table, check_lengths

MAX_COLUMNS = 2**26 - 1  # Limited by the bits of a node's feature index.
_NUMBER_PATTERN = re.compile(r"\s*([+-]?\d*\.?\d*(e[+-]?\d+)?|nan)\s*", re.IGNORECASE)
# From this row count, factorizing text columns benefits from threads.
_MIN_ROWS_FOR_THREADS = 10_000
_MAX_SMALL_INPUT_ROWS = 256
_MAX_SMALL_INPUT_ELEMENTS = 128


@dataclass(eq=False)
class Schema:
    """How each column of X becomes a column of a `Table`.

    Attributes
    ----------
    column_names : tuple of str, or None
    kinds : list of ColumnType
        The type of each column at fit time.
    encoders : dict
        Keyed by column index. A column without an encoder is cast to floats.
    booleans : frozenset of int
        Indices of boolean columns. They are encoded as 0 and 1, but printed as booleans in rules.
    """

    column_names: FeatureNames
    kinds: list[ColumnType]
    encoders: dict[int, Encoder]
    booleans: frozenset[int] = frozenset()

    @classmethod
    def learn(
        cls,
        X: Any,
        categorical_features: Any = "auto",
        present: NDArray[np.bool_] | None = None,
        map_on_threads: Callable[..., Iterable[Column]] = map,
    ) -> tuple[Schema, Table]:
        """Infer a schema from the training data `X`, and return it with the encoded table.

        Categories and origins come only from rows with nonzero weight, if their mask is given.
        """
        adapter = make_input_adapter(X)
        if adapter.n_columns > MAX_COLUMNS:
            raise ValueError(
                f"X has {adapter.n_columns:,} columns, and the limit is {MAX_COLUMNS:,}."
            )
        check_unique_names(adapter.names)
        if present is not None:
            check_lengths(adapter.n_rows, len(present))
        type_rule, listed_indices = _parse_categorical_features(categorical_features, adapter)
        schema = cls(
            adapter.names,
            [ColumnType.NUMBER] * adapter.n_columns,
            {},
            adapter.find_boolean_columns(),
        )
        if isinstance(adapter, SparseAdapter) and not listed_indices:
            return schema, schema._make_table(adapter.data)
        numeric_values = adapter.to_numeric_array()
        if numeric_values is not None:
            for index in _find_all_missing_columns(numeric_values):
                schema.kinds[index] = ColumnType.BLANK
        columns = schema._read_columns(adapter, numeric_values, listed_indices, map_on_threads)
        for index, column in columns.items():
            is_categorical = index in listed_indices or _is_categorical(column, type_rule)
            schema._fit_column(index, column, is_categorical, present)
            if index not in listed_indices and not column.has_categorical_dtype:
                schema._warn_of_numbers_as_text(index)
        return schema, schema._encode_table(adapter, numeric_values, columns)

    @classmethod
    def from_column_names(cls, adapter: InputAdapter) -> Schema:
        """Return a schema with only column names and count, for members that read X themselves."""
        check_unique_names(adapter.names)
        return cls(adapter.names, [ColumnType.BLANK] * adapter.n_columns, {})

    def read(self, X: Any, estimator_name: str) -> Table:
        """Encode `X` for prediction. The estimator's class name is used in error messages."""
        if (
            type(X) is np.ndarray
            and self._accepts_arrays_without_conversion
            and X.shape[1:] == (len(self.kinds),)
            and len(X)
            and is_table_ready(X)
        ):
            return Table(X, self.n_levels)
        adapter = self.open(X, estimator_name)
        if isinstance(adapter, SparseAdapter) and not self.recoded_columns:
            return self._make_table(adapter.data)
        if (values := self._read_small_input(adapter)) is not None:
            return self._make_table(values)
        numeric_values = adapter.to_numeric_array()
        return self._encode_table(
            adapter,
            numeric_values,
            self._read_columns(adapter, numeric_values, self.recoded_columns),
        )

    def open(self, X: Any, estimator_name: str) -> InputAdapter:
        """Validate the column names and count of `X`, and return its adapter. No value is read."""
        adapter = make_input_adapter(X)
        check_feature_names(self.column_names, adapter.names, estimator_name)
        if adapter.n_columns != self.n_features:
            raise ValueError(
                f"X has {adapter.n_columns} features, but {estimator_name} is expecting "
                f"{self.n_features} features as input."
            )
        return adapter

    def take(self, columns: Sequence[int]) -> Schema:
        """Return the schema of the indices `columns`, without column names."""
        index_pairs = list(enumerate(columns))
        return Schema(
            None,
            [self.kinds[old_index] for old_index in columns],
            {
                new_index: self.encoders[old_index]
                for new_index, old_index in index_pairs
                if old_index in self.encoders
            },
            frozenset(
                new_index for new_index, old_index in index_pairs if old_index in self.booleans
            ),
        )

    def read_values(self, index: int, values: NDArray) -> NDArray:
        """Return `values` encoded as column `index` of a table."""
        column = read_array(values, self.describe_column(index))
        return column.expand_to_rows(self._encode(index, column))

    @property
    def n_features(self) -> int:
        return len(self.kinds)

    @property
    def names(self) -> NDArray[np.object_] | None:
        """scikit-learn's `feature_names_in_`."""
        return None if self.column_names is None else np.array(self.column_names, dtype=object)

    @property
    def is_categorical(self) -> NDArray[np.bool_] | None:
        """scikit-learn's `is_categorical_`."""
        return self.n_levels > 0 if self.n_levels.any() else None

    @cached_property
    def n_levels(self) -> NDArray[np.intp]:
        """The category count of each categorical column, at least 1, and 0 for other columns."""
        n_levels = np.zeros(self.n_features, dtype=np.intp)
        for index, encoder in self.encoders.items():
            if isinstance(encoder, CategoryEncoder):
                n_levels[index] = max(1, len(encoder.levels))
        return n_levels

    def __reduce__(self) -> tuple[Any, ...]:
        # Omits the cached properties.
        return Schema, (self.column_names, self.kinds, self.encoders, self.booleans)

    @cached_property
    def recoded_columns(self) -> set[int]:
        """The indices of the columns that have an encoder or a non-numeric type."""
        numeric_types = (ColumnType.NUMBER, ColumnType.BLANK)
        return {
            index
            for index, column_type in enumerate(self.kinds)
            if column_type not in numeric_types or index in self.encoders
        }

    @cached_property
    def _accepts_arrays_without_conversion(self) -> bool:
        return self.column_names is None and not self.recoded_columns

    @cached_property
    def _small_input_readers(self) -> list[tuple[bool, CategoryCodes | None]] | None:
        """The `readers` of `read_small_input`, or None unless all columns are text or float64."""
        readers: list[tuple[bool, CategoryCodes | None]] = [(False, None)] * self.n_features
        for index in self.recoded_columns:
            match self.kinds[index], self.encoders.get(index):
                case ColumnType.TEXT, TextCategoryEncoder(code_of=code_of):
                    readers[index] = True, code_of
                case ColumnType.NUMBER, NumericCategoryEncoder(levels) if levels.dtype.kind == "f":
                    readers[index] = (
                        False,
                        {category: code for code, category in enumerate(levels.tolist())},
                    )
                case _:
                    return None
        return readers

    def _fit_column(
        self,
        index: int,
        column: Column,
        is_categorical: bool,
        active_rows: NDArray[np.bool_] | None,
    ) -> None:
        values = column.get_observed_values()
        self.kinds[index] = column.kind if len(values) else ColumnType.BLANK
        if not len(values):
            values = np.empty(0)
        elif column.kind is ColumnType.TEXT and not is_categorical:
            raise ValueError(
                f"{self.describe_column(index)} holds text, such as {values[0]!r}, but is not "
                "taken as categorical. Pass categorical_features='auto', or convert it to numbers."
            )
        elif active_rows is not None:
            values = column.get_observed_values(active_rows)
        if (
            encoder := fit_category_encoder(values)
            if is_categorical
            else fit_precision_encoder(values)
        ):
            self.encoders[index] = encoder

    def _warn_of_numbers_as_text(self, index: int) -> None:
        """Warn if text column `index` has only numeric strings, including a decimal fraction.

        Integers as text are often codes, but fractions are nearly always a parsing mistake.
        """
        encoder = self.encoders.get(index)
        if not isinstance(encoder, TextCategoryEncoder):
            return
        example = next((text for text in encoder.levels if "." in text), None)
        if example and all(map(_NUMBER_PATTERN.fullmatch, encoder.levels)):
            warnings.warn(
                f"{self.describe_column(index)} holds numbers as text, such as {example!r}, "
                "so it is taken as categories. Convert it to numbers, or list it in "
                "categorical_features.",
                UserWarning,
                stacklevel=4,
            )

    def _read_columns(
        self,
        adapter: InputAdapter,
        numeric_values: NDArray | None,
        required_columns: Iterable[int],
        map_on_threads: Callable[..., Iterable[Column]] = map,
    ) -> dict[int, Column]:
        """Read all columns, or only `required_columns` if `numeric_values` is not None."""
        if numeric_values is None:
            map_columns = map_on_threads if adapter.n_rows >= _MIN_ROWS_FOR_THREADS else map
            columns = list(enumerate(adapter.iter_columns()))
            return dict(
                enumerate(
                    map_columns(
                        lambda indexed_column: read_column(
                            indexed_column[1], self.describe_column(indexed_column[0])
                        ),
                        columns,
                    )
                )
            )
        return {
            index: read_array(numeric_values[:, index], self.describe_column(index))
            for index in sorted(required_columns)
        }

    def _encode_table(
        self, adapter: InputAdapter, numeric_values: NDArray | None, columns: dict[int, Column]
    ) -> Table:
        if numeric_values is not None and not columns:
            return self._make_table(numeric_values)
        encoded = {index: self._encode(index, column) for index, column in columns.items()}
        dtype = np.result_type(*{floats.dtype for floats in encoded.values()})
        if numeric_values is None:
            values = np.empty((adapter.n_rows, adapter.n_columns), dtype, order="F")
        else:
            values = numeric_values.astype(np.promote_types(dtype, numeric_values.dtype), order="F")
        for index, column in columns.items():
            values[:, index] = column.expand_to_rows(encoded[index])
        return self._make_table(values)

    def _encode(self, index: int, column: Column) -> NDArray:
        """Return one float for each of `column.values`, using the encoder of column `index`."""
        column_type = self.kinds[index]
        encoder = self.encoders.get(index)
        if column.kind is not (
            ColumnType.NUMBER if column_type is ColumnType.BLANK else column_type
        ):
            if column_type is ColumnType.BLANK or column.get_missing_row_mask().all():
                return np.full(len(column.values), np.nan, dtype=np.float32)
            raise ValueError(
                f"{self.describe_column(index)} holds {column.kind}, but held {column_type} "
                "during fit. Give it the type that it had then."
            )
        if isinstance(encoder, CategoryEncoder) and column.kind is ColumnType.NUMBER:
            # Encoded as a category or NaN, an infinity would bypass the engine's check.
            is_infinite = column.expand_to_rows(np.isinf(column.values), missing=False)
            if is_infinite.any():
                raise ValueError(
                    f"{self.describe_column(index)} holds infinity "
                    f"(first at row {is_infinite.argmax()}). "
                    "Give those rows a finite category, or NaN to treat them as missing."
                )
        return (
            extended_precision.round_to_floats(column.values)
            if encoder is None
            else encoder.encode(column.values)
        )

    def _read_small_input(self, adapter: InputAdapter) -> NDArray | None:
        # Without encoders, the vectorized conversion is faster at a smaller size.
        max_rows = (
            _MAX_SMALL_INPUT_ROWS
            if self.encoders
            else _MAX_SMALL_INPUT_ELEMENTS // adapter.n_columns
        )
        if adapter.n_rows > max_rows or self._small_input_readers is None:
            return None
        columns = adapter.to_python_columns()
        return None if columns is None else read_small_input(columns, self._small_input_readers)

    def _make_table(self, values: NDArray) -> Table:
        return Table(values, self.n_levels, self.column_names)

    def describe_column(self, index: int) -> str:
        return f"Column {index if self.column_names is None else self.column_names[index]!r} of X"


def _parse_categorical_features(
    categorical_features: Any, adapter: InputAdapter
) -> tuple[str | None, set[int]]:
    """Split `categorical_features` into a dtype-based rule and a set of column indices."""
    if categorical_features is None or (
        isinstance(categorical_features, str) and categorical_features in ("auto", "from_dtype")
    ):
        return categorical_features, set()
    # Text columns are always categorical, in addition to the listed ones.
    return "text", resolve_column_indices(categorical_features, adapter.names, adapter.n_columns)


def _is_categorical(column: Column, type_rule: str | None) -> bool:
    return (column.kind is ColumnType.TEXT and type_rule in ("auto", "text")) or (
        column.has_categorical_dtype and type_rule in ("auto", "from_dtype")
    )


def _find_all_missing_columns(numeric_values: NDArray) -> Sequence[int]:
    # The first rows exclude nearly every column, which avoids a full pass over the table.
    candidates = np.flatnonzero(np.isnan(numeric_values[:32]).all(axis=0))
    return candidates[np.isnan(numeric_values[:, candidates]).all(axis=0)].tolist()
