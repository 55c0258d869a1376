"""Connect to a Dask cluster and run tasks. Dask handles scheduling, transfers and retries."""

import contextlib
import itertools
import math
import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask
import dask.dataframe
import pandas as pd
import pyarrow
from dask.delayed import Delayed
from distributed import Client, LocalCluster, as_completed, get_client, get_worker

from bagwood.estimators.base.estimator import BaseModel
from bagwood.parallel.executor import current_executor
from bagwood.parallel.threads import make_slices

_CONNECT_TIMEOUT_SECONDS = 10  # For a scheduler to respond. A first worker gets six times as long.
_WORKER_BASELINE_BYTES = 450 * 2**20  # Approximate memory use of a worker without data.
_USABLE_MEMORY_FRACTION = 0.65  # Of a worker's memory limit. Dask pauses the worker at 0.8.
_POLL_INTERVAL_SECONDS = 0.005
_STALL_TIMEOUT_SECONDS = 120
_DEFAULT_MEMORY_LIMIT_BYTES = 4 * 2**30
_SHUFFLE_RECORD_META = pd.DataFrame(
    {"bucket": pd.Series(dtype="int64"), "load": pd.Series(dtype=object)}
)


def check_bagwood_estimator(model: Any) -> None:
    if not isinstance(model, BaseModel):
        class_name = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"Expected one of bagwood's estimators. Got a {class_name}.")


def start_local_cluster(**options: Any) -> LocalCluster:
    """Start a cluster that listens only on the loopback interface."""
    loopback = "127.0.0.1:0"
    return LocalCluster(
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": loopback},
        worker_dashboard_address=None,
        **options,
    )


