"""Record dtypes and array bundles of the tree format.

engine/tree/trees.py describes the format as a whole. A *category rank* is a category's position in
one tree's order of a categorical column. A tree's *category data* (`TreeArrays.words`) contains its
bit-packed category orders and its category lists.
"""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.jit.signatures import Array1D, Array2D

# A node is a quarter of a cache line, so a traversal step costs one cache miss.
# value: a split's threshold, or a leaf's prediction.
# test: feature << FEATURE_SHIFT | flags | split type.
# test at a leaf: -(number of distinct rows) << ROW_COUNT_SHIFT.
# child: the offset from this node to its first child, whose siblings follow it. 0 at a leaf.
NODE = np.dtype([("value", "f8"), ("test", "i4"), ("child", "u4")], align=True)

FEATURE_SHIFT = 5
ROW_COUNT_SHIFT = 3  # Keeps the MISSING_RIGHT and split type bits of a leaf at 0.

MISSING_RIGHT = 1
INEXACT_IN_FLOAT32 = (
    8  # The training values adjacent to the threshold are not both exact in float32.
)
INSEPARABLE_IN_FLOAT32 = (
    16  # After rounding to float32, those two values would go to the same child.
)

SPLIT_TYPE_MASK = 6  # Two bits. Split type 0 is a threshold on a numeric feature.
CATEGORY_RANK_SPLIT = 2  # A threshold on the category rank.
# For the next two split types, `value` is the offset of a category list in the tree's category
# data: its length, then one entry per category seen at the node, ascending. Any other category is
# treated as missing.
CATEGORY_LIST_SPLIT = 4  # An entry is category << 1, plus 1 if the category goes right.
MULTIWAY_SPLIT = 6  # An entry is a category, and each category has its own child.

# One non-zero value of a leaf that has several. The largest value comes first.
# remaining: the number of entries of the same leaf that follow this one.
LEAF_ENTRY = np.dtype([("value", "f8"), ("column", "i4"), ("remaining", "i4")], align=True)

# One tree's order of one categorical column: a code of `bits` bits per category, from word `start`
# of the category data. Code 0 marks a category that the tree never saw. Other codes are category
# ranks, or always 1 if the order is `hashed`.
# bits: 0 if the tree doesn't split on the column.
CATEGORY_ORDER = np.dtype(
    [("salt", "u8"), ("start", "i8"), ("bits", "i4"), ("hashed", "i4")], align=True
)

# Node statistics that can't be derived from leaf values: a regression leaf's non-zero impurity, and
# the value and impurity of a node whose value is a median or is clipped to bounds. Only inspection
# reads them.
# column: the output that `value` belongs to, or NO_COLUMN if only a leaf's impurity is stored.
# A node's impurity is the mean of `impurity` over its annotations.
NODE_ANNOTATION = np.dtype(
    [("value", "f8"), ("impurity", "f8"), ("node", "i4"), ("column", "i4")], align=True
)
NO_COLUMN = -1


class TreeArrays(NamedTuple):
    """Trees in flat arrays. Indices within a tree are relative, so trees are relocatable."""

    nodes: Annotated[Array1D, NODE]
    weights: Array1D[np.float64]  # The total training weight at each node.
    shares: Annotated[Array1D, LEAF_ENTRY]
    orders: Annotated[Array1D, CATEGORY_ORDER]  # (n_trees, n_categorical)
    words: Array1D[np.uint32]
    notes: Annotated[Array1D, NODE_ANNOTATION]
    # (n_trees + 1, N_STARTS): each tree's offset into `nodes`, `shares`, `words` and `notes`.
    starts: Array2D[np.int64]


FIRST_NODE, FIRST_LEAF_ENTRY, FIRST_WORD, FIRST_ANNOTATION, N_STARTS = range(5)


class CategoricalColumns(NamedTuple):
    """The categorical columns. Each has one slot for missing values, then one per category."""

    n_categorical: int
    features: Array1D[np.int64]  # (n_categorical,): each column's feature index.
    first_slot: Array1D[np.int64]  # (n_categorical + 1,): the offset of each column's slots.
    categorical_index: Array1D[
        np.int64
    ]  # (n_features,): the index among the categorical columns, or -1.
