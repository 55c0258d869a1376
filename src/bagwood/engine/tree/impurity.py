"""Node impurities and impurity-based feature importances.

Both are derived from the fitted trees on request, so they add no cost to fitting.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.tree.trees import Trees
from bagwood.kernels.tree.impurity import (
    BinaryTreeArrays,
    ImpurityCriterion,
    ImpurityWorkspace,
    compute_tree_impurities,
)
from bagwood.parallel.threads import make_slices, map_tasks

_NODES_PER_TASK = 2**17


class TreeImpurities(NamedTuple):
    """One tree's node impurities, and its impurity decreases by node and by feature.

    Decreases are weighted by the node's weight, and are expressed in multiples of `unit`.
    """

    node_impurities: NDArray[np.float64]
    decreases: NDArray[np.float64]
    feature_decreases: NDArray[np.float64]
    unit: float


def make_impurity_measure(trees: Trees, criterion: str) -> ImpurityCriterion:
    """Return the kernel's description of the leaves of `trees` and of the impurity `criterion`."""
    is_logarithmic = criterion in ("entropy", "gain_ratio", "poisson")
    return ImpurityCriterion(
        trees.n_value_columns, trees.n_outputs, trees.n_classes > 0, is_logarithmic
    )


def derive_tree_impurities(
    tree: BinaryTreeArrays, measure: ImpurityCriterion, n_features: int
) -> TreeImpurities:
    capacity = len(tree.nodes) + len(tree.leaf_entries) + 2
    pending, list_starts, columns = np.empty((3, capacity), np.intp)
    stacks = ImpurityWorkspace(
        pending, list_starts, columns, np.empty(capacity), np.zeros(measure.n_value_columns + 1)
    )
    node_impurities, decreases = np.zeros((2, len(tree.nodes)))
    feature_decreases = np.zeros(n_features)
    unit = compute_tree_impurities(
        tree, measure, stacks, node_impurities, decreases, feature_decreases
    )
    return TreeImpurities(node_impurities, decreases, feature_decreases, unit)


def compute_impurity_importances(
    trees: Trees, criteria: Sequence[str], n_threads: int
) -> NDArray[np.float64]:
    """Return each feature's fraction of a tree's impurity decrease, averaged over the trees.

    `criteria` has each tree's criterion. The result is all 0 if no split decreases impurity.
    """
    tasks = make_slices(len(trees), _NODES_PER_TASK * len(trees) // len(trees.arrays.nodes) + 1)
    n_features = len(trees.n_levels)

    def sum_importances(tree_slice: slice) -> NDArray[np.float64]:
        importances = np.zeros(n_features)
        for tree_index in range(tree_slice.start, tree_slice.stop):
            measure = make_impurity_measure(trees, criteria[tree_index])
            decreases = derive_tree_impurities(
                trees.get_annotated_tree(tree_index), measure, n_features
            ).feature_decreases
            importances += decreases / (decreases.sum() or 1)
        return importances

    importances = np.sum(map_tasks(sum_importances, tasks, n_threads), axis=0)
    return importances / (importances.sum() or 1)
