"""Decide which child a feature value goes to, for every split type.

Numeric splits compare the value with a threshold, and CATEGORY_RANK_SPLIT compares the category's
rank in the tree's order. CATEGORY_LIST_SPLIT and MULTIWAY_SPLIT search a sorted category list.
"""

from typing import Any, NamedTuple

from bagwood.kernels.common.sorting import find_lower_bound
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.tree.category_orders import get_category_rank
from bagwood.kernels.tree.impurity import BinaryTreeArrays
from bagwood.kernels.tree.layout import (
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    FIRST_LEAF_ENTRY,
    FIRST_NODE,
    FIRST_WORD,
    MISSING_RIGHT,
    MULTIWAY_SPLIT,
    N_STARTS,
    SPLIT_TYPE_MASK,
    CategoricalColumns,
    TreeArrays,
)


class CategorySplitData(NamedTuple):
    """Pointers to the data that one tree's categorical splits refer to."""

    categorical_index: Pointer
    orders: Pointer
    category_data: Pointer


@inline_function
def get_tree_pointers(
    forest: TreeArrays, categories: CategoricalColumns, tree: int
) -> tuple[BinaryTreeArrays, CategorySplitData]:
    """Return pointers to tree number `tree` of `forest`, with its root as node 0.

    The `annotations` pointer is not offset to that tree, and must not be read.
    """
    starts = forest.starts + tree * N_STARTS
    nodes = forest.nodes + starts[FIRST_NODE]
    weights = forest.weights + starts[FIRST_NODE]
    orders = forest.orders + tree * categories.n_categorical
    category_data = forest.words + starts[FIRST_WORD]
    return (
        BinaryTreeArrays(nodes, weights, forest.shares + starts[FIRST_LEAF_ENTRY], forest.notes),
        CategorySplitData(categories.categorical_index, orders, category_data),
    )


@inline_function
def lookup_category_rank(split_data: CategorySplitData, feature: int, category: float) -> float:
    """Return the tree's rank of `category` in `feature`, or NaN if it is missing or unseen."""
    if category != category:
        return category
    return get_category_rank(
        split_data.orders[split_data.categorical_index[feature]],
        split_data.category_data,
        int(category),
    )


@inline_function
def select_branch(split_data: CategorySplitData, node: Any, feature_value: float) -> int:
    """Return the zero-based index of the child of `node` that `feature_value` goes to."""
    missing_right = node.test & MISSING_RIGHT != 0
    if node.test & SPLIT_TYPE_MASK:
        if node.test & SPLIT_TYPE_MASK != CATEGORY_RANK_SPLIT:
            branch = (
                find_category_branch(node, split_data.category_data, int(feature_value))
                if feature_value == feature_value
                else -1
            )
            return to_int64(missing_right) if branch < 0 else branch
        feature_value = lookup_category_rank(split_data, node.test >> FEATURE_SHIFT, feature_value)
    return to_int64(
        (feature_value > node.value) | ((feature_value != feature_value) & missing_right)
    )


@inline_function
def goes_right(split_data: CategorySplitData, node: Any, feature_value: float) -> bool:
    """Return whether `feature_value` goes to the right child of the binary split `node`."""
    return select_branch(split_data, node, feature_value) == 1


@inline_function
def find_category_branch(node: Any, category_data: Pointer, category: int) -> int:
    """Return the index of the child that `category` goes to, or -1 if it isn't listed.

    `node` is a CATEGORY_LIST_SPLIT or a MULTIWAY_SPLIT.
    """
    entries = category_data + int(node.value) + 1
    entry_count = to_int64(category_data[int(node.value)])
    side_bits = to_int64(node.test & SPLIT_TYPE_MASK != MULTIWAY_SPLIT)
    entry_index = find_lower_bound(entries, 0, entry_count, category << side_bits)
    if entry_index == entry_count or to_int64(entries[entry_index]) >> side_bits != category:
        return -1
    return to_int64(entries[entry_index]) & 1 if side_bits else entry_index
