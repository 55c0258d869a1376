"""Benchmark bagging of each base learner against scikit-learn."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sklearn.ensemble
from joblib import parallel_config
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import BayesianRidge, Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import bagwood
from harness import report
from harness.data import BenchmarkData, load_dataset
from harness.timing import (
    BUDGET_SECONDS,
    SINGLE_RUN_BUDGETS,
    measure_best_time,
    measure_interleaved,
    time_call,
)
from subjects.kinds import compute_score

SETS = ["protein_structure", "magic", "letters"]
SVM_ROWS = 5_000


class Learner(NamedTuple):
    """The base classifier and regressor (or None), and the minimum acceptable speedup."""

    classifier: Any
    regressor: Any
    target: float


LEARNERS = {
    "knn": Learner(KNeighborsClassifier(), KNeighborsRegressor(), 10),
    "linear": Learner(None, LinearRegression(), 8),
    "ridge": Learner(None, Ridge(), 8),
    "lasso": Learner(None, Lasso(0.01), 8),
    "cart": Learner(DecisionTreeClassifier(), DecisionTreeRegressor(), 8),
    "logistic": Learner(OneVsRestClassifier(LogisticRegression()), None, 3),
    "softmax": Learner(LogisticRegression(), None, 3),
    "naive_bayes": Learner(GaussianNB(), None, 3),
    "svm": Learner(SVC(), SVR(), 2),
    "general": Learner(LinearDiscriminantAnalysis(), BayesianRidge(), 1),
    "pipeline": Learner(
        make_pipeline(StandardScaler(), GaussianNB()), make_pipeline(StandardScaler(), Ridge()), 1
    ),
}


def _make_job(
    library: Any, learner: Any, train: BenchmarkData, test: BenchmarkData, options: Namespace
) -> Callable[[], np.ndarray]:
    """Warm up a bagging model, and return a job that fits and predicts."""
    bagging = library.BaggingClassifier if train.classifies else library.BaggingRegressor
    model = bagging(learner, 2 * options.threads, n_jobs=options.threads, random_state=0)
    warm_up_data = train.take(np.arange(min(len(train), 500)))
    for _ in range(3):  # Compiles, or starts every worker process.
        model.fit(warm_up_data.X, warm_up_data.y).predict(warm_up_data.X)
    model.set_params(n_estimators=options.trees or 50)
    return lambda: model.fit(train.X, train.y).predict(test.X)


def _time_jobs(jobs: list[Callable[[], np.ndarray]]) -> tuple[list[float], tuple[np.ndarray, ...]]:
    """Return each job's seconds and predictions. Short jobs are interleaved."""
    first_seconds, predictions = zip(*map(time_call, jobs), strict=True)
    if max(first_seconds) < SINGLE_RUN_BUDGETS * BUDGET_SECONDS:
        return measure_interleaved(*jobs), predictions
    return [
        measure_best_time(*entry) for entry in zip(jobs, first_seconds, strict=True)
    ], predictions


def run(options: Namespace) -> None:
    """Print how many times faster bagwood is with each learner, and both test scores."""
    note = (
        "Fit plus predict with 50 members, on one 80/20 split of standardised float64; SVMs use "
        f"{SVM_ROWS:,} rows. Both libraries get the same scikit-learn estimator. By name is "
        "bagwood's lead with its learner of that name, which also encodes the table."
    )
    columns = ["Learner", "Data", "ms", "Lead", "By name", "Score", "scikit-learn's", "Verdict"]
    report.print_table_header("Bagging: times faster than scikit-learn", note, columns, labels=2)
    for title in options.learners or LEARNERS:
        for name in options.sets or SETS:
            data = load_dataset(options.data, name).numeric()
            data = replace(data, X=scale(data.X))
            if title == "svm":
                data = data.take(np.random.default_rng(0).permutation(len(data))[:SVM_ROWS])
            learner = LEARNERS[title][0 if data.classifies else 1]
            if learner is None:
                continue
            if title == "logistic" and data.y.max() == 1:
                learner = learner.estimator
            subsets = data.split(seed=0)
            # Workers would inherit this process's BLAS thread limit and oversubscribe the cores.
            workers = parallel_config("loky", inner_max_num_threads=1)
            libraries_and_learners = [(bagwood, learner), (sklearn.ensemble, learner)]
            if title not in ("general", "pipeline"):
                libraries_and_learners.append((bagwood, title))
            with workers, warnings.catch_warnings(action="ignore"):
                seconds, predictions = _time_jobs(
                    [_make_job(*entry, *subsets, options) for entry in libraries_and_learners]
                )
            bagwood_seconds, peer_seconds, named_seconds = [*seconds, np.nan][:3]
            speedup = peer_seconds / bagwood_seconds
            report.print_row(
                title,
                name,
                f"{bagwood_seconds * 1e3:,.0f}",
                *map(report.format_ratio, (speedup, peer_seconds / named_seconds)),
                *(f"{compute_score(subsets[1], entry):.3f}" for entry in predictions[:2]),
                report.format_verdict(speedup, low=LEARNERS[title].target),
            )
