"""Compute each tree's order of the categories of each categorical feature.

Ordering by the target overfits high-cardinality features. A tree therefore does so only if an
F-test on its own rows is significant, and otherwise orders by a hash. The category means come from
a random fraction of the tree's rows. The forest thus ranges from nearly random orders to
target-based ones, and most rows that evaluate a split did not influence the order.

A *category rank* is a category's position in the order. A feature has one *slot* for missing
values, followed by one for each category. An *included* row contributes its target to the F-test
and the order; with unequal weights, low-weight rows are excluded at random.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from bagwood.kernels.common.rng import hash_counter, to_unit_interval
from bagwood.kernels.criteria.growth_context import (
    AbsoluteError,
    ClassImpurity,
    Criterion,
    MultiOutputCriterion,
    SquaredError,
)
from bagwood.kernels.jit.decorators import inline_function, kernel_without_unrolling
from bagwood.kernels.jit.gather_scatter import gather
from bagwood.kernels.jit.pointer import Pointer, cast_pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.jit.simd import VECTOR_LANES, load, store
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, Ranks, make_rank_mask
from bagwood.kernels.tree.category_orders import hash_category
from bagwood.kernels.tree.layout import CATEGORY_ORDER, CategoricalColumns

# In standard deviations of the F statistic under the null hypothesis.
_F_TEST_THRESHOLD = 4
_MAX_MEAN_FRACTION = 0.5
# A category's mean is smoothed toward the tree's mean by this many pseudo-rows.
_PRIOR_ROWS = 3.0

# A row's packed term has its fixed-point target in the high bits and a count of 1 in the low bits.
# Each slot has five accumulators of terms: two for the rows that are used in the means, two for the
# held-out rows, and one that counts the excluded rows. Even and odd rows use different accumulators
# of a pair, so that consecutive additions are independent.
_MEAN_ACCUMULATORS = 2
_INCLUDED_ACCUMULATORS = 4
ACCUMULATORS_PER_SLOT = 5
_COUNT_BITS = 29
_FIXED_POINT_SCALE = 2.0**33

_SLOT_BITS = 32
_UNSEEN_SORT_KEY = 2**63 - 2**_SLOT_BITS  # Sorts after every category in the tree's sample.
_TIE_BITS = 11


class CategoryWorkspace(NamedTuple):
    """One thread's buffers for one tree's rows and one feature's categories."""

    # (n_rows,): the probability that each row is included. Empty if all rows are included.
    inclusion_probabilities: Array1D[np.float64]
    rows: Array1D[np.int32]
    targets: Array1D[np.float64]
    packed_terms: Array1D[np.int64]
    accumulator_offsets: Array1D[np.int32]  # Each row's accumulator within its slot.
    accumulator_indices: Array1D[np.int32]  # Each row's index into `sums`.
    sums: Array1D[np.int64]  # (n_slots, ACCUMULATORS_PER_SLOT)


@inline_function
def _get_ordering_target(criterion: Criterion, seed: np.uint64, row: int) -> float:
    """Return the scalar target of `row` by which categories are ordered."""
    raise NotImplementedError


@_get_ordering_target.register(SquaredError, AbsoluteError)
def _get_ordering_target_regression(criterion: SquaredError, seed: np.uint64, row: int) -> float:
    return criterion.values[row]


@_get_ordering_target.register(ClassImpurity)
def _get_ordering_target_classification(
    criterion: ClassImpurity, seed: np.uint64, row: int
) -> float:
    """Map each class to a random value that depends on the tree's `seed`."""
    return to_unit_interval(hash_counter(seed, -2 - criterion.labels[row]))


@_get_ordering_target.register(MultiOutputCriterion)
def _get_ordering_target_multi_output(
    criterion: MultiOutputCriterion, seed: np.uint64, row: int
) -> float:
    """Project the outputs, one-hot encoded if they are classes, on a random direction."""
    target = 0.0
    for output in range(criterion.n_outputs):
        value = criterion.values[output * criterion.n_rows + row]
        column = criterion.output_starts[output]
        if criterion.is_classification:
            value, column = 1.0, column + int(value)
        target += value * (to_unit_interval(hash_counter(seed, -2 - column)) - 0.5)
    return target


