"""Fit an estimator on a cluster."""

from numbers import Integral
from typing import Any

import dask
from distributed import Client
from sklearn.base import clone, is_classifier

import bagwood
from bagwood.dask.bagging import fit_bagging
from bagwood.dask.cluster import (
    DaskExecutor,
    check_bagwood_estimator,
    connect_client,
    get_task_memory_budget,
)
from bagwood.dask.dataset_summary import DatasetSummary, ScanOptions
from bagwood.dask.forests import fit_forest
from bagwood.dask.indexed_rows import IndexedPartitions, RowSubsample
from bagwood.dask.oob import OOBSample
from bagwood.dask.partitions import Partitions, align_partitions
from bagwood.estimators.bagging.base_bagging import BaseBagging
from bagwood.estimators.base.estimator import BaseModel
from bagwood.estimators.forest.supervised_forest import BaseSupervisedForest
from bagwood.parallel.executor import current_executor

_MAX_BUCKET_ROWS = 2**18  # Larger buckets are slower per row, and slower to retry.
# Memory needed to grow trees on a bucket, per input byte and per row.
_MEMORY_PER_INPUT_BYTE = 8
_ROW_OVERHEAD_BYTES = 400
_MIN_SAMPLE_ROWS = 200_000
# These (parameter, value) pairs require the full table in one process.
_UNSUPPORTED_PARAMETERS = {
    ("n_estimators", "auto"),
    ("warm_start", True),
    ("criterion", "absolute_error"),
    *(("sampling", rule) for rule in ("stratified", "balanced", "disjoint")),
}


def fit[Estimator: BaseModel](
    estimator: Estimator,
    X: Any,
    y: Any = None,
    *,
    client: Client | str | None = None,
    bucket_rows: int | None = None,
    **fit_params: Any,
) -> Estimator:
    """Fit `estimator` on a Dask cluster. On failure or interruption, it is left unchanged.

    Parameters
    ----------
    estimator : bagwood estimator
    X : Dask array or dataframe, or anything that the estimator's own `fit` takes
        Data in memory is sent once to each worker, and gives the same model as a local fit.
        A Dask collection is read one partition at a time, in several passes, so it must give
        the same rows each time.
    y : Dask array or series, or array-like, default=None
        Its rows are matched with X's by position.
    client : distributed.Client, str or None, default=None
        The cluster, or its scheduler's address. None uses the current client, or else an
        in-process threaded cluster.
    bucket_rows : int, default=None
        For a Dask collection: the approximate maximum row count of a task. None derives it from
        worker memory, so pass an integer to get the same model on any cluster.
    **fit_params
        Such as `sample_weight` and `groups`, for data in memory.

    Returns
    -------
    estimator
        The same object, fitted. It is used like a locally fitted estimator.
    """
    check_bagwood_estimator(estimator)
    if not (bucket_rows is None or (isinstance(bucket_rows, Integral) and bucket_rows > 0)):
        raise ValueError(f"bucket_rows must be a number of rows, or None. Got {bucket_rows!r}.")
    if dask.is_dask_collection(X):
        check_partitionable(estimator, y is not None, fit_params)
    elif dask.is_dask_collection(y):
        raise TypeError("y is a Dask collection, but X is not. Compute y, or partition X.")
    with connect_client(client) as connected_client:
        if dask.is_dask_collection(X):
            targets = y if _is_supervised(estimator) else None
            fit_partitions(
                estimator,
                align_partitions(X, targets, connected_client),
                connected_client,
                bucket_rows,
            )
        else:
            with current_executor.set(DaskExecutor(connected_client)):
                estimator.fit(X, y, **fit_params)
    return estimator


def _is_supervised(model: Any) -> bool:
    return isinstance(model, BaseSupervisedForest | BaseBagging)


def check_partitionable(model: Any, has_target: bool, fit_params: dict[str, Any]) -> None:
    """Raise an error unless `model` and `fit_params` support fitting on partitions."""
    name = type(model).__name__
    remedy = "Change that, or pass data that is in memory."
    samples_rows = isinstance(model, bagwood.IsolationForest | bagwood.RandomTreesEmbedding)
    if not (samples_rows or _is_supervised(model)) or isinstance(
        model, bagwood.RandomForestQuantileRegressor
    ):
        raise TypeError(
            f"A {name} can't be fitted on partitions. Random forests, extra trees, bagging, the "
            "isolation forest and the embedding can. Pass data that is in memory, such as a sample."
        )
    if _is_supervised(model) and not has_target:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if isinstance(model, BaseBagging):
        model._check_parameters(None)
    else:
        getattr(model, "_check_parameters", model._validate_params)()
    for argument_name in (key for key, value in fit_params.items() if value is not None):
        raise ValueError(f"On partitions, fit takes no {argument_name}. {remedy}")
    for parameter, value in model.get_params(deep=False).items():
        requires_full_table = parameter == "monotonic_cst" and value is not None
        if requires_full_table or (
            isinstance(value, str | bool) and (parameter, value) in _UNSUPPORTED_PARAMETERS
        ):
            raise ValueError(f"On partitions, {parameter} can't be {value!r}. {remedy}")


def fit_partitions(
    model: Any, partitions: Partitions, client: Client, bucket_rows: int | None = None
) -> OOBSample | None:
    """Fit `model`. Return the out-of-bag sample if `oob_score` is set, and None otherwise."""
    base_estimator = model._learner if isinstance(model, BaseBagging) else model
    categorical_features = getattr(base_estimator, "categorical_features", "auto")
    scan_options = ScanOptions(categorical_features, is_classifier(model), model._takes_infinity)
    summary = DatasetSummary.from_partitions(partitions, scan_options, client)
    if summary.n_outputs > 1 and isinstance(model, bagwood.BaggingClassifier):
        raise ValueError("y should be a 1d array. BaggingClassifier takes one output.")
    row_budget = max(
        get_task_memory_budget(client)
        // (_MEMORY_PER_INPUT_BYTE * summary.row_bytes + _ROW_OVERHEAD_BYTES),
        1,
    )
    # A power of two, so that small memory changes do not affect the model.
    max_rows = 1 << row_budget.bit_length() - 1
    data = IndexedPartitions(partitions, summary, client, max_rows)
    if isinstance(model, BaseBagging):
        return fit_bagging(model, data, bucket_rows or max_rows)
    if isinstance(model, BaseSupervisedForest):
        default_bucket_rows = min(max_rows, _MAX_BUCKET_ROWS, summary.n_rows // 2 + 1)
        return fit_forest(model, data, bucket_rows or default_bucket_rows)
    _fit_on_sample(model, data)
    return None


def _fit_on_sample(model: Any, data: IndexedPartitions) -> None:
    """Fit an isolation forest or embedding on a subsample. Neither benefits from more rows."""
    summary = data.summary
    local_model = clone(model)
    rows_per_tree = 0
    if isinstance(model, bagwood.IsolationForest):
        rows_per_tree = model._resolve_sample_size(summary.n_rows)
        local_model.set_params(max_samples=rows_per_tree)
    sample_size = max(_MIN_SAMPLE_ROWS, 4 * rows_per_tree)
    rows = data.gather_subsamples(
        [RowSubsample(model._draw_seed(), min(sample_size / summary.n_rows, 1.0))]
    )[0]
    fitted_attributes = vars(local_model.fit(rows.to_encoded_input(summary)))
    names = ("max_samples_", "offset_", "n_outputs_")
    model._set_fitted_state(
        local_model._fitted,
        **{name: fitted_attributes[name] for name in names if name in fitted_attributes},
    )
