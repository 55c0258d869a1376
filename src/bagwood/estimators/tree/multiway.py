"""Quinlan's multiway trees, with one branch per category: ID3 (1986) and C4.5 (1993, 1996)."""

import abc
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval

from bagwood.data import Table
from bagwood.data.indexing import EncodedInput
from bagwood.engine.grower.multiway import (
    MultiwayParameters,
    RankedTable,
    compute_case_weights,
    grow_multiway_tree,
)
from bagwood.engine.prediction.multiway import MultiwayPredictor
from bagwood.estimators.base.classifier import BaseTreeClassifier
from bagwood.estimators.base.docstrings import document_estimator
from bagwood.estimators.base.estimator import TreeState
from bagwood.estimators.base.parameters import TREE_CLASSIFIER_CONSTRAINTS
from bagwood.estimators.tree.rules import RulesMixin
from bagwood.parallel.threads import count_threads

_MAX_FRACTIONAL_ROWS = 256  # A lower limit starts to change the trees on real data sets.

_PARAMETER_DOCS = {
    "class_weight": (
        'dict, "balanced" or None',
        'Class weights, which multiply the row weights. "balanced" gives the classes equal '
        "total weight.",
    ),
    "confidence": (
        "float",
        "The pruning confidence factor, at most 0.5: the probability that a leaf's true error "
        "rate exceeds its estimate. Lower values prune more.",
    ),
    "min_cases": ("float", "The minimum weight required in at least two branches of a split."),
    "min_weight_fraction_leaf": (
        "float",
        "The minimum fraction of the total weight required in at least two branches of a split.",
    ),
    "prune": (
        "bool",
        "Whether to prune. Subtrees that don't reduce the training error are always removed.",
    ),
    "subtree_raising": (
        "bool",
        "Whether pruning may replace a split with its highest-weight branch, as well as with "
        "a leaf.",
    ),
}
_ATTRIBUTE_DOCS = {
    "gains_ : ndarray of shape (n_features,)": (
        "The information gain, in bits, of each feature's best split at the root, or 0 if it "
        "has no valid split. C4.5 subtracts the bits needed to encode a threshold."
    ),
    "gain_ratios_ : ndarray of shape (n_features,)": (
        "Each gain divided by the entropy of its split."
    ),
    "feature_importances_ : ndarray of shape (n_features,)": "The normalized decrease in entropy.",
}


@dataclass
class _MultiwayTreeState(TreeState):
    depth: int

    @property
    def tree(self) -> MultiwayPredictor:
        return self.get_or_compute("predictor", lambda: MultiwayPredictor.from_trees(self.trees))


