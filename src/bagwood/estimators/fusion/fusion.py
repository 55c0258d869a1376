"""Late fusion: fit one model per data source, and combine their predictions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from bagwood.engine.prediction.member_predictor import MemberStatistics
from bagwood.estimators.bagging.bagging import BaggingClassifier, BaggingRegressor
from bagwood.estimators.base.docstrings import document_estimator
from bagwood.estimators.base.regressor import BaseRegressor
from bagwood.estimators.forest.random_forest import RandomForestClassifier, RandomForestRegressor
from bagwood.estimators.fusion.base_fusion import BaseFusion
from bagwood.estimators.oob.attributes import make_mean_only_statistics
from bagwood.estimators.oob.mixins import PredictionIntervalMixin, PredictionSetMixin, check_method

_PARAMETERS = {
    "sources": (
        "dict or None",
        "Maps each source name to a list of column names or indices, or to a slice. With None, "
        'each entry of a dict X is a source, and any other X is the one source "all".',
    ),
    "estimator": (
        "estimator, str, dict or None",
        "The model of every source, or a dict of those by source. None, or a source that the dict "
        "omits, means a random forest. A bagging learner name means that learner, bagged.",
    ),
    "fusion": (
        '"weights", "average" or "vote"',
        '"weights" learns a non-negative weight for each source from held-out predictions. '
        '"vote" takes the majority class, or the median in regression.',
    ),
    "n_estimators": (
        'int or "auto"',
        "The number of members of each model that is given by name or None.",
    ),
    "n_folds": (
        "int",
        "The number of folds: for a model other than bagwood's forests and bagging, which predict "
        "out of bag, and for the weights used by `oob_score_`.",
    ),
    "oob_score": (
        "bool or callable",
        "Whether to score each row with models and weights not fitted to it. A callable is "
        "the metric, `metric(y_true, y_pred)`, and receives classes as indices into `classes_`.",
    ),
    "n_jobs": ("int or None", "Passed to each model that is given by name or None."),
    "random_state": (
        "int, RandomState or None",
        "Seeds the folds, and each model whose `random_state` is None.",
    ),
}
_ATTRIBUTES = {
    "estimators_ : dict": "Each source's fitted model, by its name.",
    "weights_ : dict": (
        "Each source's weight in a row with all sources. In classification they sum to 1, unless "
        "no source outperforms the class priors. In regression they multiply the sources' "
        "deviations from the mean target, and may sum to more than 1."
    ),
}
_HELD_OUT = "With `oob_score`: each training row's cross-fitted prediction."


@document_estimator(
    _PARAMETERS,
    _ATTRIBUTES | {"oob_decision_function_ : ndarray of shape (n_samples, n_classes)": _HELD_OUT},
)
class FusionClassifier(PredictionSetMixin, BaseFusion):
    """A classifier for each source of data. A row is predicted from the sources that it has."""

    _forest_class = RandomForestClassifier
    _bagging_class = BaggingClassifier

    def __init__(
        self,
        sources: Mapping[str, Any] | None = None,
        estimator: Any = None,
        *,
        fusion: str = "weights",
        n_estimators: int | str = 100,
        n_folds: int = 5,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Predict the fused class probabilities. A row with no source gets the class priors.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), in the order of `classes_`
        """
        return self._predict_fused(X)

    def predict_members(self, X: Any, method: str = "predict") -> Any:
        """Return each source's label or, with method="predict_proba", its class probabilities.

        Returns
        -------
        array of shape (n_samples, n_sources), or (n_samples, n_sources, n_classes)
            Where a row lacks the source, its label is masked and its probabilities are NaN.
        """
        check_method(method)
        probabilities = self._predict_sources(X)
        if method == "predict_proba":
            return probabilities
        return np.ma.array(
            self.classes_[probabilities.argmax(axis=2)], mask=np.isnan(probabilities[..., 0])
        )


@document_estimator(
    _PARAMETERS, _ATTRIBUTES | {"oob_prediction_ : ndarray of shape (n_samples,)": _HELD_OUT}
)
class FusionRegressor(BaseRegressor, PredictionIntervalMixin, BaseFusion):
    """A regressor for each source of data. A row is predicted from the sources that it has."""

    _forest_class = RandomForestRegressor
    _bagging_class = BaggingRegressor

    def __init__(
        self,
        sources: Mapping[str, Any] | None = None,
        estimator: Any = None,
        *,
        fusion: str = "weights",
        n_estimators: int | str = 100,
        n_folds: int = 5,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Return the fused prediction. A row with no source gets the mean training target."""
        return self._predict_fused(X)[:, 0]

    def predict_members(self, X: Any) -> NDArray[np.float64]:
        """Return predictions of shape (n_samples, n_sources), NaN where a row lacks the source."""
        return self._predict_sources(X)[..., 0]

    def _moments(self, X: Any, scale: float) -> MemberStatistics:
        """Return statistics without a variance, so that all intervals have the same width.

        Sources differ by design, so their variance is uninformative.
        """
        return make_mean_only_statistics(self._predict_fused(X))
