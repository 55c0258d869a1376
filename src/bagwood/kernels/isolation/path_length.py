"""The average path length c(n) and the anomaly score of Liu, Ting and Zhou.

These are kernels because NumPy's logarithm and power round differently on different CPUs.
"""

import math

import numpy as np

from bagwood.kernels.jit.decorators import kernel
from bagwood.kernels.jit.signatures import Array1D


@kernel
def fill_average_path_lengths(path_lengths: Array1D[np.float64]) -> None:
    """Replace each row count n in `path_lengths` with c(n), in place.

    c(n) is the mean depth at which a random tree isolates one of n rows.
    """
    for i in range(len(path_lengths)):
        row_count = int(path_lengths[i])
        if row_count > 2:
            path_lengths[i] = (
                2 * (math.log(row_count - 1) + np.euler_gamma) - 2 * (row_count - 1) / row_count
            )
        else:
            path_lengths[i] = row_count == 2


@kernel
def convert_path_sums_to_scores(path_sums: Array1D[np.float64], average_path_sum: float) -> None:
    """Replace `path_sums`, (n_rows,), with the scores 2 ** (-path_sum / average_path_sum).

    Both arguments are sums over the trees. `average_path_sum` is 0 if every tree has one row. Such
    trees carry no information, so the score is 0.5.
    """
    for row in range(len(path_sums)):
        path_sums[row] = math.exp2(-path_sums[row] / average_path_sum) if average_path_sum else 0.5
