"""Sum rows' path lengths in isolation trees, by traversing each tree to a fixed depth.

Isolation trees are shallow, so every row takes as many steps as the tree is deep. A step is five
instructions with no branch: `node = children[node] + (row_keys[columns[node]] > keys[node])`. A
*key* is a uint64 that sorts as its float64 does. A leaf has HIGHEST_KEY and is its own child.

A *block* stores the keys of some rows, in *groups* of VECTOR_LANES rows. A group contains each
column twice: with LOWEST_KEY for missing values, and with HIGHEST_KEY. A split reads the copy that
sends missing values to its side for them.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import (
    MAX_SORT_KEY,
    MIN_SORT_KEY,
    CompressedMatrix,
    DenseMatrix,
    gather_feature_values,
    to_sort_key,
)
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.gather_scatter import gather
from bagwood.kernels.jit.pointer import Pointer, cast_pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    bitcast_lanes,
    convert_lanes,
    count_true,
    load,
    make_lane_indices,
    minimum,
    store,
    where,
)
from bagwood.kernels.tree.layout import (
    FEATURE_SHIFT,
    FIRST_NODE,
    FIRST_WORD,
    MISSING_RIGHT,
    N_STARTS,
    CategoricalColumns,
    TreeArrays,
)

# Rows that are traversed together. Eight fit in registers, and their load latencies overlap.
_INTERLEAVED_ROWS = 8


class FixedDepthNodes(NamedTuple):
    """The forest's nodes, in the layout that a traversal step reads."""

    keys: Array1D[np.int64]
    children: Array1D[np.uint32]  # (n_nodes,): the left child's index within its tree.
    # (2 * n_nodes,): the offset in a group of each node's column. The first half is for blocks with
    # no missing value, and the second half for the others.
    columns: Array1D[np.uint32]


class FixedDepthPlan(NamedTuple):
    """The data derived from a forest for fixed-depth traversal."""

    traversal_nodes: FixedDepthNodes
    depths: Array1D[np.int64]  # (n_trees,): the maximum depth of each tree.
    features: Array1D[np.int64]  # The features that some split uses, ascending.
    # (1 + n_features,): entry 1 + feature is that feature's offset in a group. Unused features map
    # to column 0, a placeholder.
    feature_offsets: Array1D[np.uint32]


class FixedDepthBlock(NamedTuple):
    """One thread's buffers for a block of n_groups * VECTOR_LANES rows."""

    group_size: int  # 2 * (1 + len(plan.features)) * VECTOR_LANES
    # (n_groups, group_size). Initialized to KEY_OF_ZERO if the table is sparse.
    row_keys: Array1D[np.int64]
    # (n_groups, n_categorical, VECTOR_LANES). A missing value has the code n_categories.
    category_codes: Array1D[np.int32]
    path_sums: Array1D[np.float64]  # (n_groups * VECTOR_LANES,)
    indices: Array1D[np.int32]  # (VECTOR_LANES,): gather indices.


@kernel
def build_fixed_depth_plan(
    forest: TreeArrays, plan: FixedDepthPlan, node_depths: Array1D[np.int8]
) -> int:
    """Fill `plan` from `forest`, and return the number of features that some split uses.

    `plan.feature_offsets` is zero on entry. `node_depths`, (n_nodes + 2,), is a temporary buffer.
    """
    n_trees = len(plan.depths)
    n_nodes = len(forest.nodes)
    n_features = len(plan.feature_offsets) - 1
    forest, plan, node_depths = to_pointers((forest, plan, node_depths))
    for tree_index in range(n_trees):
        root_index = forest.starts[tree_index * N_STARTS + FIRST_NODE]
        tree_node_count = forest.starts[(tree_index + 1) * N_STARTS + FIRST_NODE] - root_index
        node_depths[0] = max_depth = 0
        for node_id in range(tree_node_count):
            node = forest.nodes[root_index + node_id]
            depth = to_int64(node_depths[node_id])
            is_leaf = node.child == 0
            threshold_bits = cast_pointer(forest.nodes + root_index + node_id, np.int64)[0]
            plan.traversal_nodes.keys[root_index + node_id] = (
                to_sort_key(threshold_bits) | MAX_SORT_KEY * is_leaf
            )
            plan.traversal_nodes.children[root_index + node_id] = node_id + node.child
            plan.feature_offsets[1 + max(node.test >> FEATURE_SHIFT, -1)] = 1
            # A leaf writes to the two entries past the tree's last node.
            left_id = node_id + node.child + is_leaf * (tree_node_count - node_id)
            node_depths[left_id] = node_depths[left_id + 1] = depth + 1
            max_depth = max(max_depth, depth)
        plan.depths[tree_index] = max_depth
    plan.feature_offsets[0] = n_used_features = 0
    for feature in range(n_features):
        if plan.feature_offsets[1 + feature]:
            plan.features[n_used_features] = feature
            n_used_features += 1
            plan.feature_offsets[1 + feature] = n_used_features * VECTOR_LANES
    for node_id in range(n_nodes):
        test = forest.nodes[node_id].test
        plan.traversal_nodes.columns[node_id] = column = plan.feature_offsets[
            1 + max(test >> FEATURE_SHIFT, -1)
        ]
        plan.traversal_nodes.columns[n_nodes + node_id] = (
            column + (test & MISSING_RIGHT) * (1 + n_used_features) * VECTOR_LANES
        )
    return n_used_features


