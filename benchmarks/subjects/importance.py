"""Measure importance's cardinality bias and speed, and the features that NoiseFilter selects."""

import functools
from argparse import Namespace

import numpy as np
import pandas as pd
import sklearn.ensemble
from sklearn.datasets import make_friedman1
from sklearn.inspection import permutation_importance

import bagwood
from bagwood.inspection import oob_importance
from harness import report
from harness.data import get_tree_count, load_dataset
from harness.timing import measure_best_time

STROBL_ROWS, CATEGORY_COUNTS = 120, (2, 4, 10, 20)
SPEED_SETS = ["diabetes", "magic", "letters", "california_housing", "adult", "covertype"]


def run(options: Namespace) -> None:
    """Print three tables."""
    _report_strobl(options.splits or 50)
    _report_friedman(options.splits or 10)
    _report_speed(options)


def _make_strobl_dataset(seed: int, has_signal: bool) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"continuous": rng.normal(size=STROBL_ROWS)})
    for count in CATEGORY_COUNTS:
        X[f"{count} categories"] = rng.integers(count, size=STROBL_ROWS).astype(str)
    probability = np.where(X["2 categories"] == "0", 0.3, 0.7) if has_signal else 0.5
    return X, rng.random(STROBL_ROWS) < probability


def _report_strobl(n_sets: int) -> None:
    report.print_table_header(
        "Strobl's designs",
        f"Means over {n_sets} sets of {STROBL_ROWS} rows, ± their standard errors, times 100. "
        "Target: all within three of zero with no signal; the binary feature first with one.",
        ["Signal", "Importance", *_make_strobl_dataset(0, False)[0], "Verdict"],
        labels=2,
    )
    for has_signal in (False, True):
        importances = {"oob_importance": [], "feature_importances_": []}
        for seed in range(n_sets):
            X, y = _make_strobl_dataset(seed, has_signal)
            model = bagwood.RandomForestClassifier(random_state=seed).fit(X, y)
            importances["oob_importance"].append(oob_importance(model, X, y).importances_mean)
            importances["feature_importances_"].append(model.feature_importances_)
        for name, values in importances.items():
            means = [report.Estimate.mean(100 * column) for column in np.transpose(values)]
            is_met = np.argmax([mean.value for mean in means]) == 1
            if not has_signal:
                is_met = all(abs(mean.value) <= 3 * mean.error for mean in means)
            cells = (f"{mean:.2f}" for mean in means)
            report.print_row(
                "binary" if has_signal else "none", name, *cells, "holds" if is_met else "fails"
            )


def _report_friedman(n_seeds: int) -> None:
    report.print_table_header(
        "NoiseFilter on Friedman #1",
        f"1,000 training rows, five real features and 200 of noise; means of {n_seeds} seeds. "
        "Target: five real, at most two others, and 85% of the gap in R² regained.",
        ["Real kept", "Noise kept", "R², all", "R², filtered", "R², the five", "Regained"],
        labels=0,
    )
    results = []
    for seed in range(n_seeds):
        X, y = make_friedman1(3000, 205, noise=1, random_state=seed)
        kept = bagwood.NoiseFilter(random_state=seed).fit(X[:1000], y[:1000]).get_support()
        forest = bagwood.RandomForestRegressor(random_state=seed)
        scores = [
            forest.fit(X[:1000, columns], y[:1000]).score(X[1000:, columns], y[1000:])
            for columns in (slice(None), kept, slice(5))
        ]
        results.append((kept[:5].sum(), kept[5:].sum(), *scores))
    real, noise, unfiltered, filtered, five = np.mean(results, axis=0)
    regained = f"{(filtered - unfiltered) / (five - unfiltered):.0%}"
    report.print_row(real, noise, *(f"{r2:.3f}" for r2 in (unfiltered, filtered, five)), regained)


def _report_speed(options: Namespace) -> None:
    report.print_table_header(
        "Importance: speed",
        "Times faster than scikit-learn's permutation_importance on its own forest of the same "
        "size and the same training rows, with the better of threads or processes. Its default is "
        "five shuffles for all trees; ours is one for each tree. Target: 10x at the defaults.",
        ["Data", "Trees", "Seconds", "Defaults", "One shuffle each", "Five each"],
    )
    for name in options.sets or SPEED_SETS:
        train, trees = (
            load_dataset(options.data, name).numeric("float32").split(0)[0],
            get_tree_count(name),
        )
        class_name = "RandomForestClassifier" if train.classifies else "RandomForestRegressor"
        bagwood_model, peer_model = (
            getattr(library, class_name)(trees, n_jobs=options.threads, random_state=0).fit(
                train.X, train.y
            )
            for library in (bagwood, sklearn.ensemble)
        )
        compute_importance = functools.partial(oob_importance, bagwood_model, train.X, train.y)
        compute_importance()
        once, five = (
            measure_best_time(functools.partial(compute_importance, n_repeats=count))
            for count in (1, 5)
        )
        peer_once, peer_five = (
            _time_peer(peer_model, train, count, options.threads) for count in (1, 5)
        )
        ratios = peer_five / once, peer_once / once, peer_five / five
        report.print_row(name, trees, f"{once:.3f}", *map(report.format_ratio, ratios))


def _time_peer(model, train, n_repeats: int, threads: int) -> float:
    def job(inner: int, outer: int) -> None:
        model.set_params(n_jobs=inner)
        permutation_importance(model, train.X, train.y, n_repeats=n_repeats, n_jobs=outer)

    return min(
        measure_best_time(functools.partial(job, *jobs)) for jobs in ((threads, 1), (1, threads))
    )
