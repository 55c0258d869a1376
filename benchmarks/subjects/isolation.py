"""The isolation forest: its AUC against the paper's, and its speed against its peers."""

import itertools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import sklearn.ensemble
from coniferest import isoforest
from joblib import parallel_config
from sklearn.metrics import roc_auc_score

import bagwood
from harness import older_python, report, ydf_isolation
from harness.data import load_dataset
from harness.timing import measure_best_time, measure_interleaved, time_call

# Liu, Ting and Zhou 2008, table 3.
PUBLISHED_AUC = {
    "anomaly/ionosphere": 0.85,
    "anomaly/arrhythmia": 0.80,
    "anomaly/breastw": 0.99,
    "anomaly/pima": 0.67,
    "anomaly/satellite": 0.71,
    "anomaly/annthyroid": 0.82,
    "anomaly/mammography": 0.86,
    "anomaly/shuttle": 1.00,
    "anomaly/cover": 0.88,
}
AUC_TOLERANCE = 0.03
MIN_SPEEDUP = 4
BURST_SECONDS = 0.03
LONG_SECONDS = 0.5

Scorer = Callable[[Any], np.ndarray]


class Libraries:
    """Each method fits one library's forest with a new seed, and returns its scoring function."""

    def __init__(self, trees: int, threads: int) -> None:
        self.trees, self.threads, self.seeds = trees, threads, itertools.count()

    def _parameters(self) -> dict[str, int]:
        return {
            "n_estimators": self.trees,
            "n_jobs": self.threads,
            "random_state": next(self.seeds),
        }

    def bagwood(self, X: Any, samples: int = 256) -> Scorer:
        return (
            bagwood.IsolationForest(max_samples=samples, **self._parameters()).fit(X).score_samples
        )

    def scikit_learn(self, X: Any, samples: int = 256) -> Scorer:
        model = sklearn.ensemble.IsolationForest(max_samples=samples, **self._parameters()).fit(X)

        def score(X: Any) -> np.ndarray:
            # Scoring ignores n_jobs. For one row, threads would only slow it.
            with parallel_config("threading", n_jobs=self.threads if X.shape[0] > 1 else 1):
                return model.score_samples(X)

        return score

    def coniferest(self, X: Any, samples: int = 256) -> Scorer:
        model = isoforest.IsolationForest(
            self.trees, samples, n_jobs=self.threads, random_seed=next(self.seeds)
        )
        return model.fit(X).score_samples

    def ydf_seconds(self, X: Any, samples: int = 256, one_row: bool = False) -> float:
        """Time YDF. It runs in another process, so it can't be interleaved with the others."""
        parameters = self.trees, samples, self.threads, one_row
        return older_python.call(ydf_isolation.measure_seconds, X, *parameters)


NAMES = {
    "bagwood": "bagwood",
    "coniferest": "coniferest",
    "ydf": "YDF",
    "scikit_learn": "scikit-learn",
}
INTERLEAVED_LIBRARIES = [name for name in NAMES if name != "ydf"]
SPEED_COLUMNS = [*(f"{name}, ms" for name in NAMES.values()), "Times faster than the fastest"]


