"""Benchmark bagwood against its peers on the twelve speed data sets."""

import itertools
from argparse import Namespace

from harness import report, standings
from harness.contest import COLUMNS, METHOD_NOTE, Task, compare_libraries
from harness.data import TREE_COUNTS, get_tree_count, load_dataset
from harness.libraries import TITLES, Forest
from harness.standings import SpeedupsByTask, TaskSpeedups


def run(options: Namespace) -> dict[str, SpeedupsByTask]:
    """Print times, ratios and verdicts for each forest and dtype."""
    report.print_paragraph(
        f"One 80/20 split; strings as ordinal codes, missing values imputed. {METHOD_NOTE} "
        "The first prediction is shown too, as it includes any work deferred by `fit`. "
        f"{standings.NOTE}"
    )
    groups = {}
    for kind, dtype in itertools.product(options.forests, options.dtypes):
        title = f"{TITLES[kind]}, {dtype}"
        report.print_table_header(title, "", ["Data, training shape, trees", *COLUMNS], labels=2)
        speedups_by_task = {
            name: _compare_on_dataset(options, name, kind, dtype)
            for name in options.sets or TREE_COUNTS
        }
        report.print_table_header(f"{title}: times faster", "", ["Data", *standings.COLUMNS])
        for name, task_speedups in speedups_by_task.items():
            report.print_row(name, *task_speedups.cells())
        report.print_row("**Geometric mean**", *standings.format_mean_cells(speedups_by_task))
        standings.print_verdicts(title, speedups_by_task)
        groups[f"{TITLES[kind]}: race, {dtype}"] = speedups_by_task
    return groups


def _compare_on_dataset(options: Namespace, name: str, kind: str, dtype: str) -> TaskSpeedups:
    train, test = load_dataset(options.data, name).numeric(dtype).split(seed=0)
    forest = Forest(kind, options.trees or get_tree_count(name), options.threads)
    results = {}
    for library, result in compare_libraries(options.libraries, Task(forest, train, test)):
        label = "" if results else f"{name}, {train.shape}, {forest.trees}"
        report.print_row(label, library, *result.cells())
        results[library] = result
    return TaskSpeedups.of(results)
