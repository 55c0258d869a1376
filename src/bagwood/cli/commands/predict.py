"""The implementation of `bagwood predict`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bagwood.cli.common.csv_limits import increase_csv_field_size_limit
from bagwood.cli.common.messages import (
    NoRowsError,
    UserError,
    format_count,
    quote_text,
    translate_library_errors,
)
from bagwood.cli.common.options import ClusterOptions, PredictionOptions, ReadOptions
from bagwood.cli.common.reporter import Reporter, show_spinner
from bagwood.cli.io.file_sets import list_table_files
from bagwood.cli.io.output import open_output
from bagwood.cli.io.read_batches import read_batches
from bagwood.cli.modeling.model_io import CommandMetadata, check_outputs, load_model
from bagwood.cli.modeling.prediction_columns import (
    OutputColumns,
    check_prediction_options,
    compute_prediction_columns,
    prepend_id_columns,
)
from bagwood.cli.parsing.parsed_table import normalize_name
lazy from bagwood.cli.modeling.cluster import open_cluster
lazy from bagwood.dask.cluster import iter_results, make_delayed_call, make_shared_value
lazy from bagwood.estimators.bagging.state import get_column_schema

type OutputBatch = tuple[OutputColumns, list[str]]  # Output columns and their notes.


@dataclass(frozen=True)
class PredictCommandRequest:
    read_options: ReadOptions
    ids: Sequence[str]
    options: PredictionOptions


def _predict_batches(
    model: Any, metadata: CommandMetadata, request: PredictCommandRequest, file: Path
) -> Iterator[OutputBatch]:
    read_options = request.read_options
    dropped = set(map(normalize_name, request.read_options.drop))
    default_ids = (
        []
        if request.ids
        else [name for name in ("id", *metadata.ids) if normalize_name(name) not in dropped]
    )
    with read_batches(
        file,
        read_options,
        get_column_schema(model._fitted),
        metadata.habits,
        request.ids,
        default_ids,
    ) as tables:
        for table in tables:
            with translate_library_errors():
                predictions = compute_prediction_columns(model, table.columns, request.options)
            yield prepend_id_columns(table.verbatim, predictions), table.notes


def _predict_file(
    model: Any, metadata: CommandMetadata, request: PredictCommandRequest, file: Path
) -> list[OutputBatch]:
    """Predict one `file` of a file set, and prefix its notes and errors with its name."""
    increase_csv_field_size_limit()
    try:
        batches = list(_predict_batches(model, metadata, request, file))
    except NoRowsError:
        return []
    except UserError as error:
        raise UserError(f"In {str(file)!r}: {error}") from error
    return [
        (columns, [f"In {quote_text(file.name)}: {note}" for note in notes])
        for columns, notes in batches
    ]


def _predict_on_cluster(
    shared_arguments: tuple[Any, CommandMetadata, PredictCommandRequest],
    files: list[Path],
    cluster: ClusterOptions,
    reporter: Reporter,
) -> Iterator[OutputBatch]:
    with open_cluster(cluster, reporter) as client:
        shared_values = list(map(make_shared_value, shared_arguments))
        names = None
        tasks = [make_delayed_call(_predict_file, *shared_values, file) for file in files]
        for file, batches in zip(files, iter_results(client, tasks), strict=True):
            for columns, notes in batches:
                if list(columns) != (names := names or list(columns)):
                    raise UserError(
                        f"{quote_text(file.name)} has different id columns from the first file. "
                        "Pass --id."
                    )
                yield columns, notes
        if names is None:
            raise UserError("The files have column names but no rows.")


def run_predict(
    model_file: Path,
    trusted_types: Sequence[str],
    file: Path,
    request: PredictCommandRequest,
    cluster: ClusterOptions,
    output_path: Path,
    reporter: Reporter,
) -> None:
    files = list_table_files(file)
    inputs = [model_file, *(files or [file])]
    check_outputs([], inputs, output_path)
    model, metadata = load_model(model_file, trusted_types)
    check_prediction_options(model, request.options)
    batches: Any = _predict_batches(model, metadata, request, file)
    if files or (cluster != ClusterOptions() and file.is_file()):
        batches = _predict_on_cluster(
            (model, metadata, request), files or [file.absolute()], cluster, reporter
        )
    n_rows = 0
    with open_output(output_path, inputs) as write, contextlib.closing(batches):
        while True:
            with show_spinner(f"Predicting, {format_count(n_rows, 'row')} done"):
                if (batch := next(batches, None)) is None:
                    break
            columns, notes = batch
            reporter.report_notes(notes)
            write(columns)
            n_rows += len(next(iter(columns.values())))
    reporter.report_output(n_rows, output_path)
