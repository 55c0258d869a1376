"""A library-independent representation of one input column."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class ColumnType(StrEnum):
    """The type of a column's values. Values of different types are never compared."""

    NUMBER = "numbers"
    TEXT = "text"
    DATE = "dates"
    DURATION = "durations"
    TIME = "times of day"
    BLANK = "only missing values"


class Column(NamedTuple):
    """A column's values, optionally dictionary-encoded.

    Attributes
    ----------
    kind : ColumnType
    values : ndarray
        Strings and None for text. Otherwise, exact numbers (see `extended_precision`) and NaN.
    codes : ndarray of int, or None
        If given, row `i` has the value `values[codes[i]]`, and is missing where the code is -1.
    has_categorical_dtype : bool
    """

    kind: ColumnType
    values: NDArray
    codes: NDArray | None = None
    has_categorical_dtype: bool = False

    def take_rows(self, rows: NDArray) -> Column:
        """Return the column at the indices `rows`, where -1 gives a missing value."""
        return self._replace(codes=rows if self.codes is None else np.append(self.codes, -1)[rows])

    def expand_to_rows(self, value_results: NDArray, missing: float = np.nan) -> NDArray:
        """Expand `value_results`, aligned with `values`, to one result per row."""
        if self.codes is None:
            return value_results
        # Code -1 selects the appended entry.
        return np.append(value_results, value_results.dtype.type(missing)).take(self.codes)

    def get_missing_row_mask(self) -> NDArray[np.bool_]:
        return self.expand_to_rows(self._get_missing_value_mask(), missing=True)

    def get_observed_values(self, rows: NDArray[np.bool_] | None = None) -> NDArray:
        """Return the non-missing values in the mask `rows` (default: all). They may repeat."""
        is_selected = ~self._get_missing_value_mask()
        if self.codes is not None:
            is_used = np.zeros(len(self.values) + 1, dtype=bool)
            is_used[self.codes if rows is None else self.codes[rows]] = True
            is_selected &= is_used[:-1]
        elif rows is not None:
            is_selected &= rows
        return self.values if is_selected.all() else self.values[is_selected]

    def _get_missing_value_mask(self) -> NDArray[np.bool_]:
        if self.kind is ColumnType.TEXT:
            return np.equal(self.values, np.array(None))
        return np.isnan(self.values)