@inline_function
def _list_sampled_rows(
    seed: np.uint64,
    sample_counts: Pointer,
    row_order: Pointer,
    n_rows: int,
    is_weighted: bool,
    workspace: CategoryWorkspace,
) -> tuple[int, int]:
    """List the tree's sampled rows in `workspace.rows`, with the included rows first.

    Return (n_included, n_sampled). Each row is listed once regardless of its sample count, because
    duplicates would inflate the F statistic.
    """
    n_sampled = 0
    for row in range(n_rows):
        workspace.rows[n_sampled] = row
        n_sampled += sample_counts[row_order[row]] > 0
    store(workspace.rows, n_sampled, 0)
    if not is_weighted:
        return n_sampled, n_sampled
    n_included = 0
    for i in range(n_sampled):
        row = workspace.rows[i]
        workspace.packed_terms[i] = 1
        workspace.accumulator_offsets[i] = _INCLUDED_ACCUMULATORS
        if to_unit_interval(hash_counter(seed + seed, i)) < workspace.inclusion_probabilities[row]:
            workspace.rows[i] = workspace.rows[n_included]
            workspace.rows[n_included] = row
            n_included += 1
    return n_included, n_sampled


@inline_function
def _write_packed_terms(
    criterion: Criterion, seed: np.uint64, workspace: CategoryWorkspace, n_included: int
) -> None:
    """Write the packed term and the accumulator offset of each included row.

    Targets are centered, and scaled to a standard deviation of _FIXED_POINT_SCALE / n_included.
    """
    origin = _get_ordering_target(criterion, seed, workspace.rows[0])
    target_sum = 0.0
    max_magnitude = 1e-300
    sum_of_squares = 1e-200
    for i in range(n_included):
        workspace.targets[i] = target = (
            _get_ordering_target(criterion, seed, workspace.rows[i]) - origin
        )
        target_sum = target_sum + target
        max_magnitude = max(max_magnitude, abs(target))
    mean = target_sum / n_included
    scale = 1 / max_magnitude
    for i in range(n_included):
        workspace.targets[i] = target = (workspace.targets[i] - mean) * scale
        sum_of_squares += target * target
    scale = _FIXED_POINT_SCALE / math.sqrt(sum_of_squares * n_included)
    mean_fraction = _MAX_MEAN_FRACTION * to_unit_interval(hash_counter(seed, -1))
    for i in range(n_included):
        workspace.packed_terms[i] = int(workspace.targets[i] * scale) << _COUNT_BITS | 1
        is_held_out = to_unit_interval(hash_counter(~seed, i)) >= mean_fraction
        workspace.accumulator_offsets[i] = 2 * is_held_out + (i & 1)


@inline_function
def _get_category_sums(
    workspace: CategoryWorkspace, slot: int, n_accumulators: int, n_included: int
) -> tuple[int, float]:
    """Return the row count and standardized target sum in the first `n_accumulators` of `slot`."""
    packed_sum = 0
    for accumulator in range(n_accumulators):
        packed_sum += workspace.sums[slot * ACCUMULATORS_PER_SLOT + accumulator]
    return packed_sum & 2**_COUNT_BITS - 1, (packed_sum >> _COUNT_BITS) * (
        n_included / _FIXED_POINT_SCALE
    )


@inline_function
def _is_feature_significant(workspace: CategoryWorkspace, n_slots: int, n_included: int) -> bool:
    """Return whether the categories' F statistic is significantly above its null mean of 1."""
    n_seen = 0
    between_sum_of_squares = 0.0
    for slot in range(n_slots):
        row_count, target_sum = _get_category_sums(
            workspace, slot, _INCLUDED_ACCUMULATORS, n_included
        )
        n_seen += row_count > 0
        between_sum_of_squares += target_sum * target_sum / max(row_count, 1)
    if n_seen < 2 or n_seen == n_included:
        return False
    within_variance = (n_included - between_sum_of_squares) / (n_included - n_seen)
    return between_sum_of_squares / (n_seen - 1) > within_variance * (
        1 + _F_TEST_THRESHOLD * math.sqrt(2 / (n_seen - 1))
    )


@inline_function
def _accumulate_category_sums(
    ranks: Ranks, feature: int, n_slots: int, workspace: CategoryWorkspace, n_sampled: int
) -> None:
    """Set `workspace.sums` to the sums of the rows' packed terms, by the slot of `feature`."""
    column = ranks.by_column + feature * ranks.column_stride
    rank_bytes = ranks.column_rank_bytes[feature]
    for accumulator in range(n_slots * ACCUMULATORS_PER_SLOT):
        workspace.sums[accumulator] = 0
    for row_offset in range(0, n_sampled, VECTOR_LANES):
        slots = gather(
            cast_pointer(column, np.int32), workspace.rows + row_offset, rank_bytes
        ) & make_rank_mask(rank_bytes)
        store(
            workspace.accumulator_indices,
            row_offset,
            slots * ACCUMULATORS_PER_SLOT + load(workspace.accumulator_offsets, row_offset),
        )
    for i in range(n_sampled):
        workspace.sums[workspace.accumulator_indices[i]] += workspace.packed_terms[i]


