"""A checksum of a matrix's values that is independent of dtype, memory layout and sparsity."""

import numpy as np

from bagwood.kernels.common.table_access import CompressedMatrix, DenseMatrix
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import to_pointers

_LOW_MULTIPLIER = 0x9E3779B9
_HIGH_MULTIPLIER = 0x85EBCA6B
_LOW_32_BITS = 2**32 - 1


@inline_function
def _compute_term(value: float, flat_index: int) -> int:
    """Return the checksum term of `value` at the row-major `flat_index`.

    The term is the product of the two 32-bit halves of `value`, each offset by a multiple of the
    index, which vectorizes to one multiplication. Zeros contribute 0, and all NaNs are equivalent.
    """
    bits = to_int64(np.float64(value).view(np.int64)) if value == value else 1
    low_half = bits + (flat_index + 1) * _LOW_MULTIPLIER
    high_half = (bits >> 32) + (flat_index + 1) * _HIGH_MULTIPLIER
    return (low_half & _LOW_32_BITS) * (high_half & _LOW_32_BITS) if value != 0 else 0


@inline_function
def _sum_terms(matrix: DenseMatrix, n_rows: int, n_columns: int, start_index: int) -> int:
    """Return the sum of the terms of `matrix`, whose first value has flat index `start_index`."""
    is_row_major = matrix.column_stride == 1
    term_sum = 0
    n_chunks, chunk_length, index_step = (
        (1, n_rows * n_columns, 1) if is_row_major else (n_columns, n_rows, n_columns)
    )
    for chunk in range(n_chunks):
        for i in range(chunk_length):
            term_sum += _compute_term(
                np.float64(matrix.values[chunk * chunk_length + i]),
                start_index + chunk + i * index_step,
            )
    return term_sum


@_sum_terms.register(CompressedMatrix)
def _sum_terms_compressed(
    matrix: CompressedMatrix, n_rows: int, n_columns: int, start_index: int
) -> int:
    term_sum = 0
    for row in range(n_rows):
        for entry_index in range(matrix.starts[row], matrix.starts[row + 1]):
            term_sum += _compute_term(
                matrix.values[entry_index],
                start_index + row * n_columns + matrix.indices[entry_index],
            )
    return term_sum


@kernel
def compute_matrix_checksum(
    matrix: DenseMatrix | CompressedMatrix, n_rows: int, n_columns: int, start_row: int
) -> int:
    """Return the checksum of `matrix`, a chunk of a table that begins at row `start_row`.

    `matrix` has shape (n_rows, n_columns), and is contiguous or CSR. The checksums of a table's
    chunks sum to the checksum of the table, with int64 wraparound.
    """
    return _sum_terms(to_pointers(matrix), n_rows, n_columns, start_row * n_columns)
