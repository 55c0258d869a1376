"""The implementation of `bagwood outliers`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import bagwood
from bagwood.cli.common.options import ReadOptions, TreeOptions
from bagwood.cli.common.reporter import Reporter
from bagwood.cli.io.output import open_output
from bagwood.cli.modeling.model_io import check_outputs, save_model
from bagwood.cli.modeling.outlier_ranking import rank_outliers
from bagwood.cli.modeling.prediction_columns import prepend_id_columns
from bagwood.cli.modeling.training import configure_and_time_fit
from bagwood.cli.modeling.training_data import read_unlabeled_table
lazy from bagwood.cli.report import write_outlier_page


class OutlierCommandRequest(NamedTuple):
    ids: Sequence[str]
    n_top: int
    contamination: float | None
    out: Path | None
    save: Path | None
    report: Path | None


def run_outliers(
    file: Path,
    read_options: ReadOptions,
    options: TreeOptions,
    request: OutlierCommandRequest,
    reporter: Reporter,
) -> None:
    output_path = request.out
    check_outputs([request.save, request.report], [file], output_path)
    with (
        contextlib.nullcontext()
        if output_path is None
        else open_output(output_path, [file]) as write
    ):
        table, features, metadata = read_unlabeled_table(file, read_options, request.ids, reporter)
        forest = bagwood.IsolationForest(contamination=request.contamination or "auto")
        with configure_and_time_fit(forest, "isolation-forest", options, reporter) as model:
            model.fit(features.columns)
        outliers = rank_outliers(model, features.columns, table.verbatim, request.n_top, reporter)
        if write is not None:
            write(prepend_id_columns(table.verbatim, outliers.columns))
    if output_path is not None:
        reporter.report_output(table.n_rows, output_path)
    save_model(model, metadata, request.save, reporter)
    if request.report is not None:
        write_outlier_page(outliers, request.report, reporter)
