"""Compute the predictions of bagged k-NN members from one shared neighbor list per query.

Each member sampled only some of the training rows, so it reads the list until it has `n_neighbors`
rows of its own sample, counted with multiplicity.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D, Array3D

_TIE_RATIO = 1 + 1e-12  # Distances whose ratio is below this differ only by rounding.


class SamplingMembers(NamedTuple):
    """For each row, the members that sampled it and their sample counts, in CSR layout."""

    row_offsets: Array1D[np.int64]
    members: Array1D[np.int32]
    sample_counts: Array1D[np.int32]


class NeighborVoteInputs(NamedTuple):
    """The training targets, and the options for weighting neighbors' votes."""

    labels: Array1D[np.int64]  # Class indices. Empty for regression.
    values: Array1D[np.float64]  # Regression targets. Empty for classification.
    is_classification: bool
    n_value_columns: int  # The number of classes, or of outputs for regression.
    n_neighbors: int
    weight_by_distance: bool


class NeighborVoteWorkspace(NamedTuple):
    """Per-member state for the current query. Each array is (n_members,)."""

    remaining: Array1D[np.float64]  # The number of neighbors that the member still needs.
    total_weights: Array1D[np.float64]  # The total weight of the member's neighbors so far.
    # The member's sample count at the current distance that is not yet added. Initially zeros.
    tied_counts: Array1D[np.float64]


@kernel
def append_sampling_members(
    sample_counts: Array2D[np.int32], first_member: int, sampling_members: SamplingMembers
) -> None:
    """Append the non-zero `sample_counts`, (n_members, n_rows), to `sampling_members`.

    Members are numbered from `first_member`. `row_offsets[row]` is the index of the row's next
    entry, and is advanced past the new entries.
    """
    n_members, n_rows = sample_counts.shape
    sample_counts, sampling_members = to_pointers((sample_counts, sampling_members))
    for row in range(n_rows):
        entry_index = sampling_members.row_offsets[row]
        for member in range(n_members):
            if sample_counts[member * n_rows + row]:
                sampling_members.members[entry_index] = first_member + member
                sampling_members.sample_counts[entry_index] = sample_counts[member * n_rows + row]
                entry_index += 1
        sampling_members.row_offsets[row] = entry_index


@inline_function
def _finish_matched_members(workspace: NeighborVoteWorkspace, n_members: int) -> int:
    """Finish the members that have a row equal to the query, as they use no other neighbors.

    Return the number of members that still need neighbors.
    """
    n_unfinished = 0
    for member in range(n_members):
        if workspace.total_weights[member] > 0:
            workspace.remaining[member] = 0
        n_unfinished += to_int64(workspace.remaining[member] > 0)
    return n_unfinished


@inline_function
def _add_neighbor_vote(
    sampling_members: SamplingMembers,
    inputs: NeighborVoteInputs,
    workspace: NeighborVoteWorkspace,
    row: int,
    weight: float,
    sums: Pointer,
) -> int:
    """Add the target of `row`, times `weight`, to the `sums` of each member that sampled it.

    Return the number of members that reach `n_neighbors` with this row.
    """
    n_finished = 0
    n_value_columns = inputs.n_value_columns
    for entry_index in range(
        sampling_members.row_offsets[row], sampling_members.row_offsets[row + 1]
    ):
        member = sampling_members.members[entry_index]
        sample_count = sampling_members.sample_counts[entry_index]
        remaining = workspace.remaining[member]
        tied_count = workspace.tied_counts[member]
        used_count = min(
            sample_count,
            remaining * sample_count / tied_count if tied_count > sample_count else remaining,
        )
        vote_weight = used_count * weight if used_count else 0.0
        workspace.remaining[member], workspace.tied_counts[member] = (
            remaining - used_count,
            max(tied_count - sample_count, 0),
        )
        workspace.total_weights[member] += vote_weight
        n_finished += to_int64((used_count == remaining) & (remaining > 0))
        if inputs.is_classification:
            sums[member * n_value_columns + inputs.labels[row]] += vote_weight
        else:
            for output in range(n_value_columns):
                sums[member * n_value_columns + output] += (
                    vote_weight * inputs.values[row * n_value_columns + output]
                )
    return n_finished


@kernel
def accumulate_neighbor_votes(
    sampling_members: SamplingMembers,
    inputs: NeighborVoteInputs,
    neighbors: Array2D[np.int64],
    distances: Array2D[np.float64],
    includes_all_ties: bool,
    workspace: NeighborVoteWorkspace,
    predictions: Array3D[np.float64],
    is_incomplete: Array1D[np.bool_],
) -> None:
    """Compute each member's weighted mean target over the nearest rows that it sampled.

    Rows at equal distance divide a member's remaining neighbor count among them. Rows that tie with
    the last element of the list are used only if `includes_all_ties`.

    - `neighbors`, `distances`: (n_queries, list_length), nearest first. A neighbor of -1 ends a
      list early.
    - `predictions`: (n_queries, n_members, n_value_columns), zeros on entry.
    - `is_incomplete`: (n_queries,), set if the list ended before every member had enough neighbors.
    """
    (n_queries, n_members, n_value_columns) = predictions.shape
    list_length = neighbors.shape[1]
    sampling_members, inputs, neighbors, distances = to_pointers(
        (sampling_members, inputs, neighbors, distances)
    )
    workspace, predictions, is_incomplete = to_pointers((workspace, predictions, is_incomplete))
    for query in range(n_queries):
        sums = predictions + query * n_members * n_value_columns
        for member in range(n_members):
            workspace.remaining[member] = inputs.n_neighbors
            workspace.total_weights[member] = 0
        n_unfinished = n_members
        list_index = query * list_length
        list_end = (query + 1) * list_length
        while n_unfinished and list_index < list_end and neighbors[list_index] >= 0:
            distance = distances[list_index]
            tie_end = list_index + 1
            while (
                tie_end < list_end
                and neighbors[tie_end] >= 0
                and distances[tie_end] <= distance * _TIE_RATIO
            ):
                tie_end += 1
            if tie_end == list_end and not includes_all_ties:
                break
            if tie_end > list_index + 1:
                for tie_index in range(list_index, tie_end):
                    for entry_index in range(
                        sampling_members.row_offsets[neighbors[tie_index]],
                        sampling_members.row_offsets[neighbors[tie_index] + 1],
                    ):
                        workspace.tied_counts[sampling_members.members[entry_index]] += (
                            sampling_members.sample_counts[entry_index]
                        )
            weight = 1 / distance if inputs.weight_by_distance else 1.0
            is_exact_match = weight == np.inf
            while list_index < tie_end:
                row = neighbors[list_index]
                n_unfinished -= _add_neighbor_vote(
                    sampling_members,
                    inputs,
                    workspace,
                    row,
                    1.0 if is_exact_match else weight,
                    sums,
                )
                list_index += 1
            if is_exact_match:
                n_unfinished = _finish_matched_members(workspace, n_members)
        is_incomplete[query] = n_unfinished > 0
        for member in range(n_members):
            member_sums = sums + member * n_value_columns
            total_weight = workspace.total_weights[member]
            for column in range(n_value_columns):
                member_sums[column] /= total_weight
