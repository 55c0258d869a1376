"""The implementation of `bagwood embed`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import scipy.sparse

import bagwood
from bagwood.atomic_write import replace_atomically
from bagwood.cli.common.options import PredictionOptions, ReadOptions, TreeOptions
from bagwood.cli.common.reporter import Reporter
from bagwood.cli.io.output import check_not_input, open_output
from bagwood.cli.modeling.model_io import check_outputs, save_model
from bagwood.cli.modeling.prediction_columns import compute_prediction_columns, prepend_id_columns
from bagwood.cli.modeling.training import configure_and_time_fit
from bagwood.cli.modeling.training_data import read_unlabeled_table


def run_embed(
    file: Path,
    read_options: ReadOptions,
    options: TreeOptions,
    ids: Sequence[str],
    output_path: Path,
    model_path: Path | None,
    reporter: Reporter,
) -> None:
    check_outputs([model_path], [file], output_path)
    check_not_input(output_path, [file])
    is_matrix = output_path.suffix.lower() == ".npz"
    with contextlib.nullcontext() if is_matrix else open_output(output_path, [file]) as write:
        table, features, metadata = read_unlabeled_table(file, read_options, ids, reporter)
        X = features.columns
        with configure_and_time_fit(
            bagwood.RandomTreesEmbedding(), "embedding", options, reporter
        ) as model:
            model.fit(X)
        if write is not None:
            write(
                prepend_id_columns(
                    table.verbatim, compute_prediction_columns(model, X, PredictionOptions())
                )
            )
        else:
            with (
                replace_atomically(output_path) as temporary_path,
                temporary_path.open("wb") as matrix_file,
            ):
                scipy.sparse.save_npz(matrix_file, scipy.sparse.csr_array(model.transform(X)))
    reporter.report_output(table.n_rows, output_path)
    save_model(model, metadata, model_path, reporter)
