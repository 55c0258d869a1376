"""The learners that bagging's `estimator` parameter accepts by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from bagwood.estimators.tree.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from bagwood.estimators.tree.multiway import C45Classifier, ID3Classifier
from bagwood.members.base.fit_task import FitTask

_create_logistic_regression = partial(LogisticRegression, max_iter=1000)

_CLASSIFIERS: dict[str, Callable[[], Any]] = {
    "ridge": RidgeClassifier,
    "logistic": _create_logistic_regression,
    "softmax": _create_logistic_regression,
    "id3": ID3Classifier,
    "c4.5": C45Classifier,
    "cart": DecisionTreeClassifier,
    "svm": SVC,
    "knn": KNeighborsClassifier,
    # Without a minimum variance, a column that is constant in one class dominates all others.
    "naive_bayes": partial(GaussianNB, var_smoothing=0.03),
}
_REGRESSORS: dict[str, Callable[[], Any]] = {
    "linear": LinearRegression,
    "ridge": Ridge,
    "lasso": partial(Lasso, alpha=0.01, max_iter=10_000),
    "cart": DecisionTreeRegressor,
    "svm": SVR,
    "knn": KNeighborsRegressor,
}
# These parameters have the target's unit, so they are specified in its standard deviations.
_TARGET_SCALED_PARAMETERS = {Lasso: ("alpha",), SVR: ("C", "epsilon", "tol")}


def create_named_learner(name: str, is_classification: bool) -> Any:
    valid, other_learners = (
        (_CLASSIFIERS, _REGRESSORS) if is_classification else (_REGRESSORS, _CLASSIFIERS)
    )
    if name in valid:
        return valid[name]()
    cause = "is not a valid learner name"
    if name in other_learners:
        cause = f"is for Bagging{'Regressor' if is_classification else 'Classifier'}"
    raise ValueError(
        f"estimator={name!r} {cause}. Pass an estimator, or one of {', '.join(map(repr, valid))}."
    )


def adapt_learner_to_task(name: str, task: FitTask, has_counts: bool) -> Any:
    """Return the variant of the learner `name` that fits the classes, outputs and X of `task`."""
    learner = task.recipe.learner
    if name == "logistic" and task.n_classes > 2:
        return OneVsRestClassifier(learner)
    if name == "knn":
        min_sample_size = min(
            int(sample_counts.sum()) for sample_counts in task.iter_member_counts()
        )
        return learner.set_params(n_neighbors=min(learner.n_neighbors, min_sample_size))
    if (
        type(learner) in _TARGET_SCALED_PARAMETERS and task.y.ndim > 1
    ):  # Each output has a different scale.
        regressor = learner if name == "lasso" else MultiOutputRegressor(learner)
        return TransformedTargetRegressor(
            regressor, transformer=StandardScaler(), check_inverse=False
        )
    return MultinomialNB() if has_counts else learner


def scale_parameters_to_target(learner: Any, task: FitTask) -> dict[str, NDArray]:
    """Return each member's parameters, scaled by the standard deviation of its sampled targets."""
    if type(learner) not in _TARGET_SCALED_PARAMETERS:
        return {}
    target_stds = np.array(
        [task.y.repeat(sample_counts).std() or 1 for sample_counts in task.iter_member_counts()]
    )
    return {
        name: getattr(learner, name) * target_stds
        for name in _TARGET_SCALED_PARAMETERS[type(learner)]
    }
