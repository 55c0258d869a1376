"""Compare test scores with scikit-learn's on the same splits."""

import itertools
from argparse import Namespace
from typing import Any

import joblib
import numpy as np
import sklearn

from harness import report
from harness.data import TREE_COUNTS, BenchmarkData, get_tree_count, load_dataset
from harness.environment import CHECKOUT
from harness.libraries import TITLES, Forest

SMALL_ROWS = 5_000
NOTE = (
    "Accuracy or R², times 100, on 80/20 splits of the same array (strings as ordinal codes, gaps "
    "left as NaN). The difference is bagwood's less scikit-learn's, ± its standard error. "
    "Target: no lower than -0.3 less two standard errors."
)
COLUMNS = ["Data", "Trees", "Splits", "scikit-learn", "bagwood", "Difference", "Verdict"]


def run(options: Namespace) -> None:
    """Print a table for each forest, on whole and on blanked data."""
    # joblib keys the scores by the models' parameters and the data's contents.
    cache = joblib.Memory(CHECKOUT / ".bench_cache" / sklearn.__version__, verbose=0)
    scorers = {"scikit-learn": cache.cache(_score_models), "bagwood": _score_models}
    for kind, blank in itertools.product(options.forests, (False, True)):
        report.print_table_header(
            TITLES[kind] + (", a fifth of values blanked" if blank else ""), NOTE, COLUMNS
        )
        for name in options.sets or TREE_COUNTS:
            data = load_dataset(options.data, name)
            data = (data.blanked() if blank else data).numeric(impute=False)
            small = len(data) < SMALL_ROWS
            splits = options.splits or (50 if small else 5)
            trees = options.trees or (100 if small else max(10, get_tree_count(name) // 4))
            forest = Forest(kind, trees, options.threads)
            peer_scores, bagwood_scores = (
                score([forest.build(library, data, seed) for seed in range(splits)], data)
                for library, score in scorers.items()
            )
            gain = report.Estimate.mean(bagwood_scores - peer_scores)
            means = f"{peer_scores.mean():.2f}", f"{bagwood_scores.mean():.2f}"
            verdict = report.format_verdict(gain.value + 2 * gain.error, low=-0.3)
            report.print_row(name, trees, splits, *means, f"{gain:+.2f}", verdict)


def _score_models(models: list[Any], data: BenchmarkData) -> np.ndarray:
    """Score each model on a split of its own, in points."""
    scores = []
    for seed, model in enumerate(models):
        train, test = data.split(seed)
        scores.append(sklearn.clone(model).fit(train.X, train.y).score(test.X, test.y))
    return 100 * np.array(scores)
