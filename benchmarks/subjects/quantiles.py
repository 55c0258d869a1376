"""Benchmark the quantile forest against quantile-forest."""

from argparse import Namespace

import numpy as np
import quantile_forest
from sklearn.metrics import mean_pinball_loss

import bagwood
from harness import report
from harness.data import REGRESSION_SETS, BenchmarkData, get_tree_count, load_dataset
from harness.timing import measure_best_time, time_call

QUANTILES = [0.05, 0.25, 0.5, 0.75, 0.95]


def run(options: Namespace) -> None:
    """Print one table."""
    report.print_table_header(
        "Quantile forest",
        f"Fit plus predict, for the quantiles {QUANTILES} of a fifth of the rows, as float32. The "
        "pinball loss is a multiple of the peer's. Target: 8x at equal loss. "
        f"{report.format_versions(['quantile-forest'])}.",
        ["Data", "Trees", "Least leaf", "Seconds", "Times faster", "Pinball loss"],
    )
    for name in options.sets or sorted(REGRESSION_SETS):
        train, test = load_dataset(options.data, name).numeric("float32").split(0)
        for leaf in (1, 5):
            trees = options.trees or get_tree_count(name)
            parameters = {
                "n_estimators": trees,
                "min_samples_leaf": leaf,
                "n_jobs": options.threads,
            }
            (bagwood_seconds, bagwood_loss), (peer_seconds, peer_loss) = (
                _measure_model(
                    library.RandomForestQuantileRegressor(**parameters, random_state=0), train, test
                )
                for library in (bagwood, quantile_forest)
            )
            figures = (
                f"{bagwood_seconds:.3f}",
                report.format_ratio(peer_seconds / bagwood_seconds),
                f"{bagwood_loss / peer_loss:.3f}",
            )
            report.print_row(name, trees, leaf, *figures)


def _measure_model(model, train: BenchmarkData, test: BenchmarkData) -> tuple[float, float]:
    def job() -> np.ndarray:
        return model.fit(train.X, train.y).predict(test.X, quantiles=QUANTILES)

    seconds, predictions = time_call(job)
    is_bagwood = isinstance(model, bagwood.RandomForestQuantileRegressor)  # It may have compiled.
    losses = [
        mean_pinball_loss(test.y, predictions[:, k], alpha=q) for k, q in enumerate(QUANTILES)
    ]
    return measure_best_time(job, None if is_bagwood else seconds), float(np.mean(losses))
