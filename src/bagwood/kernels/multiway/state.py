"""Record dtypes and buffers of the ID3 and C4.5 grower.

A *fractional row* is a row index with a fraction of that row's weight. The fraction is 1 unless the
row's value was missing at an ancestor's split. A *key* is the rank of a numeric value, or a
category code plus 1.

Fractional rows stay on the `pending` stack until their node is processed, are loaded into the
`NodeWorkspace` for the split search and the partition, and end on the `settled` stack once they
reach a leaf. There, each subtree's rows are contiguous, so pruning finds them without any node
storing a copy.
"""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.common.sorting import SortWorkspace
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.multiway.fractional_rows import BRANCH_FRACTION
from bagwood.kernels.ranking.ranked_table import Ranks

FRACTIONAL_ROW = np.dtype([("share", "f8"), ("row", "i4")])

# A node of the tree under construction, which may still be pruned.
UNPRUNED_NODE = np.dtype(
    [
        ("value", "f8"),  # As in NODE. So is `test`, but it contains only the flags.
        ("test", "i4"),
        ("feature", "i4"),
        ("cut", "i4"),  # The largest key that goes to a threshold split's first branch.
        # The branch from the parent: a category's key, or a threshold's side, 1 or 2.
        ("branch", "i4"),
        ("first_child", "i8"),
        ("n_children", "i8"),
        ("start", "i8"),  # The subtree's fractional rows are settled[start:stop].
        ("stop", "i8"),
        ("weight", "f8"),
        ("information", "f8"),  # Entropy times weight.
        ("errors", "f8"),  # The weight outside the majority class.
        ("grown_errors", "f8"),  # The training errors of the subtree before any pruning.
        ("estimate", "f8"),  # The subtree's estimated errors on unseen rows.
    ],
    align=True,
)

# An entry of the explicit call stack. `purpose` is a MODE_* value, `step` is the next STEP_* to
# run, and `size` is the node's number of fractional rows.
STACK_FRAME = np.dtype([(name, "i8") for name in ("node", "purpose", "step", "size", "depth")])
# Modes: find the node's split; redistribute rows in a subtree after pruning; estimate the errors
# that additional rows would cause in a subtree if it were raised.
MODE_GROW, MODE_REDISTRIBUTE, MODE_EVALUATE_RAISING = range(3)
(
    STEP_LOAD_ROWS,
    STEP_SEARCH,
    STEP_SET_THRESHOLD,
    STEP_PLAN_BRANCHES,
    STEP_COUNT_ROWS,
    STEP_PARTITION,
    STEP_SUM_ERRORS,
    STEP_PRUNE,
) = range(8)
NO_NODE = -1

# One feature's best split of the current node. `low` and `high` are the keys on either side of a
# threshold. `ways` is the number of branches of a categorical split.
SPLIT_SCORE = np.dtype(
    [("gain", "f8"), ("ratio", "f8"), ("low", "i4"), ("high", "i4"), ("ways", "i8")]
)

# A branch of the split being applied. `size` is first its number of fractional rows, and then its
# write index in `pending`. `listed` is whether its key is in `branch_keys`.
BRANCH_STATE = np.dtype([("weight", "f8"), ("size", "i8"), ("listed", "i8"), ("node", "i8")])

# The weight of one class at one key. `label` is an index into `NodeWorkspace.classes`.
HISTOGRAM_ENTRY = np.dtype([("weight", "f8"), ("key", "i4"), ("label", "i4")])

# A class that occurs in the current node. The split search uses `left` and `right`, the weights on
# either side of a threshold, and `term`, the sum of their x * log2(x).
CLASS_TOTALS = np.dtype(
    [("label", "i8"), ("weight", "f8"), ("left", "f8"), ("right", "f8"), ("term", "f8")]
)

GROWER_PROGRESS = np.dtype(
    [
        # The first four fields are the used lengths of the `MultiwayStacks` arrays.
        ("drafts", "i8"),
        ("visits", "i8"),
        ("pending", "i8"),
        ("settled", "i8"),
        ("n_classes", "i8"),  # The number of classes in the current node.
        ("n_branches", "i8"),
        ("lightest", "f8"),  # The smallest branch weight, as a fraction of the total.
        # The number of fractional rows that the planned split produces.
        ("n_dealt", "i8"),
        # The next feature to search, or fractional row to count or partition.
        ("cursor", "i8"),
        # The estimated errors if the largest branch replaced its parent.
        ("trial", "f8"),
    ]
)


class MultiwayContext(NamedTuple):
    """The training data and parameters, which are constant while a tree grows."""

    ranks: Ranks  # A category's key is its code plus 1.
    n_levels: Array1D[np.int64]
    labels: Array1D[np.int32]
    weights: Array1D[np.float64]
    n_classes: int  # The number of classes with non-zero weight.
    n_logs: int
    x_log_x_table: Array1D[np.float64]  # x * log2(x) for the integers x in range(n_logs).
    is_c45: bool  # False selects ID3.
    max_depth: int
    min_cases: float
    max_fractional_rows: float
    prune: bool
    raise_subtrees: bool
    confidence: float
    # The standard normal quantile with upper tail probability `confidence`.
    z_score: float


class MultiwayStacks(NamedTuple):
    """The buffers whose size grows with the tree.

    `drafts` contains the nodes, `visits` the stack frames, `pending` the fractional rows of
    unprocessed nodes, and `settled` those of finished leaves.
    """

    drafts: Annotated[Array1D, UNPRUNED_NODE]
    visits: Annotated[Array1D, STACK_FRAME]
    pending: Annotated[Array1D, FRACTIONAL_ROW]
    settled: Annotated[Array1D, FRACTIONAL_ROW]
    # Concatenated lookup tables, each with the largest training value at or below each key of one
    # numeric feature.
    values: Array1D[np.float64]


class NodeWorkspace(NamedTuple):
    """The fractional rows and class totals of the current node, and fixed-size buffers."""

    progress: Annotated[Array1D, GROWER_PROGRESS]  # Length 1.
    rows: Array1D[np.int32]  # One element per fractional row, as in the next four.
    row_fractions: Array1D[np.float64]
    weights: Array1D[np.float64]
    row_class_positions: Array1D[np.int32]  # Indices into `classes`.
    keys: Array1D[np.int32]
    classes: Annotated[Array1D, CLASS_TOTALS]
    # Each label's index in `classes`, if it is there.
    class_positions: Array1D[np.int32]
    # Each row's index among the fractional rows being merged, if it is among them.
    merge_positions: Array1D[np.int32]
    row_hashes: Array1D[np.uint64]  # One per row; 0 until computed.
    sorter: SortWorkspace
    histogram: Array1D[np.float64]  # All zero between uses, as is `branches`.
    histogram_entries: Annotated[Array1D, HISTOGRAM_ENTRY]
    scores: Annotated[Array1D, SPLIT_SCORE]  # One element per feature, as in the next three.
    root_scores: Annotated[Array1D, SPLIT_SCORE]
    # Whether the feature counts toward C4.5's average gain.
    is_in_average: Array1D[np.bool_]
    # The offset of the feature's table in `MultiwayStacks.values`; -1 until needed.
    value_starts: Array1D[np.int64]
    branches: Annotated[Array1D, BRANCH_STATE]  # Indexed by key.
    # One element per branch in use, in ascending key order, as in the next two.
    branch_keys: Array1D[np.int32]
    branch_weights: Array1D[np.float64]
    cumulative_weights: Array1D[np.float64]
    branch_fractions: Annotated[Array1D, BRANCH_FRACTION]  # The output of `distribute_row`.
