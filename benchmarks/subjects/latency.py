"""Measure the prediction latency of single rows and small batches."""

import statistics
from argparse import Namespace
from dataclasses import replace

import numpy as np

from harness import report
from harness.contest import Task, measure_each_library
from harness.data import BenchmarkData, load_dataset
from harness.entrants import FittedModel, fit_model
from harness.libraries import Forest
from harness.timing import time_call

SIZES = [1, 10, 100, 1000]
CASES = [
    ("magic", "array"),
    ("magic", "pandas"),
    ("magic", "polars"),
    ("german_credit", "pandas"),
    ("german_credit", "polars"),
    ("letters", "array"),
    ("abalone", "array"),
]
BUDGET_SECONDS = 0.1
MIN_CALLS, MAX_CALLS = 5, 200


def run(options: Namespace) -> None:
    """Print each library's microseconds for each case and size, then the verdicts."""
    trees, libraries = options.trees or 100, options.libraries
    report.print_table_header(
        f"Microseconds for one `predict`, random forest of {trees} trees",
        "The median over calls with different rows. Each peer gets one thread or all, whichever is "
        "quicker. german_credit has 13 columns of strings. Peers that can't take those are timed "
        "with their encoding, and those on the older Python get pandas for polars.",
        ["Data", "Input", "Rows", *libraries, "Times faster than the fastest"],
        labels=2,
    )
    bagwood_seconds, speedups = {}, {}
    forms = ["array", "pandas", "polars"]
    for name, form in [(name, form) for name in options.sets or [] for form in forms] or CASES:
        task = Task(Forest("random", trees, options.threads), *_load_tables(options, name, form))
        latencies = dict(measure_each_library(libraries, task, _fit_library, _measure_latencies))
        for size in SIZES:
            seconds = {library: entry[size] for library, entry in latencies.items()}
            cells = [
                f"{seconds[entry] * 1e6:,.0f}" if entry in latencies else "-" for entry in libraries
            ]
            case = name, form, size
            bagwood_seconds[case] = seconds.pop("bagwood", np.nan)
            speedups[case] = min(seconds.values(), default=np.nan) / bagwood_seconds[case]
            report.print_row(name, form, f"{size:,}", *cells, report.format_ratio(speedups[case]))
    _report_verdicts(bagwood_seconds, speedups)


def _report_verdicts(bagwood_seconds: dict[tuple, float], speedups: dict[tuple, float]) -> None:
    arrays = [
        speedup for (_, form, size), speedup in speedups.items() if size == 1 and form == "array"
    ]
    batches = [speedup for (_, _, size), speedup in speedups.items() if size > 1]
    frames = max(
        time for (_, form, size), time in bagwood_seconds.items() if size == 1 and form != "array"
    )
    report.print_targets(
        "Targets",
        [
            ("One row from an array: fastest peer, worst case", min(arrays), 3),
            ("Batches: fastest peer, geometric mean", report.geometric_mean(batches), 3),
            ("Batches: fastest peer, worst case", min(batches), 1),
        ],
    )
    verdict = report.format_verdict(frames, high=150e-6)
    report.print_row(
        "One row from a frame, worst case", f"{frames * 1e6:.0f} µs", "at most 150", verdict
    )


def _load_tables(options: Namespace, name: str, form: str) -> tuple[BenchmarkData, BenchmarkData]:
    data = load_dataset(options.data, name)
    data = data.numeric() if form == "array" else replace(data, as_polars=form == "polars")
    return data.split(seed=0)


def _fit_library(library: str, task: Task) -> tuple[FittedModel, dict[str, float]]:
    min_threads = task.forest.threads if library == "bagwood" else 1  # bagwood picks its count.
    return fit_model(library, task.forest, task.train), {"fewest_threads": min_threads}


def _measure_latencies(
    fitted_model: FittedModel, task: Task, fewest_threads: int = 1
) -> dict[int, float]:
    best = dict.fromkeys(SIZES, np.inf)
    for threads in {fewest_threads, task.forest.threads}:
        fitted_model.model.n_jobs = threads
        best = {
            size: min(best[size], _measure_median_latency(fitted_model, task.test, size))
            for size in SIZES
        }
    return best


def _measure_median_latency(fitted_model: FittedModel, test: BenchmarkData, size: int) -> float:
    """Return the median latency. Rows vary, since repeats warm the cache and branch predictor."""
    rng, runs = np.random.default_rng(0), []
    batches = [test.take(rng.integers(len(test), size=size)).X for _ in range(MAX_CALLS)]
    fitted_model.predict(batches.pop())
    for X in batches:
        runs.append(time_call(lambda X=X: fitted_model.predict(X))[0])
        if len(runs) >= MIN_CALLS and sum(runs) > BUDGET_SECONDS:
            break
    return statistics.median(runs)
