"""Benchmark each estimator and inspection function on each input type, at two sizes."""

import warnings
from argparse import Namespace
from typing import Any

import joblib
import numpy as np
import polars as pl
import scipy.sparse

from harness import report
from harness.calls import CALLS, N_MEMBERS, Call
from harness.cells import CELLS
from harness.timing import measure_best_time

INPUTS = {"float32": "ordinary"} | {name: name for name in ("float64", "uint8", "pandas", "polars")}
INPUTS |= {"sparse": "sparse"}
SIZES = (300, 10_000)
SPARSE_COLUMNS = 200
WARM_ROWS = 100
BUDGET_SECONDS = 0.05


def run(options: Namespace) -> None:
    """Print a table for each size."""
    by_name = {call.title.split()[0]: call for call in CALLS}
    if unknown := [name for name in options.calls or () if name not in by_name]:
        raise SystemExit(f"No call {', '.join(unknown)}. Choose from {', '.join(by_name)}.")
    calls = [by_name[name] for name in options.calls or by_name]
    for rows in [options.rows] if options.rows else SIZES:
        report.print_table_header(
            f"Every call, on {rows:,} rows",
            f"Times faster than the peer, on the sweep's inputs: 20 columns, or {SPARSE_COLUMNS} "
            f"if sparse. Most ensembles have {N_MEMBERS} members. Estimators fit and then answer; "
            "the functions on fitted models use one thread.",
            ["Call", "float32, ms", *INPUTS],
        )
        tables = {
            is_classification: [_make_table(name, rows, is_classification) for name in INPUTS]
            for is_classification in (True, False)
        }
        for call in calls:
            with joblib.parallel_config(n_jobs=options.threads):  # bagwood heeds OMP_NUM_THREADS.
                times = [_time_against_peer(call, *table) for table in tables[call.classifies]]
            speedups = (
                report.format_ratio(peer / bagwood_seconds) for bagwood_seconds, peer in times
            )
            report.print_row(call.title, f"{times[0][0] * 1e3:,.1f}", *speedups)


def _make_table(name: str, rows: int, classifies: bool) -> tuple[Any, np.ndarray]:
    cell = CELLS[INPUTS[name]]
    columns = min(cell.columns, SPARSE_COLUMNS)
    data = cell._replace(rows=rows, columns=columns, classes=2 * classifies).tables(None)[0]
    return pl.from_pandas(data.X) if data.as_polars else data.X, data.y


def _time_against_peer(call: Call, X: Any, y: np.ndarray) -> tuple[float, float]:
    if scipy.sparse.issparse(X) and not call.takes_sparse:
        return np.nan, np.nan
    with warnings.catch_warnings(action="ignore"):
        bagwood_job, peer = call.ours(X, y), call.peer(X, y)
        bagwood_job()  # It may compile, and the peer may start its workers.
        measure_best_time(call.peer(X[:WARM_ROWS], y[:WARM_ROWS]), budget=BUDGET_SECONDS)
        return measure_best_time(bagwood_job, budget=BUDGET_SECONDS), measure_best_time(
            peer, budget=BUDGET_SECONDS
        )
