"""Write the split nodes and leaves of a growing tree."""

import numpy as np

from bagwood.kernels.common.rng import mix_seed, to_unit_interval
from bagwood.kernels.criteria.growth_context import GrowthContext, GrowthLimits, TreeWriter
from bagwood.kernels.criteria.leaf_values import compute_leaf_value
from bagwood.kernels.criteria.node_annotations import compute_annotated_leaf_value
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.pointer import Pointer, cast_pointer
from bagwood.kernels.tree.layout import FEATURE_SHIFT, FIRST_NODE, MISSING_RIGHT, ROW_COUNT_SHIFT

# The `missing_side` of a node with no missing values. They then go to the larger child.
NO_MISSING_SIDE = -1
_RIGHT_CHILD_SALT = 0x2545F4914F6CDD1D  # An arbitrary bit pattern.


@inline_function
def can_split_node(limits: GrowthLimits, row_count: int, depth: int) -> bool:
    """Return whether `min_samples_split` and `max_depth` allow the node to be split."""
    return (row_count >= limits.min_samples_split) & (depth < limits.max_depth)


@inline_function
def derive_child_seed(seed: np.uint64, side: int) -> np.uint64:
    """Return the seed of the child on `side`, which is 0 for the left and 1 for the right.

    A node's seed thus depends only on its path from the root, and not on the order of growth.
    """
    return mix_seed(seed) ^ np.uint64(side * _RIGHT_CHILD_SALT)


@inline_function
def write_split(
    tree: TreeWriter,
    node_id: int,
    feature: int,
    missing_side: int,
    child_sizes: tuple[int, int],
    nearest_rows: tuple[int, int],
    seed: np.uint64,
) -> int:
    """Write a split at `node_id`, allocate its two children, and return the left child's index.

    Until tree/thresholds.py computes the threshold, the node's value contains `nearest_rows`, the
    closest row on each side, and its weight contains a random fraction of the distance between
    them.
    """
    node = tree.nodes[node_id]
    value_as_int32 = cast_pointer(tree.nodes + node_id, np.int32)
    left_child = tree.used_counts[FIRST_NODE]
    value_as_int32[0], value_as_int32[1] = nearest_rows
    missing_right = (
        child_sizes[1] >= child_sizes[0] if missing_side == NO_MISSING_SIDE else missing_side == 1
    )
    node.test = feature << FEATURE_SHIFT | missing_right * MISSING_RIGHT
    node.child = left_child - node_id
    tree.weights[node_id] = to_unit_interval(seed)
    tree.used_counts[FIRST_NODE] = left_child + 2
    return left_child


@inline_function
def write_leaf(
    context: GrowthContext,
    tree: TreeWriter,
    node_id: int,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
) -> None:
    """Write the leaf for `rows` at `node_id`, with its row count, value and weight."""
    node = tree.nodes[node_id]
    node.test = -row_count << ROW_COUNT_SHIFT
    node.child = 0
    if context.monotonic_constraints.enabled:
        node.value, tree.weights[node_id] = compute_annotated_leaf_value(
            context, tree, rows, sample_counts, row_count
        )
    else:
        node.value, tree.weights[node_id] = compute_leaf_value(
            context, tree, node_id, rows, sample_counts, row_count
        )
