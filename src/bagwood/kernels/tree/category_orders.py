"""Pack a tree's category orders into the fewest bits that its splits need, and read them back.

A *category rank* is a category's position in one tree's order of a categorical column. A random
order is a hash, so it stores one bit per category: whether the tree saw that category. In an order
by target, categories that no split of the tree separates have the same packed rank.

Traversal reads one rank with `get_category_rank`. `list_category_ranks` reads a whole order, for
printing.
"""

from typing import Any

import numpy as np

from bagwood.kernels.common.rng import hash_counter
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.ranking.ranked_table import MISSING_KEY
from bagwood.kernels.tree.layout import (
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    FIRST_NODE,
    FIRST_WORD,
    N_STARTS,
    CategoricalColumns,
    TreeArrays,
)

_HASH_BITS = 24
_CATEGORY_BITS = 53 - _HASH_BITS  # A hash and a category together are exact in a float64 threshold.


@inline_function
def hash_category(salt: np.uint64, category: int) -> int:
    """Return a hash of `category` and `salt` that has `_HASH_BITS` bits."""
    return to_int64(hash_counter(salt, category) >> np.uint64(64 - _HASH_BITS))


@inline_function
def _compute_hashed_rank(salt: np.uint64, category: int) -> int:
    """Return the rank of `category` in a hashed order. Its low bits make the rank unique."""
    return hash_category(salt, category) << _CATEGORY_BITS | category


@inline_function
def get_category_rank(order: Any, category_data: Pointer, category: int) -> float:
    """Return the rank of `category` in `order`, or NaN if the tree never saw that category.

    The tree's thresholds are compared with this rank.
    """
    bit_offset = category * order.bits
    word_pair = category_data + order.start + (bit_offset >> 5)
    code = (np.int64(word_pair[0]) | np.int64(word_pair[1]) << 32) >> (bit_offset & 31) & (
        1 << order.bits
    ) - 1
    rank = _compute_hashed_rank(order.salt, category) if order.hashed else code
    return float(rank) if code else np.nan


@inline_function
def _pack_column_order(
    order: Any,
    category_ranks: Pointer,
    n_categories: int,
    packed_ranks: Pointer,
    category_data: Pointer,
) -> int:
    """Write one column's order to `category_data`, and return the number of words used.

    On entry, `packed_ranks[rank]` is 1 if a split has its threshold directly after `rank`. On
    return, it is the packed rank, which thresholds are compared with.
    """
    n_intervals = 1
    for rank in range(1, n_categories + 1):
        packed_ranks[rank], n_intervals = n_intervals, n_intervals + packed_ranks[rank]
    order.bits = 1
    while not order.hashed and n_intervals >> order.bits:
        order.bits += 1
    n_words = (n_categories * order.bits >> 5) + 2
    for word in range(n_words):
        category_data[word] = 0
    for category in range(n_categories):
        rank = category_ranks[category]
        bit_offset = category * order.bits
        if rank != MISSING_KEY:
            shifted_code = (1 if order.hashed else packed_ranks[rank]) << (bit_offset & 31)
            category_data[bit_offset >> 5] |= shifted_code
            category_data[(bit_offset >> 5) + 1] |= shifted_code >> 32
            if order.hashed:
                packed_ranks[rank] = _compute_hashed_rank(order.salt, category)
    return n_words


@kernel
def pack_category_orders(
    forest: TreeArrays,
    categories: CategoricalColumns,
    category_ranks: Array2D[np.int32],
    packed_ranks: Array1D[np.int64],
) -> None:
    """Write the category orders that each tree uses, and convert its thresholds to packed ranks.

    `category_ranks` is (n_trees, n_slots), with the slots of `categories`. Ranks start at 1, and
    are MISSING for categories that a tree never saw. `packed_ranks` is an (n_slots,) workspace.
    """
    n_trees, n_slots = category_ranks.shape
    forest, categories, category_ranks, packed_ranks = to_pointers(
        (forest, categories, category_ranks, packed_ranks)
    )
    for tree in range(n_trees):
        starts = forest.starts + tree * N_STARTS
        orders = forest.orders + tree * categories.n_categorical
        for slot in range(n_slots):
            packed_ranks[slot] = 0
        for column in range(categories.n_categorical):
            orders[column].bits = orders[column].start = 0
        for node_id in range(starts[FIRST_NODE], starts[N_STARTS + FIRST_NODE]):
            node = forest.nodes[node_id]
            if node.test & CATEGORY_RANK_SPLIT:
                column = categories.categorical_index[node.test >> FEATURE_SHIFT]
                orders[column].bits = 1
                if abs(node.value) < np.inf:
                    packed_ranks[categories.first_slot[column] + int(node.value)] = 1
        n_words = 0
        for column in range(categories.n_categorical):
            if orders[column].bits:
                first_slot = categories.first_slot[column]
                orders[column].start = n_words
                n_words += _pack_column_order(
                    orders[column],
                    category_ranks + tree * n_slots + first_slot + 1,
                    categories.first_slot[column + 1] - first_slot - 1,
                    packed_ranks + first_slot,
                    forest.words + starts[FIRST_WORD] + n_words,
                )
        starts[N_STARTS + FIRST_WORD] = starts[FIRST_WORD] + n_words
        for node_id in range(starts[FIRST_NODE], starts[N_STARTS + FIRST_NODE]):
            node = forest.nodes[node_id]
            if node.test & CATEGORY_RANK_SPLIT and abs(node.value) < np.inf:
                column = categories.categorical_index[node.test >> FEATURE_SHIFT]
                node.value = packed_ranks[categories.first_slot[column] + int(node.value)]


@kernel
def list_category_ranks(tree: TreeArrays, column: int, category_ranks: Array1D[np.float64]) -> None:
    """Fill `category_ranks`, (n_categories,), with each category's rank, or NaN if it is unseen.

    `tree` contains one tree. `column` is an index among the categorical columns.
    """
    n_categories = len(category_ranks)
    tree, category_ranks = to_pointers((tree, category_ranks))
    for category in range(n_categories):
        category_ranks[category] = get_category_rank(tree.orders[column], tree.words, category)
