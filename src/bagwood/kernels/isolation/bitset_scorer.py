"""Sum rows' path lengths in shallow isolation trees, using bitsets of 512 rows.

A *bitset* has one bit for each row of a block, and fills one vector. A *key* is a uint64 that sorts
as its float64 does. There are three passes:

1. One binary search finds each value's *interval* among all the forest's thresholds on its feature.
   Cumulative unions of the intervals give, for every split, the bitset of rows above its threshold.
2. Bitsets are propagated from each tree's root to its leaves, at two instructions per split.
3. A row's eight left or right decisions form a byte, its *path code*, which indexes a table of path
   lengths.

A row therefore costs one search per feature and one lookup per tree, at any depth. Row r of a block
is bit r // 64 of byte r % 64, so one shift aligns the decisions of 64 rows.
"""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import (
    MAX_SORT_KEY,
    MIN_SORT_KEY,
    DenseMatrix,
    gather_feature_values,
    to_sort_key,
)
from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, cast_pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    bit_length,
    bitcast_lanes,
    load,
    make_lane_indices,
    minimum,
    splat,
    store,
    to_vector_pointer,
    where,
)
from bagwood.kernels.tree.layout import (
    FEATURE_SHIFT,
    FIRST_NODE,
    MISSING_RIGHT,
    N_STARTS,
    TreeArrays,
)

BITSET_TREE_DEPTH = 8
N_PATHS = 2**BITSET_TREE_DEPTH
BITSET_BYTES = 4 * VECTOR_LANES
BITSET_ROWS = 8 * BITSET_BYTES
MAX_BITSET_SPLITS = 2**19
TREES_PER_BATCH = 4
_INTERLEAVED_ROWS = 8
_LOW_BIT_OF_EACH_BYTE = 0x01010101

# node, left: the indices of the split and of its left child within the tree.
# above, also: the indices of the two bitsets whose union goes right. `also` is the bitset of
# missing values, or the empty one. Until `rank_splits` runs, `above` contains the node's `test`.
BITSET_SPLIT = np.dtype(
    [("node", "u2"), ("left", "u2"), ("above", "i4"), ("also", "i4")], align=True
)
FEATURE_LAYOUT = np.dtype(
    [(name, "i8") for name in ("first_set", "first_key", "n_keys", "n_ranked")]
)


class BitsetScorer(NamedTuple):
    """The data derived from a forest for scoring with bitsets.

    Bitset 0 is empty. Each feature that has splits then has one bitset for its missing values,
    followed by one for each split, in threshold order.
    """

    splits: Annotated[Array1D, BITSET_SPLIT]  # Ordered by tree, then by depth.
    # (n_trees, BITSET_TREE_DEPTH): the end index in `splits` of each depth.
    depth_ends: Array2D[np.int64]
    # (n_trees, N_PATHS): indexed by path code, whose lowest bit is the root's decision.
    path_lengths: Array2D[np.float64]
    n_splits: Array1D[np.int64]  # (n_features,)
    # For each feature that has splits, the threshold keys as a complete binary search tree whose
    # root is at index 1.
    keys: Array1D[np.int64]


class BitsetWorkspace(NamedTuple):
    """One thread's buffers. A bitset occupies VECTOR_LANES int32 elements."""

    split_bitsets: Array1D[np.int32]  # Indexed as `BitsetScorer` describes.
    # One for each interval of a feature. Zero between features.
    interval_bitsets: Array1D[np.int32]
    node_bitsets: Array1D[np.int32]  # The rows that reach each node of a tree.
    right_bitsets: Array1D[np.int32]  # The rows that go right at each depth of a tree.
    path_codes: Array1D[np.int32]  # One byte per row, for each of TREES_PER_BATCH trees.
    rows: Array1D[np.int32]  # (VECTOR_LANES,)
    keys: Array1D[np.int64]  # (VECTOR_LANES,)