class BaseMultiwayTree(BaseTreeClassifier, RulesMixin, abc.ABC):
    """The base class of ID3 and C4.5, which differ only in their `MultiwayParameters`."""

    _uses_fractional_rows = True
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        name: TREE_CLASSIFIER_CONSTRAINTS[name]
        for name in ("max_depth", "class_weight", "categorical_features")
    }

    max_depth: int | None
    _fitted: _MultiwayTreeState

    @abc.abstractmethod
    def _make_multiway_parameters(self) -> MultiwayParameters: ...

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the tree. If this fails or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : array, list of rows, dataframe or dict of columns, of shape (n_samples, n_features)
            It may contain numbers, text, categories, booleans, dates and missing values.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), default=None
            The number of cases that each row represents; 0 excludes it. Weights with a mean
            below 1 are rescaled to a mean of 1.

        Returns
        -------
        self
        """
        self._validate_params()
        self._reject_sparse(X)
        fit_targets = self._validate_targets(y, sample_weight)
        schema, table = self._learn_table(X, fit_targets.sample_weight)
        table.check_length(len(fit_targets.y))
        case_weights = compute_case_weights(
            table.n_rows, fit_targets.sample_weight, fit_targets.class_weight
        )
        ranked_table = RankedTable.from_table(
            table, np.flatnonzero(case_weights), count_threads(self._n_jobs)
        )
        result = grow_multiway_tree(
            ranked_table,
            fit_targets.y,
            fit_targets.n_classes,
            case_weights,
            self._make_multiway_parameters(),
        )
        self._set_fitted_state(
            _MultiwayTreeState(schema, result.trees, result.depth),
            **fit_targets.fitted_attributes,
            gains_=result.gains,
            gain_ratios_=result.gain_ratios,
            feature_importances_=result.decreases / (result.decreases.sum() or 1),
        )
        return self

    def _reject_sparse(self, X: Any) -> None:
        if scipy.sparse.issparse(X.table.values if isinstance(X, EncodedInput) else X):
            raise TypeError(
                f"{type(self).__name__} doesn't take sparse input. Use DecisionTreeClassifier, "
                "or make it dense with X.toarray()."
            )

    def _read_dense(self, X: Any) -> Table:
        self._reject_sparse(X)
        return self._read(X)[1]

    def _predict_probabilities(self, X: Any) -> NDArray[np.float64]:
        table = self._read_dense(X)
        return self._fitted.tree.predict_probabilities(table, self._n_jobs)

    def _predict_labels(self, X: Any) -> NDArray[np.intp]:
        table = self._read_dense(X)
        return self._fitted.tree.predict_labels(table, self._n_jobs)

    def apply(self, X: Any) -> NDArray[np.intp]:
        """Return the id of the leaf that each row reaches, with nodes numbered breadth-first.

        A row that prediction would distribute over several branches follows the one with most
        weight.
        """
        table = self._read_dense(X)
        return self._fitted.tree.find_leaves(table, self._n_jobs)

    def get_depth(self) -> int:
        """Return the maximum number of splits between the root and a leaf."""
        self._require_fitted()
        return self._fitted.depth

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        return int(np.count_nonzero(self._require_fitted().trees.arrays.nodes["child"] == 0))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags


@document_estimator(parameters=_PARAMETER_DOCS, attributes=_ATTRIBUTE_DOCS)
class ID3Classifier(BaseMultiwayTree):
    """ID3: split by information gain until each leaf is pure or its rows are indistinguishable.

    A categorical feature gets one branch per category. A numeric feature is split in two at the
    threshold with the highest gain. A training row with a missing value follows one branch, as if
    sampled by the branch weights. In prediction, a row with a missing value or an unseen category
    is distributed over all branches.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = BaseMultiwayTree._parameter_constraints | {
        "min_weight_fraction_leaf": TREE_CLASSIFIER_CONSTRAINTS["min_weight_fraction_leaf"]
    }

    min_weight_fraction_leaf: float

    def __init__(
        self,
        *,
        max_depth: int | None = None,
        min_weight_fraction_leaf: float = 0.0,
        class_weight: dict[Any, float] | str | None = None,
        categorical_features: Any = "auto",
    ) -> None:
        self._store_parameters(locals())

    def _make_multiway_parameters(self) -> MultiwayParameters:
        return MultiwayParameters(
            max_depth=self.max_depth, min_weight_fraction=self.min_weight_fraction_leaf
        )


@document_estimator(parameters=_PARAMETER_DOCS, attributes=_ATTRIBUTE_DOCS)
class C45Classifier(BaseMultiwayTree):
    """C4.5, release 8: split by gain ratio, then prune. The defaults are those of Weka's J48.

    A categorical feature gets one branch per category, and a numeric feature is split in two. A row
    with a missing value, or a category unseen at the split, is distributed over the branches.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = BaseMultiwayTree._parameter_constraints | {
        "confidence": [Interval(Real, 0, 0.5, closed="right")],
        "min_cases": [Interval(Real, 1, None, closed="left")],
        "prune": ["boolean"],
        "subtree_raising": ["boolean"],
    }

    confidence: float
    min_cases: float
    prune: bool
    subtree_raising: bool

    def __init__(
        self,
        *,
        confidence: float = 0.25,
        min_cases: float = 2,
        prune: bool = True,
        subtree_raising: bool = True,
        max_depth: int | None = None,
        class_weight: dict[Any, float] | str | None = None,
        categorical_features: Any = "auto",
    ) -> None:
        self._store_parameters(locals())

    def _make_multiway_parameters(self) -> MultiwayParameters:
        return MultiwayParameters(
            is_c45=True,
            max_depth=self.max_depth,
            min_cases=self.min_cases,
            max_fractional_rows=_MAX_FRACTIONAL_ROWS,
            confidence=self.confidence if self.prune else None,
            raise_subtrees=self.subtree_raising,
        )
