"""Time fits with raw frames, missing values and each non-default option."""

import warnings
from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import clone

from harness import report
from harness.data import TREE_COUNTS, BenchmarkData, get_tree_count, load_dataset
from harness.libraries import Forest
from harness.timing import measure_best_time, measure_interleaved

MAX_SLOWDOWN = 1.3
OPTIONS = [
    {},
    {"criterion": "entropy"},
    {"criterion": "gain_ratio"},
    {"sample_weight": "uniform"},
    {"class_weight": "balanced"},
    {"max_bins": None},
    {"max_depth": 8},
    {"oob_score": True},
]
ONLY_BAGWOOD = [{"criterion": "gain_ratio"}, {"max_bins": None}]
ONLY_CLASSIFIERS = {"criterion", "class_weight"}


def run(options: Namespace) -> None:
    """Print the tables of frames, of the leaf limit and of the options."""
    _report_frames(options, blank=False)
    _report_frames(options, blank=True)
    _report_leaf_limit(options)
    _report_options(options)


def _time_fit(forest: Forest, library: str, train: BenchmarkData, **parameters: Any) -> float:
    """Time a fit, after a small forest with the same parameters has warmed it up."""
    weights = None
    if parameters.pop("sample_weight", None):
        weights = np.random.default_rng(0).uniform(0.5, 2, len(train))
    model = forest.build(library, train, **parameters)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Rows never out of bag.
        clone(model).set_params(n_estimators=forest.threads).fit(train.X, train.y, weights)
        return measure_best_time(lambda: clone(model).fit(train.X, train.y, weights))


def _load_task(options: Namespace, name: str) -> tuple[Forest, BenchmarkData]:
    forest = Forest("random", options.trees or get_tree_count(name), options.threads)
    return forest, load_dataset(options.data, name).split(seed=0)[0]


def _report_ratios(name: str, plain: float, *seconds: float) -> list[float]:
    """Print a row of times as multiples of `plain`, and return the multiples."""
    ratios = [duration / plain for duration in seconds]
    verdict = report.format_verdict(max(ratios), high=MAX_SLOWDOWN)
    report.print_row(name, f"{plain:.4f}", *map(report.format_ratio, ratios), verdict)
    return ratios


def _report_mean(ratios: list[list[float]]) -> None:
    if ratios:
        means = map(report.geometric_mean, np.transpose(ratios))
        report.print_row("**Geometric mean**", "", *map(report.format_ratio, means), "")


def _report_frames(options: Namespace, *, blank: bool) -> None:
    report.print_table_header(
        "Raw frames" + (", a fifth of values blanked" if blank else ""),
        "Fit time of a frame with strings or missing values, over that of its float64 array "
        f"(ordinal codes, gaps imputed). Target: at most {MAX_SLOWDOWN}x.",
        ["Data", "Array, s", "pandas", "polars", "Verdict"],
    )
    ratios = []
    for name in options.sets or [*TREE_COUNTS, "amazon_access", "ames"]:
        forest, raw = _load_task(options, name)
        raw = raw.blanked() if blank else raw
        if raw.X.isna().any(axis=None) or not raw.X.select_dtypes(exclude="number").empty:
            forms = raw.numeric(), raw, BenchmarkData(pl.from_pandas(raw.X), raw.y)
            fits = (partial(forest.fit, "bagwood", form) for form in forms)
            ratios.append(_report_ratios(name, *measure_interleaved(*fits)))
    _report_mean(ratios)


def _report_leaf_limit(options: Namespace) -> None:
    report.print_table_header(
        "A limit on leaf size",
        f"Fit time over the default's, on the float64 array. Target: at most {MAX_SLOWDOWN}x.",
        ["Data", "Default, s", "`min_samples_leaf=5`", "Verdict"],
    )
    ratios = []
    for name in options.sets or TREE_COUNTS:
        forest, raw = _load_task(options, name)
        train = raw.numeric()
        fits = (partial(forest.fit, "bagwood", train, min_samples_leaf=n) for n in (1, 5))
        ratios.append(_report_ratios(name, *measure_interleaved(*fits)))
    _report_mean(ratios)


def _make_many_classes(rows: int) -> BenchmarkData:
    """Draw 1,000 overlapping classes in 16 columns."""
    rng = np.random.default_rng(0)
    y = rng.permutation(rows) % 1_000
    return BenchmarkData(
        rng.normal(size=(1_000, 16))[y] + rng.normal(scale=0.5, size=(rows, 16)), y
    )


def _report_options(options: Namespace) -> None:
    report.print_table_header(
        "Options",
        "Fit time of a random forest on the float64 array. Sample weights are from 0.5 to 2.",
        ["Data, trees", "Option", "bagwood, s", "Over default", "scikit-learn, s", "Times faster"],
        labels=2,
    )
    forest = Forest("random", options.trees or 30, options.threads)
    for name in options.sets or ["magic", "letters", "california_housing"]:
        train = _load_task(options, name)[1].numeric()
        valid = [
            option for option in OPTIONS if train.classifies or ONLY_CLASSIFIERS.isdisjoint(option)
        ]
        _report_option_rows(name, forest, train, valid)
    # Few trees, as scikit-learn stores every class in every node: 100 MB a tree.
    forest, train = (
        Forest("random", 10, options.threads),
        _make_many_classes(options.rows or 10_000),
    )
    _report_option_rows(f"1,000 classes, {train.shape}", forest, train, OPTIONS[:2])


def _report_option_rows(
    name: str, forest: Forest, train: BenchmarkData, parameters: list[dict[str, Any]]
) -> None:
    """Time each setting; the first is the default."""
    default = None
    for setting in parameters:
        bagwood_seconds = _time_fit(forest, "bagwood", train, **setting)
        default = default or bagwood_seconds
        peer_cells = ["-", "-"]
        if setting not in ONLY_BAGWOOD:
            peer_seconds = _time_fit(forest, "scikit-learn", train, **setting)
            peer_cells = [
                f"{peer_seconds:.3f}",
                report.format_ratio(peer_seconds / bagwood_seconds),
            ]
        label = ", ".join(f"`{key}`: {value}" for key, value in setting.items()) or "default"
        bagwood_cells = f"{bagwood_seconds:.4f}", report.format_ratio(bagwood_seconds / default)
        report.print_row(f"{name}, {forest.trees}", label, *bagwood_cells, *peer_cells)
