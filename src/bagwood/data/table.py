"""`Table`, the engine's representation of X."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


def check_lengths(n_rows: int, n_other_rows: int) -> None:
    if n_rows != n_other_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {[n_rows, n_other_rows]}"
        )


@dataclass(frozen=True, slots=True)
class Table:
    """A numeric matrix, with NaN for missing values.

    Attributes
    ----------
    values : ndarray or csr_array of shape (n_rows, n_columns)
        float32, float64 or uint8; aligned, in native byte order, and contiguous in C or Fortran
        order. It may be the caller's own array, so it is never written to. A categorical column
        contains category codes. If sparse, it has float64 data, int32 or int64 indices that are in
        range and increase within each row, and no categorical column.
    n_levels : ndarray of shape (n_columns,)
        The number of categories of each categorical column, and 0 for every other column.
    names : tuple of str, or None
        The column names, if the input had them.
    """

    values: Any
    n_levels: NDArray[np.intp]
    names: tuple[str, ...] | None = None

    @property
    def n_rows(self) -> int:
        return self.values.shape[0]

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.values, np.ndarray)

    def check_length(self, n_targets: int) -> None:
        check_lengths(self.n_rows, n_targets)

    def check_finite(self, rows: NDArray[np.intp] | slice) -> None:
        selected_values = self.values[rows]
        if np.isinf(selected_values.data if self.is_sparse else selected_values).any():
            raise self.make_infinity_error()

    def make_infinity_error(self) -> ValueError:
        """Return an error that locates the first infinite value.

        The engine detects infinity at no extra cost while it reads the table.
        """
        row, column = (int(indices[0]) for indices in (abs(self.values) == np.inf).nonzero())
        name = column if self.names is None else self.names[column]
        return ValueError(
            f"Column {name!r} of X holds infinity (first at row {row}). "
            "Clip the column, or set those values to NaN to treat them as missing."
        )
