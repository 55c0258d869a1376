"""Record the value and impurity of nodes for which they cannot be derived from the leaves.

That is the case for medians, and for values that monotonic constraints clip. Each record is an
*annotation*, written while the node is grown.
"""

import numpy as np

from bagwood.kernels.common.sorting import find_lower_bound, radix_sort_items
from bagwood.kernels.criteria.growth_context import (
    AbsoluteError,
    ClassImpurity,
    GrowthContext,
    MultiOutputCriterion,
    SquaredError,
    TreeWriter,
)
from bagwood.kernels.criteria.leaf_values import (
    append_annotation,
    commit_leaf_entries,
    compute_leaf_value,
    compute_mean_and_variance,
    get_row_weight,
    sum_row_weights,
)
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.tree.layout import FIRST_ANNOTATION, FIRST_LEAF_ENTRY

# Two weights are equal if they differ by about this fraction of their sum or less.
_WEIGHT_TOLERANCE = 1e-12


@inline_function
def compute_node_value(
    context: GrowthContext, output: int, rows: Pointer, sample_counts: Pointer, row_count: int
) -> tuple[float, float]:
    """Return the value and impurity of `output` over `rows`. Classification must be binary."""
    raise NotImplementedError


@compute_node_value.register(SquaredError)
def _compute_node_value_squared_error(
    context: GrowthContext, output: int, rows: Pointer, sample_counts: Pointer, row_count: int
) -> tuple[float, float]:
    mean, variance, _ = compute_mean_and_variance(
        context, context.criterion.values, rows, sample_counts, row_count
    )
    return mean, variance


@compute_node_value.register(ClassImpurity)
def _compute_node_value_class_impurity(
    context: GrowthContext, output: int, rows: Pointer, sample_counts: Pointer, row_count: int
) -> tuple[float, float]:
    second_class_start = find_lower_bound(rows, 0, row_count, context.criterion.class_ends[0])
    probability = sum_row_weights(
        context, rows, sample_counts, second_class_start, row_count
    ) / sum_row_weights(context, rows, sample_counts, 0, row_count)
    if not context.criterion.use_entropy:
        return probability, 2 * probability * (1 - probability)
    if not 0 < probability < 1:
        return probability, 0.0
    return probability, -probability * np.log2(probability) - (1 - probability) * np.log2(
        1 - probability
    )


@compute_node_value.register(MultiOutputCriterion)
def _compute_node_value_multi_output(
    context: GrowthContext, output: int, rows: Pointer, sample_counts: Pointer, row_count: int
) -> tuple[float, float]:
    targets = context.criterion.values + output * context.criterion.n_rows
    mean, variance, total_weight = compute_mean_and_variance(
        context, targets, rows, sample_counts, row_count
    )
    if not context.criterion.is_logarithmic:
        return mean, variance
    deviance = 0.0
    for index in range(row_count):
        if 0 < targets[rows[index]] != mean:
            weighted_target = (
                get_row_weight(context, rows, sample_counts, index) * targets[rows[index]]
            )
            deviance += weighted_target * np.log(targets[rows[index]] / mean)
    return mean, max(deviance / total_weight, 0.0)


@inline_function
def _sort_by_target(
    criterion: AbsoluteError, output: int, rows: Pointer, row_count: int
) -> Pointer:
    """Fill and return `criterion.target_order[output]`: indices into `rows`, sorted by target.

    `rows` is already sorted by output 0.
    """
    target_order = criterion.target_order + output * criterion.n_rows
    items = criterion.sorter.items
    for index in range(row_count):
        items[index] = (
            criterion.ranks[output * criterion.n_rows + rows[index]] << 32 | index
            if output
            else index
        )
    if output:
        items = radix_sort_items(criterion.sorter, row_count, criterion.n_rows)
    for index in range(row_count):
        target_order[index] = items[index] & 0xFFFFFFFF
    return target_order


@compute_node_value.register(AbsoluteError)
def _compute_node_value_absolute_error(
    context: GrowthContext, output: int, rows: Pointer, sample_counts: Pointer, row_count: int
) -> tuple[float, float]:
    """Return the weighted median and the mean absolute error.

    This also fills `criterion.target_order`, which the split search reads.
    """
    targets = context.criterion.values + output * context.criterion.n_rows
    target_order = _sort_by_target(context.criterion, output, rows, row_count)
    total_weight = sum_row_weights(context, rows, sample_counts, 0, row_count)
    cumulative_weight = 0.0
    median_index = -1
    while cumulative_weight < total_weight * (0.5 - _WEIGHT_TOLERANCE):
        median_index += 1
        cumulative_weight += get_row_weight(
            context, rows, sample_counts, target_order[median_index]
        )
    median = targets[rows[target_order[median_index]]]
    error = 0.0
    if cumulative_weight <= total_weight * (0.5 + _WEIGHT_TOLERANCE):
        median = (median + targets[rows[target_order[median_index + 1]]]) / 2
    for index in range(row_count):
        error += get_row_weight(context, rows, sample_counts, index) * abs(
            targets[rows[index]] - median
        )
    return median, error / total_weight


@inline_function
def _count_annotated_outputs(context: GrowthContext) -> int:
    """Return the number of annotations for each node: one for each output, or 0."""
    return to_int64(context.monotonic_constraints.enabled)


@_count_annotated_outputs.register(AbsoluteError)
def _count_annotated_outputs_absolute_error(context: GrowthContext) -> int:
    return context.criterion.n_outputs


@inline_function
def annotate_node(
    context: GrowthContext,
    tree: TreeWriter,
    node: int,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
) -> None:
    """Append the annotations of `node`, if it needs any. Call this before it is split or finalized.

    With monotonic constraints, this also sets `current_bounds` and clips the value to them.
    """
    for output in range(_count_annotated_outputs(context)):
        value, impurity = compute_node_value(context, output, rows, sample_counts, row_count)
        if context.monotonic_constraints.enabled:
            bounds = context.monotonic_constraints.bounds + 2 * node
            current_bounds = context.monotonic_constraints.current_bounds
            current_bounds[0], current_bounds[1] = (
                (bounds[0], bounds[1]) if node else (-np.inf, np.inf)
            )
            value = min(max(value, current_bounds[0]), current_bounds[1])
        append_annotation(tree, node, output, value, impurity)


@inline_function
def compute_annotated_leaf_value(
    context: GrowthContext, tree: TreeWriter, rows: Pointer, sample_counts: Pointer, row_count: int
) -> tuple[float, float]:
    """Return a leaf's value and weight. The value is read from what `annotate_node` last wrote."""
    last_annotation = tree.annotations + tree.used_counts[FIRST_ANNOTATION] + -1
    total_weight = sum_row_weights(context, rows, sample_counts, 0, row_count)
    n_outputs = last_annotation[0].column + 1
    entries = tree.leaf_entries + tree.used_counts[FIRST_LEAF_ENTRY]
    if n_outputs == 1:
        return last_annotation[0].value, total_weight
    for output in range(n_outputs):
        entries[output].column, entries[output].value = (
            output,
            last_annotation[output + 1 - n_outputs].value,
        )
    return commit_leaf_entries(tree, n_outputs), total_weight


@compute_leaf_value.register(AbsoluteError)
def _compute_leaf_value_absolute_error(
    context: GrowthContext,
    tree: TreeWriter,
    node: int,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
) -> tuple[float, float]:
    return compute_annotated_leaf_value(context, tree, rows, sample_counts, row_count)
