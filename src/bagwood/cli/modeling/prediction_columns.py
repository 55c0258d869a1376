"""Compute the output columns of a model: predictions, probabilities, intervals and scores."""

import importlib.util
from typing import Any

import numpy as np
from sklearn.base import is_classifier
lazy import pandas as pd

import bagwood
from bagwood.cli.common.messages import UserError, format_label, quote_text
from bagwood.cli.common.options import PredictionOptions
from bagwood.estimators.bagging.input_converters import PassthroughConverter

OutputColumns = dict[str, Any]  # Arrays, which may be masked.


def check_prediction_options(model: Any, options: PredictionOptions) -> None:
    """Raise UserError if `model` can't produce the columns that `options` requests."""
    model_name = type(model).__name__
    if not hasattr(model, "predict") and not hasattr(model, "apply"):
        raise UserError(f"A {model_name} doesn't predict.")
    if options.probabilities and not is_classifier(model):
        raise UserError(f"--probabilities needs a classifier, but this is a {model_name}.")
    if (options.intervals or options.coverage) and not hasattr(model, "oob_score_"):
        raise UserError(f"--intervals needs out-of-bag errors, and this {model_name} has none.")
    if options.quantile and not isinstance(model, bagwood.RandomForestQuantileRegressor):
        raise UserError(f"--quantile needs --model quantile-forest, but this is a {model_name}.")


def _make_output_columns(prefix: str, values: np.ndarray) -> OutputColumns:
    """Return one column named `prefix`, or `prefix_1`, `prefix_2`, ... for 2-D `values`."""
    if values.ndim == 1:
        return {prefix: values}
    return {f"{prefix}_{output_number}": column for output_number, column in enumerate(values.T, 1)}


def _make_class_columns(prefix: str, model: Any, values: Any) -> OutputColumns:
    """Return one column per class. For multiple outputs, `values` is a list of arrays."""
    if not isinstance(values, list):
        return {
            f"{prefix}_{format_label(label)}": column
            for label, column in zip(model.classes_, values.T, strict=True)
        }
    return {
        f"{prefix}_{output_number}_{format_label(label)}": column
        for output_number, (labels, output) in enumerate(
            zip(model.classes_, values, strict=True), 1
        )
        for label, column in zip(labels, output.T, strict=True)
    }


def to_model_input(model: Any, columns: OutputColumns) -> Any:
    """Convert `columns` for members from other libraries, which don't accept a dict."""
    converters = [group.reader for group in getattr(model._fitted, "parts", ())]
    is_fused = isinstance(model, bagwood.FusionClassifier | bagwood.FusionRegressor)
    if not (
        is_fused or any(isinstance(converter, PassthroughConverter) for converter in converters)
    ):
        return columns
    if importlib.util.find_spec("pandas"):
        return pd.DataFrame(columns)
    return np.column_stack(
        [np.ma.filled(column.astype(float), np.nan) for column in columns.values()]
    )


def compute_outlier_columns(model: Any, X: Any) -> OutputColumns:
    scores = model.anomaly_score(X)
    return {"anomaly_score": scores, "is_outlier": -scores < model.offset_}


def compute_prediction_columns(model: Any, X: Any, options: PredictionOptions) -> OutputColumns:
    """Return the output columns of `model` for the rows of `X`, by column name."""
    if isinstance(model, bagwood.IsolationForest):
        return compute_outlier_columns(model, X)
    if isinstance(model, bagwood.RandomTreesEmbedding):
        return _make_output_columns("tree", model.apply(X))
    X = to_model_input(model, X)
    columns = _make_output_columns("prediction", model.predict(X))
    if options.probabilities:
        columns |= _make_class_columns("probability", model, model.predict_proba(X))
    coverage = options.coverage or (0.9 if options.intervals else None)
    if coverage and is_classifier(model):
        columns |= _make_class_columns("possible", model, model.predict_set(X, coverage))
    elif coverage:
        bounds = model.predict_interval(X, coverage)
        columns |= _make_output_columns("lower", bounds[..., 0]) | _make_output_columns(
            "upper", bounds[..., 1]
        )
    if options.quantile:
        quantile_columns = zip(options.quantile, model.predict(X, options.quantile).T, strict=True)
        columns |= {f"quantile_{quantile}": column for quantile, column in quantile_columns}
    return columns


def prepend_id_columns(ids: OutputColumns, predictions: OutputColumns) -> OutputColumns:
    """Return `ids` followed by `predictions`. Raise UserError if a name occurs in both."""
    if clashes := ids.keys() & predictions.keys():
        raise UserError(
            f"Id column {quote_text(min(clashes))} has the name of an output column. Rename it."
        )
    return ids | predictions