@kernel
def collect_splits(
    forest: TreeArrays,
    scorer: BitsetScorer,
    thresholds: Array1D[np.float64],
    sort_keys: Array1D[np.uint64],
    path_codes: Array1D[np.int64],
) -> None:
    """Fill `scorer`, except its `keys`, from `forest`, whose nodes are in breadth-first order.

    - `scorer`: `n_splits` is zero on entry, and `splits` has one entry of padding.
    - `thresholds`: (n_splits + 1,), output. The last entry is padding.
    - `sort_keys`: (n_splits,), output. Each has the leading bits of the threshold's key above the
      split's index, so they sort nearly as the thresholds do.
    - `path_codes`: (2 * N_PATHS + 2,), a temporary buffer.
    """
    n_trees = len(scorer.depth_ends)
    n_splits = 0
    forest, scorer, thresholds, sort_keys, path_codes = to_pointers(
        (forest, scorer, thresholds, sort_keys, path_codes)
    )
    for tree_index in range(n_trees):
        nodes = forest.nodes + forest.starts[tree_index * N_STARTS + FIRST_NODE]
        path_codes[0] = i = 0
        n_nodes = 1
        for depth in range(BITSET_TREE_DEPTH + 1):
            depth_end = n_nodes
            while i < depth_end:
                # Branchless: writes that don't apply to this node are overwritten later.
                node = nodes[i]
                split = scorer.splits[n_splits]
                path_code = path_codes[i]
                scorer.path_lengths[tree_index * N_PATHS + path_code] = thresholds[n_splits] = (
                    node.value
                )
                split.node, split.left, split.above = i, n_nodes, node.test
                path_codes[n_nodes] = path_code
                path_codes[n_nodes + 1] = path_code | 1 << depth
                is_split = node.child != 0
                i = i + 1
                n_splits = n_splits + is_split
                n_nodes = n_nodes + 2 * is_split
            if depth < BITSET_TREE_DEPTH:
                scorer.depth_ends[tree_index * BITSET_TREE_DEPTH + depth] = n_splits
    for i in range(n_splits):
        scorer.n_splits[scorer.splits[i].above >> FEATURE_SHIFT] += 1
        sort_keys[i] = to_sort_key(cast_pointer(thresholds, np.int64)[i]) & -MAX_BITSET_SPLITS | i


@kernel
def rank_splits(
    scorer: BitsetScorer,
    thresholds: Array1D[np.float64],
    sorted_indices: Array1D[np.int64],
    feature_layouts: Annotated[Array1D, FEATURE_LAYOUT],
) -> None:
    """Assign each split its bitsets, and insert its threshold in its feature's search tree.

    `sorted_indices`, (n_splits,), sorts `thresholds`. `feature_layouts`, (n_features,), is a
    temporary buffer.
    """
    n_features = len(scorer.n_splits)
    n_splits = len(sorted_indices)
    scorer, thresholds, sorted_indices, feature_layouts = to_pointers(
        (scorer, thresholds, sorted_indices, feature_layouts)
    )
    n_bitsets = 1
    n_keys = 0
    for feature in range(n_features):
        layout = feature_layouts[feature]
        feature_split_count = scorer.n_splits[feature]
        layout.first_set, layout.first_key, layout.n_keys = (
            n_bitsets,
            n_keys,
            1 << bit_length(feature_split_count),
        )
        layout.n_ranked = 0
        if feature_split_count:
            n_bitsets = n_bitsets + 1 + feature_split_count
            n_keys = n_keys + layout.n_keys
    for i in range(n_keys):
        scorer.keys[i] = MAX_SORT_KEY
    for i in range(n_splits):
        split = scorer.splits[sorted_indices[i]]
        test = split.above
        layout = feature_layouts[test >> FEATURE_SHIFT]
        layout.n_ranked = rank = layout.n_ranked + 1
        split.above, split.also = layout.first_set + rank, layout.first_set * (test & MISSING_RIGHT)
        search_index = layout.n_keys + rank >> bit_length(rank & -rank)
        scorer.keys[layout.first_key + search_index] = to_sort_key(
            cast_pointer(thresholds, np.int64)[sorted_indices[i]]
        )


@inline_function
def _find_next_search_index(search_tree: Pointer, row_key: Pointer, search_index: int) -> int:
    """Return the child of `search_index` in `search_tree` for the key at `row_key`."""
    return 2 * search_index + (
        cast_pointer(row_key, np.uint64)[0] > cast_pointer(search_tree, np.uint64)[search_index]
    )