@inline_function
def _get_row_keys(block: FixedDepthBlock, row: int) -> Pointer:
    """Return a pointer to the key of `row` in column 0 of its group."""
    return block.row_keys + (row >> 4) * block.group_size + (row & VECTOR_LANES - 1)


@inline_function
def _store_keys(
    block: FixedDepthBlock, row_keys: Pointer, values: Vector, is_missing: Vector
) -> None:
    """Store the keys of `values` at `row_keys`, in both copies of the column."""
    keys = to_sort_key(bitcast_lanes(values, np.int64))
    store(row_keys, 0, where(is_missing, MIN_SORT_KEY, keys))
    store(row_keys, block.group_size >> 1, where(is_missing, MAX_SORT_KEY, keys))


@inline_function
def _fill_block(
    table: DenseMatrix,
    categories: CategoricalColumns,
    plan: FixedDepthPlan,
    block: FixedDepthBlock,
    start_row: int,
    row_count: int,
) -> bool:
    """Copy `row_count` rows of `table`, from `start_row`, into `block`.

    Return whether any numeric value is missing.
    """
    row_offset = n_missing = 0
    while row_offset < row_count:
        store(
            block.indices, 0, minimum(make_lane_indices() + row_offset, row_count - 1) + start_row
        )
        for i in range((block.group_size >> 5) - 1):
            gather_feature_values(table, block.indices, plan.features[i], block.path_sums)
            values = load(block.path_sums, 0)
            categorical_index = categories.categorical_index[plan.features[i]]
            is_missing = values != values
            if categorical_index < 0:
                _store_keys(
                    block,
                    _get_row_keys(block, row_offset) + (1 + i) * VECTOR_LANES,
                    values,
                    is_missing,
                )
                n_missing += count_true(is_missing)
            else:
                n_categories = (
                    categories.first_slot[categorical_index + 1]
                    - categories.first_slot[categorical_index]
                    - 1
                )
                category_codes = convert_lanes(where(is_missing, n_categories, values), np.int32)
                store(
                    block.category_codes,
                    row_offset * categories.n_categorical + categorical_index * VECTOR_LANES,
                    category_codes,
                )
        row_offset += VECTOR_LANES
    return n_missing > 0


@inline_function
def _scatter_sparse_rows(
    table: CompressedMatrix,
    plan: FixedDepthPlan,
    block: FixedDepthBlock,
    start_row: int,
    row_count: int,
    erase: bool,
) -> bool:
    """Write the keys of the rows' stored values into `block`, or KEY_OF_ZERO if `erase`.

    Return whether a missing value was written.
    """
    has_missing = False
    copy_offset = block.group_size >> 1
    for row in range(row_count):
        for entry_index in range(table.starts[start_row + row], table.starts[start_row + row + 1]):
            key_pointer = (
                _get_row_keys(block, row) + plan.feature_offsets[1 + table.indices[entry_index]]
            )
            key_pointer[0] = key_pointer[copy_offset] = to_sort_key(
                0 if erase else cast_pointer(table.values, np.int64)[entry_index]
            )
            if not erase and table.values[entry_index] != table.values[entry_index]:
                key_pointer[0] = MIN_SORT_KEY
                key_pointer[copy_offset] = MAX_SORT_KEY
                has_missing = True
    return has_missing


@_fill_block.register(CompressedMatrix)
def _fill_block_sparse(
    table: CompressedMatrix,
    categories: CategoricalColumns,
    plan: FixedDepthPlan,
    block: FixedDepthBlock,
    start_row: int,
    row_count: int,
) -> bool:
    return _scatter_sparse_rows(table, plan, block, start_row, row_count, False)


@inline_function
def _clear_block(
    table: DenseMatrix, plan: FixedDepthPlan, block: FixedDepthBlock, start_row: int, row_count: int
) -> None:
    """Reset `block` for the next rows. A dense table needs no reset."""


@_clear_block.register(CompressedMatrix)
def _clear_block_sparse(
    table: CompressedMatrix,
    plan: FixedDepthPlan,
    block: FixedDepthBlock,
    start_row: int,
    row_count: int,
) -> None:
    _scatter_sparse_rows(table, plan, block, start_row, row_count, True)


