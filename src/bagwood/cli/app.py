"""Command definitions. Implementations are imported lazily, so that `--help` is fast."""

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter
from cyclopts.validators import Number

from bagwood.cli.common.csv_limits import increase_csv_field_size_limit
from bagwood.cli.common.messages import UserError, escape_control_characters
from bagwood.cli.common.options import (
    ClusterOptions,
    Count,
    Flag,
    ModelOptions,
    PredictionOptions,
    ReadOptions,
    Repeatable,
    TreeOptions,
)
from bagwood.compile_status import JitDisabledError
lazy from bagwood.cli.commands.compile import run_compile
lazy from bagwood.cli.commands.embed import run_embed
lazy from bagwood.cli.commands.export import run_export
lazy from bagwood.cli.commands.fit import FitCommandRequest, run_demo, run_fit
lazy from bagwood.cli.commands.outliers import OutlierCommandRequest, run_outliers
lazy from bagwood.cli.commands.predict import PredictCommandRequest, run_predict
lazy from bagwood.cli.commands.report import run_report
lazy from bagwood.cli.common.reporter import open_reporter

app = App(
    name="bagwood",
    help="Fast forests and bagging for real tables.",
    help_format="plaintext",  # Importing Markdown support would dominate startup time.
    result_action="return_none",
)
File = Annotated[Path, Parameter(allow_leading_hyphen=True)]  # "-" is a standard stream.
Json = Annotated[Flag, Parameter(help="Print one JSON object, for scripts.")]
Ids = Annotated[Repeatable, Parameter(help="A column to copy to the output. May be repeated.")]
Trust = Annotated[
    Repeatable,
    Parameter(help="A type in the model file that you trust, if it asks for one. May be repeated."),
]
_DEFAULT_MODEL_OPTIONS = ModelOptions()
_DEFAULT_TREE_OPTIONS = TreeOptions()
_DEFAULT_PREDICTION_OPTIONS = PredictionOptions()
_DEFAULT_READ_OPTIONS = ReadOptions()
_DEFAULT_CLUSTER_OPTIONS = ClusterOptions()


@app.command(sort_key=0)
def demo(
    *,
    out: Path = Path("bagwood-demo.html"),
    json: Json = False,
    options: ModelOptions = _DEFAULT_MODEL_OPTIONS,
) -> None:
    """Run fit on the breast cancer data that comes with scikit-learn, and write its report.

    Parameters
    ----------
    out
        The path of the HTML report.
    """
    with open_reporter(json) as reporter:
        run_demo(options, out, reporter)


@app.command(sort_key=1)
def fit(
    file: File,
    /,
    *,
    target: str,
    out: Path | None = None,
    report: Path | None = None,
    json: Json = False,
    options: ModelOptions = _DEFAULT_MODEL_OPTIONS,
    read_options: ReadOptions = _DEFAULT_READ_OPTIONS,
    cluster: ClusterOptions = _DEFAULT_CLUSTER_OPTIONS,
) -> None:
    """Fit a model to a table; print its out-of-bag error and importances.

    Parameters
    ----------
    file
        A CSV, TSV, Parquet or JSON Lines file, a workbook, - for standard input, or a directory or
        quoted glob of files.
    target
        The column to predict.
    out
        Where to save the model.
    report
        Where to write an HTML report.
    """
    with open_reporter(json) as reporter:
        run_fit(
            file,
            read_options,
            FitCommandRequest(target, options, out, report),
            cluster,
            reporter,
        )


@app.command(sort_key=2)
def predict(
    model: Path,
    file: File,
    /,
    *,
    out: File = Path("-"),
    id: Ids = (),
    trust: Trust = (),
    json: Json = False,
    prediction_options: PredictionOptions = _DEFAULT_PREDICTION_OPTIONS,
    read_options: ReadOptions = _DEFAULT_READ_OPTIONS,
    cluster: ClusterOptions = _DEFAULT_CLUSTER_OPTIONS,
) -> None:
    """Predict each row of a table, in order. The table may be larger than memory.

    Parameters
    ----------
    model
        A saved model.
    file
        A table with the model's columns in any order, or a directory or quoted glob of files.
    out
        A .csv, .tsv, .parquet or .jsonl file, or - for CSV on standard output.
    """
    with open_reporter(json, table=out) as reporter:
        request = PredictCommandRequest(read_options, id, prediction_options)
        run_predict(model, trust, file, request, cluster, out, reporter)


