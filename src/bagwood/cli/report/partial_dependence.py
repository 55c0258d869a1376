"""Partial dependence: the mean prediction with one feature set to each value of a grid."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

import bagwood
from bagwood.cli.modeling.prediction_columns import to_model_input
from bagwood.cli.modeling.training_data import TrainingData
from bagwood.cli.parsing.parsed_table import get_column_type
from bagwood.inspection.formatting import truncate_label

_N_ROWS = 200
_N_POINTS = 20
_N_CATEGORIES = 8
_N_CLASSES = 5


class PartialDependence(NamedTuple):
    values: np.ndarray
    is_categorical: bool
    means: dict[str, np.ndarray]  # One curve for regression, or one per frequent class.


def compute_partial_dependence(
    model: Any, training_data: TrainingData, name: str
) -> PartialDependence:
    observed_values = training_data.X[name].compressed()
    is_categorical = get_column_type(training_data.X[name]) == "categories"
    if is_categorical:
        top_categories = [
            category for category, _ in Counter(observed_values.tolist()).most_common(_N_CATEGORIES)
        ]
        values = np.array(sorted(top_categories), observed_values.dtype)
    else:  # Quantiles of the observed values, excluding the tails.
        quantile_indices = np.linspace(0.02, 0.98, _N_POINTS) * (len(observed_values) - 1)
        values = np.unique(np.sort(observed_values)[quantile_indices.round().astype(np.intp)])
        values = (
            values if len(values) > 1 else np.unique([observed_values.min(), observed_values.max()])
        )
    rows = np.random.default_rng(0).permutation(len(training_data.y))[:_N_ROWS]
    X = training_data.features.take_rows(np.tile(rows, len(values))) | {
        name: values.repeat(len(rows))
    }
    X = to_model_input(model, X)
    if not (labels := training_data.labels):
        is_quantile = isinstance(model, bagwood.RandomForestQuantileRegressor)
        predictions = model.predict(X, "mean") if is_quantile else model.predict(X)
        return PartialDependence(
            values, is_categorical, {"": predictions.reshape(-1, len(rows)).mean(axis=1)}
        )
    probabilities = model.predict_proba(X).reshape(len(values), len(rows), -1).mean(axis=1)
    class_indices = (
        [1] if len(labels) == 2 else sorted(np.argsort(-np.bincount(training_data.y))[:_N_CLASSES])
    )
    return PartialDependence(
        values,
        is_categorical,
        {truncate_label(labels[index]): probabilities[:, index] for index in class_indices},
    )
