"""YDF's forest behind scikit-learn's interface. It runs on the older Python."""

import importlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd


@dataclass
class YdfForest:
    """Trees as scikit-learn grows them: no size limit, no out-of-bag score, and soft votes."""

    extra: bool
    classifies: bool
    trees: int
    tries: int
    max_depth: int | None
    n_jobs: int
    seed: int
    is_too_large: bool = False  # For YDF's fast engines; set by the first prediction.

    def fit(self, X: Any, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        """Grow the forest."""
        import ydf  # The main environment, which imports this module, doesn't have it.

        ydf.verbose(0)
        learner = ydf.RandomForestLearner(
            label="label",
            task=ydf.Task.CLASSIFICATION if self.classifies else ydf.Task.REGRESSION,
            weights=None if sample_weight is None else "weight",
            num_trees=self.trees,
            max_depth=-1 if self.max_depth is None else self.max_depth + 1,  # It counts the root.
            min_examples=1,
            num_candidate_attributes=self.tries,
            bootstrap_training_dataset=not self.extra,
            extra_training_config=_make_random_split_config() if self.extra else None,
            sorting_strategy="IN_NODE" if self.extra else "PRESORT",  # Random cuts need no order.
            winner_take_all=False,
            compute_oob_performances=False,
            keep_non_leaf_label_distribution=False,
            num_threads=self.n_jobs,
            random_seed=self.seed,
        )
        weights = {} if sample_weight is None else {"weight": sample_weight}
        self.model = learner.train(_to_ydf_input(X, label=y, **weights), verbose=0)
        if self.classifies:
            self.classes = np.array(self.model.label_classes()).astype(int)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted class or value of each row of `X`."""
        predictions = self._answers(_to_ydf_input(X))
        if not self.classifies:
            return predictions
        return self.classes[
            predictions.argmax(axis=1) if predictions.ndim > 1 else 1 * (predictions > 0.5)
        ]

    def _answers(self, columns: Any) -> np.ndarray:
        if not self.is_too_large:
            try:
                return self.model.predict(columns, num_threads=self.n_jobs)
            except ValueError as error:
                if "too many nodes" not in str(error):
                    raise
                self.is_too_large = True
        return self.model.predict(columns, num_threads=self.n_jobs, use_slow_engine=True)


def _to_ydf_input(X: Any, **more: np.ndarray) -> Any:
    if isinstance(X, pd.DataFrame):
        return X.assign(**more) if more else X
    return {"x": X} | more


def _make_random_split_config() -> Any:
    """Configure one uniform threshold in a node's range. Only the advanced API offers this."""
    general, forest = (
        importlib.import_module(f"yggdrasil_decision_forests.learner.{name}_pb2")
        for name in ("abstract_learner", "random_forest.random_forest")
    )
    config = general.TrainingConfig()
    split = config.Extensions[forest.random_forest_config].decision_tree.numerical_split
    split.type, split.num_candidates = split.HISTOGRAM_RANDOM, 1
    return config
