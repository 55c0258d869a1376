"""Predict on a Dask collection, lazily and partition by partition."""

import copy
from typing import Any

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.base import is_classifier, is_outlier_detector

from bagwood.dask.cluster import check_bagwood_estimator, make_delayed_call, make_shared_value
from bagwood.dask.partitions import merge_column_chunks

_SCORE_METHODS = "decision_function", "score_samples", "anomaly_score"


def _make_empty_prediction(
    model: Any, method: str, options: dict[str, Any]
) -> tuple[Any, list[Any] | None]:
    """Return the result of `method` for zero rows, and its column names or None."""
    n_outputs = model._fitted.n_outputs
    classes = getattr(model, "classes_", None)
    output_shape = (n_outputs,) if n_outputs > 1 else ()
    if method == "predict" and is_classifier(model):
        return model._decode_labels(np.empty((0, *output_shape), np.intp)), None
    if method == "predict":
        quantiles: Any = options.get("quantiles", getattr(model, "default_quantiles", None))
        shape = np.shape(quantiles) or output_shape
        names = list(quantiles) if np.ndim(quantiles) else None
        return np.empty((0, *shape), np.intp if is_outlier_detector(model) else float), names
    if method == "transform" and hasattr(model, "sparse_output"):
        shape = 0, len(model._list_leaves()[0])
        return scipy.sparse.csr_matrix(shape) if model.sparse_output else np.empty(shape), None
    if method in _SCORE_METHODS and (classes is None or len(classes) == 2):
        return np.empty(0), None
    if method == "predict_interval" and not output_shape:
        return np.empty((0, 2)), ["lower", "upper"]
    per_class_methods = "predict_proba", "predict_log_proba", "predict_set", "decision_function"
    if method in per_class_methods and classes is not None and not output_shape:
        return np.empty((0, len(classes)), bool if method == "predict_set" else float), list(
            classes
        )
    raise ValueError(
        f"This {type(model).__name__}'s {method} doesn't give one table of answers that Dask can "
        "hold. Call it in X.map_partitions or X.map_blocks."
    )


def _predict_partition(X: Any, model: Any, method: str, options: dict[str, Any]) -> Any:
    if not X.shape[0]:
        return _make_empty_prediction(model, method, options)[0]
    return getattr(model, method)(X, **options)


def _to_pandas(prediction: np.ndarray, index: Any, method: str, names: Any, dtype: Any) -> Any:
    if prediction.ndim == 1:
        return pd.Series(prediction, index, dtype, name=method)
    return pd.DataFrame(prediction, index, names, dtype)


def _predict_dataframe_partition(
    X: pd.DataFrame, model: Any, method: str, options: Any, names_and_dtype: Any
) -> Any:
    return _to_pandas(
        _predict_partition(X, model, method, options), X.index, method, *names_and_dtype
    )


def predict(model: Any, X: Any, *, method: str = "predict", **options: Any) -> Any:
    """Return the predictions as a lazy Dask collection. The model is sent once to each worker.

    Parameters
    ----------
    model : fitted bagwood estimator
    X : Dask array or dataframe
    method : str, default="predict"
        The model's method to call, such as "predict_proba" or "predict_interval".
    **options
        Keyword arguments of `method`, such as `coverage`.

    Returns
    -------
    Dask array, series or dataframe
        With the partitions of X and, for a dataframe, its index. An embedding is always an array.
    """
    check_bagwood_estimator(model)
    if not isinstance(X, dask.array.Array | dask.dataframe.DataFrame) or X.ndim != 2:
        raise TypeError(
            "X must be a 2D Dask array or a Dask dataframe. For other data, call the model itself."
        )
    model._require_fitted()
    getattr(model, method)
    empty_prediction, names = _make_empty_prediction(model, method, options)
    single_threaded_model = copy.copy(model)  # Dask already runs a task on each core.
    if hasattr(single_threaded_model, "n_jobs"):
        single_threaded_model.n_jobs = 1
    shared_model = make_shared_value(single_threaded_model)
    if isinstance(X, dask.dataframe.DataFrame) and method != "transform":
        is_text = empty_prediction.dtype.kind in "OUT" and all(
            isinstance(label, str) for label in model.classes_
        )
        names_and_dtype = names, "str" if is_text else empty_prediction.dtype
        meta = _to_pandas(empty_prediction, X._meta.index, method, *names_and_dtype)
        return X.map_partitions(
            _predict_dataframe_partition, shared_model, method, options, names_and_dtype, meta=meta
        )
    blocks = (
        np.ravel(merge_column_chunks(X).to_delayed())
        if isinstance(X, dask.array.Array)
        else X.to_delayed()
    )
    lengths = X.chunks[0] if isinstance(X, dask.array.Array) else [np.nan] * len(blocks)
    predictions = [
        dask.array.from_delayed(
            make_delayed_call(_predict_partition, block, shared_model, method, options),
            (length, *empty_prediction.shape[1:]),
            empty_prediction.dtype,
            empty_prediction,
        )
        for block, length in zip(blocks, lengths, strict=True)
    ]
    return dask.array.concatenate(predictions)


def predict_proba(model: Any, X: Any) -> Any:
    """Like `predict`, but return probabilities, with a column for each class."""
    return predict(model, X, method="predict_proba")


def decision_function(model: Any, X: Any) -> Any:
    """Like `predict`, but call the model's `decision_function`."""
    return predict(model, X, method="decision_function")


def score_samples(model: Any, X: Any) -> Any:
    """Like `predict`, but call an isolation forest's `score_samples`."""
    return predict(model, X, method="score_samples")


def transform(model: Any, X: Any) -> Any:
    """Like `predict`, but call an embedding's `transform`."""
    return predict(model, X, method="transform")
