"""Compare one-thread Dask workers with as many local threads, and with scikit-learn on Dask."""

import functools
import warnings
from argparse import Namespace

import dask.array as da
import joblib
import sklearn.ensemble

import bagwood
import bagwood.dask
from harness import report
from harness.synthetic import make_events
from harness.timing import time_call
from harness.workers import start_workers

N_PARTITIONS = 8


def run(options: Namespace) -> None:
    """Print one table."""
    train, threads = make_events(options.rows or 1_000_000, seed=0), options.threads
    test = make_events(100_000, seed=1)
    report.print_table_header(
        f"A random forest on {train.shape}, with {threads} workers",
        "scikit-learn runs on joblib's Dask backend, and is timed on two trees for each worker. "
        "Targets: at most 1.5x and 2.5x the local time, and 8x faster than scikit-learn.",
        ["Data", "Trees", "Seconds", "Of the local time", "Than scikit-learn", "Accuracy"],
    )
    warnings.filterwarnings("ignore", "Sending large graph")
    with start_workers(threads) as client:
        partitioned = client.persist(
            [
                da.from_array(array, (len(train) // N_PARTITIONS, -1)[: array.ndim])
                for array in (train.X, train.y)
            ]
        )
        fit_functions = {
            "local": lambda model, rows: model.fit(train.X[rows], train.y[rows]),
            "in memory": lambda model, rows: bagwood.dask.fit(model, train.X[rows], train.y[rows]),
            "partitioned": lambda model, rows: bagwood.dask.fit(
                model, *(array[rows] for array in partitioned)
            ),
        }
        for fit in fit_functions.values():  # To compile, and to import.
            fit(bagwood.RandomForestClassifier(4), slice(2000))
        peer = sklearn.ensemble.RandomForestClassifier(2 * threads, n_jobs=-1)
        with joblib.parallel_config("dask"):
            peer_seconds = time_call(lambda: peer.fit(train.X, train.y))[0] / len(peer)
        for trees in [options.trees] if options.trees else [20, 100]:
            local = None
            for name, fit in fit_functions.items():
                model = bagwood.RandomForestClassifier(trees, n_jobs=threads, random_state=0)
                seconds = time_call(functools.partial(fit, model, slice(None)))[0]
                ratios = seconds / (local := local or seconds), peer_seconds * trees / seconds
                score = f"{model.score(test.X, test.y):.4f}"
                report.print_row(
                    name, trees, f"{seconds:.1f}", *map(report.format_ratio, ratios), score
                )