@contextlib.contextmanager
def connect_client(client: Client | str | None) -> Iterator[Client]:
    """Yield a client. None means the current client, or else an in-process threaded cluster."""
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            try:
                client = stack.enter_context(
                    Client(client, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
                )
            except (OSError, ValueError) as error:
                raise ConnectionError(
                    f"Can't reach a Dask scheduler at {client!r}: {error}"
                ) from error
        elif client is None:
            try:
                client = get_client()
            except ValueError:
                cluster = stack.enter_context(
                    start_local_cluster(processes=False, protocol="tcp://")
                )
                client = stack.enter_context(Client(cluster, set_as_default=False))
        assert not isinstance(client, str)
        try:
            client.wait_for_workers(1, timeout=6 * _CONNECT_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise ConnectionError(
                f"The scheduler at {client.scheduler.address} has no workers."
            ) from error
        # Large graphs are intentional: the scheduler keeps their data if a worker is lost.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Sending large graph")
        yield client


def _get_workers(client: Client) -> dict[str, Any]:
    return client.scheduler_info(n_workers=-1)["workers"]


def get_task_memory_budget(client: Client) -> int:
    """Return the bytes available to one thread of the most constrained worker."""
    limits = [
        (worker["memory_limit"] or _DEFAULT_MEMORY_LIMIT_BYTES, worker["nthreads"])
        for worker in _get_workers(client).values()
    ]
    return min(
        int(max(_USABLE_MEMORY_FRACTION * limit - _WORKER_BASELINE_BYTES, limit / 10)) // n_threads
        for limit, n_threads in limits
    )


def make_shared_value(value: Any) -> Delayed:
    """Wrap `value` in one graph node, so that it is transferred to each worker only once."""
    return dask.delayed(value, name=f"bagwood-{uuid.uuid4().hex}", traverse=False)


def make_delayed_call(function: Callable[..., Any], *arguments: Any) -> Delayed:
    """Return a delayed call of `function`. Non-delayed `arguments` should be small."""
    return dask.delayed(function, pure=False)(*arguments)


def _is_stalled(worker: dict[str, Any]) -> bool:
    """Return whether `worker` is paused and idle. A running task could still end the pause."""
    return worker["status"] == "paused" and not worker["metrics"]["task_counts"].get("executing")


def _wait_until(client: Client, is_done: Callable[[], bool]) -> None:
    """Poll until `is_done()`. Raise MemoryError if a worker stays stalled.

    All waits must use this function, because a worker paused for memory may never resume.
    """
    stalled_since: dict[str, float] = {}
    poll_count = itertools.count(1)
    while not is_done():
        time.sleep(_POLL_INTERVAL_SECONDS)
        if next(poll_count) % 200 == 0:
            now = time.monotonic()
            stalled = (
                address for address, worker in _get_workers(client).items() if _is_stalled(worker)
            )
            stalled_since = {address: stalled_since.get(address, now) for address in stalled}
            timed_out = [
                worker
                for worker, since in stalled_since.items()
                if now - since > _STALL_TIMEOUT_SECONDS
            ]
            if timed_out:
                raise MemoryError(
                    f"The worker at {timed_out[0]} is out of memory. Give the workers more, or "
                    "give them less at a time: smaller partitions, or fewer bucket_rows."
                )


def iter_completed(client: Client, tasks: Sequence[Delayed]) -> Iterator[tuple[int, Any]]:
    """Yield (index, future) for `tasks` in completion order, and then release each future."""
    pending = {future: index for index, future in enumerate(client.compute(list(tasks)))}
    try:
        completed = as_completed(list(pending), loop=client.loop)
        while pending:
            _wait_until(client, completed.has_ready)
            future = next(completed)
            yield pending.pop(future), future
            future.release()
    finally:
        client.cancel(list(pending))


def iter_results(client: Client, tasks: Sequence[Delayed]) -> Iterator[Any]:
    """Return an iterator over the results of `tasks`, in order."""
    return _fetch_results(client, client.compute(list(tasks)))


def _fetch_results(client: Client, futures: list[Any]) -> Iterator[Any]:
    try:
        while futures:
            _wait_until(client, futures[0].done)
            yield futures[0].result()
            futures.pop(0).release()
    finally:
        client.cancel(futures)


def compute_results(client: Client, tasks: Sequence[Delayed]) -> list[Any]:
    return list(iter_results(client, tasks))


def _release_arrow_memory() -> None:
    """Release the freed shuffle memory that Arrow retains, which counts toward a worker's limit."""
    pyarrow.default_memory_pool().release_unused()


def _serialize_records(
    producer: Callable[..., Iterator[tuple[int, Any]]], *arguments: Any
) -> pd.DataFrame:
    _release_arrow_memory()
    records = [
        (bucket, pickle.dumps(payload, protocol=5)) for bucket, payload in producer(*arguments)
    ]
    return pd.DataFrame(records, columns=_SHUFFLE_RECORD_META.columns).astype(
        _SHUFFLE_RECORD_META.dtypes
    )


def _consume_records(records: pd.DataFrame, function: Callable[..., Any], *arguments: Any) -> Any:
    _release_arrow_memory()
    result = function(list(map(pickle.loads, records["load"])), *arguments)
    _release_arrow_memory()
    return result


def shuffle_to_buckets(
    producers: Sequence[tuple[Any, ...]], consumers: Sequence[tuple[Any, ...]]
) -> list[Delayed]:
    """Shuffle payloads from `producers` to `consumers` through the workers' disks.

    Each tuple is a function followed by its arguments. A producer yields (bucket index, payload)
    pairs. There is one consumer for each bucket, and its first argument is the unordered list of
    that bucket's payloads.
    """
    with dask.config.set({"dataframe.convert-string": False}):
        records = dask.dataframe.from_delayed(
            [make_delayed_call(_serialize_records, *producer) for producer in producers],
            _SHUFFLE_RECORD_META,
            verify_meta=False,
        )
        divisions = list(range(len(consumers) + 1))
        sorted_records = records.set_index(
            "bucket", divisions=divisions, shuffle_method="p2p"
        ).to_delayed()
    return [
        make_delayed_call(_consume_records, bucket_records, *consumer)
        for bucket_records, consumer in zip(sorted_records, consumers, strict=True)
    ]


def _run_without_executor(function: Callable[..., Any], *arguments: Any) -> Any:
    with current_executor.set(None):
        return function(*arguments, get_worker().state.nthreads)


class DaskExecutor:
    """A `RemoteExecutor` with one slice of members per worker, as each task prepares the table."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # Retains each object, so its id is not reused.
        self._shared_futures: dict[int, tuple[Any, Any]] = {}

    def _get_shared_future(self, value: Any) -> Any:
        if id(value) not in self._shared_futures:
            self._shared_futures[id(value)] = value, self._client.compute(make_shared_value(value))
        return self._shared_futures[id(value)][1]

    def map_members[Result](
        self, function: Callable[..., Result], shared_arguments: tuple[Any, ...], n_members: int
    ) -> Iterator[Result]:
        client = self._client
        shared_futures = list(map(self._get_shared_future, shared_arguments))
        workers = list(client.nthreads()) or [None]
        member_slices = make_slices(n_members, math.ceil(n_members / len(workers)))
        futures = [
            client.submit(
                _run_without_executor,
                function,
                *shared_futures,
                member_slice,
                pure=False,
                workers=worker,
                allow_other_workers=worker is not None,
            )
            for member_slice, worker in zip(member_slices, workers, strict=False)
        ]
        return _fetch_results(client, futures)
