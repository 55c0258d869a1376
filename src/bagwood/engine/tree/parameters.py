"""The grower's inputs: tree parameters, training targets and random seeds."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TreeParameters:
    """Resolved parameters for growing a tree. These and a `RowSampler` define a type of forest."""

    # "gini", "entropy", "gain_ratio", "squared_error", "absolute_error" or "poisson".
    criterion: str
    random_splits: bool
    max_features: int
    max_bins: int | None = 256
    max_depth: int | None = None
    min_rows_split: int = 2
    min_rows_leaf: int = 1
    min_weight_leaf: float = 0.0  # As a fraction of the tree's total weight.
    max_leaves: int | None = None
    min_decrease: float = 0.0
    ccp_alpha: float = 0.0
    signs: tuple[int, ...] = ()  # Each feature's monotonic constraint. Empty if there are none.
    # Search category subsets at each node, instead of ordering categories once for each tree.
    order_each_node: bool = False

    @property
    def requires_pruning(self) -> bool:
        return bool(self.max_leaves or self.min_decrease or self.ccp_alpha)


@dataclass(frozen=True)
class TrainingTarget:
    """The targets and weights that trees are fitted to, with an entry for each row of the table."""

    # (n_rows,) or (n_rows, n_outputs): float64 targets, or int32 class indices starting at 0.
    values: NDArray
    n_classes: int = 0  # Summed over all outputs.
    # Factors, each (n_rows,). Their product is the weight of each sampled copy of a row.
    weights: tuple[NDArray, ...] = ()
    # Ignore `weights`, and give the classes in each tree's sample equal total weight.
    balance_each_tree: bool = False
    output_starts: tuple[int, ...] = ()  # As in `Trees`.

    def select_rows(self, rows: NDArray[np.intp]) -> TrainingTarget:
        weights = tuple(factor[rows] for factor in self.weights)
        return replace(self, values=self.values[rows], weights=weights)
