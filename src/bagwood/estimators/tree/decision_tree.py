"""Single trees: CART (Breiman et al. 1984) and the extremely randomized tree."""

from typing import Any, ClassVar

import sklearn.tree
from numpy.random import RandomState
from numpy.typing import ArrayLike, NDArray

from bagwood.estimators.base.classifier import BaseTreeClassifier
from bagwood.estimators.base.docstrings import document_estimator
from bagwood.estimators.base.parameters import (
    TREE_CLASSIFIER_CONSTRAINTS,
    TREE_REGRESSOR_CONSTRAINTS,
)
from bagwood.estimators.base.regressor import BaseTreeRegressor
from bagwood.estimators.tree.base_decision_tree import UNROUTED_CHECK_INPUT, BaseDecisionTree


@sklearn.tree.DecisionTreeClassifier.register
@document_estimator()
class DecisionTreeClassifier(BaseTreeClassifier, BaseDecisionTree):
    """A decision tree classifier. By default it evaluates every split of every feature."""

    _parameter_constraints: ClassVar[dict[str, Any]] = TREE_CLASSIFIER_CONSTRAINTS
    _balances_by_weight = False  # As in scikit-learn, whose forests differ from its trees.
    __metadata_request__predict_proba = UNROUTED_CHECK_INPUT

    def __init__(
        self,
        *,
        criterion: str = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: ArrayLike | None = None,
        max_bins: int | None = None,
        class_weight: Any = None,
        categorical_features: Any = "auto",
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())

    def predict(self, X: Any, check_input: bool = True) -> NDArray:
        """Predict the weighted majority class of each row's leaf. Ties go to the first class."""
        return super().predict(X)

    def predict_proba(self, X: Any, check_input: bool = True) -> Any:
        """Predict the probabilities of `classes_`, as a list of arrays for multi-output."""
        return super().predict_proba(X)


@sklearn.tree.DecisionTreeRegressor.register
@document_estimator()
class DecisionTreeRegressor(BaseTreeRegressor, BaseDecisionTree):
    """A decision tree regressor. By default it evaluates every split of every feature."""

    _parameter_constraints: ClassVar[dict[str, Any]] = TREE_REGRESSOR_CONSTRAINTS

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: ArrayLike | None = None,
        max_bins: int | None = None,
        categorical_features: Any = "auto",
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())

    def predict(self, X: Any, check_input: bool = True) -> NDArray:
        """Predict the value of each row's leaf, with one column per output for multi-output."""
        return super().predict(X)


@sklearn.tree.ExtraTreeClassifier.register
@document_estimator()
class ExtraTreeClassifier(DecisionTreeClassifier):
    """An extremely randomized tree classifier: each split is the best of a few random ones."""

    def __init__(
        self,
        *,
        criterion: str = "gini",
        splitter: str = "random",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: ArrayLike | None = None,
        max_bins: int | None = None,
        class_weight: Any = None,
        categorical_features: Any = "auto",
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())


@sklearn.tree.ExtraTreeRegressor.register
@document_estimator()
class ExtraTreeRegressor(DecisionTreeRegressor):
    """An extremely randomized tree regressor: each split is the best of a few random ones."""

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        splitter: str = "random",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
        monotonic_cst: ArrayLike | None = None,
        max_bins: int | None = None,
        categorical_features: Any = "auto",
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())