@inline_function
def _store_category_ranks(
    forest: TreeArrays,
    categories: CategoricalColumns,
    tree_index: int,
    plan: FixedDepthPlan,
    block: FixedDepthBlock,
    row_count: int,
) -> None:
    """Write the category ranks of tree `tree_index` as the keys of the categorical features.

    This is a vectorized lookup in the bit-packed orders. Rank 0 is treated as missing.
    """
    category_data = cast_pointer(
        forest.words + forest.starts[tree_index * N_STARTS + FIRST_WORD], np.int32
    )
    for categorical_index in range(categories.n_categorical):
        order = forest.orders[tree_index * categories.n_categorical + categorical_index]
        column_offset = plan.feature_offsets[1 + categories.features[categorical_index]]
        row_offset = 0
        while column_offset and row_offset < row_count:
            bit_offset = (
                load(
                    block.category_codes,
                    row_offset * categories.n_categorical + categorical_index * VECTOR_LANES,
                )
                * order.bits
            )
            store(block.indices, 0, bit_offset >> 3)
            category_ranks = gather(category_data + order.start, block.indices, 1) >> (
                bit_offset & 7
            )
            category_ranks &= (1 << order.bits) - 1
            row_keys = _get_row_keys(block, row_offset) + column_offset
            _store_keys(
                block, row_keys, convert_lanes(category_ranks, np.float64), category_ranks == 0
            )
            row_offset += VECTOR_LANES


@inline_function
def _find_next_node(traversal_nodes: FixedDepthNodes, row_keys: Pointer, node_id: int) -> int:
    """Return the child of `node_id` for the row at `row_keys`, or `node_id` at a leaf."""
    goes_right = (
        cast_pointer(row_keys, np.uint64)[traversal_nodes.columns[node_id]]
        > cast_pointer(traversal_nodes.keys, np.uint64)[node_id]
    )
    return to_int64(traversal_nodes.children[node_id]) + goes_right


@inline_function
def _traverse_interleaved_rows(
    nodes: Pointer,
    traversal_nodes: FixedDepthNodes,
    depth: int,
    row_keys: Pointer,
    path_sums: Pointer,
) -> None:
    """Move eight adjacent rows `depth` steps down, and add their leaf values to `path_sums`."""
    node_0 = node_1 = node_2 = node_3 = node_4 = node_5 = node_6 = node_7 = 0
    while depth:
        node_0 = _find_next_node(traversal_nodes, row_keys, node_0)
        node_1 = _find_next_node(traversal_nodes, row_keys + 1, node_1)
        node_2 = _find_next_node(traversal_nodes, row_keys + 2, node_2)
        node_3 = _find_next_node(traversal_nodes, row_keys + 3, node_3)
        node_4 = _find_next_node(traversal_nodes, row_keys + 4, node_4)
        node_5 = _find_next_node(traversal_nodes, row_keys + 5, node_5)
        node_6 = _find_next_node(traversal_nodes, row_keys + 6, node_6)
        node_7 = _find_next_node(traversal_nodes, row_keys + 7, node_7)
        depth -= 1
    path_sums[0], path_sums[1] = (
        path_sums[0] + nodes[node_0].value,
        path_sums[1] + nodes[node_1].value,
    )
    path_sums[2], path_sums[3] = (
        path_sums[2] + nodes[node_2].value,
        path_sums[3] + nodes[node_3].value,
    )
    path_sums[4], path_sums[5] = (
        path_sums[4] + nodes[node_4].value,
        path_sums[5] + nodes[node_5].value,
    )
    path_sums[6], path_sums[7] = (
        path_sums[6] + nodes[node_6].value,
        path_sums[7] + nodes[node_7].value,
    )


@kernel
def score_with_fixed_depth(
    table: DenseMatrix | CompressedMatrix,
    forest: TreeArrays,
    categories: CategoricalColumns,
    plan: FixedDepthPlan,
    block: FixedDepthBlock,
    start_row: int,
    path_sums: Array1D[np.float64],
) -> None:
    """Set `path_sums[i]` to the sum of the path lengths of row `start_row + i`.

    `table` is dense or CSR, and `plan` was filled from `forest`. The sum is taken in tree order, so
    it is deterministic.
    """
    n_trees = len(plan.depths)
    n_nodes = len(forest.nodes)
    n_rows = len(path_sums)
    block_capacity = len(block.path_sums)
    table, forest, categories, plan, block, path_sums = to_pointers(
        (table, forest, categories, plan, block, path_sums)
    )
    row_offset = 0
    while row_offset < n_rows:
        row_count = min(block_capacity, n_rows - row_offset)
        has_missing = _fill_block(table, categories, plan, block, start_row + row_offset, row_count)
        column_offsets = plan.traversal_nodes.columns + n_nodes * (
            has_missing | (categories.n_categorical > 0)
        )
        for row in range(block_capacity):
            block.path_sums[row] = 0
        for tree_index in range(n_trees):
            _store_category_ranks(forest, categories, tree_index, plan, block, row_count)
            root_index = forest.starts[tree_index * N_STARTS + FIRST_NODE]
            row = 0
            traversal_nodes = FixedDepthNodes(
                plan.traversal_nodes.keys + root_index,
                plan.traversal_nodes.children + root_index,
                column_offsets + root_index,
            )
            while row < row_count:
                row_keys = _get_row_keys(block, row)
                _traverse_interleaved_rows(
                    forest.nodes + root_index,
                    traversal_nodes,
                    plan.depths[tree_index],
                    row_keys,
                    block.path_sums + row,
                )
                row += _INTERLEAVED_ROWS
        for row in range(row_count):
            path_sums[row_offset + row] = block.path_sums[row]
        _clear_block(table, plan, block, start_row + row_offset, row_count)
        row_offset += row_count
