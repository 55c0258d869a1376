"""Compute statistics over an ensemble's members, from their predictions for a block of rows.

`predictions` has shape (n_rows, n_members, n_value_columns), and begins at row `start_row` of the
table. `exclusion_mask` has shape (n_members, n_words), with 16 rows of the table in each word. A
set bit excludes that member from that row. If n_words is 0, nothing is excluded.

Differences are multiplied by `scale` before they are squared, to prevent overflow.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D, Array3D


class EncodedTargets(NamedTuple):
    """The true targets, as sparse prediction vectors.

    Each output of each row has one value in one prediction column. Other columns are 0.
    """

    columns: Array2D[np.int32]  # (n_rows, n_outputs)
    values: Array2D[np.float64]  # (n_rows, n_outputs)
    n_outputs: int
    has_classes: bool
    scale: float


@inline_function
def _is_member_included(exclusion_mask: Pointer, mask_stride: int, member: int, row: int) -> bool:
    """Return whether `exclusion_mask` lets `member` contribute to `row`."""
    return (
        mask_stride == 0 or exclusion_mask[member * mask_stride + (row >> 4)] >> (row & 15) & 1 == 0
    )


@kernel
def compute_member_statistics(
    predictions: Array3D[np.float64],
    exclusion_mask: Array2D[np.uint16],
    start_row: int,
    scale: float,
    means: Array2D[np.float64],
    squared_deviations: Array2D[np.float64],
    member_counts: Array1D[np.int64],
) -> None:
    """Compute the mean and the sum of scaled squared deviations over the included members.

    The outputs `means` and `squared_deviations` are (n_rows, n_value_columns). The output
    `member_counts`, (n_rows,), is the number of included members.
    """
    (n_rows, n_members, n_value_columns) = predictions.shape
    mask_stride = exclusion_mask.shape[1]
    predictions, exclusion_mask, means, squared_deviations, member_counts = to_pointers(
        (predictions, exclusion_mask, means, squared_deviations, member_counts)
    )
    for i in range(n_rows):
        for column in range(n_value_columns):
            column_predictions = predictions + i * n_members * n_value_columns + column
            member_count = 0
            prediction_sum = 0.0
            deviation_sum = 0.0
            for member in range(n_members):
                is_included = _is_member_included(
                    exclusion_mask, mask_stride, member, start_row + i
                )
                member_count = member_count + is_included
                prediction_sum = (
                    prediction_sum + column_predictions[member * n_value_columns] * is_included
                )
            mean = prediction_sum / member_count
            for member in range(n_members):
                is_included = _is_member_included(
                    exclusion_mask, mask_stride, member, start_row + i
                )
                deviation_sum += (
                    (column_predictions[member * n_value_columns] - mean) * is_included * scale
                ) ** 2
            means[i * n_value_columns + column] = mean
            squared_deviations[i * n_value_columns + column] = deviation_sum
            member_counts[i] = member_count


@inline_function
def _compute_ensemble_loss(
    y_true: EncodedTargets,
    row: int,
    class_starts: Pointer,
    prediction_sums: Pointer,
    member_count: int,
) -> float:
    """Return the loss on `row` of the prediction `prediction_sums / member_count`.

    For classification it is 1 if any output's label is wrong, else 0. For regression it is the
    scaled mean squared error over the outputs.
    """
    loss = 0.0
    target_offset = row * y_true.n_outputs
    for output in range(y_true.n_outputs):
        if not y_true.has_classes:
            error = (
                prediction_sums[output] / member_count - y_true.values[target_offset + output]
            ) * y_true.scale
            loss += error**2 / y_true.n_outputs
            continue
        best_column = class_starts[output]
        for column in range(best_column + 1, class_starts[output + 1]):
            best_column = (
                column if prediction_sums[column] > prediction_sums[best_column] else best_column
            )
        loss = max(loss, best_column != y_true.columns[target_offset + output])
    return loss


@kernel
def accumulate_running_losses(
    predictions: Array3D[np.float64],
    exclusion_mask: Array2D[np.uint16],
    start_row: int,
    y_true: EncodedTargets,
    class_starts: Array1D[np.int64],
    prediction_sums: Array1D[np.float64],
    out: Array2D[np.float64],
) -> None:
    """Add each row's loss under the first k + 1 members to `out[0, k]`, and 1 to `out[1, k]`.

    A row is counted from its first included member onward.

    - `class_starts`: each output's first prediction column, followed by the end of the last.
    - `prediction_sums`: (n_value_columns,), a temporary buffer.
    - `out`: (2, n_members).
    """
    (n_rows, n_members, n_value_columns) = predictions.shape
    mask_stride = exclusion_mask.shape[1]
    predictions, exclusion_mask, y_true, class_starts = to_pointers(
        (predictions, exclusion_mask, y_true, class_starts)
    )
    prediction_sums, out = to_pointers((prediction_sums, out))
    for i in range(n_rows):
        member_count = 0
        loss = 0.0
        for column in range(n_value_columns):
            prediction_sums[column] = 0
        for member in range(n_members):
            if _is_member_included(exclusion_mask, mask_stride, member, start_row + i):
                member_prediction = predictions + (i * n_members + member) * n_value_columns
                member_count = member_count + 1
                for column in range(n_value_columns):
                    prediction_sums[column] += member_prediction[column]
                loss = _compute_ensemble_loss(
                    y_true, start_row + i, class_starts, prediction_sums, member_count
                )
            out[member] += loss
            out[n_members + member] += member_count > 0
