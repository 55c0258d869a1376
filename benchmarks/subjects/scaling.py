"""Measure how bagwood's fit grows with threads, rows and depth."""

import math
import os
import time
from argparse import Namespace
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import numpy as np
import scipy.sparse

from harness import processes, report
from harness.contest import Task, compare_libraries
from harness.data import BenchmarkData
from harness.libraries import TITLES, Forest
from harness.synthetic import make_clusters, make_events
from harness.timing import measure_best_time, time_call

DEEP_ROWS = 20_000


def run(options: Namespace) -> None:
    """Print four tables."""
    rows = options.rows or 1_000_000
    large = make_events(rows, seed=0)
    _report_thread_scaling(
        options, {"Classes": large, "Regression": make_clusters(max(rows // 5, 1), 10, 0, seed=0)}
    )
    _report_serial_fraction(options, large)
    _report_row_scaling(options, large)
    _report_deep_trees(options)


def _warm_up(forest: Forest, data: BenchmarkData) -> None:
    replace(forest, trees=forest.threads).fit("bagwood", data)


def _report_thread_scaling(options: Namespace, tasks: dict[str, BenchmarkData]) -> None:
    counts = sorted({2**power for power in range(options.threads.bit_length())} | {options.threads})
    trees = options.trees or max(16, 4 * options.threads)
    columns = ["Forest", "Task", "1 thread, s", *(f"{count} threads" for count in counts[1:])]
    note = f"The speed-up of a fit of {trees} trees. Target: at least 1.8x on two threads."
    report.print_table_header("Threads", note, [*columns, "Verdict"], labels=2)
    for kind in options.forests:
        for name, data in tasks.items():
            _warm_up(Forest(kind, trees, options.threads), data)
            seconds = {count: _time_fit(Forest(kind, trees, count), data) for count in counts}
            speedups = [report.format_ratio(seconds[1] / seconds[count]) for count in counts[1:]]
            verdict = report.format_verdict(seconds[1] / seconds.get(2, math.nan), low=1.8)
            report.print_row(
                TITLES[kind], f"{name}, {data.shape}", f"{seconds[1]:.2f}", *speedups, verdict
            )


def _time_fit(forest: Forest, data: BenchmarkData) -> float:
    return measure_best_time(lambda: forest.fit("bagwood", data))


def _report_serial_fraction(options: Namespace, data: BenchmarkData) -> None:
    forest = Forest("random", options.trees or 100, threads=2)
    report.print_table_header(
        f"Serial work in a random forest of {forest.trees} trees on {data.shape}, with `oob_score`",
        "A fit on two threads uses two seconds of processor time each second, except while only "
        "one can work. So the serial time is twice the wall time less the processor time. That "
        "includes the wait for the last tree, and any time that other processes take from the two "
        "cores. Target: under 3% of the fit.",
        ["Fit, s", "Processor, s", "Serial, s", "Share", "Verdict"],
        labels=0,
    )
    if os.process_cpu_count() < 2:
        report.print_row("-", "-", "-", "-", "needs two cores")
        return
    forest.fit("bagwood", data.take(np.arange(min(len(data), 1000))), oob_score=True)
    start = time.process_time()
    wall, _model = time_call(lambda: forest.fit("bagwood", data, oob_score=True))
    cpu_seconds = time.process_time() - start
    serial = 2 * wall - cpu_seconds
    figures = f"{wall:.2f}", f"{cpu_seconds:.2f}", f"{serial:.3f}", f"{serial / wall:.1%}"
    report.print_row(*figures, report.format_verdict(serial / wall, high=0.03))


def _report_row_scaling(options: Namespace, large: BenchmarkData) -> None:
    small, test = large.take(np.arange(max(len(large) // 10, 1))), make_events(1000, seed=1)
    trees = options.trees or 8
    report.print_table_header(
        f"Ten times the rows: from {small.shape} to {large.shape}, {trees} trees",
        "Peak is the most resident memory during a fit, beyond the input. Targets: at most 14x the "
        "time and 11x the memory, and a peak below scikit-learn's.",
        ["Forest", "Figure", "Fewer rows", "More rows", "Growth", "scikit-learn", "Verdict"],
        labels=2,
    )
    peers = [name for name in options.libraries if name == "scikit-learn"]
    for kind in options.forests:
        forest = Forest(kind, trees, options.threads)
        before = dict(compare_libraries(["bagwood"], Task(forest, small, test)))["bagwood"]
        results = dict(compare_libraries(["bagwood", *peers], Task(forest, large, test)))
        after, peer_peak = results["bagwood"], results[peers[0]].peak if peers else math.nan
        time_ratio, memory_ratio = after.fit / before.fit, after.peak / before.peak
        times = f"{before.fit:.3f}", f"{after.fit:.3f}", report.format_ratio(time_ratio)
        report.print_row(
            TITLES[kind], "Fit, s", *times, "", report.format_verdict(time_ratio, high=14)
        )
        peaks = [f"{peak / 1e6:,.0f}" for peak in (before.peak, after.peak, peer_peak)]
        verdicts = (
            report.format_verdict(memory_ratio, high=11),
            report.format_verdict(peer_peak / after.peak, low=1),
        )
        report.print_row(
            "",
            "Peak, MB",
            *peaks[:2],
            report.format_ratio(memory_ratio),
            peaks[2],
            ", ".join(verdicts),
        )


def _report_deep_trees(options: Namespace) -> None:
    steps = np.arange(DEEP_ROWS)
    cases = {
        "Classes alternate along one column": BenchmarkData(steps[:, None] * 1.0, steps % 2),
        "Targets alternate along one column": BenchmarkData(steps[:, None] * 1.0, steps % 2 * 1.0),
        "The same, and values grow by 3% a row": BenchmarkData(
            1.03 ** steps[:, None], steps % 2 * 1.0
        ),
        "A sparse column for each row": BenchmarkData(
            scipy.sparse.eye_array(4000).tocsr(), steps[:4000] % 2
        ),
    }
    report.print_table_header(
        "Very deep trees",
        "Two trees on all rows, where the best split takes off one row. Target: no crash, and "
        "every training row predicted exactly.",
        ["Data", "Forest", "Depth", "Fit, s", "Predict, s", "Verdict"],
        labels=2,
    )
    for name, data in cases.items():
        for kind in options.forests:
            try:
                cells = processes.call(_grow_deep, Forest(kind, 2, options.threads), data)
            except BrokenProcessPool:
                cells = "-", "-", "-", "CRASHED"
            report.print_row(f"{name}, {data.shape}", TITLES[kind], *cells)


def _grow_deep(forest: Forest, data: BenchmarkData) -> tuple[str, ...]:
    warm_up_data = data.take(np.arange(100))
    forest.fit("bagwood", warm_up_data).predict(warm_up_data.X)
    fit, model = time_call(lambda: forest.fit("bagwood", data, bootstrap=False))
    predict, predictions = time_call(lambda: model.predict(data.X))
    depth = max(tree.get_depth() for tree in model.estimators_)
    verdict = report.format_verdict(np.abs(predictions - data.y).max(), high=1e-9)
    return f"{depth:,}", f"{fit:.2f}", f"{predict:.2f}", verdict
