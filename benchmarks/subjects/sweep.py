"""Benchmark the inputs, shapes, options and data sets that the `race` subject omits."""

from argparse import Namespace

from harness import report, standings
from harness.cells import CELLS
from harness.contest import METHOD_NOTE, Result, Task, compare_libraries
from harness.libraries import TITLES, Forest
from harness.standings import SpeedupsByTask, TaskSpeedups

BUDGET_SECONDS = 0.12
MIN_ROWS_FOR_MEMORY_TARGET = 1_000_000  # From here, peak memory must be below scikit-learn's.
N_WORST_CELLS = 5
COLUMNS = ["Cell, training shape, trees", "Fit, ms", "Predict, ms", *standings.COLUMNS]
COLUMNS += ["Score (scikit-learn, fastest to fit)", "Peak MB (scikit-learn)"]
MISSING_RESULT = Result(*[float("nan")] * 3)


def run(options: Namespace) -> dict[str, SpeedupsByTask]:
    """Print a row for each cell, then the worst cells and the verdicts, for each forest."""
    names = options.cells or list(CELLS)
    if unknown := [name for name in names if name not in CELLS]:
        raise SystemExit(f"No cell {', '.join(unknown)}. Choose from {', '.join(CELLS)}.")
    report.print_paragraph(
        "The ordinary cell is a float32 array of two classes. A peer sits out where it has no code "
        "of its own for the cell. Those that can't take strings are timed with their encoding, "
        f"and those on the older Python get pandas for polars. {METHOD_NOTE} {standings.NOTE}"
    )
    groups = {}
    for kind in options.forests:
        report.print_table_header(TITLES[kind], "", COLUMNS)
        results = {name: _compare_on_cell(options, name, kind) for name in names}
        speedups_by_task = {
            name: TaskSpeedups.of(cell_results) for name, cell_results in results.items()
        }
        report.print_row(
            "**Geometric mean**", "", "", *standings.format_mean_cells(speedups_by_task), "", ""
        )
        _report_worst_cells(TITLES[kind], speedups_by_task)
        standings.print_verdicts(TITLES[kind], speedups_by_task)
        _report_memory(
            {
                name: cell_results
                for name, cell_results in results.items()
                if CELLS[name].rows >= MIN_ROWS_FOR_MEMORY_TARGET
            }
        )
        groups[f"{TITLES[kind]}: sweep"] = speedups_by_task
    return groups


def _compare_on_cell(options: Namespace, name: str, kind: str) -> dict[str, Result]:
    cell = CELLS[name]
    train, test = cell.tables(options.data)
    trees, threads = options.trees or cell.trees, cell.threads or options.threads
    task = Task(Forest(kind, trees, threads, cell.max_depth), train, test, BUDGET_SECONDS)
    libraries = [library for library in options.libraries if library not in cell.too_slow]
    results = dict(compare_libraries(libraries, task))
    task_speedups = TaskSpeedups.of(results)
    bagwood_result, sklearn, fastest = (
        results.get(library, MISSING_RESULT)
        for library in ("bagwood", "scikit-learn", task_speedups.fit.fastest_name)
    )
    report.print_row(
        f"{name}, {train.shape}, {trees}",
        f"{bagwood_result.fit * 1e3:,.1f}",
        f"{bagwood_result.predict * 1e3:,.2f}",
        *task_speedups.cells(),
        f"{bagwood_result.score:.3f} ({sklearn.score:.3f}, {fastest.score:.3f})",
        f"{bagwood_result.peak / 1e6:,.0f} ({sklearn.peak / 1e6:,.0f})",
    )
    return results


def _report_worst_cells(title: str, speedups_by_task: SpeedupsByTask) -> None:
    report.print_table_header(
        f"{title}: the least leads at equal score", "", ["Fit", "Predict"], labels=2
    )
    columns = []
    for speedups in zip(*speedups_by_task.values(), strict=True):
        worst = sorted(
            zip(speedups_by_task, speedups, strict=True), key=lambda pair: pair[1].equal
        )[:N_WORST_CELLS]
        columns.append(
            [
                f"{name}: {report.format_ratio(speedup.equal)} {speedup.equal_name}"
                for name, speedup in worst
            ]
        )
    for cells in zip(*columns, strict=True):
        report.print_row(*cells)


def _report_memory(large: dict[str, dict[str, Result]]) -> None:
    for name, results in large.items():
        ratio = (
            results.get("scikit-learn", MISSING_RESULT).peak
            / results.get("bagwood", MISSING_RESULT).peak
        )
        standings.print_target_row(f"Peak memory: scikit-learn's over bagwood's, {name}", ratio, 1)
