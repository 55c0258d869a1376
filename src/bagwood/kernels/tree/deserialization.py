"""Rebuild nodes from a model file's split and leaf arrays, and validate them in the same pass.

Unlike other kernels, `unpack_nodes` trusts only the lengths of its arrays and the value ranges
stated in `PackedNodes`.
"""

from typing import Any, NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.tree.layout import (
    CATEGORY_LIST_SPLIT,
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    FIRST_LEAF_ENTRY,
    FIRST_NODE,
    FIRST_WORD,
    MULTIWAY_SPLIT,
    N_STARTS,
    ROW_COUNT_SHIFT,
    SPLIT_TYPE_MASK,
    CategoricalColumns,
    TreeArrays,
)

NO_ERROR, INVALID_CHILD, INVALID_SPLIT_TYPE, INVALID_CATEGORY_LIST, INVALID_LEAF = range(5)
_HAS_PARENT = 2


class PackedNodes(NamedTuple):
    """Nodes as a model file stores them.

    `thresholds` to `split_weights` have one element per split. `values`, `sizes` (distinct rows)
    and `weights` have one per leaf.
    """

    marks: Array1D[np.uint8]  # (n_nodes,): 1 at a split, 0 at a leaf. The kernel overwrites it.
    thresholds: Array1D[np.float64]
    features: Array1D[np.int32]  # Each is in range(n_features).
    flags: Array1D[np.uint8]  # Each is below 1 << FEATURE_SHIFT.
    children: Array1D[np.int32]  # Each is at least 1.
    split_weights: Array1D[np.float64]  # Empty if each is the sum of its children's weights.
    values: Array1D[np.float64]
    sizes: Array1D[np.int32]
    weights: Array1D[np.float64]


class TreeFormatLimits(NamedTuple):
    """The categories, leaf columns and split types that are valid in the trees."""

    n_levels: Array1D[np.int64]
    n_columns: int  # The number of leaf value columns. 0 if a leaf's value is a plain scalar.
    is_multiway: bool


@inline_function
def _is_valid_index(value: float, length: int) -> bool:
    """Return whether `value` is an integer in range(length)."""
    return 0 <= value < length and value == int(value)


@inline_function
def _count_listed_categories(
    node: Any, category_data: Pointer, n_words: int, n_categories: int
) -> int:
    """Return the length of the category list of `node`, or -1 if the list is invalid.

    A valid list lies within `n_words` words, and has strictly ascending categories below
    `n_categories`.
    """
    if not _is_valid_index(node.value, n_words):
        return -1
    start = int(node.value)
    side_bits = to_int64(node.test & SPLIT_TYPE_MASK == CATEGORY_LIST_SPLIT)
    entry_count = to_int64(category_data[start])
    previous_category = -1
    if start + entry_count >= n_words:
        return -1
    for word_index in range(start + 1, start + 1 + entry_count):
        category = to_int64(category_data[word_index]) >> side_bits
        if not previous_category < category < n_categories:
            return -1
        previous_category = category
    return entry_count


@inline_function
def _count_valid_leaf_entries(
    leaf_value: float, leaf_entries: Pointer, n_leaf_entries: int, n_value_columns: int
) -> int:
    """Return the number of leaf entries that `leaf_value` refers to, or -1 if it is invalid.

    A valid value is a column index (0 entries), or encodes a range within `leaf_entries`.
    """
    if leaf_value >= 0:
        return 0 if _is_valid_index(leaf_value, n_value_columns) else -1
    if n_value_columns == 1 or not _is_valid_index(-1 - leaf_value, n_leaf_entries):
        return -1
    entry_count = leaf_entries[int(-1 - leaf_value)].remaining + 1
    return entry_count if int(-1 - leaf_value) + entry_count <= n_leaf_entries else -1


