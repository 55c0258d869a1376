"""Quantile regression forests (Meinshausen 2006)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.random import RandomState
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions

from bagwood.engine.prediction.quantiles import LeafTargets
from bagwood.engine.sampling.seeds import Seeds
from bagwood.estimators.base.docstrings import OOB_PREDICTION_DOC, document_estimator
from bagwood.estimators.base.parameters import FOREST_REGRESSOR_CONSTRAINTS
from bagwood.estimators.forest.supervised_forest import BaseForestRegressor
from bagwood.estimators.tree.base_cart import CARTState, FitInputs
from bagwood.estimators.tree.decision_tree import DecisionTreeRegressor
from bagwood.parallel.threads import count_threads


@dataclass
class QuantileForestState(CARTState):
    targets: LeafTargets = field(kw_only=True)

    def concatenate(self, *others: Any) -> QuantileForestState:
        leaf_targets = self.targets.concatenate(*(other.targets for other in others))
        return replace(super().concatenate(*others), targets=leaf_targets)


def _validate_quantiles(quantiles: Any) -> NDArray[np.float64]:
    array = np.asarray(quantiles)
    is_numeric = array.dtype.kind in "iuf" and array.ndim <= 1 and array.size
    if not (is_numeric and ((array >= 0) & (array <= 1)).all()):
        raise ValueError(
            "quantiles must be a number from 0 to 1, a list of those such as [0.05, 0.5, 0.95], "
            f"or 'mean'. Got {quantiles!r}."
        )
    return array.astype(np.float64)


@document_estimator(
    {
        "default_quantiles": (
            'float, list of floats or "mean"',
            "The default `quantiles` of `predict`, used for example in a pipeline or a grid "
            "search.",
        )
    },
    OOB_PREDICTION_DOC,
)
class RandomForestQuantileRegressor(BaseForestRegressor):
    """A quantile regression forest, which predicts any quantile of the target.

    Its trees are those of `RandomForestRegressor`, and each leaf also stores the targets of all the
    training rows that reach it. Out-of-bag attributes, `predict_interval`, feature importances and
    SHAP values refer to the mean.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = FOREST_REGRESSOR_CONSTRAINTS | {
        "default_quantiles": [
            Interval(Real, 0, 1, closed="both"),
            "array-like",
            StrOptions({"mean"}),
        ]
    }
    _member_class = DecisionTreeRegressor
    _random_splits = False

    default_quantiles: Any

    def __init__(
        self,
        n_estimators: int | str = 100,
        *,
        default_quantiles: float | ArrayLike | str = 0.5,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        max_bins: int | None = 256,
        bootstrap: bool = True,
        max_samples: float | None = None,
        sampling: str | None = None,
        oob_score: bool | Callable[..., float] = False,
        categorical_features: Any = "auto",
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self._store_parameters(locals())

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self.default_quantiles, str):
            _validate_quantiles(self.default_quantiles)

    def _grow(
        self, fit_inputs: FitInputs, seeds: Seeds, n_kept: int, is_auxiliary: bool = False
    ) -> CARTState:
        state = super()._grow(fit_inputs, seeds, n_kept, is_auxiliary)
        fit_targets = fit_inputs.fit_targets
        if is_auxiliary:
            return state
        training_data = fit_inputs.table, fit_targets.y, fit_targets.sample_weight
        leaf_targets = LeafTargets.from_training_data(
            state.trees, *training_data, count_threads(self.n_jobs)
        )
        return QuantileForestState(
            state.schema, state.trees, state.settings, state.batches, targets=leaf_targets
        )

    def _replace_members(self, members: list[Any]) -> None:
        raise AttributeError(
            "The estimators_ of a quantile forest can't be replaced, because they don't store "
            "their leaves' targets. Use merge or warm_start to add trees."
        )

    def predict(self, X: Any, quantiles: float | ArrayLike | str | None = None) -> NDArray:
        """Predict quantiles of the training targets, weighted by the leaves shared with each row.

        Parameters
        ----------
        X : as in `fit`
        quantiles : float, list of floats, "mean" or None, default=None
            From 0 to 1, in any order. "mean" is what `RandomForestRegressor` predicts, and None
            is `default_quantiles`.

        Returns
        -------
        ndarray of shape (n_samples,) or, for a list, (n_samples, n_quantiles)
        """
        quantiles = self.default_quantiles if quantiles is None else quantiles
        if isinstance(quantiles, str) and quantiles == "mean":
            return super().predict(X)
        requested_quantiles = _validate_quantiles(quantiles)
        leaf_targets = self._require_fitted().targets
        predictions = leaf_targets.predict_quantiles(
            *self._read(X), requested_quantiles.ravel(), self.n_jobs
        )
        return predictions if requested_quantiles.ndim else predictions[:, 0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags
