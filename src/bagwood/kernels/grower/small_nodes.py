"""Grow a tree's small nodes sixteen at a time.

Most nodes of a fully grown tree have few rows. On its own, such a node fills few SIMD lanes, and
its time goes to dependency chains and to branches that depend on its size. So nodes of at most
`max_rows` rows are queued, and then split in batches of similar size, with one node in each lane.

A queued node is identified by `start_row`, the offset of its rows in the queue's row buffer. The
queue has one list of nodes for each row count, and list 0 is for leaves.
"""

from typing import Any

import numpy as np

from bagwood.kernels.criteria.growth_context import GrowthContext, SmallNodeQueue, TreeWriter
from bagwood.kernels.criteria.leaf_values import is_pure
from bagwood.kernels.grower.node_writer import (
    NO_MISSING_SIDE,
    can_split_node,
    derive_child_seed,
    write_leaf,
    write_split,
)
from bagwood.kernels.grower.partition import (
    compute_left_mask,
    make_empty_nearest_rows,
    update_nearest_rows,
)
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.pointer import Pointer, cast_pointer
from bagwood.kernels.jit.simd import VECTOR_LANES, load, splat, store, to_vector_pointer, where
from bagwood.kernels.splitter.node_parallel import SmallNodeSplits, search_small_nodes

_LEAF_LIST = 0
# The offsets of the vectors that describe a batch's splits, in the queue's temporary buffer.
(
    _FEATURE_OFFSET,
    _MISSING_SIDE_OFFSET,
    _ROW_BELOW_OFFSET,
    _ROW_ABOVE_OFFSET,
    _N_LEFT_OFFSET,
    _CONSTANT_OFFSET,
) = range(0, 6 * VECTOR_LANES, VECTOR_LANES)


@inline_function
def _append_to_list(queue: SmallNodeQueue, start_row: int, list_index: int) -> None:
    queue.size_lists[list_index * queue.list_stride + queue.list_lengths[list_index]] = start_row
    queue.list_lengths[list_index] += 1


@inline_function
def _enqueue_node(
    context: GrowthContext,
    start_row: int,
    row_count: int,
    node_id: int,
    depth: int,
    seed: np.uint64,
    constant_features: int,
) -> None:
    """Append a node to the list for its `row_count`, or to the leaf list if it can't split."""
    small_node = context.small_nodes.queued_nodes[start_row]
    small_node.size = row_count
    small_node.node = node_id
    small_node.depth = depth
    small_node.seed = seed
    small_node.constant = constant_features
    is_impure = not is_pure(context.criterion, context.small_nodes.rows + start_row, row_count)
    _append_to_list(
        context.small_nodes,
        start_row,
        row_count * (can_split_node(context.limits, row_count, depth) & is_impure),
    )


@inline_function
def enqueue_if_small(
    context: GrowthContext, node: Any, rows: Pointer, sample_counts: Pointer
) -> bool:
    """Queue the grower's pending `node` if it is small, and return whether it was queued."""
    return False


@enqueue_if_small.register(SmallNodeQueue)
def _enqueue_if_small_with_queue(
    context: GrowthContext, node: Any, rows: Pointer, sample_counts: Pointer
) -> bool:
    queue = context.small_nodes
    start_row = context.small_nodes.n_used[0]
    i = 0
    if node.size > queue.max_rows:
        return False
    while i < node.size:
        store(queue.rows, start_row + i, load(rows, i))
        store(queue.sample_counts, start_row + i, load(sample_counts, i))
        i += VECTOR_LANES
    queue.n_used[0] = start_row + node.size
    _enqueue_node(context, start_row, node.size, node.node, node.depth, node.seed, node.constant)
    return True


@inline_function
def _dequeue_batch(queue: SmallNodeQueue, row_count: int) -> int:
    """Move up to sixteen nodes of at most `row_count` rows into the batch. Return their count."""
    node_count = 0
    while row_count > _LEAF_LIST and node_count < VECTOR_LANES:
        n_taken = min(queue.list_lengths[row_count], VECTOR_LANES - node_count)
        queue.list_lengths[row_count] -= n_taken
        store(
            queue.lane_starts,
            node_count,
            load(queue.size_lists, row_count * queue.list_stride + queue.list_lengths[row_count]),
        )
        node_count = node_count + n_taken
        row_count = row_count - 1
    # Unused lanes repeat the first node.
    store(queue.lane_starts, node_count, queue.lane_starts[0])
    return node_count


