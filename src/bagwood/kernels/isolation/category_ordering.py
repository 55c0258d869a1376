"""Order categories by frequency for an isolation tree, so that rare ones become extreme values.

A *category rank* is the integer that the tree's thresholds are compared with. It increases with the
logarithm of the category's count in the tree's sample, plus a random jitter that separates equally
frequent categories. Missing values, which include all categories that are not in the sample, are
ranked like one category:

- by their count, if the sample has missing values;
- otherwise with a count of 1, if some category occurs once, because unseen categories are then
  expected (Good and Turing);
- otherwise as NO_RANK, and a split on the feature isolates them immediately.
"""

import math

import numpy as np

from bagwood.kernels.common.rng import hash_counter, to_unit_interval
from bagwood.kernels.common.table_access import DenseMatrix, read_value
from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.tree.layout import FIRST_WORD, N_STARTS, CategoricalColumns, TreeArrays

NO_RANK = 0
_JITTER_FRACTION = 0.25  # The jitter's fraction of the range of ranks.


@inline_function
def _compute_category_rank(
    category_count: int, sample_size: int, rank_bits: int, random_bits: np.uint64
) -> int:
    """Return the rank, in range(1, 2**rank_bits), of a category with `category_count` rows."""
    log_frequency = math.log(category_count) / math.log(sample_size + 1)
    return 1 + int(
        ((1 - _JITTER_FRACTION) * log_frequency + _JITTER_FRACTION * to_unit_interval(random_bits))
        * ((1 << rank_bits) - 1)
    )


@inline_function
def _read_category_slot(table: DenseMatrix, row: int, feature: int) -> int:
    """Return the slot of the value at (`row`, `feature`): 0 if missing, else category + 1."""
    category = read_value(table, row, feature)
    return int(category) + 1 if category == category else 0


@kernel
def rank_categories_by_frequency(
    table: DenseMatrix,
    categories: CategoricalColumns,
    seeds: Array1D[np.uint64],
    rows: Array2D[np.int32],
    slot_counts: Array1D[np.int64],
    forest: TreeArrays,
    missing_ranks: Array1D[np.int64],
) -> None:
    """Write each tree's bit-packed category ranks to `forest.words`, and fill `missing_ranks`.

    - `seeds`: (n_trees,).
    - `rows`: (n_trees, sample_size), each tree's sample.
    - `slot_counts`: one entry for each slot of the feature with the most categories. Zero on entry
      and on return.
    - `forest`: `words` is zero on entry. `orders` gives each feature's offset and bits per rank.
    - `missing_ranks`: (n_trees * n_categorical,), output.
    """
    n_trees, sample_size = rows.shape
    table, categories, seeds, rows, slot_counts, forest, missing_ranks = to_pointers(
        (table, categories, seeds, rows, slot_counts, forest, missing_ranks)
    )
    for tree_index in range(n_trees):
        sample_rows = rows + tree_index * sample_size
        data_offset = forest.starts[tree_index * N_STARTS + FIRST_WORD]
        for categorical_index in range(categories.n_categorical):
            feature = categories.features[categorical_index]
            order = forest.orders[tree_index * categories.n_categorical + categorical_index]
            seed = hash_counter(seeds[tree_index], feature)
            has_singleton = False
            for i in range(sample_size):
                slot_counts[_read_category_slot(table, sample_rows[i], feature)] += 1
            for i in range(sample_size):
                slot = _read_category_slot(table, sample_rows[i], feature)
                if slot and slot_counts[slot]:
                    rank = _compute_category_rank(
                        slot_counts[slot], sample_size, order.bits, hash_counter(seed, slot)
                    )
                    bit_offset = (slot - 1) * order.bits
                    forest.words[data_offset + order.start + (bit_offset >> 5)] |= rank << (
                        bit_offset & 31
                    )
                    has_singleton |= slot_counts[slot] == 1
                    slot_counts[slot] = 0
            n_missing = max(slot_counts[0], int(has_singleton))
            slot_counts[0] = 0
            missing_ranks[tree_index * categories.n_categorical + categorical_index] = (
                _compute_category_rank(n_missing, sample_size, order.bits, hash_counter(seed, 0))
                if n_missing
                else NO_RANK
            )
