"""The implementations of `bagwood fit` and `bagwood demo`, and the demo's data set."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer

from bagwood.cli.common.messages import format_count
from bagwood.cli.common.options import ClusterOptions, ModelOptions, ReadOptions
from bagwood.cli.common.reporter import Reporter, show_spinner
from bagwood.cli.io.file_sets import list_table_files
from bagwood.cli.io.read_table import read_file
from bagwood.cli.modeling.diagnostics import diagnose_model, make_training_evaluator
from bagwood.cli.modeling.model_io import CommandMetadata, check_outputs, save_in_background
from bagwood.cli.modeling.training import configure_and_time_fit, make_estimator
from bagwood.cli.modeling.training_data import TrainingData, build_training_data
from bagwood.cli.parsing.parsed_table import ParsedTable
from bagwood.estimators.oob.evaluator import OOBEvaluator
lazy from bagwood.cli.modeling.cluster import open_cluster
lazy from bagwood.cli.modeling.partitioned_fit import FileSet
lazy from bagwood.cli.report import write_model_page
lazy from bagwood.dask import fit as fit_on_cluster


@dataclass(frozen=True)
class FitCommandRequest:
    target: str
    options: ModelOptions
    out: Path | None = None
    report: Path | None = None


def _fit_table(
    table: ParsedTable, request: FitCommandRequest, reporter: Reporter, client: Any = None
) -> tuple[Any, TrainingData]:
    """Fit a model to `table`. Report each step first, so that parse errors show before fitting."""
    options = request.options
    table.report_summary(reporter)
    training_data = build_training_data(table, request.target, options.task, options.groups)
    training_data.report_summary(reporter)
    estimator = make_estimator(options, training_data.task)
    with configure_and_time_fit(estimator, options.model, options, reporter, client) as model:
        if client is None:
            model.fit(training_data.X, training_data.decoded_y, groups=training_data.groups)
        else:
            fit_on_cluster(
                model,
                training_data.X,
                training_data.decoded_y,
                groups=training_data.groups,
                client=client,
            )
    return model, training_data


def _fit_files(
    files: FileSet, request: FitCommandRequest, reporter: Reporter, client: Any
) -> tuple[Any, TrainingData, OOBEvaluator]:
    options = request.options
    training_data = build_training_data(
        files.sample_table, request.target, options.task, options.groups
    )
    training_data.report_summary(reporter)
    estimator = make_estimator(options, training_data.task)
    with configure_and_time_fit(estimator, options.model, options, reporter, client) as model:
        training_data, evaluator = files.fit(model, training_data)
    reporter.json_fields["rows_used"] = files.n_rows
    if len(training_data.y) < files.n_rows:
        reporter.report_notes(
            [f"The error is measured on a sample of {format_count(len(training_data.y), 'row')}."]
        )
    return model, training_data, evaluator


def run_fit(
    file: Path,
    read_options: ReadOptions,
    request: FitCommandRequest,
    cluster: ClusterOptions,
    reporter: Reporter,
) -> None:
    files = list_table_files(file)
    check_outputs([request.out, request.report], files or [file])
    evaluator = None
    is_local = not files and cluster == ClusterOptions()
    with contextlib.nullcontext() if is_local else open_cluster(cluster, reporter) as client:
        if files:
            file_set = FileSet(files, read_options, request.target, client, reporter)
            table = file_set.sample_table
            model, training_data, evaluator = _fit_files(file_set, request, reporter, client)
        else:
            with show_spinner("Reading"):
                table = read_file(file, read_options, needed=[request.target])
            model, training_data = _fit_table(table, request, reporter, client)
    groups = request.options.groups or ""
    metadata = CommandMetadata.from_fit(
        table, read_options, training_data.features.ids, training_data.target, groups
    )
    with save_in_background(model, metadata, request.out, reporter):
        diagnostics = diagnose_model(
            model,
            training_data,
            evaluator or make_training_evaluator(model, training_data),
            reporter,
        )
    if request.report is not None:
        write_model_page(diagnostics, request.report, reporter)


def run_demo(options: ModelOptions, report_path: Path, reporter: Reporter) -> None:
    check_outputs([report_path], [])
    model, training_data = _fit_table(
        load_demo_table(), FitCommandRequest("diagnosis", options), reporter
    )
    write_model_page(
        diagnose_model(
            model, training_data, make_training_evaluator(model, training_data), reporter
        ),
        report_path,
        reporter,
    )
    reporter.print_hint("\nOn a table of your own: bagwood fit FILE --target COLUMN")


def load_demo_table() -> ParsedTable:
    """Load the breast cancer data of Wolberg, Street and Mangasarian, with target `diagnosis`."""
    data = load_breast_cancer()
    columns = dict(zip(data.feature_names.tolist(), data.data.T, strict=True))
    columns["diagnosis"] = data.target_names[data.target].astype(object)
    masked_columns = {name: np.ma.asarray(values) for name, values in columns.items()}
    return ParsedTable("scikit-learn's Wisconsin breast cancer data", masked_columns)