@kernel
def unpack_nodes(
    packed: PackedNodes,
    limits: TreeFormatLimits,
    categories: CategoricalColumns,
    forest: TreeArrays,
) -> int:
    """Fill `forest.nodes` and `forest.weights` from `packed`, from the last node to the first.

    Both have one element per element of `packed.marks`. Return the first error code, or NO_ERROR.
    In a valid tree, each node but the root has exactly one parent, which precedes it.
    """
    tree = len(forest.starts) - 1
    split_index = len(packed.thresholds)
    leaf_index = len(packed.values)
    derive_split_weights = len(packed.split_weights) == 0
    packed, limits, categories, forest = to_pointers((packed, limits, categories, forest))
    while tree:
        tree -= 1
        starts = forest.starts + tree * N_STARTS
        orders = forest.orders + tree * categories.n_categorical
        root_id = starts[FIRST_NODE]
        end_id = starts[N_STARTS + FIRST_NODE]
        category_data = forest.words + starts[FIRST_WORD]
        leaf_entries = forest.shares + starts[FIRST_LEAF_ENTRY]
        n_words = remaining_words = starts[N_STARTS + FIRST_WORD] - starts[FIRST_WORD]
        n_leaf_entries = remaining_leaf_entries = (
            starts[N_STARTS + FIRST_LEAF_ENTRY] - starts[FIRST_LEAF_ENTRY]
        )
        node_id = end_id
        n_without_parent = end_id - root_id
        while node_id > root_id:
            node_id -= 1
            node = forest.nodes[node_id]
            if packed.marks[node_id] == 0:
                leaf_index -= 1
                node.value = packed.values[leaf_index]
                node.child = 0
                node.test = -to_int64(packed.sizes[leaf_index]) << ROW_COUNT_SHIFT
                forest.weights[node_id] = packed.weights[leaf_index]
                if limits.n_columns:
                    entry_count = _count_valid_leaf_entries(
                        node.value, leaf_entries, n_leaf_entries, limits.n_columns
                    )
                    remaining_leaf_entries -= entry_count
                    if entry_count < 0 or remaining_leaf_entries < 0:
                        return INVALID_LEAF
                continue

            split_index -= 1
            feature = packed.features[split_index]
            split_type = to_int64(packed.flags[split_index]) & SPLIT_TYPE_MASK
            node.value, node.child = packed.thresholds[split_index], packed.children[split_index]
            node.test = feature << FEATURE_SHIFT | to_int64(packed.flags[split_index])
            n_categories = limits.n_levels[feature]
            n_children = 2
            if split_type or n_categories:
                if (
                    split_type == 0
                    or n_categories == 0
                    or (split_type == MULTIWAY_SPLIT) != limits.is_multiway
                ):
                    return INVALID_SPLIT_TYPE
                if (split_type == CATEGORY_RANK_SPLIT) != (
                    orders[categories.categorical_index[feature]].bits > 0
                ):
                    return INVALID_SPLIT_TYPE
                if split_type != CATEGORY_RANK_SPLIT:
                    entry_count = _count_listed_categories(
                        node, category_data, n_words, n_categories
                    )
                    remaining_words -= 1 + entry_count
                    if entry_count < 1 or remaining_words < 0:
                        return INVALID_CATEGORY_LIST
                    n_children = entry_count if split_type == MULTIWAY_SPLIT else 2

            child_id = node_id + packed.children[split_index]
            children_weight = 0.0
            children_end = child_id + n_children
            if children_end > end_id:
                return INVALID_CHILD
            while child_id < children_end:
                if packed.marks[child_id] & _HAS_PARENT:
                    return INVALID_CHILD
                packed.marks[child_id] = _HAS_PARENT
                children_weight = children_weight + forest.weights[child_id]
                child_id = child_id + 1
            forest.weights[node_id] = (
                children_weight if derive_split_weights else packed.split_weights[split_index]
            )
            n_without_parent -= n_children
        if n_without_parent != 1:
            return INVALID_CHILD
    return NO_ERROR