@inline_function
def _search_intervals(
    search_tree: Pointer, depth: int, row_keys: Pointer, interval_bitsets: Pointer, row_mask: int
) -> None:
    """Find the intervals of eight `row_keys`, and set `row_mask` in those intervals' bitsets.

    The searches are interleaved so that their load latencies overlap.
    """
    index_0 = index_1 = index_2 = index_3 = index_4 = index_5 = index_6 = index_7 = 1
    # The search ends at indices from 2 ** depth, so shift those to interval 0.
    interval_bitsets = interval_bitsets + (-BITSET_BYTES << depth)
    while depth:
        index_0 = _find_next_search_index(search_tree, row_keys, index_0)
        index_1 = _find_next_search_index(search_tree, row_keys + 1, index_1)
        index_2 = _find_next_search_index(search_tree, row_keys + 2, index_2)
        index_3 = _find_next_search_index(search_tree, row_keys + 3, index_3)
        index_4 = _find_next_search_index(search_tree, row_keys + 4, index_4)
        index_5 = _find_next_search_index(search_tree, row_keys + 5, index_5)
        index_6 = _find_next_search_index(search_tree, row_keys + 6, index_6)
        index_7 = _find_next_search_index(search_tree, row_keys + 7, index_7)
        depth -= 1
    interval_bitsets[index_0 * BITSET_BYTES] |= row_mask
    interval_bitsets[index_1 * BITSET_BYTES + 1] |= row_mask
    interval_bitsets[index_2 * BITSET_BYTES + 2] |= row_mask
    interval_bitsets[index_3 * BITSET_BYTES + 3] |= row_mask
    interval_bitsets[index_4 * BITSET_BYTES + 4] |= row_mask
    interval_bitsets[index_5 * BITSET_BYTES + 5] |= row_mask
    interval_bitsets[index_6 * BITSET_BYTES + 6] |= row_mask
    interval_bitsets[index_7 * BITSET_BYTES + 7] |= row_mask


@inline_function
def _build_feature_bitsets(
    table: DenseMatrix,
    feature: int,
    search_tree: Pointer,
    n_splits: int,
    workspace: BitsetWorkspace,
    row_range: tuple[int, int],
    feature_bitsets: Pointer,
) -> None:
    """Fill `feature_bitsets`: the rows that lack `feature`, then the rows above each threshold.

    `row_range` is (start_row, row_count).
    """
    (start_row, row_count) = row_range
    row_offset = 0
    missing_bytes = cast_pointer(feature_bitsets, np.int8)
    store(feature_bitsets, 0, 0)
    while row_offset < row_count:
        byte_index = row_offset & BITSET_BYTES - 1
        row_mask = 1 << (row_offset >> 6)
        store(
            workspace.rows, 0, minimum(make_lane_indices() + row_offset, row_count - 1) + start_row
        )
        gather_feature_values(
            table, workspace.rows, feature, cast_pointer(workspace.keys, np.float64)
        )
        values = load(cast_pointer(workspace.keys, np.float64), 0)
        is_missing = values != values
        previous_bytes = load(missing_bytes, byte_index)
        store(
            missing_bytes, byte_index, where(is_missing, previous_bytes | row_mask, previous_bytes)
        )
        store(
            workspace.keys,
            0,
            where(is_missing, MIN_SORT_KEY, to_sort_key(bitcast_lanes(values, np.int64))),
        )
        lane = 0
        while lane < VECTOR_LANES:
            interval_bitsets = cast_pointer(workspace.interval_bitsets, np.int8) + byte_index + lane
            _search_intervals(
                search_tree, bit_length(n_splits), workspace.keys + lane, interval_bitsets, row_mask
            )
            lane += _INTERLEAVED_ROWS
        row_offset += VECTOR_LANES
    union = splat(0, np.int32)
    while n_splits:
        union |= load(workspace.interval_bitsets, n_splits * VECTOR_LANES)
        store(feature_bitsets, n_splits * VECTOR_LANES, union)
        store(workspace.interval_bitsets, n_splits * VECTOR_LANES, 0)
        n_splits -= 1


