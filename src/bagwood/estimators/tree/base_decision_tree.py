"""The base class of single CART trees, and the construction of ensemble members."""

import copy
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone
from sklearn.utils import Bunch, metadata_routing

from bagwood.engine.grower.forest import grow_forest
from bagwood.engine.prediction.decision_paths import compute_decision_paths, find_leaf_ids
from bagwood.engine.sampling.sampler import SimpleSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.engine.tree.pruning import compute_pruning_path
from bagwood.estimators.tree.base_cart import BaseCARTModel, CARTState, FitInputs
from bagwood.estimators.tree.rules import RulesMixin
from bagwood.estimators.tree.sklearn_tree import find_float64_columns, make_sklearn_view
from bagwood.parallel.threads import count_threads

UNROUTED_CHECK_INPUT = {"check_input": metadata_routing.UNUSED}


@dataclass
class MemberTreeState(CARTState):
    """The fitted state of a tree that is a member of an ensemble."""

    labels: Any = None  # The ensemble's `classes_`, as lists.
    # Columns that need float64, determined over the whole ensemble.
    fine_columns: frozenset[int] = frozenset()
    # Its columns' names or indices in the ensemble's X.
    titles: tuple[Any, ...] | None = None
    votes: bool = False

    def is_compatible(self, other: object) -> bool:
        """Return whether `other` is a member with equal columns, encoders, outputs and labels."""

        def get_signature(member: MemberTreeState) -> tuple[Any, ...]:
            schema = member.schema
            output_starts = member.trees.output_starts
            columns = schema.n_features, member.titles, pickle.dumps(schema.encoders)
            return columns, output_starts, member.labels

        if not isinstance(other, MemberTreeState) or not other.batches:
            return False
        return other.schema is self.schema or get_signature(other) == get_signature(self)


def _make_tree_attribute(state: CARTState) -> Any:
    criterion = state.settings.criterion
    if not isinstance(state, MemberTreeState):
        return make_sklearn_view(state.trees, state.schema, criterion)
    schema = replace(state.schema, column_names=state.titles)
    return make_sklearn_view(state.trees, schema, criterion, state.fine_columns, state.votes)


class BaseDecisionTree(RulesMixin, BaseCARTModel):
    """A CART tree. Methods accept scikit-learn's `check_input`, but always validate X."""

    __metadata_request__fit = __metadata_request__predict = UNROUTED_CHECK_INPUT
    _warns_of_column_vector: ClassVar[bool] = False

    splitter: str

    @property
    def _random_splits(self) -> bool:  # type: ignore[override]
        return self.splitter == "random"

    def _adjust_tree_parameters(self, fit_inputs: FitInputs) -> TreeParameters:
        if fit_inputs.table.n_levels.any() and not fit_inputs.tree_parameters.random_splits:
            return replace(fit_inputs.tree_parameters, order_each_node=True, max_bins=None)
        return fit_inputs.tree_parameters

    def _grow(self, fit_inputs: FitInputs) -> CARTState:
        table = fit_inputs.table
        fit_targets = fit_inputs.fit_targets
        tree_parameters = self._adjust_tree_parameters(fit_inputs)
        sampler = SimpleSampler(table.n_rows, None, fit_targets.sample_weight)
        seeds = Seeds.from_seed(self._draw_seed(), 1)
        target = fit_targets.to_engine_target(bootstrap=False)
        trees = grow_forest(table, target, sampler, tree_parameters, seeds, count_threads(None))
        return CARTState(fit_inputs.schema, trees, tree_parameters)

    def fit(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, check_input: bool = True
    ) -> Self:
        """Grow the tree. If this fails or is interrupted, the estimator is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, dataframe, list of rows or dict of columns
            Of shape (n_samples, n_features). It may contain numbers, text, categories, booleans,
            dates and missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), default=None
            Rows with weight 0 are excluded.
        check_input : bool, default=True
            Ignored.

        Returns
        -------
        self
        """
        self._validate_params()
        fit_inputs = self._validate_fit_inputs(X, y, sample_weight)
        max_features = fit_inputs.tree_parameters.max_features
        self._set_fitted_state(
            self._grow(fit_inputs), max_features_=max_features, **fit_inputs.fitted_attributes
        )
        return self

    def cost_complexity_pruning_path(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Bunch:
        """Grow a tree, and return each `ccp_alpha` at which pruning removes splits.

        Returns
        -------
        Bunch
            `ccp_alphas`, ascending from 0, and the weighted `impurities` of the leaves at each.
        """
        self._validate_params()
        fit_inputs = self._validate_fit_inputs(X, y, sample_weight)
        estimator_copy = clone(self)  # Avoids advancing `self.random_state`.
        state = estimator_copy._grow(
            fit_inputs._replace(tree_parameters=replace(fit_inputs.tree_parameters, ccp_alpha=0.0))
        )
        alphas, impurities = compute_pruning_path(state.trees, state.settings)
        return Bunch(ccp_alphas=alphas, impurities=impurities)

    @property
    def tree_(self) -> Any:
        """A copy of the tree as scikit-learn's `Tree`, built on first access."""
        self._require_fitted()
        state = self._fitted
        return state.get_or_compute("view", lambda: _make_tree_attribute(state))

    def apply(self, X: Any, check_input: bool = True) -> NDArray[np.intp]:
        """Return the id of the leaf that each row reaches, as in `tree_`."""
        return find_leaf_ids(*self._read(X), None)[:, 0]

    def decision_path(self, X: Any, check_input: bool = True) -> scipy.sparse.csr_matrix:
        """Return an indicator matrix (n_samples, n_nodes) of the nodes on each row's path."""
        return compute_decision_paths(*self._read(X), None)

    def get_depth(self) -> int:
        """Return the maximum number of splits between the root and a leaf."""
        return int(self._require_fitted().trees.depths.max())

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        return len(self._require_fitted().trees.arrays.nodes) // 2 + 1


class TreeMemberSpec(NamedTuple):
    """The unfitted estimator, parameters and seed of one member tree."""

    template: BaseDecisionTree
    settings: TreeParameters
    random_state: int


def make_member_trees(
    forest_state: CARTState,
    member_specs: Sequence[TreeMemberSpec],
    classes: Any,
    votes: bool = False,
) -> list[Any]:
    """Return a fitted copy of the template of each of `member_specs`.

    As in scikit-learn, members have no column names, and their classes are indices into `classes`.
    """
    trees = forest_state.trees
    schema = replace(forest_state.schema, column_names=None)
    attributes: dict[str, Any] = {"n_outputs_": trees.n_outputs}
    labels = None
    float64_columns = find_float64_columns(trees)
    if classes is not None:
        labels = [
            output_labels.tolist()
            for output_labels in (classes if trees.output_starts else [classes])
        ]
        class_indices = [np.arange(float(len(output_labels))) for output_labels in labels]
        attributes["classes_"] = class_indices if trees.output_starts else class_indices[0]
        attributes["n_classes_"] = (
            np.diff(trees.output_starts) if trees.output_starts else len(classes)
        )
    members = []
    ensemble_feature_names = forest_state.schema.column_names
    for index, (template, tree_parameters, random_state) in enumerate(member_specs):
        members.append(member := copy.copy(template))
        member.random_state = random_state
        member_state = MemberTreeState(
            schema,
            trees.select_trees([index]),
            tree_parameters,
            (),
            labels,
            float64_columns,
            ensemble_feature_names,
            votes,
        )
        member._set_fitted_state(
            member_state, max_features_=tree_parameters.max_features, **attributes
        )
    return members
