"""The base class of `FusionClassifier` and `FusionRegressor`."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import MetaEstimatorMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions

from bagwood.data.table import check_lengths
from bagwood.estimators.base.estimator import BaseModel, FittedState
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.estimators.base.folds import make_fold_masks
from bagwood.estimators.base.parameters import BAGGING_CONSTRAINTS
from bagwood.estimators.fusion.combiners import COMBINERS, AverageCombiner
from bagwood.estimators.fusion.source_fitting import SourceTrainer, predict_source
from bagwood.estimators.fusion.sources import SourceData, SourceLayout, annotate_source_errors
from bagwood.estimators.oob.attributes import compute_oob_attributes, make_mean_only_statistics
from bagwood.members.base.seeding import clone_with_seed


@dataclass
class FusionState(FittedState):
    layout: SourceLayout
    rule: AverageCombiner
    n_outputs: ClassVar[int] = 1


class BaseFusion(MetaEstimatorMixin, BaseModel):
    # Otherwise a search that routes `groups` to its splitter would require a request here too.
    __metadata_request__fit: ClassVar[dict[str, Any]] = {"groups": False}

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "sources": [Mapping, None],
        "estimator": [HasMethods(["fit", "predict"]), str, dict, None],
        "fusion": [StrOptions(set(COMBINERS))],
        "n_folds": [Interval(Integral, 2, None, closed="left")],
    } | {
        name: BAGGING_CONSTRAINTS[name]
        for name in ("n_estimators", "oob_score", "n_jobs", "random_state")
    }
    _forest_class: ClassVar[type]
    _bagging_class: ClassVar[type]

    sources: Mapping[str, Any] | None
    estimator: Any
    fusion: str
    n_estimators: int | str
    n_folds: int
    oob_score: bool | Callable[..., float]
    estimators_: dict[str, Any]
    _fitted: FusionState
    _validate_targets: Callable[[Any, Any], FitTargets]

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit each source's model. If this fails or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, dataframe, or dict of those
            One table, whose columns `sources` groups; or a dict from source name to data, all
            with the same rows in the same order. A row lacks a source if all its values there are
            missing. In a sparse matrix, that is a row that stores NaN and nothing else.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), default=None
            Row weights for each model and for the fusion. Rows of weight 0 are ignored.
        groups : array-like of shape (n_samples,), default=None
            Rows with the same value are held out together.

        Returns
        -------
        self
        """
        self._validate_params()
        fit_targets = self._validate_targets(y, sample_weight).attach_groups(groups)
        seed = self._draw_seed()
        layout, sources = SourceLayout.from_input(X, self.sources, type(self).__name__)
        trainers = self._make_source_trainers(layout.names, sources, fit_targets, seed)
        models = {}
        held_out = np.full((len(fit_targets.y), len(trainers), fit_targets.n_classes or 1), np.nan)
        for index, (name, trainer) in enumerate(trainers.items()):
            with annotate_source_errors(name):
                if self.fusion == "weights" or self.oob_score:
                    models[name], held_out[:, index] = trainer.fit_and_hold_out(self.n_folds, seed)
                else:
                    models[name] = trainer.fit()
        combiner = self._fit_combiner(held_out, fit_targets, fit_targets.is_active)
        weights = combiner.compute_weights(np.full(len(models), True)).tolist()
        attributes = fit_targets.fitted_attributes | {
            "weights_": dict(zip(models, weights, strict=True))
        }
        if self.oob_score:
            fused = self._cross_fit(held_out, fit_targets, seed)
            attributes |= compute_oob_attributes(
                make_mean_only_statistics(fused), fit_targets, self.oob_score, False
            )
        self._set_fitted_state(
            FusionState(layout.schema, layout, combiner), estimators_=models, **attributes
        )
        return self

    def _make_source_trainers(
        self,
        names: tuple[str, ...],
        sources: dict[str, SourceData],
        fit_targets: FitTargets,
        seed: int,
    ) -> dict[str, SourceTrainer]:
        estimator_by_source = self.estimator
        if not isinstance(estimator_by_source, dict):
            estimator_by_source = dict.fromkeys(names, estimator_by_source)
        if unknown := [name for name in estimator_by_source if name not in names]:
            raise ValueError(f"estimator names {unknown[0]!r}, but the sources are {list(names)}.")
        active_rows = fit_targets.is_active
        trainers = {}
        for name in names:
            if name in sources:
                check_lengths(len(sources[name].has_source), len(active_rows))
            if name not in sources or not (rows := sources[name].has_source & active_rows).any():
                raise ValueError(
                    f"No training row has the source {name!r}: all its values are missing, or "
                    "in rows with sample_weight 0. Remove that source."
                )
            with annotate_source_errors(name):
                # Seed by name, so that a source's model doesn't depend on the other sources.
                random_state = seed + zlib.crc32(name.encode(errors="replace"))
                learner = clone_with_seed(
                    self._make_source_model(estimator_by_source.get(name)),
                    random_state,
                    keep_given=True,
                )
            trainers[name] = SourceTrainer(learner, sources[name], rows, fit_targets)
        return trainers

    def _make_source_model(self, estimator: Any) -> Any:
        ensemble_params = {"n_estimators": self.n_estimators, "n_jobs": self._n_jobs}
        if estimator is None:
            return self._forest_class(**ensemble_params)
        if isinstance(estimator, str):
            return self._bagging_class(estimator, **ensemble_params)
        if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")):
            raise TypeError(f"Expected an estimator, a learner name or None. Got {estimator!r}.")
        expected = get_tags(self).estimator_type
        actual = (
            get_tags(estimator).estimator_type if hasattr(estimator, "__sklearn_tags__") else None
        )
        if actual not in (expected, None):
            raise ValueError(
                f"{type(self).__name__} needs a {expected}, but {estimator!r} is a {actual}."
            )
        return estimator

    def _fit_combiner(
        self, held_out: NDArray, fit_targets: FitTargets, rows: NDArray[np.bool_]
    ) -> AverageCombiner:
        targets = fit_targets.y[rows, None]
        if fit_targets.n_classes:
            targets = targets == np.arange(fit_targets.n_classes)
        weights = (
            np.ones(rows.sum())
            if fit_targets.sample_weight is None
            else fit_targets.sample_weight[rows]
        )
        return COMBINERS[self.fusion].fit(
            held_out[rows], targets, weights / weights.sum(), bool(fit_targets.n_classes)
        )

    def _cross_fit(
        self, held_out: NDArray, fit_targets: FitTargets, seed: int
    ) -> NDArray[np.float64]:
        """Fuse each row's held-out predictions with a combiner that was fitted without its fold."""
        fused = np.full_like(held_out[:, 0], np.nan)
        active_rows = fit_targets.is_active
        for test_rows in make_fold_masks(fit_targets, active_rows, self.n_folds, seed):
            fused[test_rows] = self._fit_combiner(
                held_out, fit_targets, active_rows & ~test_rows
            ).fuse_predictions(held_out[test_rows])
        return fused

    def _predict_fused(self, X: Any) -> NDArray[np.float64]:
        predictions = self._predict_sources(X)
        return self._fitted.rule.fuse_predictions(predictions)

    def _predict_sources(self, X: Any) -> NDArray[np.float64]:
        """Return (rows, sources, columns) predictions, NaN where a row lacks the source."""
        fitted = self._require_fitted()
        classes = getattr(self, "classes_", None)
        sources = fitted.layout.split_sources(X, type(self).__name__)
        n_rows = len(next(iter(sources.values())).has_source)
        predictions = np.full((n_rows, len(self.estimators_), len(fitted.rule.baseline)), np.nan)
        for index, (name, model) in enumerate(self.estimators_.items()):
            if name in sources and (rows := sources[name].has_source).any():
                with annotate_source_errors(name):
                    predictions[rows, index] = predict_source(
                        model, sources[name].select_rows(rows), classes
                    )
        return predictions

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """A dict of estimators adds `estimator__SOURCE` and `estimator__SOURCE__PARAMETER`."""
        params = super().get_params(deep)
        if deep and isinstance(self.estimator, dict):
            for name, model in self.estimator.items():
                model_params = model.get_params() if hasattr(model, "get_params") else {}
                params[f"estimator__{name}"] = model
                params |= {
                    f"estimator__{name}__{key}": value for key, value in model_params.items()
                }
        return params

    def set_params(self, **params: Any) -> Self:
        """Set any of the parameters that `get_params` lists."""
        if not isinstance(params.get("estimator", self.estimator), dict):
            return super().set_params(**params)
        nested_keys = sorted(key for key in params if key.startswith("estimator__"))
        super().set_params(
            **{key: value for key, value in params.items() if key not in nested_keys}
        )
        for key in nested_keys:  # Sorted, so that a model is set before its parameters.
            name, _, parameter_name = key.removeprefix("estimator__").partition("__")
            if not parameter_name:
                self.estimator = self.estimator | {name: params[key]}
            elif hasattr(self.estimator.get(name), "set_params"):
                self.estimator[name].set_params(**{parameter_name: params[key]})
            else:
                raise ValueError(f"Invalid parameter {key!r}: {name!r} has no estimator object.")
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        if hasattr(self.estimator, "__sklearn_tags__"):
            learner_tags = get_tags(self.estimator).input_tags
            tags.input_tags.allow_nan, tags.input_tags.sparse = (
                learner_tags.allow_nan,
                learner_tags.sparse,
            )
        return tags
