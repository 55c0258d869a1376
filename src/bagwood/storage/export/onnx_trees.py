"""Export binary trees as one ONNX TreeEnsemble operator.

A TreeEnsemble leaf adds one weight to one target. A tree whose leaves have several values is
therefore written in *layers*: layer k has each leaf's k-th nonzero value, and only the splits that
lead to one. A fully grown classifier needs little more than one layer, for any number of classes.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagwood.storage.export.model import ExportModel
from bagwood.storage.export.onnx_features import FIRST_CATEGORY_CODE, FeatureMatrixBuilder
from bagwood.storage.export.onnx_graph import OnnxGraphBuilder
from bagwood.storage.export.tree import ExportTree, SplitCategoryLists

# Above this count, category lists at every split are far larger than a rank table for each tree.
# Rank tables cost memory for each row and tree, so low-cardinality columns use lists.
_MAX_LISTED_CATEGORIES = 256
_MAX_BYTES_PER_SPLIT = 44  # Includes one leaf.
_BRANCH_LEQ = 0
_BRANCH_MEMBER = 6


class OnnxLeafEntries(NamedTuple):
    """The weights that one tree's leaves add to each target, in ascending node order."""

    nodes: NDArray[np.intp]
    targets: NDArray[np.intp]
    weights: NDArray[np.float64]


class _OnnxSplits(NamedTuple):
    """Each node's test. At a membership test, the listed categories take the true branch."""

    column_indices: NDArray[np.intp]
    thresholds: NDArray[np.float64]
    missing_true: NDArray[np.bool_]
    children: NDArray[np.intp]  # (2, n_nodes): the true children, then the false children.
    category_lists: SplitCategoryLists


def _group_splits_by_depth(tree: ExportTree) -> list[NDArray[np.intp]]:
    """Return the split nodes of `tree` at each depth."""
    splits = np.flatnonzero(tree.is_split)
    depths = tree.source_tree.depths[splits]
    return np.split(splits[depths.argsort()], np.bincount(depths).cumsum()[:-1])


def _sort_depth_first(splits_by_depth: list[NDArray], children: NDArray) -> NDArray[np.intp]:
    """Return the splits in preorder, true branch first.

    The reference evaluator reads category lists in this order.
    """
    (true_children, false_children) = children
    (subtree_sizes, preorder_indices) = np.zeros_like(children)
    for splits in reversed(splits_by_depth):
        subtree_sizes[splits] = (
            1 + subtree_sizes[true_children[splits]] + subtree_sizes[false_children[splits]]
        )
    for splits in splits_by_depth:
        preorder_indices[true_children[splits]] = preorder_indices[splits] + 1
        preorder_indices[false_children[splits]] = (
            preorder_indices[splits] + 1 + subtree_sizes[true_children[splits]]
        )
    splits = np.concatenate(splits_by_depth)
    return splits[preorder_indices[splits].argsort()]


