"""Convert arrays and tables to the types that kernels accept.

Every memory layout maps to the same Numba type, so that none causes another compilation.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bagwood.kernels.common.table_access import CompressedMatrix, DenseMatrix
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.tree.layout import CategoricalColumns

_CACHE_LINE_BYTES = 64


def to_read_only(array: NDArray) -> NDArray:
    """Return a read-only view, whose Numba type is the same whether or not `array` is writable."""
    view = array.view()
    view.setflags(write=False)
    return view


def to_kernel_matrix(values: Any) -> DenseMatrix | CompressedMatrix:
    """Wrap a table's dense or sparse `values` for kernels. CSR stays CSR, and CSC stays CSC."""
    if not isinstance(values, np.ndarray):
        typed_arrays = zip((values.indptr, values.indices, values.data), "pid", strict=True)
        return CompressedMatrix(
            *(
                to_read_only(np.require(array, dtype_code, ["C", "A"]))
                for array, dtype_code in typed_arrays
            )
        )
    n_rows, n_columns = values.shape
    strides = (n_columns, 1) if values.flags.c_contiguous else (1, n_rows)
    return DenseMatrix(to_read_only(values.ravel("K")), *strides)


def find_categorical_columns(n_categories: NDArray[np.intp]) -> CategoricalColumns:
    """Return the categorical features and their slots: one for missing, then one per category.

    `n_categories` has shape (n_features,), and is 0 for a numeric feature.
    """
    features = np.flatnonzero(n_categories)
    slot_starts = np.zeros(len(features) + 1, np.intp)
    np.cumsum(n_categories[features] + 1, out=slot_starts[1:])
    categorical_indices = np.full(len(n_categories), -1)
    categorical_indices[features] = np.arange(len(features))
    return CategoricalColumns(len(features), features, slot_starts, categorical_indices)


def allocate_aligned_array(length: int, dtype: DTypeLike = np.int32) -> NDArray:
    """Return an uninitialized array of `length` values plus one vector of padding.

    It is aligned to a cache line, so that no vector straddles two.
    """
    byte_count = (length + VECTOR_LANES) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    byte_offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[byte_offset : byte_offset + byte_count].view(dtype)