def run(options: Namespace) -> None:
    """Print AUCs, then the times on numeric arrays, then those on other inputs."""
    sets = {
        name: load_dataset(options.data, name).numeric() for name in options.sets or PUBLISHED_AUC
    }
    libraries, n_rows = Libraries(options.trees or 100, options.threads), options.rows or 1_000_000
    versions = report.format_versions(["coniferest", "ydf"])
    report.print_paragraph(f"{libraries.trees} trees of 256 rows. With {versions}.")
    _report_auc(libraries, sets, options.splits or 10)
    tables = {name: data.X for name, data in sets.items()}
    _report_speed(
        libraries, tables | {"synthetic": np.random.default_rng(0).normal(size=(n_rows, 28))}
    )
    _report_other_inputs(libraries, max(n_rows // 10, 4096))


def _report_auc(libraries: Libraries, sets: dict[str, Any], n_seeds: int) -> None:
    note = f"Fit on every row and score every row; the mean of {n_seeds} seeds."
    report.print_table_header("AUC", note, ["Data", "Paper", "bagwood", "scikit-learn", "Verdict"])
    for name, data in sets.items():
        means = []
        for fit in (libraries.bagwood, libraries.scikit_learn):
            libraries.seeds = itertools.count()
            aucs = [roc_auc_score(data.y, -fit(data.X)(data.X)) for _ in range(n_seeds)]
            means.append(report.Estimate.mean(aucs))
        paper = PUBLISHED_AUC.get(name, np.nan)
        verdict = report.format_verdict(abs(means[0].value - paper), high=AUC_TOLERANCE)
        report.print_row(name, f"{paper:.2f}", *(f"{mean:.3f}" for mean in means), verdict)


def _report_times(label: str, jobs: dict[str, Callable[[], object]], ydf: float | None) -> float:
    """Print a row of times and return bagwood's speedup. Short jobs run in interleaved bursts."""
    jobs["bagwood"]()  # Compiles.
    seconds = {library: time_call(job)[0] for library, job in jobs.items()}
    runs = {
        library: 1 + int(BURST_SECONDS / first)
        for library, first in seconds.items()
        if first < LONG_SECONDS
    }
    for library in seconds.keys() - runs.keys():
        seconds[library] = measure_best_time(jobs[library], seconds[library])
    bursts = [lambda name=name: [jobs[name]() for _ in range(runs[name])] for name in runs]
    for library, burst in zip(runs, measure_interleaved(*bursts), strict=True):
        seconds[library] = burst / runs[library]
    if ydf is not None:
        seconds["ydf"] = ydf
    cells = [f"{seconds[name] * 1e3:,.3f}" if name in seconds else "-" for name in NAMES]
    bagwood_seconds = seconds.pop("bagwood")
    report.print_row(label, *cells, report.format_ratio(min(seconds.values()) / bagwood_seconds))
    return min(seconds.values()) / bagwood_seconds


def _make_fit_and_score_jobs(
    libraries: Libraries, X: Any, samples: int = 256, without: tuple[str, ...] = ()
) -> tuple[dict[str, Callable[[], object]], float | None]:
    fits = {name: getattr(libraries, name) for name in INTERLEAVED_LIBRARIES if name not in without}
    jobs = {name: lambda fit=fit: fit(X, samples)(X) for name, fit in fits.items()}
    return jobs, None if "ydf" in without else libraries.ydf_seconds(X, samples)


def _report_speed(libraries: Libraries, tables: dict[str, np.ndarray]) -> None:
    note = "float64 arrays. Each time is the best of several bursts, with a new seed for each fit."
    report.print_table_header("Fit and score every row", note, ["Data, shape", *SPEED_COLUMNS])
    speedups = [
        _report_times(f"{name}, {len(X):,} x {X.shape[1]}", *_make_fit_and_score_jobs(libraries, X))
        for name, X in tables.items()
    ]
    report.print_targets(
        "Targets",
        [
            ("Fastest peer, geometric mean", report.geometric_mean(speedups), MIN_SPEEDUP),
            ("Fastest peer, worst set", min(speedups), MIN_SPEEDUP),
        ],
    )


def _report_other_inputs(libraries: Libraries, n_rows: int) -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 10))
    frame, X_missing = (
        pd.DataFrame(X).add_prefix("x"),
        np.where(rng.random(X.shape) < 0.1, np.nan, X),
    )
    text = {
        f"c{size}": (size * rng.random(n_rows) ** 2).astype(int).astype(str) + "th"
        for size in (3, 30, 300)
    }
    sparse = scipy.sparse.random_array((n_rows, 10_000), density=0.002, format="csr", rng=rng)
    scorers = {name: getattr(libraries, name)(X) for name in INTERLEAVED_LIBRARIES}
    comparisons = {
        "Frame of 10 numeric columns": _make_fit_and_score_jobs(
            libraries, frame, without=("coniferest",)
        ),
        "The same and 3 text columns": _make_fit_and_score_jobs(
            libraries, frame.assign(**text), without=("coniferest", "scikit_learn")
        ),
        "10 columns, a tenth missing": _make_fit_and_score_jobs(
            libraries, X_missing, without=("coniferest",)
        ),
        "Sparse, 20 of 10,000 columns": _make_fit_and_score_jobs(
            libraries, sparse, without=("coniferest", "ydf")
        ),
        "10 columns, 4,096 rows a tree": _make_fit_and_score_jobs(libraries, X, 4096),
        "Score one row": (
            {name: lambda score=score: score(X[:1]) for name, score in scorers.items()},
            libraries.ydf_seconds(X, one_row=True),
        ),
    }
    note = f"Fit and score {n_rows:,} synthetic rows, in the libraries that take them as they are."
    report.print_table_header("Other input", note, ["Input", *SPEED_COLUMNS])
    for label, comparison in comparisons.items():
        _report_times(label, *comparison)
