"""Remap trees to a superset of their classes or categories, without changing predictions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.tree.trees import Trees, concatenate_tree_arrays
from bagwood.kernels.tree.category_orders import list_category_ranks
from bagwood.kernels.tree.layout import (
    CATEGORY_ORDER,
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    FIRST_ANNOTATION,
    FIRST_LEAF_ENTRY,
    FIRST_WORD,
    LEAF_ENTRY,
    SPLIT_TYPE_MASK,
    TreeArrays,
)


def _convert_binary_leaves(tree: TreeArrays, class_indices: NDArray[np.intp]) -> TreeArrays:
    """Convert leaves that store the second class's probability to the multiclass encoding.

    `class_indices` has the new index of each of the tree's classes.
    """
    nodes = tree.nodes.copy()
    starts = tree.starts.copy()
    leaves = np.flatnonzero(nodes["child"] == 0)
    second_probabilities = nodes["value"][leaves]
    is_impure = (second_probabilities > 0) & (second_probabilities < 1)
    probabilities = np.c_[1 - second_probabilities[is_impure], second_probabilities[is_impure]]
    descending_order = np.argsort(-probabilities, axis=1, kind="stable")
    leaf_entries = np.empty(probabilities.shape, LEAF_ENTRY)
    leaf_entries["value"] = np.take_along_axis(probabilities, descending_order, 1)
    leaf_entries["remaining"] = (1, 0)
    leaf_entries["column"] = class_indices.take(descending_order, mode="clip")
    pure_classes = class_indices[(second_probabilities == 1).astype(np.intp)]
    nodes["value"][leaves] = np.where(is_impure, 1 - 2 * is_impure.cumsum(), pure_classes)
    starts[1, [FIRST_LEAF_ENTRY, FIRST_ANNOTATION]] = leaf_entries.size, 0
    return tree._replace(
        nodes=nodes, shares=leaf_entries.ravel(), notes=tree.notes[:0], starts=starts
    )


def remap_classes(
    trees: Trees, class_indices: NDArray[np.intp], n_classes: int, output_starts: tuple[int, ...]
) -> Trees:
    """Return `trees` with their classes remapped into `range(n_classes)`.

    `class_indices` is ascending, and has the new index of each of the trees' classes.
    """
    if n_classes == trees.n_classes:
        return trees
    if trees.n_classes <= 2 < n_classes and not output_starts:
        converted_trees = (
            _convert_binary_leaves(trees.get_tree_arrays(tree_index), class_indices)
            for tree_index in range(len(trees))
        )
        arrays = concatenate_tree_arrays(converted_trees, len(trees))
    else:
        nodes = trees.arrays.nodes.copy()
        leaf_entries = trees.arrays.shares.copy()
        is_pure = (nodes["child"] == 0) & (nodes["value"] >= 0)
        nodes["value"][is_pure] = class_indices[nodes["value"][is_pure].astype(np.intp)]
        leaf_entries["column"] = class_indices[leaf_entries["column"]]
        arrays = trees.arrays._replace(nodes=nodes, shares=leaf_entries)
    return replace(trees, arrays=arrays, n_classes=n_classes, output_starts=output_starts)


def _pack_category_ranks(
    category_ranks: NDArray[np.intp], bits_per_rank: int
) -> NDArray[np.uint32]:
    """Return `category_ranks` packed little-endian into 32-bit words, with `bits_per_rank` each."""
    # Padded, because reads extend one word past the end.
    category_data = np.zeros((len(category_ranks) * bits_per_rank >> 5) + 2, "<u4")
    packed = np.packbits(category_ranks[:, None] >> np.arange(bits_per_rank) & 1, bitorder="little")
    category_data.view(np.uint8)[: len(packed)] = packed
    return category_data.astype(np.uint32)


def _remap_category_orders(
    trees: Trees,
    tree: TreeArrays,
    category_maps: Mapping[int, NDArray],
    n_categories: NDArray[np.intp],
) -> TreeArrays:
    """Return `tree` with its category orders rewritten for the codes in `category_maps`.

    A hashed order depends on the category codes, so every order is stored explicitly: a category's
    new rank is the number of its interval between the tree's thresholds.
    """
    nodes = tree.nodes.copy()
    starts = tree.starts.copy()
    features = np.flatnonzero(n_categories)
    orders = np.zeros(len(features), CATEGORY_ORDER)
    category_data = [np.zeros(2, np.uint32)]
    is_category_split = (nodes["test"] & SPLIT_TYPE_MASK == CATEGORY_RANK_SPLIT) & np.isfinite(
        nodes["value"]
    )
    for categorical_index in np.flatnonzero(tree.orders["bits"]).tolist():
        feature = int(trees.categories.features[categorical_index])
        is_feature_split = is_category_split & (nodes["test"] >> FEATURE_SHIFT == feature)
        thresholds, threshold_indices = np.unique(
            nodes["value"][is_feature_split], return_inverse=True
        )
        nodes["value"][is_feature_split] = threshold_indices + 1
        old_ranks = np.empty(trees.n_levels[feature])
        new_ranks = np.zeros(n_categories[feature], np.intp)
        list_category_ranks(tree, categorical_index, old_ranks)
        seen_categories = np.flatnonzero(~np.isnan(old_ranks))
        new_ranks[category_maps[feature][seen_categories]] = (
            thresholds.searchsorted(old_ranks[seen_categories]) + 1
        )
        # A power of two, so that no rank spans two words.
        bits_per_rank = 1 << ((len(thresholds) + 1).bit_length() - 1).bit_length()
        orders[features.searchsorted(feature)] = 0, sum(map(len, category_data)), bits_per_rank, 0
        category_data.append(_pack_category_ranks(new_ranks, bits_per_rank))
    starts[1, FIRST_WORD] = sum(map(len, category_data))
    return tree._replace(
        nodes=nodes, orders=orders, words=np.concatenate(category_data), starts=starts
    )


def remap_categories(
    trees: Trees, category_maps: Mapping[int, NDArray], n_categories: NDArray[np.intp]
) -> Trees:
    """Return a forest's `trees` with their category codes remapped.

    `category_maps[feature]` has the new code of each category of a categorical feature.
    `n_categories` has each feature's new number of categories.
    """
    if np.array_equal(n_categories, trees.n_levels):  # No category was added, so no code changed.
        return trees
    remapped_trees = (
        _remap_category_orders(
            trees, trees.get_tree_arrays(tree_index), category_maps, n_categories
        )
        for tree_index in range(len(trees))
    )
    return replace(
        trees, arrays=concatenate_tree_arrays(remapped_trees, len(trees)), n_levels=n_categories
    )
