"""Accumulate the predictions of the leaves that rows have reached.

Every traversal passes its leaves to this module in tree order, so a row's floating-point sums are
the same for any traversal and batch.
"""

from typing import NamedTuple

from bagwood.kernels.jit.decorators import inline_function, noinline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.simd import VECTOR_LANES, count_trailing_zeros, load, store
from bagwood.kernels.tree.layout import FIRST_LEAF_ENTRY, FIRST_NODE, N_STARTS, TreeArrays

AVERAGE, VOTE, FIND_LEAF = range(3)


class PredictionAccumulator(NamedTuple):
    """The output buffer of a traversal, and the (tree, row) pairs to exclude from it.

    `mode` selects what a tree contributes: its leaf values (AVERAGE), 1 for its most probable class
    (VOTE), or its leaf's node id (FIND_LEAF).
    """

    mode: int
    # (n_rows, 1, n_value_columns), or (n_rows, n_trees, n_value_columns) for per-tree results.
    sums: Pointer
    row_stride: int
    tree_stride: int
    n_value_columns: int
    # uint16 (n_trees, exclusion_stride): one bit per row, set if the tree is excluded for it.
    exclusion_mask: Pointer
    exclusion_stride: int  # 0 if nothing is excluded.


@inline_function
def make_accumulator(mode: int, sums: Pointer, exclusion_mask: Pointer) -> PredictionAccumulator:
    """Return an accumulator over a kernel's `sums` and `exclusion_mask` arrays."""
    _, n_tree_slots, n_value_columns = sums.shape
    tree_stride = n_value_columns * (n_tree_slots > 1)
    return PredictionAccumulator(
        mode,
        to_pointers(sums),
        n_tree_slots * n_value_columns,
        tree_stride,
        n_value_columns,
        to_pointers(exclusion_mask),
        exclusion_mask.shape[1],
    )


@inline_function
def get_included_rows(
    accumulator: PredictionAccumulator, tree: int, start_row: int, row_count: int
) -> int:
    """Return a bitset of the rows from `start_row` on that `tree` contributes to.

    It covers min(row_count, VECTOR_LANES) rows. With an exclusion mask, `start_row` must be a
    multiple of VECTOR_LANES.
    """
    row_bitset = (1 << min(row_count, VECTOR_LANES)) - 1
    if accumulator.exclusion_stride:
        row_bitset &= ~to_int64(
            accumulator.exclusion_mask[tree * accumulator.exclusion_stride + (start_row >> 4)]
        )
    return row_bitset


@inline_function
def _accumulate_leaf_value(
    leaf_value: float, leaf_entries: Pointer, accumulator: PredictionAccumulator, row_sums: Pointer
) -> None:
    """Decode `leaf_value`, a leaf node's `value` field, and add it to `row_sums`."""
    if accumulator.n_value_columns == 1:
        row_sums[0] += leaf_value if accumulator.mode == AVERAGE else leaf_value > 0.5
    elif leaf_value >= 0:
        row_sums[int(leaf_value)] += 1
    elif accumulator.mode == VOTE:
        row_sums[leaf_entries[int(-1 - leaf_value)].column] += 1
    else:
        entry = leaf_entries + int(-1 - leaf_value)
        row_sums[entry[0].column] += entry[0].value
        while entry[0].remaining:
            entry = entry + 1
            row_sums[entry[0].column] += entry[0].value


@noinline_function
def accumulate_predictions(
    forest: TreeArrays,
    tree: int,
    leaf_ids: Pointer,
    row_count: int,
    accumulator: PredictionAccumulator,
    start_row: int,
) -> None:
    """Add the predictions of `tree` for `row_count` rows from `start_row` on.

    `leaf_ids` is (row_count,), relative to the tree's root.
    """
    starts = forest.starts + tree * N_STARTS
    row_offset = 0
    nodes = forest.nodes + starts[FIRST_NODE]
    leaf_entries = forest.shares + starts[FIRST_LEAF_ENTRY]
    block_sums = (
        accumulator.sums + start_row * accumulator.row_stride + tree * accumulator.tree_stride
    )
    while row_offset < row_count:
        row_bitset = get_included_rows(
            accumulator, tree, start_row + row_offset, row_count - row_offset
        )
        while row_bitset:
            row = row_offset + count_trailing_zeros(row_bitset)
            row_bitset = row_bitset & row_bitset - 1
            row_sums = block_sums + row * accumulator.row_stride
            if accumulator.mode == FIND_LEAF:
                row_sums[0] = leaf_ids[row]
            else:
                _accumulate_leaf_value(
                    nodes[leaf_ids[row]].value, leaf_entries, accumulator, row_sums
                )
        row_offset += VECTOR_LANES


@inline_function
def write_leaf_vectors(
    forest: TreeArrays,
    tree: int,
    accumulator: PredictionAccumulator,
    leaf_vectors: Pointer,
    temporary_buffer: Pointer,
) -> None:
    """Write each leaf's prediction as a dense row of `leaf_vectors`, (n_nodes, n_value_columns).

    Adding a row's zeros changes no sum. `temporary_buffer` needs one element.
    """
    starts = forest.starts + tree * N_STARTS + FIRST_NODE
    n_value_columns = accumulator.n_value_columns
    node_accumulator = PredictionAccumulator(
        accumulator.mode,
        leaf_vectors,
        n_value_columns,
        0,
        n_value_columns,
        accumulator.exclusion_mask,
        0,
    )
    node_id = 0
    while starts[0] + node_id < starts[N_STARTS]:
        if forest.nodes[starts[0] + node_id].child == 0:
            temporary_buffer[0] = node_id
            column = 0
            while column < n_value_columns:
                store(leaf_vectors, node_id * n_value_columns + column, 0)
                column += VECTOR_LANES
            accumulate_predictions(forest, tree, temporary_buffer, 1, node_accumulator, node_id)
        node_id += 1


@inline_function
def accumulate_leaf_vectors(
    leaf_vectors: Pointer,
    tree: int,
    leaf_ids: Pointer,
    row_count: int,
    accumulator: PredictionAccumulator,
    start_row: int,
) -> None:
    """Add the same sums as `accumulate_predictions`, from dense `leaf_vectors`.

    This is faster if each leaf has many classes, as in a shallow tree. `n_value_columns` must be a
    multiple of VECTOR_LANES, and no row may be excluded.
    """
    row_sums = (
        accumulator.sums + start_row * accumulator.row_stride + tree * accumulator.tree_stride
    )
    row = 0
    while row < row_count:
        leaf_vector = leaf_vectors + leaf_ids[row] * accumulator.n_value_columns
        column = 0
        while column < accumulator.n_value_columns:
            store(row_sums, column, load(row_sums, column) + load(leaf_vector, column))
            column += VECTOR_LANES
        row_sums = row_sums + accumulator.row_stride
        row = row + 1
