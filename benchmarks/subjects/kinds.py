"""Benchmark the other model, input, target and criterion types against scikit-learn."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import sklearn.ensemble
import sklearn.tree
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import r2_score

import bagwood
from harness import report
from harness.data import BenchmarkData, load_dataset
from harness.timing import measure_best_time, time_call


def to_sparse(data: BenchmarkData) -> BenchmarkData:
    """Convert the features to CSR format."""
    return replace(data, X=scipy.sparse.csr_array(data.X))


def to_tfidf(data: BenchmarkData) -> BenchmarkData:
    """Turn word counts into weights, nearly all of them distinct."""
    return replace(data, X=TfidfTransformer().fit_transform(to_sparse(data).X))


def to_three_outputs(data: BenchmarkData) -> BenchmarkData:
    """Predict the last two columns as well: scaled, or as quartiles if the target is a class."""
    moved = data.X[:, -2:]
    if data.classifies:
        extra = (moved[..., None] > np.quantile(moved, [0.25, 0.5, 0.75], axis=0).T).sum(axis=2)
    else:
        extra = moved / moved.std(axis=0) * data.y.std()
    return BenchmarkData(data.X[:, :-2].copy(), np.c_[data.y, extra])


def to_multilabel(data: BenchmarkData) -> BenchmarkData:
    """One-hot encode the target as a multilabel matrix."""
    return replace(data, y=np.eye(data.y.max() + 1, dtype=int)[data.y])


class Task(NamedTuple):
    """`family` is a class's name without Classifier or Regressor."""

    title: str
    family: str
    sets: str
    parameters: dict[str, Any]
    prepare: Callable[[BenchmarkData], BenchmarkData] | None = None
    target: float = 2


CLASSIFICATION_SETS, REGRESSION_SETS = "magic letters", "california_housing diamonds"
TASKS = [
    Task(
        "Exact tree",
        "DecisionTree",
        f"diabetes {CLASSIFICATION_SETS} {REGRESSION_SETS} adult fashion_mnist",
        {},
    ),
    Task("Exact tree, depth 4", "DecisionTree", "magic diamonds", {"max_depth": 4}),
    Task("One extra tree", "ExtraTree", "magic diamonds", {}),
    Task("Embedding", "RandomTreesEmbedding", "diabetes magic covertype", {}, target=5),
    Task("Sparse forest", "RandomForest", "text_basehock", {}, to_sparse),
    Task("Sparse forest, tf-idf", "RandomForest", "text_basehock", {}, to_tfidf),
    Task("Sparse extra trees", "ExtraTrees", "text_basehock", {}, to_sparse),
    Task("Sparse exact tree", "DecisionTree", "text_basehock", {}, to_sparse),
    Task("Three outputs", "RandomForest", "magic letters california_housing", {}, to_three_outputs),
    Task("26 labels", "RandomForest", "letters", {}, to_multilabel),
    Task("entropy", "RandomForest", CLASSIFICATION_SETS, {"criterion": "entropy"}),
    Task("poisson", "RandomForest", REGRESSION_SETS, {"criterion": "poisson"}),
    Task("absolute_error", "RandomForest", REGRESSION_SETS, {"criterion": "absolute_error"}),
    Task("absolute_error, extra trees", "ExtraTrees", "abalone", {"criterion": "absolute_error"}),
    Task("max_leaf_nodes=32", "RandomForest", "magic diamonds", {"max_leaf_nodes": 32}),
    Task("min_impurity_decrease", "RandomForest", "magic", {"min_impurity_decrease": 1e-3}),
    Task("ccp_alpha", "RandomForest", "magic", {"ccp_alpha": 1e-4}),
    Task("monotonic_cst", "RandomForest", "diamonds", {"monotonic_cst": [1] + [0] * 8}),
]
SLOW_TREES = 10  # For forests on dense tables of thousands of rows.


def compute_score(test: BenchmarkData, predicted: np.ndarray) -> float:
    """Return accuracy or R², averaged over the outputs."""
    return np.mean(predicted == test.y) if test.classifies else r2_score(test.y, predicted)


def _measure_task(
    library: Any, task: Task, train: BenchmarkData, test: BenchmarkData, options: Namespace
) -> tuple[float, float, float]:
    """Return the fit seconds, predict seconds and test score."""
    embeds = task.family == "RandomTreesEmbedding"
    name = task.family + ("" if embeds else "Classifier" if train.classifies else "Regressor")
    model = getattr(library, name)(random_state=0, **task.parameters)
    if hasattr(model, "n_estimators"):
        quick = embeds or scipy.sparse.issparse(train.X)
        model.set_params(
            n_estimators=options.trees or (100 if quick else SLOW_TREES), n_jobs=options.threads
        )
    fit = model.fit_transform if embeds else model.fit
    predict = model.transform if embeds else model.predict
    if library is bagwood:
        fit(train.X, train.y)
    fit_seconds = measure_best_time(lambda: fit(train.X, train.y))
    time_call(lambda: predict(test.X))
    predict_seconds = measure_best_time(lambda: predict(test.X))
    return fit_seconds, predict_seconds, np.nan if embeds else compute_score(test, predict(test.X))


def run(options: Namespace) -> None:
    """Print how many times faster bagwood is at each task, and both test scores."""
    note = (
        "One 80/20 split of float32, with strings as ordinal codes and gaps imputed. Best of "
        f"several runs. Forests have {SLOW_TREES} trees, or 100 if sparse; the embedding has 100, "
        "and its fit includes transforming the training rows. Score is accuracy or R²."
    )
    columns = ["Task", "Data", "Fit, ms", "Fit", "Predict", "Score", "scikit-learn's", "Verdict"]
    report.print_table_header("Times faster than scikit-learn", note, columns, labels=2)
    for task in TASKS:
        for name in task.sets.split():
            if options.sets and name not in options.sets:
                continue
            subsets = load_dataset(options.data, name).numeric("float32").split(seed=0)
            train, test = map(task.prepare, subsets) if task.prepare else subsets
            peer = sklearn.tree if task.family.endswith("Tree") else sklearn.ensemble
            bagwood_result, peer_result = (
                _measure_task(entry, task, train, test, options) for entry in (bagwood, peer)
            )
            ratios = peer_result[0] / bagwood_result[0], peer_result[1] / bagwood_result[1]
            scores = (
                "-" if np.isnan(entry[2]) else f"{entry[2]:.3f}"
                for entry in (bagwood_result, peer_result)
            )
            verdict = report.format_verdict(ratios[0], low=task.target)
            report.print_row(
                task.title,
                name,
                f"{bagwood_result[0] * 1e3:.1f}",
                *map(report.format_ratio, ratios),
                *scores,
                verdict,
            )
