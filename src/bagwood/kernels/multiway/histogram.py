"""Sum the weights of a node's fractional rows by class, and by key and class."""

import numpy as np

from bagwood.kernels.common.sorting import radix_sort_items
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import store
from bagwood.kernels.multiway.state import MultiwayContext, NodeWorkspace
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, KeyRange, read_column_keys

# Up to this many bins per fractional row, a histogram is faster than sorting.
MAX_BINS_PER_ROW = 2


@inline_function
def compute_x_log_x(context: MultiwayContext, x: float) -> float:
    """Return x * log2(x), or 0 if x <= 0. Small integers use a lookup table."""
    table_index = int(min(x, context.n_logs - 1.0))
    if x <= 0:
        return 0.0
    return context.x_log_x_table[table_index] if table_index == x else x * np.log2(x)


@inline_function
def load_node_rows(
    context: MultiwayContext,
    workspace: NodeWorkspace,
    fractional_rows: Pointer,
    row_count: int,
    n_classes: int,
) -> int:
    """Load `row_count` of `fractional_rows` into `workspace`, and return the new class count.

    Their weights are added to the first `n_classes` entries of `workspace.classes`, and other
    classes are appended.
    """
    for i in range(row_count):
        row = fractional_rows[i].row
        row_fraction = fractional_rows[i].share
        label = context.labels[row]
        weight = row_fraction * context.weights[row]
        class_position = to_int64(workspace.class_positions[label])
        if class_position >= n_classes or workspace.classes[class_position].label != label:
            workspace.class_positions[label] = class_position = n_classes
            workspace.classes[class_position].label = label
            workspace.classes[class_position].weight = 0.0
            n_classes += 1
        workspace.classes[class_position].weight += weight
        workspace.rows[i] = row
        workspace.row_fractions[i] = row_fraction
        workspace.weights[i] = weight
        workspace.row_class_positions[i] = class_position
    store(workspace.rows, row_count, workspace.rows[0])
    return n_classes


@inline_function
def compute_weight_and_errors(workspace: NodeWorkspace, n_classes: int) -> tuple[float, float]:
    """Return the total weight of the loaded classes, and the weight outside the majority class."""
    majority_weight = errors = 0.0
    for class_position in range(n_classes):
        errors += min(majority_weight, workspace.classes[class_position].weight)
        majority_weight = max(majority_weight, workspace.classes[class_position].weight)
    return majority_weight + errors, errors


@inline_function
def read_node_keys(
    context: MultiwayContext, workspace: NodeWorkspace, feature: int, row_count: int
) -> KeyRange:
    """Read the loaded rows' keys of `feature` into `workspace.keys`, and return their range."""
    unused_category_ranks = workspace.keys
    return read_column_keys(
        context.ranks, unused_category_ranks, feature, workspace.rows, row_count, workspace.keys
    )


@inline_function
def build_class_histogram(workspace: NodeWorkspace, row_count: int, key_range: KeyRange) -> int:
    """Fill `workspace.histogram_entries` in ascending key order, and return the entry count.

    A (key, class) pair may occur in several entries.
    """
    n_classes = workspace.progress[0].n_classes
    key_offset = to_int64(key_range.low) - 1
    n_keys = key_range.high - key_offset + 1
    n_entries = 0
    if n_keys * n_classes > MAX_BINS_PER_ROW * row_count:
        for i in range(row_count):
            workspace.sorter.items[i] = max(workspace.keys[i] - key_offset, MISSING_KEY) << 32 | i
        sorted_items = radix_sort_items(workspace.sorter, row_count, n_keys - 1)
        for i in range(row_count):
            entry = workspace.histogram_entries[i]
            bin_index = sorted_items[i] >> 32
            position = np.int32(sorted_items[i])
            entry.key = bin_index + key_offset if bin_index else MISSING_KEY
            entry.label, entry.weight = (
                workspace.row_class_positions[position],
                workspace.weights[position],
            )
        return row_count
    for i in range(row_count):
        bin_index = max(workspace.keys[i] - key_offset, MISSING_KEY)
        workspace.histogram[bin_index * n_classes + workspace.row_class_positions[i]] += (
            workspace.weights[i]
        )
    for bin_index in range(n_keys):
        class_weights = workspace.histogram + bin_index * n_classes
        for class_position in range(n_classes):
            entry = workspace.histogram_entries[n_entries]
            entry.key = bin_index + key_offset if bin_index else MISSING_KEY
            entry.label, entry.weight = class_position, class_weights[class_position]
            n_entries += class_weights[class_position] > 0
            class_weights[class_position] = 0.0
    return n_entries
