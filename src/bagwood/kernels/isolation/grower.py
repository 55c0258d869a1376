"""Grow isolation trees (Liu, Ting and Zhou 2008), reading only each tree's sampled rows.

Each split chooses a random feature that is not constant in the node, and a uniform threshold in the
node's range of that feature. Trees grow breadth first: nodes at one depth are independent, so the
CPU overlaps their work. Each node has its own list of row indices, padded to a multiple of
VECTOR_LANES with its first row.

A *category rank* is a category's position in one tree's order of a categorical feature. Splits
treat it as a numeric value. kernels/isolation/category_ordering.py computes the ranks.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from bagwood.kernels.common.rng import hash_counter, to_bounded_integer, to_unit_interval
from bagwood.kernels.common.table_access import (
    CompressedMatrix,
    DenseMatrix,
    find_sorted_index,
    gather_feature_values,
    read_value,
)
from bagwood.kernels.isolation.category_ordering import NO_RANK
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.gather_scatter import compress_store
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    count_true,
    count_vectors,
    load,
    make_lane_indices,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
    store,
)
from bagwood.kernels.tree.category_orders import get_category_rank
from bagwood.kernels.tree.layout import (
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    FIRST_NODE,
    FIRST_WORD,
    MISSING_RIGHT,
    N_STARTS,
    ROW_COUNT_SHIFT,
    CategoricalColumns,
    TreeArrays,
)
from bagwood.kernels.tree.thresholds import set_node_threshold

# A node that is queued for splitting: the offset and length of its row list, and its node index.
PENDING_NODE = np.dtype([("start", "i8"), ("size", "i4"), ("node", "i4")], align=True)

_MAX_REJECTION_ATTEMPTS = 8
_MAX_FLOAT64 = float(np.finfo(np.float64).max)
_NO_PRIORITY = 2**62


class IsolationContext(NamedTuple):
    """The arguments that are constant while isolation trees grow, and one thread's buffers."""

    categories: CategoricalColumns
    max_depth: int
    with_replacement: bool  # If true, each tree's sample must be sorted.
    average_path_lengths: Array1D[np.float64]  # (sample_size + 1,): c(n) for each row count n.
    stop_flag: Array1D[np.int32]
    # (2, compute_row_buffer_capacity(sample_size)): the row lists of this depth and the next.
    row_buffers: Array2D[np.int32]
    pending_nodes: Annotated[Array1D, PENDING_NODE]  # (sample_size + 1,)
    feature_values: Array1D[np.float64]  # One feature's values for one node's rows.


class _IsolationTreeWriter(NamedTuple):
    """Pointers to the arrays of the tree that is being grown."""

    nodes: Pointer
    weights: Pointer
    orders: Pointer
    category_data: Pointer
    missing_ranks: Pointer
    features: Pointer  # The candidate features, ascending.
    n_features: int


def compute_row_buffer_capacity(sample_size: int) -> int:
    """Return the number of row indices that the lists of all nodes at one depth can occupy.

    Each child reserves its parent's padded row count plus one vector. The worst case is that every
    parent has two rows.
    """
    return 2 * VECTOR_LANES * (sample_size + 1)


@inline_function
def _compute_feature_priority(seed: np.uint64, feature: int) -> int:
    """Return a hash of `seed` and `feature` in range(_NO_PRIORITY)."""
    return to_int64(hash_counter(seed, feature) >> np.uint64(2))


@inline_function
def _are_values_different(first: float, second: float) -> bool:
    """Return whether `first` and `second` differ, treating two NaNs as equal."""
    return (first != second) & ((first == first) | (second == second))


@inline_function
def _read_feature_values(
    table: Any,
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    rows: Pointer,
    feature: int,
    out: Pointer,
) -> None:
    """Copy `feature` for the first VECTOR_LANES entries of `rows` into `out`.

    For a categorical feature, write each category's rank in `tree` instead.
    """
    gather_feature_values(table, rows, feature, out)
    categorical_index = context.categories.categorical_index[feature]
    if categorical_index >= 0:
        for lane in range(VECTOR_LANES):
            category = out[lane]
            out[lane] = (
                get_category_rank(tree.orders[categorical_index], tree.category_data, int(category))
                if category == category
                else np.float64(tree.missing_ranks[categorical_index])
            )


