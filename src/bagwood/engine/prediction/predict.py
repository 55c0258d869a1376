"""Predict with trees, in blocks of rows that are distributed among threads.

An *exclusion mask* has a bit for each tree and row, packed little-endian. Where a bit is set,
that tree is left out of that row's sum.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bagwood.data import Table
from bagwood.engine.prediction.traversal_selection import (
    MAX_BLOCK_ELEMENTS,
    compute_chunk_size,
    requires_row_copy,
    traverse_trees,
)
from bagwood.engine.tree.kernel_arguments import to_kernel_matrix
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.prediction.accumulator import AVERAGE, FIND_LEAF, VOTE
from bagwood.kernels.tree.layout import FIRST_LEAF_ENTRY
from bagwood.parallel.threads import count_threads, make_slices, map_tasks

# Work is an estimate of the run time, in nanoseconds.
_MIN_WORK_FOR_THREADS = 800_000  # Below this, threads only add latency.
_MAX_TASK_WORK = 200_000_000  # Bounds the delay in handling Ctrl-C.
_MAX_PER_TREE_ELEMENTS = 2**20
NO_EXCLUSIONS = np.empty((0, 0), np.uint16)


def _traverse_table[Result](
    trees: Trees,
    table: Table,
    mode: int,
    exclusion_mask: NDArray[np.uint16],
    consumer: Callable[[slice, NDArray], Result],
    n_jobs: int | None,
    per_tree: bool = False,
) -> list[Result]:
    """Return `consumer(rows, sums)` for each task, where `sums` adds up the trees' predictions.

    With `per_tree`, predictions are not summed: they have shape (n_task_rows, n_trees,
    n_value_columns), and the tasks don't depend on `n_jobs`.
    """
    (n_rows, n_features) = table.values.shape
    matrix = to_kernel_matrix(table.values)
    n_trees = len(trees)
    n_slots, n_value_columns = (
        (n_trees, 1) if mode == FIND_LEAF else (n_trees if per_tree else 1, trees.n_value_columns)
    )
    elements_per_row = n_slots * n_value_columns

    def traverse_rows(rows: slice) -> Result:
        sums = np.zeros((rows.stop - rows.start, n_slots, n_value_columns))
        if not traverse_trees(trees, matrix, rows, exclusion_mask, mode, sums):
            raise table.make_infinity_error()
        return consumer(rows, sums if per_tree else sums.reshape(-1, elements_per_row))

    n_dense_features = 0 if table.is_sparse else n_features
    row_work = n_trees * (2 + 1.5 * trees.mean_depth) + (n_dense_features + elements_per_row) / 2
    is_below_thread_threshold = n_rows * row_work < _MIN_WORK_FOR_THREADS
    if is_below_thread_threshold and not per_tree:
        return [traverse_rows(slice(0, n_rows))]
    n_threads = 1 if is_below_thread_threshold else count_threads(n_jobs)
    max_task_rows = min(int(_MAX_TASK_WORK / row_work), MAX_BLOCK_ELEMENTS // elements_per_row)
    if per_tree:
        max_task_rows = _MAX_PER_TREE_ELEMENTS // elements_per_row
    if requires_row_copy(matrix, n_features):
        max_task_rows = min(max_task_rows, MAX_BLOCK_ELEMENTS // n_features)
    task_rows = compute_chunk_size(n_rows, max_task_rows, 2 if per_tree else n_threads)
    return map_tasks(traverse_rows, make_slices(n_rows, task_rows), n_threads)


def to_voting_trees(trees: Trees) -> Trees:
    """Return trees whose leaves give probability 1 to each output's most probable class."""
    if not trees.output_starts:
        nodes = trees.arrays.nodes.copy()
        values = nodes["value"]
        is_leaf = nodes["child"] == 0
        if trees.n_value_columns == 1:
            values[is_leaf] = values[is_leaf] > 0.5
        else:
            impure_leaves = np.flatnonzero(is_leaf & (values < 0))
            tree_indices = np.searchsorted(trees.node_starts, impure_leaves, side="right") - 1
            first_entries = (
                trees.arrays.starts[tree_indices, FIRST_LEAF_ENTRY]
                - 1
                - values[impure_leaves].astype(np.intp)
            )
            values[impure_leaves] = trees.arrays.shares["column"][first_entries]
        return replace(trees, arrays=trees.arrays._replace(nodes=nodes))
    leaf_entries = trees.arrays.shares.copy()
    output_indices = np.searchsorted(trees.output_starts, leaf_entries["column"], side="right")
    is_output_start = output_indices != np.roll(output_indices, 1)
    descending_order = np.lexsort((-leaf_entries["value"], np.cumsum(is_output_start)))
    leaf_entries["value"][descending_order] = is_output_start
    return replace(trees, arrays=trees.arrays._replace(shares=leaf_entries))


def _select_accumulation_mode(trees: Trees, vote: bool) -> tuple[Trees, int]:
    """Return the trees to traverse, and the accumulation mode.

    For a single output, the traversal counts votes itself, which avoids a copy of the trees.
    """
    if vote and trees.output_starts:
        return to_voting_trees(trees), AVERAGE
    return trees, VOTE if vote else AVERAGE


