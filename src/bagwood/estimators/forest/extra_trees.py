"""Extra trees (Geurts, Ernst and Wehenkel 2006): the best of a few random thresholds."""

from collections.abc import Callable
from typing import Any

import sklearn.ensemble
from numpy.random import RandomState
from numpy.typing import ArrayLike

from bagwood.estimators.base.docstrings import OOB_PREDICTION_DOC, document_estimator
from bagwood.estimators.forest.supervised_forest import BaseForestClassifier, BaseForestRegressor
from bagwood.estimators.tree.decision_tree import ExtraTreeClassifier, ExtraTreeRegressor


@sklearn.ensemble.ExtraTreesClassifier.register
@document_estimator()
class ExtraTreesClassifier(BaseForestClassifier):
    """An extra-trees (extremely randomized trees) classifier.

    By default every tree is fitted on all rows, so no row is out of bag. `oob_score` then grows an
    auxiliary forest with `bootstrap=True`, scores it, and discards it.
    """

    _member_class = ExtraTreeClassifier
    _random_splits = True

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
        bootstrap: bool = False,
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


@sklearn.ensemble.ExtraTreesRegressor.register
@document_estimator(attributes=OOB_PREDICTION_DOC)
class ExtraTreesRegressor(BaseForestRegressor):
    """An extra-trees (extremely randomized trees) regressor.

    By default every tree is fitted on all rows, so no row is out of bag. `oob_score` then grows an
    auxiliary forest with `bootstrap=True`, scores it, and discards it.
    """

    _member_class = ExtraTreeRegressor
    _random_splits = True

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
        bootstrap: bool = False,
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
