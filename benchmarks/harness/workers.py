"""A local Dask cluster of one-thread worker processes."""

import contextlib
import logging
from collections.abc import Iterator

from distributed import Client

from bagwood.dask.cluster import start_local_cluster


@contextlib.contextmanager
def start_workers(count: int, memory_limit: int | str = "auto") -> Iterator[Client]:
    """Start a cluster with `count` workers, and yield its client."""
    options = {"memory_limit": memory_limit, "silence_logs": logging.ERROR}
    with (
        start_local_cluster(n_workers=count, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client
