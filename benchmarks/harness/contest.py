"""Measure the libraries on one task, each in a separate process."""

import functools
import importlib.util
import math
import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import accuracy_score, r2_score

from harness import memory, older_python, processes
from harness.data import BenchmarkData
from harness.entrants import (
    FittedModel,
    convert_frame,
    convert_to_treelite,
    fit_model,
    supports_task,
)
from harness.libraries import MODULES, ON_OLDER_PYTHON, Forest
from harness.timing import BUDGET_SECONDS, measure_best_time, time_call

COLUMNS = ["Library", "Fit, s", "Predict, ms", "First predict, ms", "Peak, MB", "Score"]
METHOD_NOTE = (
    "Times are the best of several runs after a warm-up (of one run, if long). Peak is the most "
    "resident memory during a fit, beyond the loaded library and input. Score is test accuracy or "
    "R². Treelite predicts with scikit-learn's forest. fastforest is asked for full trees, but "
    "scores at most 320 rows a node and stops where none of its cuts helps, so its trees can be "
    "smaller."
)
_WARM_UP_ROWS = 500


class Task(NamedTuple):
    """A forest to fit and rows to predict. Quick jobs are repeated for `budget` seconds."""

    forest: Forest
    train: BenchmarkData
    test: BenchmarkData
    budget: float = BUDGET_SECONDS


class Result(NamedTuple):
    """One library's seconds, bytes and test score."""

    predict: float
    first_predict: float
    score: float
    fit: float = math.nan
    peak: float = math.nan

    def cells(self) -> list[str]:
        """Format the figures, as in `COLUMNS`."""
        predictions = [f"{seconds * 1e3:.2f}" for seconds in (self.predict, self.first_predict)]
        cells = [f"{self.fit:.4f}", *predictions, f"{self.peak / 1e6:.1f}", f"{self.score:.4f}"]
        return [cell.replace("nan", "-") for cell in cells]


def compare_libraries(libraries: list[str], task: Task) -> Iterator[tuple[str, Result]]:
    """Yield each library's name and `Result` on `task`."""
    return measure_each_library(libraries, task, _fit_and_measure, _measure_prediction)


def measure_each_library[Figures](
    libraries: list[str],
    task: Task,
    fit: Callable[[str, Task], tuple[FittedModel, dict[str, float]]],
    measure: Callable[..., Figures],
) -> Iterator[tuple[str, Figures]]:
    """Yield the name and measurements of each installed library that supports `task`.

    `fit` returns (model, metrics), which are passed to `measure(model, task, **metrics)`.
    """
    supported = [name for name in libraries if supports_task(name, task.forest, task.train)]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "task.pickle")
        with path.open("wb") as file:
            pickle.dump(task, file, protocol=5)  # Written once, without a copy in memory.
        for library in supported:
            if library == "treelite" or (library in ON_OLDER_PYTHON and not _is_usable(library)):
                continue
            call = older_python.call if library in ON_OLDER_PYTHON else processes.call
            treelite = library == "scikit-learn" and "treelite" in supported
            yield from call(_measure_library, library, treelite, path, fit, measure).items()


@functools.cache
def _is_usable(library: str) -> bool:
    return older_python.call(_is_installed, library)


def _is_installed(library: str) -> bool:
    return importlib.util.find_spec(MODULES[library].partition(".")[0]) is not None


def _measure_library(
    library: str, treelite: bool, path: Path, fit: Callable, measure: Callable
) -> dict[str, Any]:
    with path.open("rb") as file:
        task = pickle.load(file)
    task = task._replace(train=convert_frame(task.train), test=convert_frame(task.test))
    fitted_model, metrics = fit(library, task)
    results = {library: measure(fitted_model, task, **metrics)}
    if treelite:
        results["treelite"] = measure(convert_to_treelite(fitted_model), task)
    return results


def _fit_and_measure(library: str, task: Task) -> tuple[FittedModel, dict[str, float]]:
    forest, train, test, budget = task
    warm_up = replace(forest, trees=forest.threads)
    warm_up_data = train.take(np.arange(0, len(train), max(len(train) // _WARM_UP_ROWS, 1)))
    with warnings.catch_warnings(action="ignore"):  # Too many classes for so few rows.
        fit_model(library, warm_up, warm_up_data).predict(warm_up_data.X)
    memory.reset_peak()
    baseline = memory.get_resident_bytes()
    if library == "bagwood":
        # The full data may reach kernels for larger tables. That comes after the baseline, so that
        # memory which an allocator keeps from it still counts.
        fit_model(library, warm_up, train).predict(test.X)
        memory.reset_peak()

    first_seconds, fitted_model = time_call(lambda: fit_model(library, forest, train))
    metrics = {"peak": memory.get_peak_bytes() - baseline}
    metrics["fit"] = measure_best_time(
        lambda: fit_model(library, forest, train), first_seconds, budget
    )
    return fitted_model, metrics


def _measure_prediction(fitted_model: FittedModel, task: Task, **metrics: float) -> Result:
    test = task.test
    first_seconds, predictions = time_call(lambda: fitted_model.predict(test.X))
    # The first call may include work that `fit` deferred, so it is never the only run.
    best = min(
        first_seconds, measure_best_time(lambda: fitted_model.predict(test.X), budget=task.budget)
    )
    score = (accuracy_score if test.classifies else r2_score)(test.y, predictions)
    return Result(best, first_seconds, score, **metrics)
