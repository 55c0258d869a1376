"""The fitted state and base class that CART forests and single CART trees share."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags
from sklearn.utils._param_validation import validate_parameter_constraints

from bagwood.data import Schema, Table
from bagwood.engine.sampling.sampler import RowSampler
from bagwood.engine.sampling.seeds import Seeds
from bagwood.engine.tree.impurity import compute_impurity_importances
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.estimators.base.estimator import BaseTreeModel, TreeState
from bagwood.estimators.base.fit_targets import FitTargets
from bagwood.estimators.base.parameters import resolve_tree_parameters
from bagwood.parallel.threads import count_threads

_IMMUTABLE_TYPES = {bool, int, float, str, NoneType}
# The last valid value of each parameter, by estimator class.
_VALIDATED_PARAMETERS: dict[type, dict[str, Any]] = defaultdict(dict)


class FitRecord(NamedTuple):
    """The sampler, seeds, parameters and data checksums of the trees of one `fit` call."""

    sampling: RowSampler
    seeds: Seeds
    template: Any  # An unfitted tree with the same parameters.
    settings: TreeParameters
    data_print: int = 0
    weights_print: int = 0


@dataclass
class CARTState(TreeState):
    settings: TreeParameters
    batches: tuple[FitRecord, ...] = ()

    @property
    def criteria(self) -> list[str]:
        """The criterion of each tree. They can differ after a warm start or a merge."""
        tree_criteria = [
            record.settings.criterion for record in self.batches for _ in record.seeds.draws
        ]
        return tree_criteria or [self.settings.criterion] * len(self.trees)


class FitInputs(NamedTuple):
    """The validated arguments of `fit`, and the resolved tree parameters."""

    schema: Schema
    table: Table
    fit_targets: FitTargets
    tree_parameters: TreeParameters
    n_present: int  # Rows with a weight above 0.

    @property
    def fitted_attributes(self) -> dict[str, Any]:
        return self.fit_targets.fitted_attributes | {"n_outputs_": self.fit_targets.n_outputs}


class BaseCARTModel(BaseTreeModel):
    _fitted: CARTState
    _random_splits: bool
    _validate_targets: Callable[[Any, Any], FitTargets]

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        super()._store_parameters(arguments)
        if isinstance(name := arguments.get("criterion"), str) and name == "friedman_mse":
            warnings.warn(
                'criterion="friedman_mse" grows the same trees as "squared_error", and '
                "is deprecated in scikit-learn. Use squared_error instead.",
                FutureWarning,
                stacklevel=3,
            )

    def _validate_params(self) -> None:
        """Validate only values that changed: validating all would take 10% of a small fit."""
        validated = _VALIDATED_PARAMETERS[type(self)]
        parameters = self.get_params(deep=False)
        unvalidated = {
            name: value
            for name, value in parameters.items()
            if validated.get(name, validated) is not value
        }
        validate_parameter_constraints(
            self._parameter_constraints, unvalidated, type(self).__name__
        )
        validated.update(
            {name: value for name, value in unvalidated.items() if type(value) in _IMMUTABLE_TYPES}
        )

    def _validate_fit_inputs(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None, groups: Any = None
    ) -> FitInputs:
        fit_targets = self._validate_targets(y, sample_weight).attach_groups(groups)
        schema, table = self._learn_table(X, fit_targets.sample_weight)
        table.check_length(len(fit_targets.y))
        return self._build_fit_inputs(schema, table, fit_targets)

    def _build_fit_inputs(self, schema: Schema, table: Table, fit_targets: FitTargets) -> FitInputs:
        weights = fit_targets.sample_weight
        n_active_rows = table.n_rows if weights is None else int(np.count_nonzero(weights))
        tree_parameters = resolve_tree_parameters(
            self, self._random_splits, n_active_rows, schema, fit_targets
        )
        return FitInputs(schema, table, fit_targets, tree_parameters, n_active_rows)

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """The mean decrease in impurity per feature, as a fraction, averaged over the trees.

        It is computed on the training rows, so it is biased toward high-cardinality features.
        """
        state = self._require_fitted()
        return state.get_or_compute(
            "importances",
            lambda: compute_impurity_importances(
                state.trees, state.criteria, count_threads(self._n_jobs)
            ),
        ).copy()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