class TreeEnsembleBuilder:
    """Collects the attributes of one TreeEnsemble operator."""

    def __init__(
        self, graph: OnnxGraphBuilder, features: FeatureMatrixBuilder, exported: ExportModel
    ) -> None:
        self._graph = graph
        self._features = features
        self._rank_encoded_columns = set(
            np.flatnonzero(exported.schema.n_levels > _MAX_LISTED_CATEGORIES).tolist()
        )
        self._attributes: dict[str, list[NDArray]] = defaultdict(list)
        self._n_splits = self._n_leaves = 0
        # Leaf 0 has weight 0, and replaces the subtrees that a layer omits.
        self._add_leaves(np.zeros(1, np.intp), np.zeros(1))

    def _append_attributes(self, **attributes: NDArray) -> None:
        for name, values in attributes.items():
            self._attributes[name].append(
                values.astype(np.int64) if values.dtype == bool else values
            )

    def _add_leaves(self, targets: NDArray[np.intp], weights: NDArray[np.float64]) -> NDArray:
        self._append_attributes(leaf_targetids=targets, leaf_weights=weights)
        self._n_leaves += len(targets)
        return np.arange(self._n_leaves - len(targets), self._n_leaves)

    def _convert_splits(self, tree: ExportTree) -> _OnnxSplits:
        columns = tree.features
        category_lists = tree.build_category_lists(but_for=self._rank_encoded_columns)
        column_indices = self._features.column_indices[columns]
        is_listed = tree.is_categorical
        # An empty category list becomes the test x <= -inf, which is false.
        thresholds = np.where(is_listed, -np.inf, tree.nodes["value"])
        for splits, categories, left_counts in (
            tree.list_category_orders() if self._rank_encoded_columns else ()
        ):
            if (column := int(columns[splits[0]])) in self._rank_encoded_columns:
                column_indices[splits] = self._features.add_rank_column(column, categories)
                thresholds[splits] = left_counts - 1
                is_listed[splits] = False
        is_swapped = is_listed & ~tree.missing_right
        missing_left = ~tree.missing_right
        children = tree.left + np.array([is_swapped, ~is_swapped])
        return _OnnxSplits(
            column_indices, thresholds, missing_left & ~is_listed, children, category_lists
        )

    def add_tree(self, tree: ExportTree, entries: OnnxLeafEntries) -> None:
        if not (len(entries.nodes) and tree.is_split[0]):
            self._add_constants(entries)
            return
        onnx_splits = self._convert_splits(tree)
        splits_by_depth = _group_splits_by_depth(tree)
        n_entries = np.bincount(entries.nodes, minlength=len(tree.nodes))
        first_entries = n_entries.cumsum() - n_entries
        n_layers = n_entries.copy()
        for splits in reversed(splits_by_depth):
            n_layers[splits] = n_layers[onnx_splits.children[:, splits]].max(axis=0)
        splits = _sort_depth_first(splits_by_depth, onnx_splits.children)
        for layer in range(n_layers[0]):
            splits = splits[n_layers[splits] > layer]
            leaves = np.flatnonzero(n_entries > layer)
            node_ids = np.zeros_like(n_entries)
            is_leaf = np.ones(len(n_entries), bool)
            entry_indices = first_entries[leaves] + layer
            node_ids[leaves] = self._add_leaves(
                entries.targets[entry_indices], entries.weights[entry_indices]
            )
            node_ids[splits] = self._n_splits + np.arange(len(splits))
            is_leaf[splits] = False
            self._add_splits(onnx_splits, splits, node_ids, is_leaf)

    def _add_constants(self, entries: OnnxLeafEntries) -> None:
        """Add each entry as a split with two equal leaves.

        The reference evaluator misreads a tree that has only one leaf.
        """
        zero = np.zeros(1, np.intp)
        empty_lists = SplitCategoryLists(zero, zero, zero)
        dummy_split = _OnnxSplits(zero, np.zeros(1), zero > 0, np.array([[0], [1]]), empty_lists)
        for target, weight in list(zip(entries.targets, entries.weights, strict=True)) or [(0, 0)]:
            leaf_ids = self._add_leaves(np.full(2, target), np.full(2, weight, float))
            self._add_splits(dummy_split, zero, leaf_ids, np.ones(2, bool))

    def _add_splits(
        self, onnx_splits: _OnnxSplits, splits: NDArray, node_ids: NDArray, is_leaf: NDArray
    ) -> None:
        list_sizes = onnx_splits.category_lists.sizes[splits]
        (true_children, false_children) = onnx_splits.children[:, splits]
        ends = list_sizes.cumsum()[list_sizes > 0]
        self._graph.reserve_bytes(
            _MAX_BYTES_PER_SPLIT * len(splits) + 8 * int(list_sizes.sum() + len(ends))
        )
        codes = onnx_splits.category_lists.concatenate_lists(splits) + float(FIRST_CATEGORY_CODE)
        self._append_attributes(
            tree_roots=np.array([self._n_splits]),
            nodes_featureids=onnx_splits.column_indices[splits],
            nodes_modes=np.where(list_sizes, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8),
            nodes_splits=onnx_splits.thresholds[splits],
            nodes_missing_value_tracks_true=onnx_splits.missing_true[splits],
            nodes_truenodeids=node_ids[true_children],
            nodes_trueleafs=is_leaf[true_children],
            nodes_falsenodeids=node_ids[false_children],
            nodes_falseleafs=is_leaf[false_children],
        )
        if len(ends):
            self._append_attributes(membership_values=np.insert(codes, ends, np.nan))
        self._n_splits += len(splits)

    def build_sums(self, n_targets: int) -> str:
        attributes = {name: np.concatenate(arrays) for name, arrays in self._attributes.items()}
        return self._graph(
            "TreeEnsemble", self._features.build_matrix(), n_targets=n_targets, **attributes
        )
