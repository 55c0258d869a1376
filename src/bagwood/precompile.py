"""Compile kernel specializations ahead of time, in worker processes.

The build hook runs `python -m bagwood.precompile OUTPUT_DIRECTORY {common,all}`. Its environment
has only Numba and joblib, so this module imports no other dependency.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from bagwood.kernels.jit import cache
from bagwood.kernels.jit.dispatcher import check_jit_enabled
from bagwood.kernels.jit.targets import CpuTarget, get_host_target, get_portable_target
from bagwood.kernels.specializations import Specialization, list_specializations
from bagwood.parallel.threads import count_threads


@dataclass(frozen=True)
class CompilePlan:
    """The specializations that have no machine code for `target` yet."""

    target: CpuTarget
    roots: list[Path]  # The first writable one receives the files.
    missing: list[Specialization]
    total_count: int


def plan_compilation(
    *, portable: bool, common_only: bool, output_directory: Path | None = None
) -> CompilePlan:
    """Plan to fill `output_directory`, or by default the cache."""
    check_jit_enabled()
    target = get_portable_target() if portable else get_host_target()
    roots = [output_directory] if output_directory else cache.list_cache_roots()
    searched_roots = roots if output_directory else [*roots, cache.SHIPPED_ROOT]
    specializations = list_specializations(common_only)
    missing = [
        entry
        for entry in specializations
        if not cache.read_entry(entry.kernel.make_filename(entry.signature, target), searched_roots)
    ]
    return CompilePlan(target, roots, missing, len(specializations))


def run_compilation(
    plan: CompilePlan,
    n_jobs: int | None = None,
    report_progress: Callable[[int], object] = lambda step_count: None,
) -> set[Path]:
    """Compile `plan.missing`, and return the roots written to. Raises OSError if a write fails."""
    written_roots = set()
    with _open_worker_pool(plan.target, count_threads(n_jobs or -1)) as pool:
        futures = [pool.submit(_compile_to_file, entry, plan.roots) for entry in plan.missing]
        for future in as_completed(futures):
            written_roots.add(future.result())
            report_progress(1)
    return written_roots


@contextlib.contextmanager
def _open_worker_pool(target: CpuTarget, worker_count: int) -> Iterator[ProcessPoolExecutor]:
    """Yield processes whose host target is `target`. An exception terminates them."""
    original_environment = os.environ.copy()
    # Workers inherit these. An initializer would run too late, after Numba is imported.
    os.environ.update(NUMBA_CPU_NAME=target.name, NUMBA_CPU_FEATURES=target.features)
    pool = ProcessPoolExecutor(
        worker_count,
        multiprocessing.get_context("spawn"),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),  # This process handles Ctrl-C.
    )
    try:
        yield pool
    except BaseException:
        pool.terminate_workers()
        raise
    finally:
        pool.shutdown()
        os.environ.clear()
        os.environ.update(original_environment)


def _compile_to_file(specialization: Specialization, roots: Sequence[Path]) -> Path:
    kernel, signature = specialization
    filename = kernel.make_filename(signature, get_host_target())
    return cache.write_entry(filename, kernel.compile_machine_code(signature), roots)


if __name__ == "__main__":
    directory, scope = sys.argv[1:]
    run_compilation(
        plan_compilation(
            portable=True, common_only=scope == "common", output_directory=Path(directory)
        )
    )
