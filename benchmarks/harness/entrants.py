"""A uniform fit and predict interface to the libraries, including any input encoding."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from harness.data import BenchmarkData
from harness.libraries import Forest

_ORDINAL_ENCODED_LIBRARIES = {"scikit-learn", "sklearnex"}


class FittedModel(NamedTuple):
    """A fitted model, and the function that encodes its input."""

    model: Any
    encode: Callable[[Any], Any]

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted class or value of each row of `X`."""
        return self.model.predict(self.encode(X))


def supports_task(library: str, forest: Forest, train: BenchmarkData) -> bool:
    """Return whether `library` implements this task natively."""
    sparse = scipy.sparse.issparse(train.X)
    match library:
        case "sklearnex":  # It would fall back to scikit-learn for these.
            draws_by_weight = train.weights is not None and forest.kind == "random"
            return not (sparse or draws_by_weight or pd.isna(train.X).any(axis=None))
        case "fastforest":
            return not sparse and train.weights is None and forest.max_depth is None
        case "ydf" | "treelite":  # Treelite would take a sparse matrix's zeros as missing.
            return not sparse
    return True


def convert_frame(data: BenchmarkData) -> BenchmarkData:
    """Convert `data.X` to polars if `data.as_polars` is set and polars is installed."""
    if data.as_polars and importlib.util.find_spec("polars"):
        return replace(data, X=importlib.import_module("polars").from_pandas(data.X))
    return data


def fit_model(library: str, forest: Forest, train: BenchmarkData) -> FittedModel:
    """Fit a forest, with strings as ordinal codes if the library can't take them."""
    categories = _find_categories(train.X) if library in _ORDINAL_ENCODED_LIBRARIES else {}
    encode = partial(_encode_ordinal, categories) if categories else lambda X: X
    return FittedModel(forest.fit(library, replace(train, X=encode(train.X))), encode)


def convert_to_treelite(fitted_model: FittedModel) -> FittedModel:
    """Import scikit-learn's forest into Treelite, which only predicts."""
    treelite, source = importlib.import_module("treelite"), fitted_model.model
    imported = treelite.sklearn.import_model(source)
    model = _Treelite(partial(treelite.gtil.predict, imported), getattr(source, "classes_", None))
    model.n_jobs = source.n_jobs
    return fitted_model._replace(model=model)


@dataclass
class _Treelite:
    answer: Callable[..., np.ndarray]
    classes: np.ndarray | None
    n_jobs: int = 1

    def predict(self, X: Any) -> np.ndarray:
        X = X if isinstance(X, np.ndarray) else X.to_numpy()
        predictions = self.answer(X, nthread=self.n_jobs)[:, 0]
        return (
            predictions[:, 0] if self.classes is None else self.classes[predictions.argmax(axis=1)]
        )


def _find_categories(X: Any) -> dict[str, pd.Index]:
    strings = [name for name in getattr(X, "columns", []) if "str" in str(X[name].dtype).lower()]
    return {name: pd.Index(X[name].unique().to_numpy()).dropna().sort_values() for name in strings}


def _encode_ordinal(categories: dict[str, pd.Index], X: Any) -> np.ndarray:
    """Encode strings as ordinal codes. scikit-learn's slower encoder would bias the timing."""
    codes = np.empty(X.shape, np.float32)
    for index, name in enumerate(X.columns):
        values = X[name].to_numpy()
        codes[:, index] = categories[name].get_indexer(values) if name in categories else values
    return codes
