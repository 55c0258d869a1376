"""Accumulate the weighted Gram matrices of many ensemble members at once, skipping zeros."""

import numpy as np

from bagwood.kernels.jit.decorators import kernel
from bagwood.kernels.jit.pointer import to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D


@kernel
def accumulate_gram_matrices(
    table: Array2D[np.float64],
    sample_counts: Array2D[np.int32],
    start_row: int,
    end_row: int,
    gram_sums: Array2D[np.float64],
    member_weights: Array1D[np.float64],
    nonzero_columns: Array1D[np.int64],
) -> None:
    """Add the outer product of each row of `table[start_row:end_row]` to `gram_sums`.

    `sample_counts`, shape (n_members, n_rows), is each row's weight for each member. `gram_sums`
    has a row per element of the lower triangle, and a column per member plus optional padding.
    `member_weights` is a zeroed buffer as long as a row of `gram_sums`, and `nonzero_columns` is a
    buffer with an element per column of `table`.
    """
    (n_members, n_rows) = sample_counts.shape
    n_columns = table.shape[1]
    n_padded_members = len(member_weights)
    table, sample_counts, gram_sums, member_weights, nonzero_columns = to_pointers(
        (table, sample_counts, gram_sums, member_weights, nonzero_columns)
    )
    for row in range(start_row, end_row):
        row_values = table + row * n_columns
        n_nonzero = 0
        for member in range(n_members):
            member_weights[member] = sample_counts[member * n_rows + row]
        for column in range(n_columns):
            nonzero_columns[n_nonzero] = column
            n_nonzero += row_values[column] != 0
        for i in range(n_nonzero):
            column = nonzero_columns[i]
            for j in range(i + 1):
                product = row_values[column] * row_values[nonzero_columns[j]]
                element_sums = (
                    gram_sums + (column * (column + 1) // 2 + nonzero_columns[j]) * n_padded_members
                )
                for member_index in range(n_padded_members):
                    element_sums[member_index] += product * member_weights[member_index]
