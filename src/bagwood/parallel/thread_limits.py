"""Run scikit-learn code on bagwood's threads, with BLAS and OpenMP limited to one thread."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sklearn
from threadpoolctl import ThreadpoolController

from bagwood.parallel.threads import map_ordered


@functools.cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()  # Finding the libraries takes milliseconds.


class _BlasThreadLimiter:
    """A reference-counted BLAS limit. It is process-wide, so only the last exit restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_users = 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if self._n_users == 0:
                self._limit = _get_threadpool_controller().select(user_api="blas").limit(limits=1)
            self._n_users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._n_users -= 1
            if self._n_users == 0:
                self._limit.restore_original_limits()


single_blas_thread = _BlasThreadLimiter()


@contextlib.contextmanager
def map_with_thread_limits[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], n_threads: int
) -> Iterator[Iterator[Result]]:
    """Like `map_ordered`, but threads inherit scikit-learn's config and start no nested threads."""
    n_threads = min(n_threads, len(tasks))
    config = sklearn.get_config()
    if n_threads <= 1:
        yield map(function, tasks)
        return

    def run_with_limits(task: Task) -> Result:
        with (
            sklearn.config_context(**config),
            _get_threadpool_controller().select(user_api="openmp").limit(limits=1),
        ):
            return function(task)

    with single_blas_thread, map_ordered(run_with_limits, tasks, n_threads) as results:
        yield results
