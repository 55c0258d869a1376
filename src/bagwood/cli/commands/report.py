"""The implementation of `bagwood report`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_classifier

import bagwood
from bagwood.cli.common.messages import UserError, format_count, quote_text
from bagwood.cli.common.options import ReadOptions, Task
from bagwood.cli.common.reporter import Reporter
from bagwood.cli.io.read_batches import read_batches
from bagwood.cli.io.read_table import read_file
from bagwood.cli.modeling.diagnostics import diagnose_model, make_training_evaluator
from bagwood.cli.modeling.model_io import CommandMetadata, check_outputs, load_model
from bagwood.cli.modeling.outlier_ranking import rank_outliers
from bagwood.cli.modeling.training_data import TrainingData, build_training_data
from bagwood.cli.parsing.parsed_table import ParsedTable, find_column
from bagwood.cli.report import write_model_page, write_outlier_page
from bagwood.estimators.bagging.state import get_column_schema
from bagwood.estimators.oob.data_checksum import TrainingDataMismatchError

_N_TOP = 20


def run_report(
    model_file: Path,
    trusted_types: Sequence[str],
    file: Path,
    read_options: ReadOptions,
    target: str | None,
    output_path: Path,
    reporter: Reporter,
) -> None:
    check_outputs([output_path], [model_file, file])
    model, metadata = load_model(model_file, trusted_types)
    model_name = type(model).__name__
    if isinstance(model, bagwood.IsolationForest):
        table = _read_full_table(file, read_options, model, metadata)
        table.report_summary(reporter)
        write_outlier_page(
            rank_outliers(model, table.columns, table.verbatim, _N_TOP, reporter),
            output_path,
            reporter,
        )
        return
    if (
        not (hasattr(model, "oob_score_") and hasattr(model, "_trial_on"))
        or model._fitted.n_outputs > 1
    ):
        raise UserError(
            "A report needs a forest or a bagged model with one target and oob_score=True, or an "
            f"isolation forest. This {model_name} is none of those."
        )
    if not (target := target or metadata.target):
        raise UserError("The model was saved from Python, so pass --target COLUMN.")
    training_data = _rebuild_training_data(
        file, read_options, model, replace(metadata, target=target), reporter
    )
    reporter.print_status(
        "Model",
        f"{model_name} of {format_count(len(model), 'member')}, from {quote_text(model_file.name)}",
    )
    try:
        evaluator = make_training_evaluator(model, training_data)
    except UserError as error:
        if isinstance(error.__cause__, TrainingDataMismatchError):
            raise UserError(
                f"{quote_text(file.name)} is not the table that the model was fitted on, or was "
                "read with different options. Out-of-bag evaluation requires the training rows."
            ) from error
        raise
    write_model_page(
        diagnose_model(model, training_data, evaluator, reporter), output_path, reporter
    )


def _read_full_table(
    file: Path, read_options: ReadOptions, model: Any, metadata: CommandMetadata
) -> ParsedTable:
    with read_batches(
        file, read_options, get_column_schema(model._fitted), metadata.habits, (), metadata.ids[:1]
    ) as batches:
        tables = list(batches)

    def concatenate_columns(parts: list[Any]) -> dict[str, Any]:
        return {name: np.ma.concatenate([part[name] for part in parts]) for name in parts[0]}

    columns = concatenate_columns([batch.columns for batch in tables])
    ids = concatenate_columns([batch.verbatim for batch in tables])
    notes = [note for table in tables for note in table.notes]
    return replace(tables[0], columns=columns, verbatim=ids, notes=notes)


def _rebuild_training_data(
    file: Path, read_options: ReadOptions, model: Any, metadata: CommandMetadata, reporter: Reporter
) -> TrainingData:
    """Rebuild the training data from `file`, with the read options that `fit` used."""
    table = read_file(file, metadata.merge_read_options(read_options), needed=[metadata.target])
    table.report_summary(reporter)
    requested_names = [
        *getattr(model, "feature_names_in_", table.columns),
        metadata.target,
        metadata.groups,
    ]
    names = [find_column(table.columns, name) for name in requested_names if name]
    table = replace(table, columns={name: table.columns[name] for name in names})
    task: Task = "classification" if is_classifier(model) else "regression"
    training_data = replace(
        build_training_data(table, metadata.target, task, metadata.groups), reason="as fitted"
    )
    training_data.report_summary(reporter)
    return training_data
