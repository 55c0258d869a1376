"""Test nodes for purity and compute leaf values, from the unquantized weights and targets.

A leaf with several classes or outputs stores its prediction as (column, value) *leaf entries*. The
node's own value is then -1 - (index of the first entry).
"""

import numpy as np

from bagwood.kernels.criteria.growth_context import (
    AbsoluteError,
    ClassImpurity,
    Criterion,
    GrowthContext,
    MultiOutputCriterion,
    SquaredError,
    TreeWriter,
)
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import VECTOR_LANES, load, make_lane_indices, splat, sum_lanes, where
from bagwood.kernels.tree.layout import FIRST_ANNOTATION, FIRST_LEAF_ENTRY, NO_COLUMN


@inline_function
def is_pure(criterion: Criterion, rows: Pointer, row_count: int) -> bool:
    """Return whether all `rows` have the same target."""
    raise NotImplementedError


@is_pure.register(ClassImpurity)
def _is_pure_class_impurity(criterion: ClassImpurity, rows: Pointer, row_count: int) -> bool:
    return criterion.labels[rows[0]] == criterion.labels[rows[row_count - 1]]


@inline_function
def _are_targets_equal(targets: Pointer, rows: Pointer, row_count: int) -> bool:
    # Comparing the first and last rows decides most nodes, with a predictable branch.
    first_target = targets[rows[0]]
    index = 1
    is_equal = first_target == targets[rows[row_count - 1]]
    while is_equal & (index < row_count - 1):
        is_equal = first_target == targets[rows[index]]
        index = index + 1
    return is_equal


@is_pure.register(SquaredError)
def _is_pure_squared_error(criterion: SquaredError, rows: Pointer, row_count: int) -> bool:
    return _are_targets_equal(criterion.values, rows, row_count)


@is_pure.register(MultiOutputCriterion, AbsoluteError)
def _is_pure_multi_output(criterion: MultiOutputCriterion, rows: Pointer, row_count: int) -> bool:
    for output in range(criterion.n_outputs):
        if not _are_targets_equal(criterion.values + output * criterion.n_rows, rows, row_count):
            return False
    return True


@inline_function
def get_row_weight(
    context: GrowthContext, rows: Pointer, sample_counts: Pointer, index: int
) -> float:
    """Return the weight of `rows[index]` in this tree: its sample count times its sample weight."""
    return sample_counts[index] * (context.weights[rows[index]] if context.is_weighted else 1.0)


@inline_function
def sum_row_weights(
    context: GrowthContext, rows: Pointer, sample_counts: Pointer, start: int, end: int
) -> float:
    """Return the total weight of `rows[start:end]` in this tree."""
    if context.is_weighted:
        weight = 0.0
        while start < end:
            weight += sample_counts[start] * context.weights[rows[start]]
            start += 1
        return weight
    lane_sums = splat(0, np.int32)
    while start < end:
        lane_sums += where(make_lane_indices() < end - start, load(sample_counts, start), 0)
        start += VECTOR_LANES
    return float(sum_lanes(lane_sums))


@inline_function
def compute_mean_and_variance(
    context: GrowthContext, targets: Pointer, rows: Pointer, sample_counts: Pointer, row_count: int
) -> tuple[float, float, float]:
    """Return the weighted mean and variance of `targets[rows]`, and the rows' total weight."""
    # With offsets from the first target, the mean of equal targets is exactly that target.
    origin = targets[rows[0]]
    total_weight = 0.0
    offset_sum = 0.0
    sum_of_squares = 0.0
    index = 0
    while index < row_count:
        current_weight = get_row_weight(context, rows, sample_counts, index)
        offset = targets[rows[index]] - origin
        total_weight = total_weight + current_weight
        offset_sum = offset_sum + current_weight * offset
        sum_of_squares = sum_of_squares + current_weight * offset * offset
        index = index + 1
    offset = offset_sum / total_weight
    return origin + offset, max(sum_of_squares / total_weight - offset * offset, 0.0), total_weight


@inline_function
def append_annotation(
    tree: TreeWriter, node: int, column: int, value: float, impurity: float
) -> None:
    """Append an annotation with the `value` and `impurity` of `node` to `tree`."""
    annotation = tree.annotations[tree.used_counts[FIRST_ANNOTATION]]
    annotation.node = node
    annotation.column = column
    annotation.value = value
    annotation.impurity = impurity
    tree.used_counts[FIRST_ANNOTATION] += 1


@inline_function
def commit_leaf_entries(tree: TreeWriter, entry_count: int) -> float:
    """Make a leaf of the next `entry_count` entries of `tree`. Return the value that encodes it."""
    first_entry = tree.used_counts[FIRST_LEAF_ENTRY]
    for entry_index in range(entry_count):
        tree.leaf_entries[first_entry + entry_index].remaining = entry_count - 1 - entry_index
    tree.used_counts[FIRST_LEAF_ENTRY] = first_entry + entry_count
    return -1.0 - first_entry


@inline_function
def encode_impure_leaf(
    tree: TreeWriter, n_classes: int, entry_count: int, total_weight: float
) -> float:
    """Return the node value of a leaf with more than one class.

    The next `entry_count` entries of `tree` must contain the class weights, in class order. With
    two classes, the value is the probability of the second. Otherwise the entries are normalized by
    `total_weight` and committed, with the majority class first.
    """
    entries = tree.leaf_entries + tree.used_counts[FIRST_LEAF_ENTRY]
    majority_index = 0
    if n_classes == 2:
        return entries[1].value / total_weight
    for entry_index in range(entry_count):
        entries[entry_index].value /= total_weight
        majority_index = (
            entry_index
            if entries[entry_index].value > entries[majority_index].value
            else majority_index
        )
    first_entry = entries[0]
    majority_entry = entries[majority_index]
    first_entry.column, majority_entry.column = majority_entry.column, first_entry.column
    first_entry.value, majority_entry.value = majority_entry.value, first_entry.value
    return commit_leaf_entries(tree, entry_count)


@inline_function
def compute_leaf_value(
    context: GrowthContext,
    tree: TreeWriter,
    node: int,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
) -> tuple[float, float]:
    """Write the leaf entries and annotations of `node`, and return its value and weight."""
    raise NotImplementedError


@compute_leaf_value.register(SquaredError)
def _compute_leaf_value_squared_error(
    context: GrowthContext,
    tree: TreeWriter,
    node: int,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
) -> tuple[float, float]:
    mean, variance, weight = compute_mean_and_variance(
        context, context.criterion.values, rows, sample_counts, row_count
    )
    if variance > 0:
        append_annotation(tree, node, NO_COLUMN, mean, variance)
    return mean, weight


@compute_leaf_value.register(ClassImpurity)
def _compute_leaf_value_class_impurity(
    context: GrowthContext,
    tree: TreeWriter,
    node: int,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
) -> tuple[float, float]:
    criterion = context.criterion
    entries = tree.leaf_entries + tree.used_counts[FIRST_LEAF_ENTRY]
    entry_count = 0
    total_weight = 0.0
    start = 0
    while start < row_count:
        label = criterion.labels[rows[start]]
        end = row_count
        if rows[row_count - 1] >= criterion.class_ends[label]:
            end = start + 1
            while rows[end] < criterion.class_ends[label]:
                end += 1
        class_weight = sum_row_weights(context, rows, sample_counts, start, end)
        if end - start == row_count:
            return float(label), class_weight
        entries[entry_count].column = label
        entries[entry_count].value = class_weight
        total_weight = total_weight + class_weight
        entry_count = entry_count + 1
        start = end
    return encode_impure_leaf(tree, criterion.n_classes, entry_count, total_weight), total_weight
