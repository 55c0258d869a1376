"""Fit one source's model, and get its class probabilities or regression predictions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from bagwood.data import find_class_indices
from bagwood.estimators.bagging.base_bagging import BaseBagging
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.estimators.base.folds import make_fold_masks
from bagwood.estimators.forest.supervised_forest import BaseSupervisedForest
from bagwood.estimators.fusion.sources import SourceData


def predict_source(model: Any, X: Any, classes: NDArray | None) -> NDArray[np.float64]:
    """Return (rows, columns) predictions, one-hot if a classifier lacks `predict_proba`."""
    if classes is None:
        predictions = np.asarray(model.predict(X), dtype=float)
        return predictions.reshape(len(predictions), 1)
    if hasattr(model, "predict_proba"):
        return _expand_to_all_classes(model.predict_proba(X), model, classes)
    class_indices = find_class_indices(np.ravel(model.predict(X)), classes)
    return (class_indices[:, None] == np.arange(len(classes))).astype(float)


def _expand_to_all_classes(
    probabilities: NDArray, model: Any, classes: NDArray
) -> NDArray[np.float64]:
    """Expand `probabilities` to all `classes`, since a source's rows may lack some."""
    expanded = np.zeros((len(probabilities), len(classes)))
    expanded[:, find_class_indices(model.classes_, classes)] = probabilities
    expanded[np.isnan(expanded).any(axis=1)] = np.nan
    return expanded


def _predicts_out_of_bag(model: Any) -> bool:
    """Return whether `model` provides usable out-of-bag predictions.

    scikit-learn's ensembles don't: they ignore groups, and use 0 for a missing prediction.
    """
    if isinstance(model, BaseSupervisedForest):
        return bool(model.bootstrap or model._random_splits)
    return isinstance(model, BaseBagging) and bool(model.bootstrap) and not model.warm_start


def _get_weight_keyword(model: Any) -> str:
    if isinstance(model, Pipeline):
        if get_config()["enable_metadata_routing"]:
            return "sample_weight"
        name, final_step = model.steps[-1]
        return f"{name}__{_get_weight_keyword(final_step)}"
    if has_fit_parameter(model, "sample_weight"):
        return "sample_weight"
    raise ValueError(
        f"{type(model).__name__} does not support sample_weight. Omit it, or bag the model, "
        "since bagging samples rows in proportion to sample_weight."
    )


@dataclass(frozen=True)
class SourceTrainer:
    """The learner and training data of one source."""

    learner: Any
    source: SourceData
    rows: NDArray[np.bool_]  # Rows that have the source and a positive weight.
    fit_targets: FitTargets

    def fit(self) -> Any:
        return self._fit_rows(clone(self.learner), self.rows)

    def fit_and_hold_out(self, n_folds: int, seed: int) -> tuple[Any, NDArray[np.float64]]:
        """Return the fitted model and each row's held-out prediction, or NaN if it has none."""
        fit_targets = self.fit_targets
        classes = self.fit_targets.fitted_attributes.get("classes_")
        predictions = np.full((len(self.rows), fit_targets.n_classes or 1), np.nan)
        if _predicts_out_of_bag(self.learner):
            model = clone(self.learner)
            model = self._fit_rows(model.set_params(oob_score=model.oob_score or True), self.rows)
            if classes is None:
                predictions[self.rows, 0] = model.oob_prediction_
            else:
                probabilities = model.oob_decision_function_
                predictions[self.rows] = _expand_to_all_classes(probabilities, model, classes)
            return model, predictions
        model = self.fit()
        for test_rows in make_fold_masks(fit_targets, self.rows, n_folds, seed):
            fold_model = self._fit_rows(clone(self.learner), self.rows & ~test_rows)
            predictions[test_rows] = predict_source(
                fold_model, self.source.select_rows(test_rows), classes
            )
        return model, predictions

    def _fit_rows(self, model: Any, rows: NDArray[np.bool_]) -> Any:
        fit_targets = self.fit_targets
        params = {}
        y = fit_targets.y[rows]
        if fit_targets.n_classes:
            if y.min() == y.max() and not _predicts_out_of_bag(model):
                model = DummyClassifier()  # Many classifiers reject a single class.
            y = fit_targets.fitted_attributes["classes_"][y]
        if fit_targets.sample_weight is not None:
            params[_get_weight_keyword(model)] = fit_targets.sample_weight[rows]
        if fit_targets.group_indices is not None and has_fit_parameter(model, "groups"):
            params["groups"] = fit_targets.group_indices[rows]
        model.fit(self.source.select_rows(rows), y, **params)
        return model