@app.command(name="outliers", sort_key=3)
def find_outliers(
    file: File,
    /,
    *,
    out: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    id: Ids = (),
    top: Count = 10,
    contamination: Annotated[float | None, Parameter(validator=Number(gt=0, lte=0.5))] = None,
    save: Path | None = None,
    report: Path | None = None,
    json: Json = False,
    options: TreeOptions = _DEFAULT_TREE_OPTIONS,
    read_options: ReadOptions = _DEFAULT_READ_OPTIONS,
) -> None:
    """Find a table's outliers with an isolation forest, and explain each one.

    Parameters
    ----------
    file
        A table.
    out
        Where to write every row's score.
    top
        The number of top outliers to print.
    contamination
        The fraction of rows to flag as outliers. Default: rows that score above 0.5.
    save
        Where to save the model, for predict.
    report
        Where to write an HTML report.
    """
    with open_reporter(json, table=out) as reporter:
        request = OutlierCommandRequest(id, top, contamination, out, save, report)
        run_outliers(file, read_options, options, request, reporter)


@app.command(sort_key=4)
def embed(
    file: File,
    /,
    *,
    out: File = Path("-"),
    id: Ids = (),
    save: Path | None = None,
    json: Json = False,
    options: TreeOptions = _DEFAULT_TREE_OPTIONS,
    read_options: ReadOptions = _DEFAULT_READ_OPTIONS,
) -> None:
    """Embed each row as its leaf indices in an ensemble of random trees.

    Parameters
    ----------
    file
        A table.
    out
        A table with a column for each tree, or a SciPy .npz matrix with one for each leaf.
    save
        Where to save the model, for predict.
    """
    with open_reporter(json, table=out) as reporter:
        run_embed(file, read_options, options, id, out, save, reporter)


@app.command(sort_key=5)
def report(
    source: File,
    file: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    out: Path = Path("report.html"),
    target: str | None = None,
    trust: Trust = (),
    json: Json = False,
    read_options: ReadOptions = _DEFAULT_READ_OPTIONS,
) -> None:
    """Write an HTML report on a saved model, or on a forest fitted to a table.

    Parameters
    ----------
    source
        A saved model, or else a table.
    file
        After a model: its training table or, for an isolation forest, any table to score.
    out
        The path of the HTML report.
    target
        The column to predict, unless a model from fit names it.
    """
    with open_reporter(json) as reporter:
        if file is not None:
            run_report(source, trust, file, read_options, target, out, reporter)
        elif target is not None:
            run_fit(
                source,
                read_options,
                FitCommandRequest(target, _DEFAULT_MODEL_OPTIONS, None, out),
                _DEFAULT_CLUSTER_OPTIONS,
                reporter,
            )
        else:
            raise UserError("Give a model and its table, or a table and --target COLUMN.")


@app.command(sort_key=6)
def export(
    model: Path,
    /,
    *,
    out: Path,
    to: Annotated[
        Literal["onnx", "treelite", "sklearn"] | None, Parameter(alias="--format")
    ] = None,
    trust: Trust = (),
    json: Json = False,
) -> None:
    """Convert a saved model for ONNX Runtime, Treelite or scikit-learn.

    Parameters
    ----------
    model
        A saved model.
    out
        The path of the exported model.
    to
        The export format. Default: inferred from a suffix of .onnx, .tl or .pkl.
    """
    with open_reporter(json) as reporter:
        run_export(model, trust, to, out, reporter)


@app.command(name="compile", sort_key=7)
def compile_kernels(
    *, portable: Flag = False, common: Flag = False, jobs: Count | None = None, json: Json = False
) -> None:
    """Compile the kernels ahead of time, so that no fit or prediction has to.

    Parameters
    ----------
    portable
        Compile as the wheel is compiled (x86-64-v3 on x86), for a container image.
    common
        Skip the kernels for sparse input and for absolute error.
    jobs
        The number of compiler processes. Default: one per core.
    """
    with open_reporter(json) as reporter:
        run_compile(portable, common, jobs, reporter)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. docs/command.md lists its exit codes."""
    increase_csv_field_size_limit()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The encoding may not be Unicode.
    try:
        # Library warnings name Python parameters. The command prints its own equivalents.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            app(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` exited. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, JitDisabledError, OSError, MemoryError) as error:
        print(f"Error: {escape_control_characters(_format_error(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def run() -> None:
    """Run the command as the entry point of a process."""
    # Imported libraries create many long-lived objects, which make garbage collection slow.
    gc.set_threshold(500_000)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Cleans up temporary files.
    try:
        main()
    finally:
        gc.freeze()


def _format_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"There is not enough memory. {str(error) or 'Use fewer rows, columns or trees.'}"
    if isinstance(error, OSError) and error.filename:
        return f"Can't use {str(error.filename)!r}: {error.strerror}."
    return str(error)
