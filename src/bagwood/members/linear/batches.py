"""Run a solver over batches of members, so that memory use is bounded."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.parallel.threads import make_slices, map_ordered

_MAX_BATCH_ELEMENTS = 2**23  # Sample counts plus the solver's arrays, over all members of a batch.
_MAX_BATCH_MEMBERS = 64  # Larger batches barely speed up a matrix product.
_MIN_ELEMENTS_FOR_THREADS = (
    2**22
)  # Members times elements of X. A smaller fit is mostly Python code.


@dataclass(frozen=True)
class MemberBatch:
    members: range  # Indices into the task's `MemberSpec`.
    sample_counts: NDArray[np.int32]  # Shaped (members, rows).
    cancel_event: threading.Event

    def raise_if_canceled(self) -> None:
        """Raise CancelledError if canceled. Long loops call this to stop soon after Ctrl-C."""
        if self.cancel_event.is_set():
            raise CancelledError


def solve_in_batches[Solved](
    task: FitTask, solve: Callable[[MemberBatch], Iterable[Solved | None]], elements_per_member: int
) -> tuple[MemberSpec, list[Solved]]:
    """Return the spec of the solved members and their results.

    `solve` yields None for a member that it skips. `elements_per_member` estimates how many array
    elements it allocates for each member of a batch.
    """
    n_members = len(task.recipe)
    cancel_event = threading.Event()
    n_threads = task.n_threads if n_members * task.X.size > _MIN_ELEMENTS_FOR_THREADS else 1
    max_batch_size = min(
        _MAX_BATCH_ELEMENTS // (len(task.y) + elements_per_member) + 1, _MAX_BATCH_MEMBERS
    )
    n_batches = -(-n_members // (max_batch_size * n_threads)) * n_threads

    def solve_batch(members: slice) -> list[Solved | None]:
        batch = MemberBatch(
            range(n_members)[members], task.compute_sample_counts(members), cancel_event
        )
        batch_results = []
        with np.errstate(all="ignore"):  # Solvers skip members with non-finite values.
            for result in solve(batch):
                batch.raise_if_canceled()
                batch_results.append(result)
        return batch_results

    results: list[Solved | None] = []
    batches = make_slices(n_members, -(-n_members // n_batches))
    with map_ordered(
        solve_batch, batches, n_threads if n_threads > 1 else 0, cancel_event.set
    ) as completed_batches:
        for batch_results in completed_batches:
            results += batch_results
            task.progress(sum(result is not None for result in batch_results))
    solved_indices = np.flatnonzero([result is not None for result in results])
    return task.recipe.select_members(solved_indices), [
        result for result in results if result is not None
    ]
