"""Time a job."""

import time
from collections.abc import Callable

BUDGET_SECONDS = 0.5
SINGLE_RUN_BUDGETS = 4  # A run longer than this many budgets is timed only once.
MAX_RUNS = 50
INTERLEAVED_ROUNDS = 9


def time_call[Result](job: Callable[[], Result]) -> tuple[float, Result]:
    """Run a job once; return its seconds and its result."""
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def measure_best_time(
    job: Callable[[], object], first: float | None = None, budget: float = BUDGET_SECONDS
) -> float:
    """Return the minimum seconds of `job`: of one run if it is long, otherwise of two or more.

    `first` is the time of a run already made. Runs are repeated for about `budget` seconds.
    """
    runs = [time_call(job)[0] if first is None else first]
    if runs[0] < SINGLE_RUN_BUDGETS * budget:
        while len(runs) < 2 or (sum(runs) < budget and len(runs) < MAX_RUNS):
            runs.append(time_call(job)[0])
    return min(runs)


def measure_interleaved(*jobs: Callable[[], object]) -> list[float]:
    """Return each job's minimum seconds. Runs are interleaved, so machine noise affects all."""
    rounds = [[time_call(job)[0] for job in jobs] for _ in range(INTERLEAVED_ROUNDS)]
    return [min(runs) for runs in zip(*rounds, strict=True)]