@inline_function
def _find_value_range(
    table: Any,
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    rows: Pointer,
    row_count: int,
    feature: int,
) -> tuple[bool, float, float, bool]:
    """Read `feature` for `rows` into `context.feature_values`.

    Return (is_nonconstant, min_value, max_value, has_missing). A feature with one distinct value
    and some missing values is not constant.
    """
    lane_minima = splat(np.inf, np.float64)
    lane_maxima = splat(-np.inf, np.float64)
    offset = n_missing = 0
    while offset < row_count:
        _read_feature_values(
            table, context, tree, rows + offset, feature, context.feature_values + offset
        )
        values = load(context.feature_values, offset)
        lane_minima = minimum(lane_minima, values)
        lane_maxima = maximum(lane_maxima, values)
        n_missing += count_true(values != values)
        offset += VECTOR_LANES
    min_value = reduce_min(lane_minima)
    max_value = reduce_max(lane_maxima)
    return (
        (min_value < max_value) | ((min_value == max_value) & (n_missing > 0)),
        min_value,
        max_value,
        n_missing > 0,
    )


@inline_function
def _draw_nonconstant_feature(
    table: DenseMatrix,
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    rows: Pointer,
    row_count: int,
    seed: np.uint64,
) -> int:
    """Return the non-constant feature with the lowest priority, or -1 if all are constant."""
    best_feature = -1
    min_priority = _NO_PRIORITY
    for i in range(tree.n_features):
        feature = to_int64(tree.features[i])
        priority = _compute_feature_priority(seed, feature)
        if (
            priority < min_priority
            and _find_value_range(table, context, tree, rows, row_count, feature)[0]
        ):
            best_feature = feature
            min_priority = priority
    return best_feature


@_draw_nonconstant_feature.register(CompressedMatrix)
def _draw_nonconstant_feature_sparse(
    table: CompressedMatrix,
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    rows: Pointer,
    row_count: int,
    seed: np.uint64,
) -> int:
    """Scan only the stored values of `rows`.

    A feature is non-constant if and only if some stored value differs from the value in the
    previous row, where the last row precedes the first.
    """
    best_feature = -1
    min_priority = _NO_PRIORITY
    previous_row = rows[row_count - 1]
    for i in range(row_count):
        for entry_index in range(table.starts[rows[i]], table.starts[rows[i] + 1]):
            feature = to_int64(table.indices[entry_index])
            priority = _compute_feature_priority(seed, feature)
            if (
                priority < min_priority
                and _are_values_different(
                    table.values[entry_index], read_value(table, previous_row, feature)
                )
                and find_sorted_index(tree.features, tree.n_features, feature) >= 0
            ):
                best_feature = feature
                min_priority = priority
        previous_row = rows[i]
    return best_feature


@inline_function
def _choose_feature(
    table: Any,
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    rows: Pointer,
    row_count: int,
    seed: np.uint64,
) -> tuple[int, float, float, bool]:
    """Choose a random non-constant feature, and read it into `context.feature_values`.

    Return (feature, min_value, max_value, has_missing), with feature -1 if all are constant.
    Rejection sampling nearly always succeeds. If few features are non-constant, the fallback to
    hashed priorities is equally uniform, and its cost is bounded by the rows' stored values.
    """
    n_attempts = 0
    random_bits = seed
    max_attempts = min(_MAX_REJECTION_ATTEMPTS, tree.n_features)
    while True:
        if n_attempts < max_attempts:
            feature = to_int64(tree.features[to_bounded_integer(random_bits, tree.n_features)])
        else:
            feature = _draw_nonconstant_feature(table, context, tree, rows, row_count, random_bits)
        if feature < 0:
            return -1, 0.0, 0.0, False
        is_nonconstant, min_value, max_value, has_missing = _find_value_range(
            table, context, tree, rows, row_count, feature
        )
        if is_nonconstant:
            return feature, min_value, max_value, has_missing
        n_attempts, random_bits = n_attempts + 1, hash_counter(seed, n_attempts)


@inline_function
def _set_threshold(node: Any, min_value: float, max_value: float, range_fraction: float) -> None:
    """Set the threshold of `node` at `range_fraction` between `min_value` and `max_value`.

    An infinite range is split at its infinite end, as a very wide range nearly always would be.
    """
    if min_value == max_value:  # Separate missing from non-missing values.
        node.value = np.inf
    elif min_value == -np.inf:
        node.value = -np.inf if max_value == -_MAX_FLOAT64 else -_MAX_FLOAT64
    elif max_value == np.inf:
        node.value = _MAX_FLOAT64
    else:
        set_node_threshold(node, min_value, max_value, range_fraction)


