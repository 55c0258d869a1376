"""Build the same forest in each library."""

import importlib
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data import BenchmarkData
from harness.ydf_forest import YdfForest

MODULES = {
    "scikit-learn": "sklearn.ensemble",
    "sklearnex": "sklearnex.ensemble",
    "fastforest": "fastforest.core",
    "ydf": "ydf",
    "bagwood": "bagwood.estimators",
}
ON_OLDER_PYTHON = {"sklearnex", "fastforest", "ydf"}
TITLES = {"random": "Random forest", "extra": "Extra trees"}
FASTFOREST_WINDOW = 320  # Its default: the most rows that it scores in a node.


@dataclass(frozen=True)
class Forest:
    """The settings that all libraries share. `kind` is "random" or "extra"."""

    kind: str
    trees: int
    threads: int
    max_depth: int | None = None

    def build(self, library: str, train: BenchmarkData, seed: int = 0, **parameters: Any) -> Any:
        """Make an unfitted model for this data, with scikit-learn's defaults."""
        module = importlib.import_module(MODULES[library])
        columns = train.X.shape[1]
        max_features = int(columns**0.5) if train.classifies else columns
        if library == "fastforest":
            return self._fastforest(module, train, max_features, seed)
        if library == "ydf":
            settings = self.trees, max_features, self.max_depth, self.threads, seed
            return YdfForest(self.kind == "extra", train.classifies, *settings)
        parameters = {"max_depth": self.max_depth} | parameters
        name = "RandomForest" if self.kind == "random" else "ExtraTrees"
        model = getattr(module, name + ("Classifier" if train.classifies else "Regressor"))
        return model(self.trees, n_jobs=self.threads, random_state=seed, **parameters)

    def fit(self, library: str, train: BenchmarkData, seed: int = 0, **parameters: Any) -> Any:
        """Build a model and fit it."""
        weights = {} if train.weights is None else {"sample_weight": train.weights}
        model = self.build(library, train, seed, **parameters).fit(train.X, train.y, **weights)
        if library == "sklearnex" and not hasattr(model, "_onedal_estimator"):
            raise RuntimeError("sklearnex fell back to scikit-learn, so its times are not its own.")
        return model

    def _fastforest(self, module: Any, train: BenchmarkData, max_features: int, seed: int) -> Any:
        """Build a fastforest model with full trees on all rows. It still scores only a window."""
        os.environ["RAYON_NUM_THREADS"] = str(self.threads)  # Read once, at a process's first fit.
        columns = train.X.shape[1]
        model = module.FastForestClassifier if train.classifies else module.FastForest
        return model(
            self.trees,
            min_node_size=2,
            bootstrap_fraction=1.0,
            bootstrap_max=len(train),
            replacement=self.kind == "random",
            random_splitter=self.kind == "extra",
            max_features=max_features / columns,
            max_node_samples=FASTFOREST_WINDOW,
            # Its random splitter proposes window * sqrt(tries) / divisor cuts, and at least four.
            # The default would do far more work than extra trees' one threshold per feature.
            cutoff_divisor=FASTFOREST_WINDOW / max_features**0.5,
            target_statistics=False,  # It would add columns of its own, which cost it time.
            missing_values=[math.nan] * columns if isinstance(train.X, np.ndarray) else None,
            allow_new_missing=True,
            seed=seed,
        )