@inline_function
def _partition_batch(queue: SmallNodeQueue, n_rows: int, splits: SmallNodeSplits) -> None:
    """Partition each node's rows by `splits`, and store the splits in the temporary buffer."""
    keys = to_vector_pointer(queue.best_keys)
    rows = to_vector_pointer(queue.lane_rows)
    nearest = make_empty_nearest_rows(splits.threshold)
    n_left = splat(0, np.int32)
    i = 0
    while i < n_rows:
        n_left += (
            compute_left_mask(keys[i], splits.threshold, splits.missing_right)
            & (splits.row_count > i)
            & 1
        )
        nearest = update_nearest_rows(nearest, splits.threshold, keys[i], rows[i])
        i = i + 1
    next_left = load(queue.lane_starts, 0)
    destinations = queue.keys
    i = 0
    next_right = next_left + n_left
    discard_index = queue.row_capacity  # Past the rows of every queued node.
    while i < n_rows:
        is_left = compute_left_mask(keys[i], splits.threshold, splits.missing_right)
        is_moved = (splits.row_count > i) & (splits.feature >= 0)
        to_vector_pointer(destinations)[i] = where(
            is_moved, where(is_left, next_left, next_right), discard_index
        )
        next_left = next_left + (is_left & 1)
        next_right = next_right + (~is_left & 1)
        i = i + 1
    for element_index in range(n_rows * VECTOR_LANES):
        destination = destinations[element_index]
        queue.rows[destination], queue.sample_counts[destination] = (
            queue.lane_rows[element_index],
            queue.lane_sample_counts[element_index],
        )
    store(queue.temporary_buffer, _FEATURE_OFFSET, splits.feature)
    store(
        queue.temporary_buffer,
        _MISSING_SIDE_OFFSET,
        where(splits.has_missing, splits.missing_right, NO_MISSING_SIDE),
    )
    store(queue.temporary_buffer, _ROW_BELOW_OFFSET, nearest.row_below)
    store(queue.temporary_buffer, _ROW_ABOVE_OFFSET, nearest.row_above)
    store(queue.temporary_buffer, _N_LEFT_OFFSET, n_left)
    store(
        cast_pointer(queue.temporary_buffer + _CONSTANT_OFFSET, np.int64),
        0,
        splits.constant_features,
    )


@inline_function
def _apply_lane_split(context: GrowthContext, tree: TreeWriter, lane: int) -> None:
    """Write the split in `lane` to `tree` and queue its children, or queue the node as a leaf."""
    queue = context.small_nodes
    start_row = context.small_nodes.lane_starts[lane]
    lane_split = context.small_nodes.temporary_buffer + lane
    if lane_split[_FEATURE_OFFSET] < 0:
        _append_to_list(queue, start_row, _LEAF_LIST)
        return
    small_node = queue.queued_nodes[start_row]
    constant_features = cast_pointer(queue.temporary_buffer + _CONSTANT_OFFSET, np.int64)[lane]
    row_count = small_node.size
    depth = small_node.depth + 1
    seed = small_node.seed
    n_left = lane_split[_N_LEFT_OFFSET]
    child_row_counts = (n_left, row_count - n_left)
    nearest_rows = (lane_split[_ROW_BELOW_OFFSET], lane_split[_ROW_ABOVE_OFFSET])
    left_child_id = write_split(
        tree,
        small_node.node,
        lane_split[_FEATURE_OFFSET],
        lane_split[_MISSING_SIDE_OFFSET],
        child_row_counts,
        nearest_rows,
        seed,
    )
    _enqueue_node(
        context,
        start_row,
        n_left,
        left_child_id,
        depth,
        derive_child_seed(seed, 0),
        constant_features,
    )
    _enqueue_node(
        context,
        start_row + n_left,
        row_count - n_left,
        left_child_id + 1,
        depth,
        derive_child_seed(seed, 1),
        constant_features,
    )


@inline_function
def grow_small_nodes(
    context: GrowthContext, tree: TreeWriter, min_weight: float, is_last_call: bool
) -> None:
    """Grow all queued nodes to their leaves, if the queue may not fit another or `is_last_call`."""


@grow_small_nodes.register(SmallNodeQueue)
def _grow_small_nodes_with_queue(
    context: GrowthContext, tree: TreeWriter, min_weight: float, is_last_call: bool
) -> None:
    queue = context.small_nodes
    row_count = context.small_nodes.max_rows
    if queue.n_used[0] + row_count <= queue.row_capacity and not is_last_call:
        return
    # Children are smaller than their parent, so a list stays empty once the loop has passed it.
    while row_count > _LEAF_LIST:
        if queue.list_lengths[row_count] == 0:
            row_count -= 1
            continue
        node_count = _dequeue_batch(queue, row_count)
        _partition_batch(queue, row_count, search_small_nodes(context, row_count, min_weight))
        for lane in range(node_count):
            _apply_lane_split(context, tree, lane)
    for leaf_index in range(queue.list_lengths[_LEAF_LIST]):
        start_row = queue.size_lists[leaf_index]
        leaf = queue.queued_nodes[start_row]
        write_leaf(
            context,
            tree,
            leaf.node,
            queue.rows + start_row,
            queue.sample_counts + start_row,
            leaf.size,
        )
    queue.list_lengths[_LEAF_LIST] = queue.n_used[0] = 0