@inline_function
def _partition_rows(
    values: Pointer,
    rows: Pointer,
    row_count: int,
    node: Any,
    missing_right: bool,
    left_rows: Pointer,
    right_rows: Pointer,
) -> int:
    """Stably partition `rows` into `left_rows` and `right_rows`, and return the right count."""
    offset = n_left = n_right = 0
    threshold = node.value
    while offset < row_count:
        block_values = load(values, offset)
        block_rows = load(rows, offset)
        is_valid = make_lane_indices() < row_count - offset
        goes_right = is_valid & (
            ~(block_values <= threshold) if missing_right else block_values > threshold
        )
        compress_store(left_rows, n_left, block_rows, ~goes_right)
        compress_store(right_rows, n_right, block_rows, goes_right)
        n_right += count_true(goes_right)
        offset += VECTOR_LANES
        n_left = offset - n_right
    return n_right


@inline_function
def _make_leaf(
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    node_id: int,
    depth: int,
    row_count: int,
    weight: int,
) -> None:
    """Write a leaf whose value is the path length `depth` + c(`row_count`)."""
    leaf = tree.nodes[node_id]
    leaf.value = depth + context.average_path_lengths[row_count]
    leaf.test = -row_count << ROW_COUNT_SHIFT
    leaf.child = 0
    tree.weights[node_id] = weight


@inline_function
def _add_node(
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    node_id: int,
    depth: int,
    row_offset: int,
    row_count: int,
    n_pending: int,
) -> int:
    """Write node `node_id` as a leaf, and queue it if it has more than one distinct row.

    Its rows start at `row_offset` in `context.row_buffers`. Return 1 if it was queued, else 0.
    """
    rows = context.row_buffers + row_offset
    n_distinct = row_count
    # Pad now: a store just before the list is read would stall those loads.
    store(rows, row_count, rows[0])
    if context.with_replacement:
        for i in range(1, row_count):
            n_distinct -= rows[i] == rows[i - 1]
    _make_leaf(context, tree, node_id, depth, n_distinct, row_count)
    pending_node = context.pending_nodes[n_pending]
    pending_node.start = row_offset
    pending_node.size = row_count
    pending_node.node = node_id
    return to_int64(n_distinct > 1)


@inline_function
def _insert_unseen_category_split(
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    node_id: int,
    depth: int,
    free_node_id: int,
) -> None:
    """Turn node `node_id` into a split that sends unseen categories to a leaf on the right.

    The original node moves to the left child, `free_node_id`. It keeps its depth, so the inserted
    split does not lengthen the paths through it.
    """
    guard_node = tree.nodes[node_id]
    tree.nodes[free_node_id].test, tree.weights[free_node_id] = (
        guard_node.test,
        tree.weights[node_id],
    )
    guard_node.value, guard_node.test, guard_node.child = (
        np.inf,
        guard_node.test | MISSING_RIGHT,
        free_node_id - node_id,
    )
    _make_leaf(context, tree, free_node_id + 1, depth + 1, 1, 0)


@inline_function
def _split_node(
    table: Any,
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    pending_node: Any,
    depth: int,
    seed: np.uint64,
    next_free: tuple[int, int, int],
) -> tuple[int, int, int]:
    """Split `pending_node` unless all features are constant in it, and return the new `next_free`.

    `next_free` contains the first unused index of `tree.nodes`, `context.pending_nodes` and
    `context.row_buffers`.
    """
    (n_nodes, n_pending, left_offset) = next_free
    node_id = to_int64(pending_node.node)
    row_count = to_int64(pending_node.size)
    rows = context.row_buffers + pending_node.start
    child_capacity = (count_vectors(row_count) + 1) * VECTOR_LANES
    feature, min_value, max_value, has_missing = _choose_feature(
        table, context, tree, rows, row_count, seed
    )
    if feature < 0:
        return next_free

    tree.nodes[node_id].test = feature << FEATURE_SHIFT
    missing_rank = NO_RANK
    categorical_index = context.categories.categorical_index[feature]
    if categorical_index >= 0:
        tree.nodes[node_id].test |= CATEGORY_RANK_SPLIT
        missing_rank = tree.missing_ranks[categorical_index]
        if missing_rank == NO_RANK:
            _insert_unseen_category_split(context, tree, node_id, depth, n_nodes)
            node_id = n_nodes
            n_nodes = n_nodes + 2
    node = tree.nodes[node_id]
    _set_threshold(node, min_value, max_value, to_unit_interval(seed))
    missing_right = has_missing and (
        min_value == max_value or to_bounded_integer(hash_counter(seed, -2), 2) == 1
    )
    right_offset = left_offset + child_capacity
    n_right = _partition_rows(
        context.feature_values,
        rows,
        row_count,
        node,
        missing_right,
        context.row_buffers + left_offset,
        context.row_buffers + right_offset,
    )
    if missing_rank != NO_RANK:
        missing_right = missing_rank > node.value
    elif not has_missing:
        missing_right = 2 * n_right >= row_count
    node.test = node.test | missing_right * MISSING_RIGHT
    node.child = n_nodes - node_id

    n_pending += _add_node(
        context, tree, n_nodes, depth + 1, left_offset, row_count - n_right, n_pending
    )
    n_pending += _add_node(context, tree, n_nodes + 1, depth + 1, right_offset, n_right, n_pending)
    return n_nodes + 2, n_pending, right_offset + child_capacity


