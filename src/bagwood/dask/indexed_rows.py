"""Rows with their indices in the full table, and subsamples and checksums of those rows."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from dask.delayed import Delayed
from distributed import Client
from numpy.typing import NDArray

from bagwood.dask.cluster import compute_results, make_delayed_call, make_shared_value
from bagwood.dask.dataset_summary import DatasetSummary
from bagwood.dask.partitions import Partitions, concatenate_rows
from bagwood.data import Table
from bagwood.data.indexing import EncodedInput, take_subset
from bagwood.engine.sampling.per_row_sampler import compute_subsample_mask
from bagwood.estimators.oob.data_checksum import combine_checksums, compute_chunk_checksum
from bagwood.members.base.member_predict import count_rows
from bagwood.parallel.threads import make_slices

_OOB_SAMPLE_BYTES = 2**26
_MIN_OOB_SAMPLE_ROWS = 5000
_MAX_OOB_SAMPLE_ROWS = 500_000


class IndexedRows(NamedTuple):
    row_ids: NDArray[np.intp]  # Ascending indices in the full table.
    X: Any  # The user's container type, or `Table.values`.
    y: NDArray  # Encoded as in `FitTargets`.

    def take(self, rows: NDArray[np.intp] | slice) -> IndexedRows:
        return IndexedRows(self.row_ids[rows], take_subset(self.X, rows), self.y[rows])

    def take_subsample(self, sample: RowSubsample) -> IndexedRows:
        return self.take(np.flatnonzero(compute_subsample_mask(*sample, self.row_ids)))

    def encode_features(self, summary: DatasetSummary) -> IndexedRows:
        """Return a copy with X encoded in row-major order, for partitioning by row."""
        table = summary.schema.read(self.X, "the model")
        return self._replace(
            X=table.values if table.is_sparse else np.ascontiguousarray(table.values)
        )

    def to_table(self, summary: DatasetSummary) -> Table:
        """Wrap X in a `Table`. X must have been encoded by `encode_features`."""
        return Table(self.X, summary.schema.n_levels, summary.schema.column_names)

    def to_encoded_input(self, summary: DatasetSummary) -> EncodedInput:
        return EncodedInput(
            summary.schema, self.encode_features(summary).to_table(summary), keeps_names=True
        )


class RowSubsample(NamedTuple):
    seed: int
    fraction: float


def plan_oob_subsample(summary: DatasetSummary, seed: int) -> RowSubsample:
    """Return a subsample whose rows and predictions fit in the memory of one process."""
    row_bytes = max(summary.row_bytes, 8 * sum(map(len, summary.classes)))
    sample_size = min(
        max(_OOB_SAMPLE_BYTES // row_bytes, _MIN_OOB_SAMPLE_ROWS), _MAX_OOB_SAMPLE_ROWS
    )
    return RowSubsample(seed, min(sample_size / summary.n_rows, 1.0))


def join_rows(chunks: Sequence[IndexedRows]) -> IndexedRows:
    """Concatenate `chunks` in row id order, regardless of their arrival order."""
    non_empty_chunks = sorted(
        (chunk for chunk in chunks if len(chunk.row_ids)), key=lambda chunk: chunk.row_ids[0]
    )
    return IndexedRows._make(
        map(concatenate_rows, zip(*(non_empty_chunks or chunks[:1]), strict=True))
    )


def _assign_row_ids(pair: tuple[Any, Any], start: int, summary: DatasetSummary) -> IndexedRows:
    X, y = pair
    X, row_ids = X.tocsr() if scipy.sparse.issparse(X) else X, start + np.arange(count_rows(X))
    return IndexedRows(row_ids, X, np.zeros(len(row_ids)) if y is None else summary.read_targets(y))


def _select_sampled_rows(rows: IndexedRows, samples: list[RowSubsample]) -> IndexedRows:
    is_sampled = np.any(
        [compute_subsample_mask(*sample, rows.row_ids) for sample in samples], axis=0
    )
    return rows.take(np.flatnonzero(is_sampled | (rows.row_ids == 0)))


def _compute_checksums(
    rows: IndexedRows, summary: DatasetSummary, encode: Callable[[Table], Any] | None
) -> tuple[int, int, int]:
    """Return the checksum of X, the CRC-32 of y, and the byte count of y."""
    table = rows.encode_features(summary).to_table(summary)
    values = table.values if encode is None else encode(table)
    y = np.ascontiguousarray(rows.y)
    return compute_chunk_checksum(values, int(rows.row_ids[0])), zlib.crc32(y.data), y.nbytes


class IndexedPartitions:
    """The non-empty partitions, each as delayed `IndexedRows`."""

    def __init__(
        self, partitions: Partitions, summary: DatasetSummary, client: Client, max_rows: int
    ) -> None:
        """`max_rows` is the number of rows that fit in one task's memory."""
        self.summary = summary
        self.client = client
        self.shared_summary = make_shared_value(summary)
        self.partitions: list[Delayed] = [
            make_delayed_call(_assign_row_ids, partitions.pairs[index], start, self.shared_summary)
            for index, start in summary.starts.items()
        ]
        row_counts = np.diff([*summary.starts.values(), summary.n_rows]).tolist()
        # Several chunks are queued for the shuffle at once, and it copies each a few times.
        self.chunks = [make_slices(row_count, max_rows // 4 + 1) for row_count in row_counts]

    def gather_subsamples(
        self, samples: list[RowSubsample], encode: Callable[[Table], Any] | None = None
    ) -> tuple[IndexedRows, int]:
        """Return the rows in any of `samples` plus row 0, and the checksum of all encoded data."""
        shared_samples = make_shared_value(samples)
        selection_tasks = [
            make_delayed_call(_select_sampled_rows, partition, shared_samples)
            for partition in self.partitions
        ]
        shared_arguments = self.shared_summary, make_shared_value(encode)
        task_results = compute_results(
            self.client,
            selection_tasks
            + [
                make_delayed_call(_compute_checksums, partition, *shared_arguments)
                for partition in self.partitions
            ],
        )
        checksums = task_results[len(selection_tasks) :]
        crc = 0
        for _, partition_crc, n_bytes in checksums:
            crc = zlib.crc32_combine(crc, partition_crc, n_bytes)
        return join_rows(task_results[: len(selection_tasks)]), combine_checksums(
            checksum[0] for checksum in checksums
        ) ^ crc
