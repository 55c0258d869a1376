"""Row sampling, uniform or weighted, with or without replacement.

Weighted sampling uses an *alias table*: the arrays `keep_probabilities` and `aliases`, of shape
(n_rows,), from `build_alias_table`. Empty arrays select uniform sampling. `seeds` has shape
(n_members,), with one seed for each ensemble member.
"""

import numpy as np

from bagwood.kernels.common.rng import hash_counter, to_bounded_integer, to_unit_interval
from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D

_MAX_ATTEMPTS_PER_ROW = 8


@kernel
def build_alias_table(
    keep_probabilities: Array1D[np.float64], aliases: Array1D[np.int32], worklist: Array1D[np.int32]
) -> None:
    """Build the table for Walker's alias method, so a weighted draw is as fast as a uniform one.

    All arrays have shape (n_rows,). On entry, `keep_probabilities` contains weights with a mean of
    1. On return, it contains the probability that a draw of each row is kept, rather than replaced
    by its entry in `aliases`. `worklist` is a temporary buffer.
    """
    n_rows = len(keep_probabilities)
    keep_probabilities, aliases, worklist = to_pointers((keep_probabilities, aliases, worklist))
    # `worklist` has two stacks: rows with a scaled weight below 1 at the start, others at the end.
    n_small = 0
    large_start = n_rows
    for row in range(n_rows):
        aliases[row] = row
        if keep_probabilities[row] < 1:
            worklist[n_small] = row
            n_small += 1
        else:
            large_start -= 1
            worklist[large_start] = row
    while n_small and large_start < n_rows:
        small_row = worklist[n_small - 1]
        large_row = worklist[large_start]
        aliases[small_row] = large_row
        keep_probabilities[large_row] -= 1 - keep_probabilities[small_row]
        if keep_probabilities[large_row] < 1:
            worklist[n_small - 1] = large_row
            large_start += 1
        else:
            n_small -= 1


@inline_function
def _sample_row(
    bits: np.uint64, n_rows: int, is_weighted: bool, keep_probabilities: Pointer, aliases: Pointer
) -> int:
    """Map random `bits` to a row in range(n_rows), using the alias table if `is_weighted`."""
    row = to_bounded_integer(bits, n_rows)
    if is_weighted:
        alias = aliases[row]
        row = row if to_unit_interval(bits) < keep_probabilities[row] else alias
    return row


@kernel
def add_sample_counts(
    seeds: Array1D[np.uint64],
    start_draw: int,
    end_draw: int,
    keep_probabilities: Array1D[np.float64],
    aliases: Array1D[np.int32],
    sample_counts: Array2D[np.int32],
) -> None:
    """Sample with replacement, and add the draws in range(start_draw, end_draw) to the counts.

    `sample_counts` has shape (n_members, n_rows).
    """
    (n_members, n_rows) = sample_counts.shape
    is_weighted = len(aliases) > 0
    seeds, keep_probabilities, aliases, sample_counts = to_pointers(
        (seeds, keep_probabilities, aliases, sample_counts)
    )
    for member in range(n_members):
        seed = seeds[member]
        member_counts = sample_counts + member * n_rows
        for draw_index in range(start_draw, end_draw):
            member_counts[
                _sample_row(
                    hash_counter(seed, draw_index), n_rows, is_weighted, keep_probabilities, aliases
                )
            ] += 1


@kernel
def sample_with_replacement(
    seeds: Array1D[np.uint64],
    n_rows: int,
    keep_probabilities: Array1D[np.float64],
    aliases: Array1D[np.int32],
    sampled_rows: Array2D[np.int32],
) -> None:
    """Write the row indices that `add_sample_counts` would count to `sampled_rows`.

    `sampled_rows` has shape (n_members, sample_size).
    """
    (n_members, sample_size) = sampled_rows.shape
    is_weighted = len(aliases) > 0
    seeds, keep_probabilities, aliases, sampled_rows = to_pointers(
        (seeds, keep_probabilities, aliases, sampled_rows)
    )
    for member in range(n_members):
        seed = seeds[member]
        member_rows = sampled_rows + member * sample_size
        for draw_index in range(sample_size):
            member_rows[draw_index] = _sample_row(
                hash_counter(seed, draw_index), n_rows, is_weighted, keep_probabilities, aliases
            )


