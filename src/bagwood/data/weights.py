"""Validate `sample_weight`, `class_weight` and `groups`."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data.encoders import fit_category_encoder
from bagwood.data.frame_columns import get_ndim, read_column, to_column_like
from bagwood.data.targets import convert_column_to_floats, find_first_row


def read_weights(sample_weight: Any, n_rows: int) -> NDArray[np.float64] | None:
    """Return `sample_weight` as a new (n_rows,) array: finite, non-negative, not all zero."""
    if sample_weight is None:
        return None
    vector = to_column_like(sample_weight)
    if get_ndim(vector) == 0:
        vector = np.full(n_rows, vector)
    if get_ndim(vector) != 1 or len(vector) != n_rows:
        raise ValueError(
            f"sample_weight.shape == {np.shape(vector)}, expected {(n_rows,)}! "
            "Give one weight for each row, or a scalar."
        )
    column = read_column(vector, "sample_weight")
    weights = convert_column_to_floats(column, "sample_weight", "Convert it.")
    if (row := find_first_row(~np.isfinite(weights) | (weights < 0))) is not None:
        weight = weights[row]
        cause = "NaN" if np.isnan(weight) else "a negative value" if weight < 0 else "infinity"
        raise ValueError(
            f"sample_weight contains {cause} (first at row {row}). "
            "Weights must be finite and not negative; use 0 to leave a row out."
        )
    with np.errstate(over="ignore"):
        total = weights.sum()
    if total == 0:
        raise ValueError("Sample weights must contain at least one non-zero number.")
    if total == np.inf:
        raise ValueError("The sum of sample_weight is too large for float64. Rescale the weights.")
    return weights


def read_unsupervised_weights(sample_weight: Any) -> NDArray[np.float64] | None:
    """Like `read_weights`, when no y gives the row count. A valid scalar returns None."""
    if sample_weight is None:
        return None
    vector = to_column_like(sample_weight)
    if get_ndim(vector):
        return read_weights(vector, max(len(vector), 1))
    read_weights(vector, 1)
    return None


def encode_groups(groups: Any, n_rows: int) -> NDArray[np.int32]:
    """Return each row's group index, in range(n_groups)."""
    vector = to_column_like(groups)
    if get_ndim(vector) != 1 or len(vector) != n_rows:
        raise ValueError(
            f"groups has the shape {np.shape(vector)}, but needs one value for each of the "
            f"{n_rows} rows."
        )
    column = read_column(vector, "groups")
    if (row := find_first_row(column.get_missing_row_mask())) is not None:
        raise ValueError(
            f"groups contains a missing value (first at row {row}). Give each row a group, "
            "if need be one of its own."
        )
    return column.expand_to_rows(
        fit_category_encoder(column.get_observed_values()).encode(column.values)
    ).astype(np.int32)


def read_class_weights(
    class_weight: Any,
    classes: NDArray,
    labels: NDArray[np.int32],
    sample_weight: NDArray[np.float64] | None,
) -> NDArray[np.float64]:
    """Return a weight for each of `classes`. `class_weight` is a dict by label or "balanced"."""
    if isinstance(class_weight, Mapping):
        return _read_class_weight_mapping(class_weight, classes)
    if not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise ValueError(f"class_weight must be a dict or 'balanced'. Got {class_weight!r}.")
    class_totals = np.bincount(labels, sample_weight, len(classes))
    # Zero-weight rows are excluded, as is a class that has only such rows.
    mean_class_total = class_totals.sum() / np.count_nonzero(class_totals)
    with np.errstate(over="ignore"):
        weights = np.divide(
            mean_class_total, class_totals, out=np.zeros(len(classes)), where=class_totals > 0
        )
    return weights.clip(max=np.finfo(np.float64).max)


def _read_class_weight_mapping(
    class_weight: Mapping[Any, Any], classes: NDArray
) -> NDArray[np.float64]:
    for label, weight in class_weight.items():
        if not (isinstance(weight, Real) and 0 <= float(weight) < np.inf):
            raise ValueError(
                f"class_weight gives class {label!r} the weight {weight!r}. "
                "Weights must be finite numbers, and not negative."
            )
    unlisted_classes = classes[[label not in class_weight for label in classes]]
    # A fold may lack a class, and the dict may omit one. Both together suggest a mistyped label.
    if len(unlisted_classes) and len(classes) - len(unlisted_classes) != len(class_weight):
        raise ValueError(
            f"The classes, {unlisted_classes.tolist()}, are not in class_weight, whose keys are "
            f"{list(class_weight)}. Use the labels of y as keys."
        )
    return np.array([class_weight.get(label, 1) for label in classes], dtype=np.float64)