@inline_function
def _compute_path_codes(
    scorer: BitsetScorer, tree_index: int, workspace: BitsetWorkspace, row_count: int, out: Pointer
) -> None:
    """Write the path code of each row in tree `tree_index` to `out`, one byte per row."""
    split_bitsets = to_vector_pointer(workspace.split_bitsets)
    node_bitsets = to_vector_pointer(workspace.node_bitsets)
    right_bitsets = to_vector_pointer(workspace.right_bitsets)
    node_bitsets[0], split_index = (
        splat(-1, np.int32),
        scorer.depth_ends[tree_index * BITSET_TREE_DEPTH - 1] if tree_index else 0,
    )
    for depth in range(BITSET_TREE_DEPTH):
        all_right_rows = splat(0, np.int32)
        depth_end = scorer.depth_ends[tree_index * BITSET_TREE_DEPTH + depth]
        while split_index < depth_end:
            split = scorer.splits[split_index]
            node_rows = node_bitsets[split.node]
            left_id = split.left
            right_rows = node_rows & (split_bitsets[split.above] | split_bitsets[split.also])
            node_bitsets[left_id] = node_rows ^ right_rows
            node_bitsets[left_id + 1] = right_rows
            all_right_rows |= right_rows
            split_index += 1
        right_bitsets[depth] = all_right_rows
    bit_index = 0
    while bit_index * BITSET_BYTES < row_count:
        path_codes = splat(0, np.int32)
        for depth in range(BITSET_TREE_DEPTH):
            path_codes |= (right_bitsets[depth] >> bit_index & _LOW_BIT_OF_EACH_BYTE) << depth
        store(out, bit_index * VECTOR_LANES, path_codes)
        bit_index += 1


@inline_function
def _add_path_lengths(
    path_lengths: Pointer, path_codes: Pointer, n_trees: int, path_sums: Pointer, row_count: int
) -> None:
    """Add the rows' path lengths in `n_trees` trees to `path_sums`, in tree order.

    If `n_trees` is TREES_PER_BATCH, each sum is loaded only once.
    """
    if n_trees == TREES_PER_BATCH:
        for row in range(row_count):
            path_sum = path_sums[row]
            for tree_index in range(TREES_PER_BATCH):
                path_sum += path_lengths[
                    tree_index * N_PATHS + path_codes[tree_index * BITSET_ROWS + row]
                ]
            path_sums[row] = path_sum
        return
    for tree_index in range(n_trees):
        for row in range(row_count):
            path_sums[row] += path_lengths[
                tree_index * N_PATHS + path_codes[tree_index * BITSET_ROWS + row]
            ]


@kernel
def score_with_bitsets(
    table: DenseMatrix,
    scorer: BitsetScorer,
    workspace: BitsetWorkspace,
    start_row: int,
    path_sums: Array1D[np.float64],
) -> None:
    """Add the path lengths of row `start_row + i` to `path_sums[i]`.

    `table` is dense and numeric, and no tree is deeper than BITSET_TREE_DEPTH. The sum is taken in
    tree order, so it is deterministic.
    """
    n_trees = len(scorer.depth_ends)
    n_features = len(scorer.n_splits)
    n_rows = len(path_sums)
    table, scorer, workspace, path_sums = to_pointers((table, scorer, workspace, path_sums))
    store(workspace.split_bitsets, 0, 0)
    row_offset = 0
    while row_offset < n_rows:
        row_count = min(BITSET_ROWS, n_rows - row_offset)
        search_tree = scorer.keys
        feature_bitsets = workspace.split_bitsets + VECTOR_LANES
        for feature in range(n_features):
            count = scorer.n_splits[feature]
            if count:
                _build_feature_bitsets(
                    table,
                    feature,
                    search_tree,
                    count,
                    workspace,
                    (start_row + row_offset, row_count),
                    feature_bitsets,
                )
                search_tree = search_tree + (1 << bit_length(count))
                feature_bitsets = feature_bitsets + (1 + count) * VECTOR_LANES
        tree_index = 0
        while tree_index < n_trees:
            count = min(TREES_PER_BATCH, n_trees - tree_index)
            for i in range(count):
                _compute_path_codes(
                    scorer,
                    tree_index + i,
                    workspace,
                    row_count,
                    workspace.path_codes + i * (BITSET_ROWS // 4),
                )
            path_lengths = scorer.path_lengths + tree_index * N_PATHS
            _add_path_lengths(
                path_lengths,
                cast_pointer(workspace.path_codes, np.uint8),
                count,
                path_sums + row_offset,
                row_count,
            )
            tree_index += count
        row_offset += row_count
