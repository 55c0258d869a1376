"""Prune grown trees to `max_leaf_nodes`, `min_impurity_decrease` and `ccp_alpha`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.tree.impurity import derive_tree_impurities, make_impurity_measure
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.engine.tree.trees import Trees, concatenate_tree_arrays, trim_tree_arrays
from bagwood.kernels.criteria.growth_context import TreeWriter
from bagwood.kernels.grower.pruning import (
    NodeHeap,
    copy_pruned_tree,
    find_weakest_links,
    select_best_first_splits,
)
from bagwood.kernels.tree.impurity import BinaryTreeArrays
from bagwood.kernels.tree.layout import (
    FIRST_WORD,
    LEAF_ENTRY,
    N_STARTS,
    NODE,
    NODE_ANNOTATION,
    TreeArrays,
)

_ROUNDING_FACTOR = 1 - 1e-12


class _SplitSelection(NamedTuple):
    """Arrays of shape (n_nodes,). Decreases are weighted by the node's fraction of the weight."""

    impurities: NDArray[np.float64]
    decreases: NDArray[np.float64]
    is_kept: NDArray[np.bool_]


def _allocate_heap(tree: BinaryTreeArrays) -> NodeHeap:
    return NodeHeap(np.empty(len(tree.nodes)), np.empty(len(tree.nodes), np.intp))


def _select_splits(
    trees: Trees,
    tree: BinaryTreeArrays,
    parameters: TreeParameters,
    forced_leaves: Sequence[int] = (),
) -> _SplitSelection:
    """Select the splits of `tree` that best-first growth keeps, excluding `forced_leaves`."""
    node_impurities = derive_tree_impurities(
        tree, make_impurity_measure(trees, parameters.criterion), len(trees.n_levels)
    )
    decrease_scale = min(node_impurities.unit / float(tree.weights[0]), 1e280)
    decreases = node_impurities.decreases * decrease_scale
    is_kept = np.zeros(len(tree.nodes), np.bool_)
    node_impurities.decreases[list(forced_leaves)] = -np.inf
    # Compare the unscaled decreases, because the scaled ones may be outside the float64 range.
    min_decrease = parameters.min_decrease * _ROUNDING_FACTOR / max(decrease_scale, 1e-280)
    max_splits = min(parameters.max_leaves or len(is_kept) + 1, len(is_kept) + 1) - 1
    select_best_first_splits(
        tree.nodes,
        node_impurities.decreases,
        min_decrease,
        max_splits,
        _allocate_heap(tree),
        is_kept,
    )
    return _SplitSelection(node_impurities.node_impurities, decreases, is_kept)


def _compute_pruning_alphas(
    tree: BinaryTreeArrays, splits: _SplitSelection
) -> tuple[NDArray, NDArray, NDArray]:
    """Return (alphas, is_group_root, decrease_sums), each of shape (n_nodes,).

    A group is a set of splits that cost-complexity pruning removes together. `decrease_sums`
    contains each group's total decrease at its root.
    """
    decrease_sums = splits.decreases.copy()
    alphas = np.full(len(tree.nodes), -1.0)
    workspace = np.empty((3, len(tree.nodes)), np.intp)
    find_weakest_links(
        tree.nodes, splits.is_kept, decrease_sums, _allocate_heap(tree), workspace, alphas
    )
    return alphas, splits.is_kept & (workspace[0] == np.arange(len(decrease_sums))), decrease_sums


def compute_pruning_path(trees: Trees, parameters: TreeParameters) -> tuple[NDArray, NDArray]:
    """Return the cost-complexity pruning path of the first tree, as (alphas, impurities).

    `impurities[i]` is the total leaf impurity from `alphas[i]` up to the next alpha.
    """
    tree = trees.get_annotated_tree(0)
    splits = _select_splits(trees, tree, parameters)
    alphas, is_group_root, decrease_sums = _compute_pruning_alphas(tree, splits)
    alpha_order = np.argsort(alphas[is_group_root], kind="stable")
    is_leaf = ~splits.is_kept
    impurity = splits.impurities[is_leaf] @ tree.weights[is_leaf] / tree.weights[0]
    return np.r_[0, alphas[is_group_root][alpha_order]], np.cumsum(
        np.r_[impurity, decrease_sums[is_group_root][alpha_order]]
    )


def prune_tree(
    trees: Trees, tree_index: int, parameters: TreeParameters, forced_leaves: Sequence[int] = ()
) -> TreeArrays:
    """Return tree `tree_index`, pruned. The nodes in `forced_leaves` are never kept as splits."""
    tree = trees.get_annotated_tree(tree_index)
    tree_arrays = trees.get_tree_arrays(tree_index)
    impurities, _, is_kept = splits = _select_splits(trees, tree, parameters, forced_leaves)
    if parameters.ccp_alpha > 0:
        is_kept &= (
            _compute_pruning_alphas(tree, splits)[0] * _ROUNDING_FACTOR > parameters.ccp_alpha
        )
    n_nodes = len(tree.nodes)
    starts = np.zeros((2, N_STARTS), np.intp)
    writer = TreeWriter(
        nodes=np.empty(n_nodes, NODE),
        weights=np.empty(n_nodes),
        leaf_entries=np.empty(len(tree.leaf_entries) + n_nodes, LEAF_ENTRY),
        category_data=tree_arrays.words,
        annotations=np.empty(len(tree.annotations) + n_nodes, NODE_ANNOTATION),
        used_counts=starts[1],
    )
    measure = make_impurity_measure(trees, parameters.criterion)
    workspace = np.full((3, n_nodes), -1)
    copy_pruned_tree(
        tree, measure, is_kept, impurities, workspace, np.empty(trees.n_value_columns), writer
    )
    starts[1, FIRST_WORD] = len(tree_arrays.words)
    return trim_tree_arrays(
        TreeArrays(
            *writer[:3], tree_arrays.orders, writer.category_data, writer.annotations, starts
        )
    )


def prune_trees(trees: Trees, parameters: TreeParameters) -> TreeArrays:
    """Return the concatenated arrays of all `trees`, each pruned according to `parameters`."""
    return concatenate_tree_arrays(
        (prune_tree(trees, tree_index, parameters) for tree_index in range(len(trees))), len(trees)
    )
