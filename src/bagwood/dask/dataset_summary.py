"""One pass over the partitions to find their common schema, categories and classes."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from distributed import Client
from numpy.typing import NDArray

from bagwood.dask.cluster import iter_completed, make_delayed_call
from bagwood.dask.partitions import Partitions
from bagwood.data import (
    Schema,
    find_class_indices,
    read_classes,
    read_regression_targets,
    split_outputs,
)
from bagwood.data.column import ColumnType
from bagwood.data.encoders import CategoryEncoder, OffsetEncoder
from bagwood.data.schema_union import merge_classes, merge_schemas
from bagwood.engine.grower.forest import MAX_CLASSES
from bagwood.estimators.base.classifier import make_class_attributes
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.members.base.member_predict import count_rows

MAX_ROWS = 2**31 - 1


class ScanOptions(NamedTuple):
    categorical_features: Any
    is_classifier: bool
    allows_infinity: bool


class _PartitionSummary(NamedTuple):
    """Statistics of one non-empty partition."""

    n_rows: int
    n_bytes: int  # Size of the encoded table.
    schema: Schema
    classes: list[NDArray]  # For each output.
    class_counts: list[NDArray]  # Row count of each class, for each output.
    n_outputs: int
    min_target: float  # Minimum regression target over all outputs.
    max_targets: NDArray  # Maximum regression target of each output.


def _summarize_partition(pair: tuple[Any, Any], options: ScanOptions) -> _PartitionSummary | None:
    X, y = pair
    if y is not None and len(y) != count_rows(X):
        raise ValueError(
            f"X has {count_rows(X):,} rows there, but y has {len(y):,}. Take both from one "
            "dataframe, or pass y.to_dask_array(lengths=True)."
        )
    if not count_rows(X):
        return None
    with warnings.catch_warnings(action="ignore"):  # Warnings would describe only this partition.
        schema, table = Schema.learn(X, options.categorical_features)
        outputs = [] if y is None else split_outputs(y)
        encoded_outputs = list(map(read_classes, outputs)) if options.is_classifier else []
    if not options.allows_infinity:
        table.check_finite(slice(None))
    regression_targets = [] if encoded_outputs else list(map(read_regression_targets, outputs))
    extremes = (
        min(map(np.min, regression_targets), default=0.0),
        np.array(list(map(np.max, regression_targets))),
    )
    n_bytes = 12 * table.values.nnz if scipy.sparse.issparse(X) else table.values.nbytes
    classes = [output_classes for output_classes, _ in encoded_outputs]
    counts = [np.bincount(labels) for _, labels in encoded_outputs]
    return _PartitionSummary(
        table.n_rows, n_bytes, schema, classes, counts, len(outputs), *extremes
    )


def _check_consistent_schemas(summaries_by_name: dict[str, _PartitionSummary]) -> None:
    first_name, first = next(iter(summaries_by_name.items()))
    column_types: dict[int, tuple[ColumnType, str]] = {}
    for name, summary in summaries_by_name.items():
        if (summary.schema.column_names, summary.schema.n_features) != (
            first.schema.column_names,
            first.schema.n_features,
        ):
            raise ValueError(f"{name} has other columns than {first_name.lower()}.")
        for index, column_type in enumerate(summary.schema.kinds):
            if (
                column_type is not ColumnType.BLANK
                and column_types.setdefault(index, (column_type, name))[0] is not column_type
            ):
                raise ValueError(
                    f"{summary.schema.describe_column(index)} holds {column_types[index][0]} in "
                    f"{column_types[index][1]}, "
                    f"but {column_type} in {name}. Give it one type in all of them."
                )


def _unify_origins(schemas: list[Schema]) -> list[Schema]:
    """Return `schemas` with one `OffsetEncoder` origin per column: the median of its origins."""
    origins: dict[int, list[float]] = {}
    for schema in schemas:
        for index, encoder in schema.encoders.items():
            if isinstance(encoder, OffsetEncoder):
                origins.setdefault(index, []).append(encoder.origin)
    shifts = {
        index: OffsetEncoder(sorted(entry)[len(entry) // 2]) for index, entry in origins.items()
    }
    return [
        replace(
            entry,
            encoders=shifts
            | {
                column: column_encoder
                for column, column_encoder in entry.encoders.items()
                if isinstance(column_encoder, CategoryEncoder)
            },
        )
        for entry in schemas
    ]


@dataclass(frozen=True)
class DatasetSummary:
    schema: Schema
    starts: dict[int, int]  # Maps each non-empty partition's index to its first row id.
    n_rows: int
    row_bytes: int
    classes: list[NDArray]  # For each output. Empty for regression.
    class_counts: list[NDArray]
    n_outputs: int
    min_target: float
    max_targets: NDArray

    @classmethod
    def from_partitions(
        cls, partitions: Partitions, options: ScanOptions, client: Client
    ) -> DatasetSummary:
        summaries: dict[int, _PartitionSummary] = {}
        tasks = [
            make_delayed_call(_summarize_partition, pair, options) for pair in partitions.pairs
        ]
        for index, future in iter_completed(client, tasks):
            if (error := future.exception()) is not None:
                error_class = OSError if isinstance(error, OSError) else ValueError
                raise error_class(f"{partitions.names[index]} can't be used: {error}") from error
            if (partition_summary := future.result()) is not None:
                summaries[index] = partition_summary
        if not summaries:
            raise ValueError("Found X with 0 sample(s) while a minimum of 1 is required.")
        summaries = dict(sorted(summaries.items()))
        _check_consistent_schemas(
            {partitions.names[index]: summary for index, summary in summaries.items()}
        )
        return cls._merge_summaries(summaries)

    @classmethod
    def _merge_summaries(cls, summaries: dict[int, _PartitionSummary]) -> DatasetSummary:
        partition_summaries = list(summaries.values())
        *starts, n_rows = np.cumsum([0, *(entry.n_rows for entry in partition_summaries)]).tolist()
        if n_rows > MAX_ROWS:
            raise ValueError(f"X has {n_rows:,} rows, and the limit is {MAX_ROWS:,}.")
        classes = list(
            map(merge_classes, zip(*(entry.classes for entry in partition_summaries), strict=True))
        )
        if sum(map(len, classes)) > MAX_CLASSES:
            raise ValueError(f"y has more than {MAX_CLASSES:,} classes. Use a regressor.")
        counts = [np.zeros(len(entry)) for entry in classes]
        for partition_summary in partition_summaries:
            for output, entry in enumerate(partition_summary.classes):
                counts[output][find_class_indices(entry, classes[output])] += (
                    partition_summary.class_counts[output]
                )
        return cls(
            merge_schemas(_unify_origins([entry.schema for entry in partition_summaries])),
            dict(zip(summaries, starts, strict=True)),
            n_rows,
            sum(entry.n_bytes for entry in partition_summaries) // n_rows + 1,
            classes,
            counts,
            partition_summaries[0].n_outputs,
            min(entry.min_target for entry in partition_summaries),
            np.max([entry.max_targets for entry in partition_summaries], axis=0),
        )

    def read_targets(self, y: Any) -> NDArray:
        """Return `y` encoded as in `FitTargets`."""
        outputs = split_outputs(y, warn_of_column=False)
        encoded_outputs: Iterator[NDArray] = map(read_regression_targets, outputs)
        if self.classes:
            encoded_outputs = map(find_class_indices, outputs, self.classes, strict=True)
        return np.column_stack(list(encoded_outputs)) if len(outputs) > 1 else next(encoded_outputs)

    def make_fit_targets(self, values: NDArray) -> FitTargets:
        n_value_columns = list(map(len, self.classes)) or [1] * self.n_outputs
        starts = (0, *np.cumsum(n_value_columns).tolist()) if self.n_outputs > 1 else ()
        attributes = make_class_attributes(self.classes) if self.classes else {}
        return FitTargets(
            values, None, sum(map(len, self.classes)), starts, fitted_attributes=attributes
        )