@inline_function
def _grow_tree(
    table: Any,
    context: IsolationContext,
    tree: _IsolationTreeWriter,
    sample_size: int,
    buffer_capacity: int,
    seed: np.uint64,
) -> int:
    """Grow `tree` on the first `sample_size` entries of `context.row_buffers`.

    Depths alternate between the two buffers of `buffer_capacity` entries. Return the node count.
    """
    n_nodes = 1
    n_pending = _add_node(context, tree, 0, 0, 0, sample_size, 0)
    n_processed = 0
    depth = 0
    while depth < context.max_depth and n_processed < n_pending:
        depth_end = n_pending
        next_row_offset = buffer_capacity * (~depth & 1)
        while n_processed < depth_end and not context.stop_flag[0]:
            n_nodes, n_pending, next_row_offset = _split_node(
                table,
                context,
                tree,
                context.pending_nodes[n_processed],
                depth,
                hash_counter(seed, n_processed),
                (n_nodes, n_pending, next_row_offset),
            )
            n_processed += 1
        depth += 1
    # No split was possible, so every row gets the average path length.
    if n_nodes == 1:
        _make_leaf(context, tree, 0, 0, sample_size, sample_size)
    return n_nodes


@kernel
def grow_isolation_trees(
    table: DenseMatrix | CompressedMatrix,
    context: IsolationContext,
    seeds: Array1D[np.uint64],
    rows: Array2D[np.int32],
    features: Array2D[np.int32],
    missing_ranks: Array1D[np.int64],
    forest: TreeArrays,
) -> None:
    """Grow one tree for each seed, and write its nodes, weights and node offset to `forest`.

    - `table`: dense or CSR.
    - `seeds`: (n_trees,).
    - `rows`: (n_trees, sample_size), each tree's sample. Sorted if `context.with_replacement`.
    - `features`: (n_trees, n_features), or (1, n_features) for all trees. Each row is ascending.
    - `missing_ranks`: (n_trees * n_categorical,), the category rank of missing values, or NO_RANK.
    - `forest`: has capacity for the largest possible trees, and its category orders are filled.
    """
    (n_trees, sample_size) = rows.shape
    buffer_capacity = context.row_buffers.shape[1]
    n_features = features.shape[1]
    has_features_per_tree = len(features) > 1
    table, context, seeds, rows, features, missing_ranks, forest = to_pointers(
        (table, context, seeds, rows, features, missing_ranks, forest)
    )
    for tree_index in range(n_trees):
        starts = forest.starts + tree_index * N_STARTS
        first_order = tree_index * context.categories.n_categorical
        tree = _IsolationTreeWriter(
            forest.nodes + starts[FIRST_NODE],
            forest.weights + starts[FIRST_NODE],
            forest.orders + first_order,
            forest.words + starts[FIRST_WORD],
            missing_ranks + first_order,
            features + tree_index * n_features * has_features_per_tree,
            n_features,
        )
        for i in range(sample_size):
            context.row_buffers[i] = rows[tree_index * sample_size + i]
        n_nodes = _grow_tree(table, context, tree, sample_size, buffer_capacity, seeds[tree_index])
        starts[N_STARTS + FIRST_NODE] = starts[FIRST_NODE] + n_nodes
