"""Bagging (Breiman 1996): the mean of many fits of one learner, each on a random sample."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import sklearn.ensemble
from numpy.random import RandomState
from numpy.typing import NDArray
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from bagwood.estimators.bagging.base_bagging import BaseBagging
from bagwood.estimators.base.docstrings import OOB_PREDICTION_DOC, document_estimator
from bagwood.estimators.base.parameters import BAGGING_CONSTRAINTS, VOTING_CONSTRAINTS
from bagwood.estimators.base.regressor import BaseRegressor
from bagwood.estimators.oob.mixins import PredictionIntervalMixin, PredictionSetMixin

_PARAMETERS = {
    "estimator": (
        "estimator, str or None",
        "The learner: any estimator or pipeline, or the name of one that accepts a raw table. "
        'Classification: "logistic", "softmax", "ridge", "id3", "c4.5" or "naive_bayes". '
        'Regression: "linear", "ridge" or "lasso". Both: "svm", "knn" or "cart" (the default).',
    ),
    "max_samples": (
        "int, float or None",
        "The number of rows sampled per member; None means n_samples. A float is a fraction of the "
        "number of rows or of the sum of `sample_weight`, whichever is larger.",
    ),
    "max_features": ("int or float", "The number or fraction of features sampled per member."),
    "bootstrap": ("bool", "Whether rows are sampled with replacement."),
    "bootstrap_features": ("bool", "Whether features are sampled with replacement."),
    "n_jobs": (
        "int or None",
        "The number of workers. None is every core that the process may use, but starts processes "
        "only for a fit of several seconds.",
    ),
    "random_state": ("int, RandomState or None", "Seeds the sampling and each member."),
    "warm_start": ("bool", "Whether `fit` keeps the fitted members and adds more."),
}
_ATTRIBUTES = {
    "estimators_features_ : list of ndarray": "The column indices that form each member's X."
}


def _members_have_decision_function(model: BaseBagging) -> bool:
    learners = [model._learner]
    if model.__sklearn_is_fitted__():
        learners = [group.members.recipe.learner for group in model._fitted.parts]
    return all(hasattr(learner, "decision_function") for learner in learners)


@sklearn.ensemble.BaggingClassifier.register
@document_estimator(_PARAMETERS, _ATTRIBUTES)
class BaggingClassifier(PredictionSetMixin, BaseBagging):
    """Bagging for any classifier. Members are fitted in batches where the learner allows."""

    _parameter_constraints: ClassVar[dict[str, Any]] = BAGGING_CONSTRAINTS | VOTING_CONSTRAINTS

    def __init__(
        self,
        estimator: Any = None,
        n_estimators: int | str = 10,
        *,
        max_samples: float | None = None,
        max_features: float = 1.0,
        bootstrap: bool = True,
        bootstrap_features: bool = False,
        sampling: str | None = None,
        oob_score: bool | Callable[..., float] = False,
        voting: str = "soft",
        warm_start: bool = False,
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    def predict(self, X: Any, **params: Any) -> NDArray:
        """Predict the class with the highest probability; on a tie, the first in `classes_`."""
        labels = self._average_predictions(X, "predict", self._method, params).argmax(axis=1)
        return self.classes_[labels]

    def predict_proba(self, X: Any, **params: Any) -> NDArray[np.float64]:
        """Predict class probabilities as the mean of the members' probabilities.

        With hard voting, or if the members have no `predict_proba`, these are vote fractions.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), in the order of `classes_`
        """
        return self._average_predictions(X, "predict_proba", self._method, params)

    def predict_log_proba(self, X: Any, **params: Any) -> NDArray[np.float64]:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self._average_predictions(X, "predict_log_proba", self._method, params))

    @available_if(_members_have_decision_function)
    def decision_function(self, X: Any, **params: Any) -> NDArray[np.float64]:
        """Return the members' mean decision function. A member scores unsampled classes as -1."""
        scores = self._average_predictions(X, "decision_function", "decision_function", params)
        return scores[:, 1] if scores.shape[1] == 2 else scores


@sklearn.ensemble.BaggingRegressor.register
@document_estimator(_PARAMETERS, _ATTRIBUTES | OOB_PREDICTION_DOC)
class BaggingRegressor(BaseRegressor, PredictionIntervalMixin, BaseBagging):
    """Bagging for any regressor. Members are fitted in batches where the learner allows."""

    _parameter_constraints: ClassVar[dict[str, Any]] = BAGGING_CONSTRAINTS
    _warns_of_column_vector = False

    def __init__(
        self,
        estimator: Any = None,
        n_estimators: int | str = 10,
        *,
        max_samples: float | None = None,
        max_features: float = 1.0,
        bootstrap: bool = True,
        bootstrap_features: bool = False,
        sampling: str | None = None,
        oob_score: bool | Callable[..., float] = False,
        warm_start: bool = False,
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    def predict(self, X: Any, **params: Any) -> NDArray[np.float64]:
        """Predict the mean of the members' predictions, with one column per output if several."""
        means = self._average_predictions(X, "predict", "predict", params)
        return means[:, 0] if means.shape[1] == 1 else means

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
