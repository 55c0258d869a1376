"""Fit on a set of files. A Dask worker reads each file as one partition."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bagwood.cli.common.csv_limits import increase_csv_field_size_limit
from bagwood.cli.common.messages import (
    NoRowsError,
    UserError,
    format_count,
    quote_text,
    translate_library_errors,
)
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.common.reporter import Reporter, show_spinner
from bagwood.cli.io.read_batches import read_batches
from bagwood.cli.io.read_table import read_file
from bagwood.cli.modeling.training_data import TrainingData
from bagwood.cli.parsing.parsed_table import ParsedTable, find_column
from bagwood.dask.cluster import compute_results, make_delayed_call, make_shared_value
from bagwood.dask.fitting import check_partitionable, fit_partitions
from bagwood.dask.partitions import Partitions, concatenate_rows
from bagwood.data import Schema
from bagwood.data.indexing import take_subset
from bagwood.estimators.oob.evaluator import OOBEvaluator

_SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class _PartitionFileReader:
    """Reads every file with the columns and types of the first file."""

    options: ReadOptions
    schema: Schema
    parse_settings: dict[str, Any]
    target: str

    def read(self, file: Path) -> tuple[dict[str, Any], list[str]]:
        """Return the rows of `file` that have a target, and notes on skipped rows."""
        increase_csv_field_size_limit()
        try:
            with read_batches(file, self.options, self.schema, self.parse_settings) as batches:
                tables = list(batches)
        except NoRowsError:
            return {name: np.ma.masked_all(0) for name in self.schema.column_names or ()}, []
        except UserError as error:
            raise UserError(f"In {str(file)!r}: {error}") from error
        columns = concatenate_rows([table.columns for table in tables])
        notes = [note for table in tables for note in table.notes if note.startswith("Left out")]
        has_target = ~np.ma.getmaskarray(columns[self.target])
        if not has_target.all():
            notes.append(
                f"Left out {format_count(int((~has_target).sum()), 'row')} with no target."
            )
            columns = take_subset(columns, np.flatnonzero(has_target))
        return columns, [f"In {quote_text(file.name)}: {note}" for note in notes]


def _sample_file(
    reader: _PartitionFileReader, file: Path, max_rows: int
) -> tuple[dict[str, Any], list[str], int]:
    """Return up to `max_rows` random rows of `file`, its notes and its row count."""
    columns, notes = reader.read(file)
    n_rows = len(columns[reader.target])
    return (
        take_subset(columns, np.random.default_rng(0).permutation(n_rows)[:max_rows]),
        notes,
        n_rows,
    )


def _load_partition(
    reader: _PartitionFileReader, file: Path, names: list[str], as_text: bool
) -> tuple[Any, Any]:
    columns = reader.read(file)[0]
    y = np.ma.getdata(columns[reader.target])
    return {name: columns[name] for name in names}, y.astype(str).astype(object) if as_text else y


class FileSet:
    def __init__(
        self,
        files: Sequence[Path],
        read_options: ReadOptions,
        target: str,
        client: Any,
        reporter: Reporter,
    ) -> None:
        self._files = files
        self._client = client
        with show_spinner("Reading"), translate_library_errors():
            first_table = _read_first_table(files, read_options, target)
            schema = Schema.learn(first_table.columns)[0]
            for name in (
                name for name, column in first_table.columns.items() if not column.count()
            ):
                del first_table.parse_settings["kinds"][name]  # Infer this type in each file.
            self._reader = make_shared_value(
                _PartitionFileReader(
                    read_options,
                    schema,
                    first_table.parse_settings,
                    find_column(first_table.columns, target),
                )
            )
            max_rows = _SAMPLE_ROWS // len(files) + 1
            tasks = [
                make_delayed_call(_sample_file, self._reader, file, max_rows) for file in files
            ]
            samples, notes, row_counts = zip(*compute_results(client, tasks), strict=True)
        self.n_rows = sum(row_counts)
        self.sample_table = replace(first_table, columns=concatenate_rows(samples))
        column_count = len(first_table.columns)
        shape_text = (
            f"{format_count(self.n_rows, 'row')} and {format_count(column_count, 'column')}"
        )
        reporter.print_status(
            "Read", f"{shape_text} from {format_count(len(files), 'file')}", rows=self.n_rows
        )
        reporter.report_notes(f"In {first_table.source}: {note}" for note in first_table.notes)
        reporter.report_notes(note for file_notes in notes for note in file_notes)
        if self.sample_table.n_rows < self.n_rows:
            reporter.report_notes(
                [f"The next lines describe a sample of {self.sample_table.n_rows:,} rows."]
            )
        if directory := next(
            (part for file in files for part in file.parent.parts if "=" in part), None
        ):
            reporter.report_notes(
                [f"A directory name, such as {quote_text(directory)}, is not read as a column."]
            )

    def fit(self, model: Any, training_data: TrainingData) -> tuple[TrainingData, OOBEvaluator]:
        """Fit `model` on all files, given the `training_data` of `sample_table`.

        Return the training data of the rows evaluated out of bag, and their evaluator.
        """
        check_partitionable(model, True, {"--groups": training_data.groups})
        names = make_shared_value(list(training_data.X))
        as_text = training_data.decoded_y.dtype == object
        partition_tasks = [
            make_delayed_call(_load_partition, self._reader, file, names, as_text)
            for file in self._files
        ]
        oob_sample = fit_partitions(
            model,
            Partitions(partition_tasks, [repr(str(file)) for file in self._files]),
            self._client,
        )
        assert oob_sample is not None
        features = replace(training_data.features, columns=oob_sample.rows.X)
        classes = getattr(model, "classes_", training_data.classes)
        return replace(
            training_data, features=features, y=oob_sample.rows.y, classes=classes
        ), oob_sample.evaluator


def _read_first_table(files: Sequence[Path], read_options: ReadOptions, target: str) -> ParsedTable:
    for file in files[:-1]:
        with contextlib.suppress(NoRowsError):
            return read_file(file, read_options, needed=[target])
    return read_file(files[-1], read_options, needed=[target])
