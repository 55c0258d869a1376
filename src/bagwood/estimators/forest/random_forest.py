"""Random forests (Breiman 2001): bootstrap samples, and the best split of random features."""

from collections.abc import Callable
from typing import Any

import sklearn.ensemble
from numpy.random import RandomState
from numpy.typing import ArrayLike

from bagwood.estimators.base.docstrings import OOB_PREDICTION_DOC, document_estimator
from bagwood.estimators.forest.supervised_forest import BaseForestClassifier, BaseForestRegressor
from bagwood.estimators.tree.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor


@sklearn.ensemble.RandomForestClassifier.register
@document_estimator()
class RandomForestClassifier(BaseForestClassifier):
    """A random forest classifier."""

    _member_class = DecisionTreeClassifier
    _random_splits = False

    def __init__(
        self,
        n_estimators: int | str = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: ArrayLike | None = None,
        max_bins: int | None = 256,
        bootstrap: bool = True,
        max_samples: float | None = None,
        sampling: str | None = None,
        oob_score: bool | Callable[..., float] = False,
        class_weight: Any = None,
        voting: str = "soft",
        categorical_features: Any = "auto",
        n_jobs: int | None = None,
        random_state: int | RandomState | None = None,
        verbose: int = 0,
        warm_start: bool = False,
    ) -> None:
        self._store_parameters(locals())


@sklearn.ensemble.RandomForestRegressor.register
@document_estimator(attributes=OOB_PREDICTION_DOC)
class RandomForestRegressor(BaseForestRegressor):
    """A random forest regressor."""

    _member_class = DecisionTreeRegressor
    _random_splits = False

    def __init__(
        self,
        n_estimators: int | str = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: ArrayLike | None = None,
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
