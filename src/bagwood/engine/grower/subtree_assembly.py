"""Assemble one tree in the standard format from a top tree and its subtrees.

A *bucket* is a leaf of the top tree (see `engine/grower/top_tree.py`). A *subtree* is grown on
the rows of one bucket, and replaces that leaf.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.grower.strategy_selection import MAX_ROWS
from bagwood.engine.grower.top_tree import TopTree
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.engine.tree.pruning import prune_tree
from bagwood.engine.tree.trees import Trees, make_single_tree_arrays, trim_tree_arrays
from bagwood.kernels.tree.category_orders import pack_category_orders
from bagwood.kernels.tree.layout import (
    CATEGORY_ORDER,
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    NODE,
    ROW_COUNT_SHIFT,
    TreeArrays,
)


def derive_subtree_parameters(
    parameters: TreeParameters, depth: int, weight_fraction: float
) -> TreeParameters:
    """Return the parameters for a subtree at `depth` with about `weight_fraction` of the weight.

    Impurity limits are only relaxed here. `assemble_tree` applies them exactly to the whole tree.
    """
    remaining_depth = (parameters.max_depth or MAX_ROWS) - depth
    min_leaf_fraction = parameters.min_weight_leaf / weight_fraction
    return replace(
        parameters,
        max_depth=parameters.max_depth and max(remaining_depth, 1),
        min_rows_split=parameters.min_rows_split
        if remaining_depth > 0 and min_leaf_fraction <= 0.5
        else MAX_ROWS + 1,
        min_weight_leaf=min(min_leaf_fraction, 0.5),
        min_decrease=parameters.min_decrease / weight_fraction / 2,
        ccp_alpha=0.0,
    )


@dataclass
class _TopTreeNode:
    """A node of the top tree, with the total weight and number of the rows sampled below it.

    A bucket has a `subtree`, and a split has two `children`.
    """

    node_index: int
    weight: float
    n_rows: int
    subtree: TreeArrays | None = None
    children: tuple[_TopTreeNode, ...] = ()


def _build_top_tree_node(
    nodes: NDArray, subtrees: dict[int, TreeArrays | None], node_index: int
) -> _TopTreeNode | None:
    """Return the node `node_index` with its descendants, or None if no row was sampled below it.

    `subtrees` is keyed by each bucket's node index. A split with sampled rows on only one side is
    replaced by that side.
    """
    if node_index in subtrees:
        if (subtree := subtrees[node_index]) is None:
            return None
        n_rows = -int(np.minimum(subtree.nodes["test"] >> ROW_COUNT_SHIFT, 0).sum())
        return _TopTreeNode(node_index, float(subtree.weights[0]), n_rows, subtree)
    left_index = node_index + int(nodes["child"][node_index])
    left, right = (
        _build_top_tree_node(nodes, subtrees, child_index)
        for child_index in (left_index, left_index + 1)
    )
    if left is None or right is None:
        return left or right
    return _TopTreeNode(
        node_index, left.weight + right.weight, left.n_rows + right.n_rows, None, (left, right)
    )


def _violates_limits(
    node: _TopTreeNode, depth: int, parameters: TreeParameters, total_weight: float
) -> bool:
    """Return whether the split at `node` violates the depth or size limits in `parameters`.

    That can happen because buckets may have to be smaller than the minimum leaf size.
    """
    return node.n_rows < MAX_ROWS and (
        depth >= (parameters.max_depth or MAX_ROWS)
        or node.n_rows < parameters.min_rows_split
        or min(child.n_rows for child in node.children) < parameters.min_rows_leaf
        or min(child.weight for child in node.children) < parameters.min_weight_leaf * total_weight
    )


def _concatenate_subtrees(
    top_nodes: NDArray, ordered_nodes: list[_TopTreeNode], template: Trees
) -> TreeArrays:
    """Return the arrays of one tree: `ordered_nodes`, followed by the nodes of their subtrees.

    `ordered_nodes` is in breadth-first order. Each subtree's root is stored at its bucket's index.
    """
    indexed_subtrees = [
        (node_index, current.subtree)
        for node_index, current in enumerate(ordered_nodes)
        if current.subtree is not None
    ]
    nodes = np.empty(
        len(ordered_nodes) + sum(len(subtree.nodes) - 1 for _, subtree in indexed_subtrees), NODE
    )
    weights = np.empty(len(nodes))
    n_splits = 0
    start = len(ordered_nodes)
    n_leaf_entries = 0
    annotations = []
    for node_index, top_node in enumerate(ordered_nodes):
        if top_node.children:
            value, test, _ = top_nodes[top_node.node_index].item()
            test |= CATEGORY_RANK_SPLIT * bool(template.n_levels[test >> FEATURE_SHIFT])
            nodes[node_index], weights[node_index] = (
                (value, test, 2 * n_splits + 1 - node_index),
                top_node.weight,
            )
            n_splits += 1
    for node_index, subtree in indexed_subtrees:
        current = subtree.nodes.copy()
        end = start + len(subtree.nodes) - 1
        if template.n_value_columns > 1:
            current["value"] -= n_leaf_entries * ((current["child"] == 0) & (current["value"] < 0))
        current["child"][0] = current["child"][0] and current["child"][0] + start - 1 - node_index
        nodes[node_index], weights[node_index] = current[0], subtree.weights[0]
        nodes[start:end].view(np.uint8)[:] = current[1:].view(np.uint8)
        weights[start:end] = subtree.weights[1:]
        annotations.append(subtree_annotations := subtree.notes.copy())
        subtree_annotations["node"] = np.where(
            subtree_annotations["node"], subtree_annotations["node"] + start - 1, node_index
        )
        start = end
        n_leaf_entries = n_leaf_entries + len(subtree.shares)
    leaf_entries = np.concatenate([subtree.shares for _, subtree in indexed_subtrees])
    return make_single_tree_arrays(nodes, weights, leaf_entries, np.concatenate(annotations))


def assemble_tree(
    top_tree: TopTree,
    subtrees: Sequence[TreeArrays | None],
    category_ranks: NDArray[np.int32],
    template: Trees,
    parameters: TreeParameters,
) -> TreeArrays:
    """Return the tree in which `subtrees` replace the buckets of `top_tree`, pruned if required.

    `subtrees` has an item for each bucket, which is None if the tree sampled no row there.
    `category_ranks` are this tree's. `template` supplies the classes, outputs and category counts.
    """
    nodes = top_tree.trees.arrays.nodes
    root = _build_top_tree_node(
        nodes, dict(zip(top_tree.leaf_indices.tolist(), subtrees, strict=True)), 0
    )
    assert root is not None
    queue = [(root, 0)]
    violating_node_indices = []
    # Breadth-first: the loop appends to `queue`.
    for node_index, (node, depth) in enumerate(queue):
        queue += [(child, depth + 1) for child in node.children]
        if node.children and _violates_limits(node, depth, parameters, root.weight):
            violating_node_indices.append(node_index)
    tree = _concatenate_subtrees(nodes, [node for node, _ in queue], template)
    if violating_node_indices or parameters.requires_pruning:
        tree = prune_tree(replace(template, arrays=tree), 0, parameters, violating_node_indices)
    if not (categories := template.categories).n_categorical:
        return tree
    category_data = np.empty(len(category_ranks) + categories.n_categorical, np.uint32)
    tree = tree._replace(
        orders=np.zeros(categories.n_categorical, CATEGORY_ORDER), words=category_data
    )
    pack_category_orders(
        tree, categories, np.array([category_ranks]), np.empty(len(category_ranks), np.int64)
    )
    return trim_tree_arrays(tree)