def sum_tree_predictions(
    trees: Trees,
    table: Table,
    n_jobs: int | None,
    vote: bool,
    exclusion_mask: NDArray[np.uint16] = NO_EXCLUSIONS,
) -> NDArray[np.float64]:
    """Return the sum of the trees' leaf values, or votes, shaped (n_rows, n_value_columns)."""
    sums = np.empty((table.n_rows, trees.n_value_columns))
    trees, mode = _select_accumulation_mode(trees, vote)
    _traverse_table(trees, table, mode, exclusion_mask, sums.__setitem__, n_jobs)
    return sums


def map_tree_predictions[Result](
    trees: Trees,
    table: Table,
    n_jobs: int | None,
    vote: bool,
    exclusion_mask: NDArray[np.uint16],
    consumer: Callable[[slice, NDArray[np.float64]], Result],
) -> list[Result]:
    """Return `consumer(rows, predictions)` for each block of rows.

    `predictions` has shape (n_block_rows, n_trees, n_classes or n_outputs).
    """
    trees, mode = _select_accumulation_mode(trees, vote)

    def consume_block(rows: slice, predictions: NDArray[np.float64]) -> Result:
        return consumer(rows, to_class_columns(trees, predictions, 1))

    return _traverse_table(trees, table, mode, exclusion_mask, consume_block, n_jobs, per_tree=True)


def to_class_columns(
    trees: Trees, sums: NDArray[np.float64], tree_counts: NDArray | int
) -> NDArray[np.float64]:
    """Return `sums` with a column for each class, even if there are only one or two classes.

    `tree_counts` is the number of trees in each sum.
    """
    if trees.n_classes in (1, 2) and not trees.output_starts:
        return np.concatenate([tree_counts - sums, sums][: trees.n_classes], axis=-1)
    return sums


def average_sums(
    trees: Trees, sums: NDArray[np.float64], tree_counts: NDArray | int
) -> NDArray[np.float64]:
    """Return `sums / tree_counts` as regression values or class probabilities.

    `sums` may be overwritten.
    """
    sums = to_class_columns(trees, sums, tree_counts)
    sums /= tree_counts
    return sums if trees.n_classes or trees.output_starts else sums[:, 0]


def predict_means(
    trees: Trees, table: Table, n_jobs: int | None, vote: bool
) -> NDArray[np.float64]:
    """Return the mean prediction of all trees: regression values or class probabilities."""
    return average_sums(trees, sum_tree_predictions(trees, table, n_jobs, vote), len(trees))


def predict_labels(trees: Trees, table: Table, n_jobs: int | None, vote: bool) -> NDArray[np.intp]:
    """Return each row's most probable class, without storing all rows' probabilities at once."""
    n_trees = len(trees)

    def select_labels(rows: slice, sums: NDArray[np.float64]) -> NDArray[np.intp]:
        if trees.n_value_columns == 1:  # Agrees with the argmax of the two rounded probabilities.
            return (sums[:, 0] > n_trees / 2).astype(np.intp)
        return average_sums(trees, sums, n_trees).argmax(axis=1)

    label_blocks = _traverse_table(
        trees, table, VOTE if vote else AVERAGE, NO_EXCLUSIONS, select_labels, n_jobs
    )
    return label_blocks[0] if len(label_blocks) == 1 else np.concatenate(label_blocks)


def find_leaves(trees: Trees, table: Table, n_jobs: int | None) -> NDArray[np.intp]:
    """Return the index within its tree of each row's leaf, shaped (n_rows, n_trees)."""
    leaves = np.empty((table.n_rows, len(trees)), np.intp)
    _traverse_table(trees, table, FIND_LEAF, NO_EXCLUSIONS, leaves.__setitem__, n_jobs)
    return leaves


def map_leaf_blocks(
    trees: Trees,
    table: Table,
    n_jobs: int | None,
    consumer: Callable[[slice, NDArray[np.intp]], object],
) -> None:
    """Call `consumer(rows, node_indices)` for each block of rows.

    `node_indices` has shape (n_block_rows, n_trees), and locates the leaves among all trees' nodes.
    """
    node_starts = trees.node_starts[:-1].copy()

    def consume_block(rows: slice, leaves: NDArray[np.float64]) -> None:
        node_indices = leaves.astype(np.intp)
        node_indices += node_starts
        consumer(rows, node_indices)

    _traverse_table(trees, table, FIND_LEAF, NO_EXCLUSIONS, consume_block, n_jobs)


def gather_leaf_entries(
    trees: Trees, table: Table, node_entries: NDArray, dtype: DTypeLike, n_jobs: int | None
) -> NDArray:
    """Return the item of `node_entries` at each row's leaf, shaped (n_rows, n_trees).

    `node_entries` has an item for every node of every tree.
    """
    entries = np.empty((table.n_rows, len(trees)), dtype)
    map_leaf_blocks(
        trees,
        table,
        n_jobs,
        lambda rows, node_indices: entries.__setitem__(rows, node_entries.take(node_indices)),
    )
    return entries
