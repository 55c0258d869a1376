"""Train on a Parquet set that is larger than the workers' memory, and on a tenth of it."""

import resource
import tempfile
import warnings
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd

import bagwood
import bagwood.dask
from harness import report
from harness.timing import time_call
from harness.workers import start_workers

WORKER_MEMORY_BYTES, N_WORKERS = 10**9, 2
FILE_ROWS, N_FILES, N_COLUMNS = 200_000, 180, 28
TREES, LEAF_ROWS = 8, 200


def run(options: Namespace) -> None:
    """Print one table."""
    trees = options.trees or TREES
    report.print_table_header(
        "Beyond memory",
        f"{N_WORKERS} one-thread workers of {WORKER_MEMORY_BYTES / 1e9:g} GB each; "
        f"{N_COLUMNS} float32 columns; "
        f"{trees} trees with min_samples_leaf={LEAF_ROWS}. Peaks are resident memory in MB. The "
        "client's includes the scheduler.",
        [
            "Rows",
            "GB on disk",
            "Seconds",
            "Largest worker's peak",
            "Client's peak",
            "Out of bag",
            "Test",
        ],
    )
    n_files = options.rows // FILE_ROWS if options.rows else N_FILES
    for count in (n_files // 10, n_files):
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1) as executor:
            for file_index in range(count):
                _make_table(file_index).to_parquet(
                    Path(directory, f"part.{file_index}.parquet"), use_dictionary=False
                )
            size = sum(file.stat().st_size for file in Path(directory).iterdir())
            figures = executor.submit(_measure_fit, directory, trees).result()
            report.print_row(f"{count * FILE_ROWS:,}", f"{size / 1e9:.2f}", *figures)


def _make_table(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((FILE_ROWS, N_COLUMNS), np.float32)
    y = X[:, 0] * X[:, 1] + X[:, 2] + np.abs(X[:, 3]) + rng.normal(size=FILE_ROWS) / 2 > 0.8
    return pd.DataFrame(X).add_prefix("x").assign(target=y)


def _get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _measure_fit(directory: str, trees: int) -> tuple[str, ...]:
    model = bagwood.RandomForestClassifier(trees, min_samples_leaf=LEAF_ROWS, oob_score=True)
    warnings.filterwarnings("ignore", "Some inputs do not have OOB")
    with start_workers(N_WORKERS, WORKER_MEMORY_BYTES) as client:
        frame, before = dd.read_parquet(directory), set(client.nthreads())
        seconds = time_call(
            lambda: bagwood.dask.fit(model, frame.drop(columns="target"), frame["target"])
        )[0]
        peaks = client.run(_get_peak_megabytes)
        restarted = "" if set(peaks) == before else " (after a restart)"
    test = _make_table(2**31)
    scores = model.oob_score_, model.score(test.drop(columns="target"), test["target"])
    memory = f"{max(peaks.values()):.0f}{restarted}", f"{_get_peak_megabytes():.0f}"
    return f"{seconds:.0f}", *memory, *(f"{score:.4f}" for score in scores)
