"""Validate y: split it into outputs, and read each as class labels or regression targets."""

import warnings
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.exceptions import DataConversionWarning

from bagwood.data import extended_precision
from bagwood.data.column import Column, ColumnType
from bagwood.data.encoders import fit_category_encoder
from bagwood.data.frame_columns import get_ndim, read_column, to_column_like

_MAX_INFERRED_CLASSES = 10
_MAX_TARGET_MAGNITUDE = 1e290  # Sums of targets over any number of rows and trees stay finite.


class SparseTargetError(ValueError, TypeError):
    """For sparse y, scikit-learn's forests raise ValueError and its trees raise TypeError."""


def split_outputs(y: Any, warn_of_column: bool = True) -> list[Any]:
    """Return one vector for each output of `y`."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if isinstance(y, str):
        raise ValueError(f"y should be a 1d array of targets, not a column's name. Got {y!r}.")
    if scipy.sparse.issparse(y):
        raise SparseTargetError(
            "A sparse multilabel-indicator for y is not supported. Make it dense with y.toarray()."
        )
    if not isinstance(y, np.ndarray) and nw.dependencies.is_into_dataframe(y):
        frame = nw.from_native(y, eager_only=True)
        shape = frame.shape
        columns = (series.to_native() for series in frame.iter_columns())
    elif get_ndim(array := to_column_like(y)) == 1:
        return [y]
    else:
        shape = array.shape
        columns = array.T
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(
            f"y should be a 1d array, or have a column for each output. Got shape {shape}."
        )
    if shape[1] == 1 and warn_of_column:
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. "
            "Please change the shape of y to (n_samples,), for example using ravel().",
            DataConversionWarning,
            stacklevel=6,
        )
    return list(columns)


def read_classes(y: Any) -> tuple[NDArray, NDArray[np.int32]]:
    """Return the sorted classes of `y`, and each row's class index."""
    classes, labels = (
        _encode_by_counting(np.asarray(y)) if _can_use_bincount(y) else _encode_by_sorting(y)
    )
    if len(labels) > 20 and len(classes) > round(len(labels) / 2):
        warnings.warn(
            "The number of unique classes is greater than 50% of the number of samples. "
            "`y` could represent a regression problem, not a classification problem.",
            UserWarning,
            stacklevel=2,
        )
    return classes, labels


def _can_use_bincount(y: Any) -> bool:
    """Return whether `y` has an integer dtype and a range smaller than its length."""
    dtype = getattr(y, "dtype", None)
    if (
        not isinstance(dtype, np.dtype)
        or not np.can_cast(dtype, np.int64)
        or np.ma.isMaskedArray(y)
    ):
        return False
    values = np.asarray(y)
    return len(values) > 0 and int(values.max()) - int(values.min()) < len(values)


def _encode_by_counting(values: NDArray) -> tuple[NDArray, NDArray[np.int32]]:
    min_value = int(values.min())
    offsets = np.subtract(values, min_value, dtype=np.int64)
    is_observed = np.bincount(offsets) > 0
    classes = (np.flatnonzero(is_observed) + min_value).astype(values.dtype)
    return classes, (is_observed.cumsum(dtype=np.int32) - 1).take(offsets)


def _encode_by_sorting(y: Any) -> tuple[NDArray, NDArray[np.int32]]:
    vector, column = _read_labels(y)
    encoder = fit_category_encoder(column.get_observed_values())
    labels = column.expand_to_rows(encoder.encode(column.values)).astype(np.int32)
    rows = np.empty(len(encoder.levels), dtype=np.intp)
    rows[labels] = np.arange(len(labels))
    classes = np.asarray(vector)[rows]  # Use the original values, so that predictions equal them.
    if column.kind is ColumnType.TEXT and all(isinstance(label, str) for label in classes):
        classes = np.array(encoder.levels, dtype=_select_text_dtype(y))
    elif column.kind is ColumnType.NUMBER and classes.dtype == object:
        typed_classes = np.array(classes.tolist())
        classes = typed_classes if typed_classes.tolist() == classes.tolist() else classes
    return classes, labels


def find_class_indices(y: Any, classes: NDArray) -> NDArray[np.int32]:
    """Return each label's index in `classes` (from `read_classes`), or -1 if it is unseen."""
    column = _read_labels(y)[1]
    classes_column = read_column(classes, "classes_")
    if column.kind is not classes_column.kind:
        raise ValueError(
            f"y holds {column.kind}, but held {classes_column.kind} during fit. "
            "Give it the type that it had then."
        )
    class_indices = fit_category_encoder(classes_column.get_observed_values()).encode(column.values)
    return column.expand_to_rows(np.nan_to_num(class_indices, nan=-1)).astype(np.int32)


def look_like_classes(distinct_values: NDArray, n_rows: int) -> bool:
    """Return whether `distinct_values` are a few repeated integers, as class labels are."""
    return (
        len(distinct_values) <= min(_MAX_INFERRED_CLASSES, n_rows // 2)
        and not (distinct_values % 1).any()
    )


def read_regression_targets(y: Any) -> NDArray[np.float64]:
    """Return the regression targets `y` as a new float64 array."""
    values = convert_column_to_floats(_read_target(y)[1], "y", "Use a classifier, or convert it.")
    if (row := find_first_row(np.abs(values) > _MAX_TARGET_MAGNITUDE)) is not None:
        raise ValueError(
            f"y holds {values[row]:g} (at row {row}), but sums of targets beyond "
            f"{_MAX_TARGET_MAGNITUDE:g} could overflow. Rescale y."
        )
    return values


def convert_column_to_floats(
    column: Column, column_description: str, remedy: str
) -> NDArray[np.float64]:
    if column.kind is not ColumnType.NUMBER:
        raise ValueError(
            f"{column_description} must hold numbers, but holds {column.kind}. {remedy}"
        )
    return column.expand_to_rows(extended_precision.round_to_floats(column.values)).astype(
        np.float64
    )


def find_first_row(mask: NDArray[np.bool_]) -> int | None:
    """Return the index of the first True in `mask`, or None."""
    row = int(mask.argmax())
    return row if mask[row] else None


def _read_labels(y: Any) -> tuple[Any, Column]:
    vector, column = _read_target(y)
    if column.kind is ColumnType.NUMBER:
        values = column.expand_to_rows(column.values).real
        if (row := find_first_row(values != np.floor(values))) is not None:
            raise ValueError(
                f"Unknown label type: continuous. y holds {values[row]} (at row {row}), but a "
                "classifier expects discrete classes. Use a regressor, or string labels."
            )
    return vector, column


def _read_target(y: Any) -> tuple[Any, Column]:
    vector = to_column_like(y)
    if len(vector) == 0:
        raise ValueError("Found y with 0 sample(s) while a minimum of 1 is required.")
    column = read_column(vector, "y")
    if column.kind is ColumnType.TEXT:
        is_invalid = column.get_missing_row_mask()
    else:
        is_invalid = column.expand_to_rows(~np.isfinite(column.values), missing=True)
    if (row := find_first_row(is_invalid)) is not None:
        cause = "NaN or a missing value" if column.get_missing_row_mask()[row] else "infinity"
        raise ValueError(
            f"Input y contains {cause} (first at row {row}). Drop the rows without a usable target."
        )
    return vector, column


def _select_text_dtype(y: Any) -> Any:
    """Return the dtype that scikit-learn gives to the string classes of `y`."""
    if isinstance(y, np.ndarray) and y.dtype.kind in "UT":
        return y.dtype
    return str if isinstance(y, list | tuple) else object
