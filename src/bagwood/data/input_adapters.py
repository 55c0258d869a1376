"""Adapters that expose the shape, feature names and columns of each supported type of X."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Number
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.data import extended_precision
from bagwood.data.array_columns import to_array, try_objects_to_floats
from bagwood.data.frame_columns import (
    convert_pandas_to_list,
    get_ndim,
    is_boolean_column,
    is_instance,
    to_column_like,
)

_TABLE_DTYPES = frozenset(map(np.dtype, [np.float32, np.float64, np.uint8]))


def is_table_ready(array: NDArray) -> bool:
    """Return whether `array` has the dtype and memory layout that `Table.values` requires."""
    flags = array.flags
    return array.dtype in _TABLE_DTYPES and flags.forc and flags.aligned


class InputAdapter(ABC):
    """A view of X before conversion. `names` is None unless all column names are strings."""

    def __init__(self, data: Any, shape: tuple[int, ...], labels: Sequence[Any] = ()) -> None:
        self.data = data
        self.n_rows, self.n_columns = shape
        types = set(map(type, labels))
        are_strings = {issubclass(label_type, str) for label_type in types}
        if len(are_strings) > 1:  # Ignoring the names would hide reordered columns.
            raise TypeError(
                "Feature names are only supported if all input features have string names, but X "
                f"has names of the types {sorted(label_type.__name__ for label_type in types)}. "
                "Convert them, as in X.columns = X.columns.astype(str)."
            )
        has_names = True in are_strings
        self.names = tuple(labels if types == {str} else map(str, labels)) if has_names else None

    @abstractmethod
    def iter_columns(self) -> Iterable[Any]:
        """Return the columns, each in a form that `read_column` accepts."""

    def to_numeric_array(self) -> NDArray | None:
        """Return X as an array for `Table.values`, or None without a fast lossless conversion."""
        return None

    def to_python_columns(self) -> Iterable[Sequence[Any]] | None:
        """Return the columns as Python objects, or None without a fast lossless conversion."""
        return None

    def find_boolean_columns(self) -> frozenset[int]:
        """Return the indices of the boolean columns."""
        return frozenset(
            index for index, column in enumerate(self.iter_columns()) if is_boolean_column(column)
        )


def make_input_adapter(X: Any) -> InputAdapter:
    """Return the adapter for `X`. Raise ValueError if `X` has no rows or no columns."""
    adapter = _select_adapter(X)
    for count, unit in (adapter.n_columns, "feature"), (adapter.n_rows, "sample"):
        if count == 0:
            raise ValueError(
                f"Found X with 0 {unit}(s) (shape={adapter.n_rows, adapter.n_columns}) while a "
                "minimum of 1 is required. Check the step that selects its rows and columns."
            )
    return adapter


def _select_adapter(X: Any) -> InputAdapter:
    if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
        return _MappingAdapter({name: X[name] for name in X.dtype.names})
    if isinstance(X, np.ndarray | list | tuple):
        return _ArrayAdapter(X)
    if is_instance(X, "pandas", "DataFrame"):
        has_tuples = is_instance(X.columns, "pandas", "MultiIndex")
        return _PandasAdapter(
            X, X.shape, () if has_tuples else convert_pandas_to_list(X.columns.array)
        )
    if is_instance(X, "polars", "DataFrame"):
        return _PolarsAdapter(X, X.shape, X.columns)
    if is_instance(X, "pyarrow", "Table", "RecordBatch"):
        return _ArrowAdapter(X, X.shape, X.schema.names)
    if scipy.sparse.issparse(X):
        return SparseAdapter(X)
    if isinstance(X, Mapping):
        return _MappingAdapter(X)
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame. Collect it into memory first.")
    if isinstance(frame, nw.DataFrame):
        return _MappingAdapter({series.name: series.to_native() for series in frame.iter_columns()})
    return _ArrayAdapter(X)


class _ArrayAdapter(InputAdapter):
    def __init__(self, X: Any) -> None:
        array = to_array(X)
        if array.ndim == 0 and not isinstance(X, Number | np.ndarray):
            raise ValueError(
                f"Expected a 2D array for X, got {type(X).__name__} instead. Pass the table "
                "itself: an array, a list of rows, a dataframe or a dict of columns."
            )
        if array.ndim == 1 and array.size and isinstance(array[0], Mapping):
            raise ValueError(
                "X has a dict for each row. Make a dataframe of it, as in pandas.DataFrame(X)."
            )
        if array.ndim == 1 and array.size and np.ndim(array[0]):
            raise ValueError("The rows of X differ in length. Fill the gaps with None or NaN.")
        if array.ndim != 2:
            raise ValueError(
                f"Expected a 2D array for X, got a {array.ndim}D {type(X).__name__} instead. "
                "Reshape your data to (rows, columns): array.reshape(-1, 1) for a single feature, "
                "array.reshape(1, -1) for a single row, array.reshape(len(array), -1) to flatten."
            )
        super().__init__(array, array.shape)

    def iter_columns(self) -> Iterable[Any]:
        return self.data.T

    def to_numeric_array(self) -> NDArray | None:
        array = np.asarray(self.data)
        if array.dtype == bool:
            array = array.view(np.uint8)
        if array.dtype == object:
            numeric_values = try_objects_to_floats(array)
        elif array.dtype.kind in "iuf":
            numeric_values = (
                array if is_table_ready(array) else extended_precision.try_cast_to_floats(array)
            )
        else:
            return None
        if numeric_values is not None and np.ma.is_masked(self.data):
            numeric_values = np.where(self.data.mask, np.float32(np.nan), numeric_values)
        return (
            numeric_values
            if numeric_values is None or is_table_ready(numeric_values)
            else numeric_values.copy()
        )

    def to_python_columns(self) -> Iterable[Sequence[Any]] | None:
        return self.data.T.tolist() if self.data.dtype == object else None

    def find_boolean_columns(self) -> frozenset[int]:
        return super().find_boolean_columns() if self.data.dtype.kind in "bO" else frozenset()


def _is_canonical_csr(X: Any) -> bool:
    """Return whether `X` is valid CSR with strictly increasing indices in each row.

    SciPy's flag may be stale, and its checks take longer than a small prediction.
    """
    if X.format != "csr":
        return False
    indptr = X.indptr
    indices = X.indices
    (n_rows, n_columns) = X.shape
    if not (
        indptr.shape == (n_rows + 1,)
        and indices.shape == X.data.shape == (indptr[-1],)
        and indptr.dtype == indices.dtype in (np.int32, np.int64)
        and indptr[0] == 0
        and (indptr[:-1] <= indptr[1:]).all()
    ):
        return False
    is_increasing = np.ones(len(indices) + 1, bool)
    np.greater(indices[1:], indices[:-1], out=is_increasing[1:-1])
    is_increasing[indptr] = True
    return bool(
        is_increasing.all() and indices.min(initial=0) >= 0 and indices.max(initial=0) < n_columns
    )


def _to_canonical_csr(X: Any) -> Any:
    if X.format in ("csr", "csc", "bsr"):
        # SciPy's conversions do not validate indices. The check may rebind attributes, so use a
        # copy.
        copy.copy(X).check_format()
    elif X.format == "coo":
        X = scipy.sparse.coo_array((X.data, X.coords), X.shape)
    matrix = scipy.sparse.csr_array(X)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


class SparseAdapter(InputAdapter):
    """Adapts a SciPy sparse matrix of any format. Implicit entries are zeros."""

    def __init__(self, X: Any) -> None:
        if X.ndim != 2:
            raise ValueError(f"Expected a 2D array for X, got a {X.ndim}D sparse array instead.")
        if X.dtype.kind == "c":
            raise ValueError("Complex data not supported: X holds complex numbers.")
        matrix = X if _is_canonical_csr(X) else _to_canonical_csr(X)
        if matrix.dtype.itemsize >= 8 and matrix.dtype != np.float64:
            with np.errstate(all="ignore"):
                if (matrix.data.astype(float).astype(matrix.dtype) != matrix.data).any(
                    where=matrix.data == matrix.data
                ):
                    raise ValueError(
                        f"X is sparse and holds {matrix.dtype} numbers that float64 would round. "
                        "Rescale them, or pass a dense array."
                    )
        # Equivalent to a new csr_array, without the constructor's repeated validation.
        matrix = copy.copy(matrix)
        matrix.__class__, matrix.data = (
            scipy.sparse.csr_array,
            matrix.data.astype(np.float64, copy=False),
        )
        super().__init__(matrix, matrix.shape)

    def iter_columns(self) -> Iterable[Any]:
        raise NotImplementedError(
            "Categorical features not supported with sparse input, nor are dates or text. "
            "Pass X as an array or a dataframe."
        )

    def find_boolean_columns(self) -> frozenset[int]:
        return frozenset()


class _MappingAdapter(InputAdapter):
    def __init__(self, X: Mapping[Any, Any]) -> None:
        columns = [to_column_like(column) for column in X.values()]
        for name, column in zip(X, columns, strict=True):
            if get_ndim(column) != 1:
                raise ValueError(
                    f"Column {name!r} of X is not 1-D. Give each column as a flat list or array."
                )
            if len(column) != len(columns[0]):
                raise ValueError(
                    f"Column {name!r} of X has {len(column)} rows, but the first column has "
                    f"{len(columns[0])}. Make all columns equally long."
                )
        super().__init__(columns, (len(columns[0]) if columns else 0, len(columns)), list(X))

    def iter_columns(self) -> Iterable[Any]:
        return self.data


class _DataFrameAdapter(InputAdapter):
    """Adapts a dataframe through its native API: wrapping it costs more than reading a row."""

    @abstractmethod
    def _list_dtype_names(self) -> Iterable[str]:
        """Return the names of the distinct dtypes."""

    @abstractmethod
    def _to_numpy(self, dtype: np.dtype) -> NDArray:
        """Return all columns as one array, with NaN for nulls."""

    @cached_property
    def _dtype_names(self) -> set[str]:
        return {name.lower() for name in self._list_dtype_names()}

    def find_boolean_columns(self) -> frozenset[int]:
        may_have_booleans = any(name.startswith(("bool", "object")) for name in self._dtype_names)
        return super().find_boolean_columns() if may_have_booleans else frozenset()

    def to_numeric_array(self) -> NDArray | None:
        dtypes = [_NUMERIC_DTYPES.get(name) for name in self._dtype_names]
        numeric_dtypes = [dtype for dtype in dtypes if dtype is not None]
        if len(numeric_dtypes) < len(dtypes):
            return None
        common_dtype = np.result_type(*map(extended_precision.select_float_dtype, numeric_dtypes))
        floats = np.require(self._to_numpy(common_dtype), common_dtype, ["F", "A"])
        has_wide_integers = np.int64 in numeric_dtypes or np.uint64 in numeric_dtypes
        return None if has_wide_integers and extended_precision.may_have_rounded(floats) else floats


# All libraries use these dtype names, except for letter case and the three aliases.
_NUMERIC_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQfd"}
_NUMERIC_DTYPES |= {"boolean": np.dtype("?"), "float": np.dtype("f"), "double": np.dtype("d")}


class _PandasAdapter(_DataFrameAdapter):
    def iter_columns(self) -> Iterable[Any]:
        # The public API builds a Series for each column, which takes fifty times as long.
        if hasattr(self.data, "_iter_column_arrays"):
            return self.data._iter_column_arrays()
        return (series.array for _, series in self.data.items())

    def to_python_columns(self) -> Iterable[Sequence[Any]] | None:
        return map(convert_pandas_to_list, self.iter_columns())

    def _list_dtype_names(self) -> Iterable[str]:
        dtypes = self.data.dtypes.tolist()
        # Deduplicate by identity, because hashing a categorical dtype hashes all its categories.
        return {dtype.name for dtype in dict(zip(map(id, dtypes), dtypes, strict=True)).values()}

    def _to_numpy(self, dtype: np.dtype) -> NDArray:
        return self.data.to_numpy(dtype=dtype, na_value=np.nan)


class _PolarsAdapter(_DataFrameAdapter):
    def iter_columns(self) -> Iterable[Any]:
        return self.data.get_columns()

    def to_python_columns(self) -> Iterable[Sequence[Any]] | None:
        return zip(*self.data.rows(), strict=True)

    def _list_dtype_names(self) -> Iterable[str]:
        return [dtype.__name__ for dtype in set(map(type, self.data.dtypes))]

    def _to_numpy(self, dtype: np.dtype) -> NDArray:
        return self.data.to_numpy(order="fortran")


class _ArrowAdapter(_DataFrameAdapter):
    def iter_columns(self) -> Iterable[Any]:
        return map(to_column_like, self.data.columns)

    def to_python_columns(self) -> Iterable[Sequence[Any]] | None:
        return (column.to_pylist() for column in self.data.columns)

    def _list_dtype_names(self) -> Iterable[str]:
        return set(map(str, self.data.schema.types))

    def _to_numpy(self, dtype: np.dtype) -> NDArray:
        columns = [column.to_numpy(zero_copy_only=False) for column in self.data.columns]
        return np.array(columns, dtype=dtype).T
