"""Measure the coverage and size of 90% intervals and sets, and n_estimators="auto"."""

import math
from argparse import Namespace

import numpy as np

import bagwood
from harness import report
from harness.data import REGRESSION_SETS, BenchmarkData, load_dataset

COVERAGE = 0.9
INTERVAL_DATASETS = [
    "abalone",
    "california_housing",
    "credit_data",
    "diamonds",
    "protein_structure",
]
CLASSIFICATION_SETS = [
    *("adult", "amazon_access", "covertype", "fashion_mnist", "flights", "letters", "magic"),
    *("protein_homology", "satellite", "shuttle", "spam"),
]
AUTO_SETS = ["diabetes", "magic", "letters", "shuttle", "abalone", "diamonds"]
KINDS = {"random": "RandomForest", "extra": "ExtraTrees"}


def run(options: Namespace) -> None:
    """Print the tables for each forest."""
    names = options.sets or INTERVAL_DATASETS + CLASSIFICATION_SETS
    for kind in (KINDS[forest_name] for forest_name in options.forests):
        report.print_table_header(
            f"{kind}: intervals",
            "From the raw frame, 80/20 splits. Width is beside that of constant-width intervals "
            "from the same out-of-bag errors. Fifths go by the prediction. Target: 88% to 93%.",
            ["Data", "Coverage", "Width", "In the worst fifth"],
        )
        for name in (name for name in names if name in REGRESSION_SETS):
            figures = _average_over_splits(options, name, kind + "Regressor", _measure_intervals)
            report.print_row(name, *(f"{figure:.1%}" for figure in figures))
        report.print_table_header(
            f"{kind}: sets",
            "Split conformal sets aside a quarter of the training rows, keeps each class whose "
            "share passes their threshold, and adds the top class.",
            ["Data", "Accuracy", "Coverage", "Mean size", "Split conformal's"],
        )
        for name in (name for name in names if name not in REGRESSION_SETS):
            accuracy, coverage, *sizes = _average_over_splits(
                options, name, kind + "Classifier", _measure_prediction_sets
            )
            report.print_row(
                name, f"{accuracy:.1%}", f"{coverage:.1%}", *(f"{s:.3f}" for s in sizes)
            )
    _report_auto_tree_count(options)


def _average_over_splits(options: Namespace, name: str, kind: str, measure) -> np.ndarray:
    data = load_dataset(options.data, name)
    model = getattr(bagwood, kind)(options.trees or 100, oob_score=True, n_jobs=options.threads)
    seeds = range(options.splits or (10 if len(data) < 50_000 and data.X.shape[1] < 100 else 2))
    return np.mean([measure(model.set_params(random_state=k), *data.split(k)) for k in seeds], 0)


def _measure_intervals(model, train: BenchmarkData, test: BenchmarkData) -> tuple[float, ...]:
    low, high = model.fit(train.X, train.y).predict_interval(test.X, COVERAGE).T
    covered = (low <= test.y) & (test.y <= high)
    constant = 2 * np.quantile(np.abs(model.oob_prediction_ - train.y), COVERAGE)
    quintiles = np.array_split(covered[model.predict(test.X).argsort()], 5)
    return covered.mean(), (high - low).mean() / constant, min(map(np.mean, quintiles))


def _measure_prediction_sets(model, train: BenchmarkData, test: BenchmarkData) -> tuple[float, ...]:
    sets = model.fit(train.X, train.y).predict_set(test.X, COVERAGE)
    coverage = (sets & (model.classes_ == test.y[:, None])).any(axis=1).mean()
    accuracy, (part, calibration) = model.score(test.X, test.y), train.split(0, 0.25)
    model.set_params(oob_score=False).fit(part.X, part.y).set_params(oob_score=True)
    true_class_probabilities = (
        model.predict_proba(calibration.X) * (model.classes_ == calibration.y[:, None])
    ).sum(axis=1)
    threshold = -np.sort(-true_class_probabilities)[
        math.ceil((len(calibration) + 1) * COVERAGE) - 1
    ]
    probabilities = model.predict_proba(test.X)
    split_sizes = np.maximum((probabilities >= threshold).sum(axis=1), 1)
    return accuracy, coverage, sets.sum(axis=1).mean(), split_sizes.mean()


def _report_auto_tree_count(options: Namespace) -> None:
    report.print_table_header(
        'n_estimators="auto"',
        "A random forest's test error (Brier score or squared error) above that of endlessly many "
        "trees, which is half the mean squared gap between the predictions of two seeds.",
        ["Data", "Trees chosen", "Excess error", "With 100 trees"],
    )
    for name in options.sets or AUTO_SETS:
        train, test = load_dataset(options.data, name).split(0)
        auto, fixed = (_estimate_excess_error(train, test, size) for size in ("auto", 100))
        report.print_row(name, auto[0], f"{auto[1]:.2%}", f"{fixed[1]:.2%}")


def _estimate_excess_error(
    train: BenchmarkData, test: BenchmarkData, size: int | str
) -> tuple[int, float]:
    kind = bagwood.RandomForestClassifier if train.classifies else bagwood.RandomForestRegressor
    models = [kind(size, random_state=seed).fit(train.X, train.y) for seed in (0, 1)]
    one, other = ((m.predict_proba if train.classifies else m.predict)(test.X) for m in models)
    truth = models[0].classes_ == test.y[:, None] if train.classifies else test.y
    return len(models[0]), np.mean((one - other) ** 2) / 2 / np.mean(
        (one - truth) * (other - truth)
    )
