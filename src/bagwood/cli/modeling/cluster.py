"""Connect to a Dask cluster, or start a local one."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

from bagwood.cli.common.messages import UserError, format_count, translate_library_errors
from bagwood.cli.common.options import ClusterOptions
from bagwood.cli.common.reporter import Reporter, show_spinner
from bagwood.parallel.threads import count_threads


@contextlib.contextmanager
def open_cluster(options: ClusterOptions, reporter: Reporter) -> Iterator[Any]:
    """Yield a client of `options.scheduler`, or of a local cluster that is closed on exit."""
    if options.scheduler and (options.workers or options.memory_limit):
        raise UserError(
            "--workers and --memory-limit are for a local cluster, not for --scheduler."
        )
    with translate_library_errors():
        from bagwood.dask import cluster  # Its ImportError names the extra to install.
    import distributed

    logging.getLogger("distributed").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        with show_spinner("Starting"), translate_library_errors():
            address = options.scheduler
            if not address:
                n_workers = options.workers or math.isqrt(count_threads(None))
                local_cluster = cluster.start_local_cluster(
                    n_workers=n_workers,
                    threads_per_worker=max(count_threads(None) // n_workers, 1),
                    memory_limit=options.memory_limit or "auto",
                    silence_logs=logging.CRITICAL,
                )
                address = stack.enter_context(local_cluster).scheduler_address
            client = stack.enter_context(cluster.connect_client(address))
        n_workers = len(client.nthreads())
        reporter.print_status(
            "Cluster", f"{format_count(n_workers, 'worker')} at {address}", workers=n_workers
        )
        try:
            yield client
        except distributed.KilledWorker as error:
            raise UserError(
                "Workers were killed repeatedly, probably for lack of memory. Increase "
                "--memory-limit, or split the table into smaller files."
            ) from error
