"""Read raw feature values as float64 from a `DenseMatrix` or a CSR `CompressedMatrix`."""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.sorting import find_lower_bound
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.gather_scatter import gather
from bagwood.kernels.jit.pointer import Pointer, get_item_size
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.jit.simd import VECTOR_LANES, convert_lanes, store


class DenseMatrix(NamedTuple):
    """A numeric matrix in any contiguous layout. Strides are in elements."""

    values: Array1D[np.float32 | np.float64 | np.uint8]
    row_stride: int
    column_stride: int


class CompressedMatrix(NamedTuple):
    """A CSR or CSC matrix. `indices` is ascending within each row (CSR) or column (CSC)."""

    starts: Array1D[np.int64]
    indices: Array1D[np.int32]
    values: Array1D[np.float64]


# A *sort key* is a uint64, stored as int64, that has the same order as its float. CPUs load and
# compare more integers than floats per cycle. No number maps to the minimum or maximum key.
MIN_SORT_KEY = 0
ZERO_SORT_KEY = -(2**63)
MAX_SORT_KEY = -1


@inline_function
def to_sort_key(bits: int) -> int:
    """Return the sort key for the `bits` of a float64, or for a vector of them.

    0.0 and -0.0 have the same key.
    """
    sign_mask = (bits >> 63 & 1) * -1
    return (bits ^ (sign_mask | ZERO_SORT_KEY)) - sign_mask


@inline_function
def find_sorted_index(sorted_values: Pointer, value_count: int, target: int) -> int:
    """Return the index of `target` in the ascending `sorted_values[:value_count]`, or -1."""
    index = find_lower_bound(sorted_values, 0, value_count, target)
    return index if index < value_count and sorted_values[index] == target else -1


@inline_function
def slice_rows(matrix: DenseMatrix, start_row: int) -> DenseMatrix:
    """Return a view of `matrix` that begins at `start_row`."""
    return DenseMatrix(
        matrix.values + start_row * matrix.row_stride, matrix.row_stride, matrix.column_stride
    )


@slice_rows.register(CompressedMatrix)
def _slice_rows_compressed(matrix: CompressedMatrix, start_row: int) -> CompressedMatrix:
    return CompressedMatrix(matrix.starts + start_row, matrix.indices, matrix.values)


@inline_function
def read_value(matrix: DenseMatrix, row: int, feature: int) -> float:
    """Return `matrix[row, feature]` as float64."""
    return np.float64(matrix.values[row * matrix.row_stride + feature * matrix.column_stride])


@read_value.register(CompressedMatrix)
def _read_value_compressed(matrix: CompressedMatrix, row: int, feature: int) -> float:
    row_start = matrix.starts[row]
    entry_index = find_sorted_index(
        matrix.indices + row_start, matrix.starts[row + 1] - row_start, feature
    )
    return matrix.values[row_start + entry_index] if entry_index >= 0 else 0.0


@inline_function
def gather_feature_values(matrix: DenseMatrix, rows: Pointer, feature: int, out: Pointer) -> None:
    """Copy `matrix[rows[:VECTOR_LANES], feature]` to the float64 buffer `out`."""
    item_bytes = get_item_size(matrix.values)
    column = matrix.values + feature * matrix.column_stride
    store(out, 0, convert_lanes(gather(column, rows, matrix.row_stride * item_bytes), np.float64))


@gather_feature_values.register(CompressedMatrix)
def _gather_feature_values_compressed(
    matrix: CompressedMatrix, rows: Pointer, feature: int, out: Pointer
) -> None:
    for lane in range(VECTOR_LANES):
        is_padding = lane > 0 and rows[lane] == rows[lane - 1]
        out[lane] = (
            out[lane - 1] if is_padding else read_value(matrix, to_int64(rows[lane]), feature)
        )


@inline_function
def _contains_infinity(values: Pointer, value_count: int) -> bool:
    is_any_infinite = False
    for i in range(value_count):
        is_any_infinite |= abs(values[i]) == np.float32(np.inf)
    return is_any_infinite


@inline_function
def has_infinity(matrix: DenseMatrix, n_rows: int, n_features: int) -> bool:
    """Return whether the first `n_rows` rows of `matrix` contain an infinite value."""
    n_chunks, chunk_length = (
        (1, n_rows * n_features) if matrix.column_stride == 1 else (n_features, n_rows)
    )
    while n_chunks:
        n_chunks -= 1
        if _contains_infinity(matrix.values + n_chunks * matrix.column_stride, chunk_length):
            return True
    return False


@has_infinity.register(CompressedMatrix)
def _has_infinity_compressed(matrix: CompressedMatrix, n_rows: int, n_features: int) -> bool:
    return _contains_infinity(
        matrix.values + matrix.starts[0], matrix.starts[n_rows] - matrix.starts[0]
    )
