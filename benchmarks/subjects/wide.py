"""Fit a sparse matrix that would take 160 GB as a dense one."""

from argparse import Namespace

import numpy as np
import scipy.sparse
import sklearn.ensemble

import bagwood
from harness import memory, report
from harness.data import BenchmarkData
from harness.timing import time_call

COLUMNS, NONZEROS_PER_ROW, MAX_PEAK_BYTES = 100_000, 50, 2e9


def make_documents(rows: int, seed: int) -> BenchmarkData:
    """Generate a sparse matrix with evenly spread columns, of which 1% determine the class."""
    rng = np.random.default_rng(seed)
    stride = COLUMNS // NONZEROS_PER_ROW
    columns = rng.integers(stride, size=(rows, NONZEROS_PER_ROW), dtype=np.int32)
    columns += np.arange(0, COLUMNS, stride, dtype=np.int32)
    starts = np.arange(rows + 1, dtype=np.int32) * NONZEROS_PER_ROW
    X = scipy.sparse.csr_array((rng.random(columns.size), columns.ravel(), starts), (rows, COLUMNS))
    return BenchmarkData(X, (X[:, ::100].sum(axis=1) > 0.2).astype(np.int64))


def run(options: Namespace) -> None:
    """Print each library's time, memory and score."""
    rows, trees = options.rows or 200_000, options.trees or 4
    train, test = make_documents(rows, seed=0), make_documents(2000, seed=1)
    title = f"Random forest, sparse {train.shape}, {NONZEROS_PER_ROW} values a row, {trees} trees"
    note = "Peak is the whole process's resident memory, input and libraries included."
    report.print_table_header(
        title, note, ["Library", "Fit, s", "Predict, ms", "Peak, MB", "Score", "Under 2 GB"]
    )
    for name, library in (("bagwood", bagwood), ("scikit-learn", sklearn.ensemble)):
        if name in options.libraries:
            model = library.RandomForestClassifier(trees, n_jobs=options.threads, random_state=0)
            model.fit(test.X[:50], test.y[:50]).predict(test.X)
            memory.reset_peak()
            fit = time_call(lambda estimator=model: estimator.fit(train.X, train.y))[0]
            predict, score = time_call(lambda estimator=model: estimator.score(test.X, test.y))
            peak = memory.get_peak_bytes()
            figures = f"{fit:.1f}", f"{predict * 1e3:.0f}", f"{peak / 1e6:.0f}", f"{score:.3f}"
            report.print_row(name, *figures, report.format_verdict(peak, high=MAX_PEAK_BYTES))
