"""Run kernels on Python threads. No thread outlives its call, so forking is always safe."""

import collections
import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import joblib

_MAX_PENDING_TASKS_PER_THREAD = 3  # Includes running tasks and results that are not yet consumed.
_POLL_INTERVAL_SECONDS = 0.02


@functools.cache
def _get_initial_cpu_count() -> int:
    # Cached, because reading the cgroup quota is too slow to repeat on every call.
    return int(joblib.cpu_count())


def count_threads(n_jobs: int | None) -> int:
    """Resolve `n_jobs` as joblib does, except that None means all cores this process should use."""
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    core_count = _get_initial_cpu_count()
    if hasattr(os, "sched_getaffinity"):
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    if n_jobs is not None:
        return max(1, core_count + 1 + int(n_jobs))
    # joblib sets this in its workers, so that a parallel search doesn't oversubscribe the CPUs.
    omp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (
        min(core_count, int(omp_limit))
        if omp_limit.isdecimal() and int(omp_limit) > 0
        else core_count
    )


def make_slices(total: int, slice_size: int) -> list[slice]:
    """Divide `range(total)` into slices of `slice_size`. The last may be shorter."""
    return [slice(start, min(start + slice_size, total)) for start in range(0, total, slice_size)]


def make_decreasing_slices(total: int, min_size: int, max_size: int, n_threads: int) -> list[slice]:
    """Divide `range(total)` into slices that shrink from `max_size` toward `min_size`.

    Smaller final slices let the threads finish at about the same time.
    """
    slices = []
    start = 0
    min_size = min(min_size, math.ceil(total / n_threads))
    while start < total:
        target_size = (total - start) // (2 * n_threads) if n_threads > 1 else total
        slices.append(slice(start, min(start + min(max(target_size, min_size), max_size), total)))
        start = slices[-1].stop
    return slices


def _wait_for_result[Result](future: Future[Result]) -> Result:
    """Return the result of `future`, polling with a short timeout.

    Once polars has installed its signal handler, Ctrl-C no longer interrupts a blocking wait.
    """
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_POLL_INTERVAL_SECONDS)
    return future.result()


def map_ordered[Task, Result](
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    n_threads: int,
    cancel: Callable[[], object] = lambda: None,
) -> contextlib.closing[Generator[Result]]:
    """Return a context manager whose value iterates over `function(task)`, in task order.

    With `n_threads=0`, tasks run on the calling thread. Otherwise that thread only waits, so it
    handles Ctrl-C immediately. However the context exits, `cancel` is called to make running tasks
    return early, and then their threads are joined.
    """

    def generate_results() -> Generator[Result]:
        if n_threads == 0:
            yield from map(function, tasks)
            return
        pool = ThreadPoolExecutor(n_threads, thread_name_prefix="bagwood")
        try:
            futures = (pool.submit(function, task) for task in tasks)
            pending = collections.deque(
                itertools.islice(futures, _MAX_PENDING_TASKS_PER_THREAD * n_threads)
            )
            while pending:
                result = _wait_for_result(pending.popleft())
                pending.extend(itertools.islice(futures, 1))
                yield result
        finally:
            cancel()
            pool.shutdown(cancel_futures=True)

    return contextlib.closing(generate_results())


def map_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], n_threads: int
) -> list[Result]:
    """Return `function(task)` for each of `tasks`, which must be short.

    Threads are used only if `n_threads` and the number of tasks both exceed 1.
    """
    n_threads = min(n_threads, len(tasks))
    with map_ordered(function, tasks, n_threads if n_threads > 1 else 0) as results:
        return list(results)


def cache_per_thread[Result](factory: Callable[[], Result]) -> Callable[[], Result]:
    """Return a function that calls `factory` once per thread, and caches the result."""
    get_cached = functools.cache(lambda thread_id: factory())
    return lambda: get_cached(threading.get_ident())