@kernel
def sample_without_replacement(
    seeds: Array1D[np.uint64], is_sampled: Array1D[np.int8], sampled_rows: Array2D[np.int32]
) -> None:
    """Sample uniformly without replacement, by Floyd's algorithm.

    `sampled_rows` is the output, of shape (n_members, sample_size). `is_sampled` has shape
    (n_rows,), and is all zeros on entry and on return.
    """
    (n_members, sample_size) = sampled_rows.shape
    n_rows = len(is_sampled)
    seeds, is_sampled, sampled_rows = to_pointers((seeds, is_sampled, sampled_rows))
    for member in range(n_members):
        seed = seeds[member]
        member_rows = sampled_rows + member * sample_size
        for draw_index in range(sample_size):
            max_row = n_rows - sample_size + draw_index
            row = to_bounded_integer(hash_counter(seed, draw_index), max_row + 1)
            # Write both flags, so that no store address depends on the load.
            is_duplicate = is_sampled[row]
            is_sampled[max_row] = is_duplicate
            is_sampled[row] = 1
            member_rows[draw_index] = row + (max_row - row) * is_duplicate
        for draw_index in range(sample_size):
            is_sampled[member_rows[draw_index]] = 0


@kernel
def sample_weighted_without_replacement(
    seeds: Array1D[np.uint64],
    keep_probabilities: Array1D[np.float64],
    aliases: Array1D[np.int32],
    is_sampled: Array1D[np.int8],
    sampled_rows: Array2D[np.int32],
) -> None:
    """Sample by weight without replacement, by rejecting duplicates.

    `sampled_rows` is the output, of shape (n_members, sample_size). If nearly all draws are
    duplicates, the attempt limit is reached and the member's remaining entries are -1. `is_sampled`
    has shape (n_rows,), and is all zeros on entry and on return.
    """
    (n_members, sample_size) = sampled_rows.shape
    n_rows = len(is_sampled)
    seeds, keep_probabilities, aliases, is_sampled, sampled_rows = to_pointers(
        (seeds, keep_probabilities, aliases, is_sampled, sampled_rows)
    )
    for member in range(n_members):
        seed = seeds[member]
        member_rows = sampled_rows + member * sample_size
        n_sampled = n_attempts = 0
        while n_sampled < sample_size and n_attempts < max(
            _MAX_ATTEMPTS_PER_ROW * sample_size, n_rows
        ):
            member_rows[n_sampled] = row = _sample_row(
                hash_counter(seed, n_attempts), n_rows, True, keep_probabilities, aliases
            )
            n_sampled = n_sampled + (is_sampled[row] == 0)
            n_attempts = n_attempts + 1
            is_sampled[row] = 1
        for draw_index in range(sample_size):
            if draw_index < n_sampled:
                is_sampled[member_rows[draw_index]] = 0
            else:
                member_rows[draw_index] = -1


@kernel
def sample_counts_by_row_id(
    seeds: Array1D[np.uint64],
    row_ids: Array1D[np.int64],
    count_cdf: Array1D[np.float64],
    sample_counts: Array2D[np.int32],
) -> None:
    """Fill `sample_counts`, of shape (n_members, n_rows), by inverse transform sampling.

    Each count depends only on the member's seed and the row's entry in `row_ids`, of shape
    (n_rows,). `count_cdf[k]` is the probability that a count is at most `k`.
    """
    (n_members, n_rows) = sample_counts.shape
    max_count = len(count_cdf)
    seeds, row_ids, count_cdf, sample_counts = to_pointers(
        (seeds, row_ids, count_cdf, sample_counts)
    )
    for member in range(n_members):
        for row in range(n_rows):
            uniform = (hash_counter(seeds[member], row_ids[row]) >> np.uint64(11)) * 2.0**-53
            sample_count = 0
            for k in range(max_count):
                sample_count += uniform >= count_cdf[k]
            sample_counts[member * n_rows + row] = sample_count
