"""Time YDF's isolation forest. It runs on the older Python."""

from typing import Any

import pandas as pd

from harness.timing import measure_best_time


def measure_seconds(X: Any, trees: int, samples: int, threads: int, one_row: bool = False) -> float:
    """Return the best time to fit and score all of `X`, or to score one row if `one_row`."""
    import ydf  # The main environment, which names this function, doesn't have it.

    def columns(X: Any) -> Any:
        return X if isinstance(X, pd.DataFrame) else {"x": X}

    def fit() -> Any:
        learner = ydf.IsolationForestLearner(
            num_trees=trees, subsample_count=samples, num_threads=threads
        )
        return learner.train(columns(X), verbose=0)

    def score(model: Any, X: Any) -> Any:
        return model.predict(columns(X), num_threads=threads)

    ydf.verbose(0)
    score(model := fit(), X[:1])
    return measure_best_time(
        (lambda: score(model, X[:1])) if one_row else (lambda: score(fit(), X))
    )
