"""Validate feature names, and resolve `categorical_features` to column indices."""

import warnings
from collections import Counter
from typing import Any

import numpy as np

FeatureNames = tuple[str, ...] | None

_MAX_NAMES_SHOWN = 5


def check_unique_names(names: FeatureNames) -> None:
    if names is not None and len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise ValueError(
            f"Expected unique column names, but X has {count} columns named {name!r}. "
            "Rename or drop the duplicates."
        )


def check_feature_names(
    fitted_names: FeatureNames, input_names: FeatureNames, estimator_name: str
) -> None:
    """Warn or raise if `input_names` differs from `fitted_names`.

    The messages match scikit-learn's, so that users' warning filters apply.
    """
    if fitted_names == input_names:
        return
    if fitted_names is None:
        message = f"X has feature names, but {estimator_name} was fitted without feature names"
    elif input_names is None:
        message = (
            f"X does not have valid feature names, but {estimator_name} was fitted with "
            "feature names"
        )
    else:
        check_unique_names(input_names)
        details = _format_name_list("unseen at fit time", set(input_names) - set(fitted_names))
        details += _format_name_list(
            "seen at fit time, yet now missing", set(fitted_names) - set(input_names)
        )
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            + (details or "Feature names must be in the same order as they were in fit.\n")
            + "Select the columns that feature_names_in_ lists, in that order."
        )
    warnings.warn(message, UserWarning, stacklevel=3)


def resolve_column_indices(
    categorical_features: Any, names: FeatureNames, n_columns: int
) -> set[int]:
    """Return the column indices in `categorical_features`: a mask, indices or names."""
    items = np.asarray(categorical_features, dtype=object)
    if items.ndim == 1:
        if all(isinstance(item, str) for item in items):
            return _find_named_columns(items.tolist(), names)
        if all(isinstance(item, bool | np.bool_) for item in items):
            if len(items) != n_columns:
                raise ValueError(
                    "categorical_features set as a boolean mask must have shape (n_features,), "
                    f"got {items.shape} for {n_columns} features."
                )
            return set(np.flatnonzero(items).tolist())
        if all(isinstance(item, int | np.integer) for item in items):
            if items.min() < 0 or items.max() >= n_columns:
                raise ValueError(
                    "categorical_features set as integer indices must be in [0, n_features - 1], "
                    f"got {items.tolist()} for {n_columns} features."
                )
            return set(map(int, items))
    raise ValueError(
        "categorical_features must be an array-like of bool, int or str (a mask, column numbers "
        f"or names), or else 'auto', 'from_dtype' or None. Got {categorical_features!r}."
    )


def _find_named_columns(requested_names: list[str], names: FeatureNames) -> set[int]:
    index_by_name = {name: index for index, name in enumerate(names or ())}
    for name in requested_names:
        if name not in index_by_name:
            cause = "no such column" if names else "no column names, so give column numbers"
            raise ValueError(f"categorical_features names {name!r}, but X has {cause}.")
    return {index_by_name[name] for name in requested_names}


def _format_name_list(title: str, names: set[str]) -> str:
    shown_names = sorted(names)
    if len(shown_names) > _MAX_NAMES_SHOWN:
        shown_names[_MAX_NAMES_SHOWN:] = ["..."]
    return (
        f"Feature names {title}:\n" + "".join(f"- {name}\n" for name in shown_names)
        if shown_names
        else ""
    )