@inline_function
def _compute_sort_key(order: Any, workspace: CategoryWorkspace, slot: int, n_included: int) -> int:
    """Return the key by which `slot` sorts, with its low _SLOT_BITS bits zero.

    The key is the category's hash if `order.hashed`. Otherwise it is the smoothed mean target, with
    ties broken by the hash.
    """
    if (
        slot == MISSING_KEY
        or _get_category_sums(workspace, slot, ACCUMULATORS_PER_SLOT, n_included)[0] == 0
    ):
        return _UNSEEN_SORT_KEY
    score = hash_category(order.salt, slot - 1)
    if not order.hashed:
        row_count, target_sum = _get_category_sums(workspace, slot, _MEAN_ACCUMULATORS, n_included)
        mean = target_sum / (row_count + _PRIOR_ROWS)
        # Map to (-1, 1), so that outliers don't reduce the resolution of the other means.
        bounded_mean = mean / (abs(mean) + 1)
        score = int((bounded_mean + 1) * (2**19 - 1)) << _TIE_BITS | score & 2**_TIE_BITS - 1
    return score << _SLOT_BITS


@kernel_without_unrolling
def compute_category_sort_keys(
    criterion: Criterion,
    ranks: Ranks,
    categories: CategoricalColumns,
    seeds: Array1D[np.uint64],
    sample_counts: Array2D[np.int32],
    row_order: Array1D[np.int32],
    workspace: CategoryWorkspace,
    orders: Annotated[Array1D, CATEGORY_ORDER],
    sort_keys: Array2D[np.int64],
) -> None:
    """Choose between hashed and target-based orders, and compute the keys that sort into them.

    - `seeds`: (n_trees,).
    - `sample_counts`: one row for each tree, indexed by original row.
    - `row_order`: (n_rows,), the original index of each row of `ranks`.
    - `orders`: (n_trees * n_categorical,). The fields `salt` and `hashed` are written.
    - `sort_keys`: (n_trees, n_slots), output. The low _SLOT_BITS bits of a key are its slot.
    """
    (n_trees, n_slots) = sort_keys.shape
    counts_stride = sample_counts.shape[1]
    is_weighted = len(workspace.inclusion_probabilities) > 0
    criterion, ranks, categories, seeds, sample_counts, row_order, workspace, orders, sort_keys = (
        to_pointers(
            (
                criterion,
                ranks,
                categories,
                seeds,
                sample_counts,
                row_order,
                workspace,
                orders,
                sort_keys,
            )
        )
    )
    for tree_index in range(n_trees):
        seed = seeds[tree_index]
        tree_sample_counts = sample_counts + tree_index * counts_stride
        n_included, n_sampled = _list_sampled_rows(
            seed, tree_sample_counts, row_order, ranks.n_rows, is_weighted, workspace
        )
        _write_packed_terms(criterion, seed, workspace, n_included)
        for categorical_index in range(categories.n_categorical):
            start_slot = categories.first_slot[categorical_index]
            end_slot = categories.first_slot[categorical_index + 1]
            _accumulate_category_sums(
                ranks,
                categories.features[categorical_index],
                end_slot - start_slot,
                workspace,
                n_sampled,
            )
            order = orders[tree_index * categories.n_categorical + categorical_index]
            order.salt = hash_counter(seed, categorical_index)
            order.hashed = not _is_feature_significant(workspace, end_slot - start_slot, n_included)
            for slot in range(start_slot, end_slot):
                sort_keys[tree_index * n_slots + slot] = (
                    _compute_sort_key(order, workspace, slot - start_slot, n_included) | slot
                )


@kernel_without_unrolling
def assign_category_ranks(
    sort_keys: Array2D[np.int64],
    slot_columns: Array1D[np.int64],
    n_ranked: Array1D[np.int64],
    category_ranks: Array2D[np.int32],
) -> None:
    """Rank each feature's categories from 1 in key order. Unseen categories get MISSING.

    - `sort_keys`: (n_trees, n_slots), from `compute_category_sort_keys`, with each row sorted.
    - `slot_columns`: (n_slots,), the index among the categorical features of each slot.
    - `n_ranked`: (n_categorical,), a temporary buffer.
    - `category_ranks`: (n_trees, n_slots), output.
    """
    (n_trees, n_slots) = sort_keys.shape
    n_columns = len(n_ranked)
    sort_keys, slot_columns, n_ranked, category_ranks = to_pointers(
        (sort_keys, slot_columns, n_ranked, category_ranks)
    )
    for tree_index in range(n_trees):
        for categorical_index in range(n_columns):
            n_ranked[categorical_index] = 0
        for i in range(tree_index * n_slots, (tree_index + 1) * n_slots):
            slot = sort_keys[i] & 2**_SLOT_BITS - 1
            n_ranked[slot_columns[slot]] += 1
            rank = n_ranked[slot_columns[slot]] if sort_keys[i] < _UNSEEN_SORT_KEY else MISSING_KEY
            category_ranks[tree_index * n_slots + slot] = rank
