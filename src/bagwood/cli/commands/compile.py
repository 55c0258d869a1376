"""`bagwood compile`: compile kernels ahead of time."""

import time
from concurrent.futures.process import BrokenProcessPool

from bagwood.cli.common.messages import UserError, format_count
from bagwood.cli.common.reporter import Reporter, should_show_progress
from bagwood.estimators.base.progress import show_progress_bar
from bagwood.precompile import plan_compilation, run_compilation


def run_compile(portable: bool, common_only: bool, n_jobs: int | None, reporter: Reporter) -> None:
    start_time = time.perf_counter()
    plan = plan_compilation(portable=portable, common_only=common_only)
    reporter.print_status("Target", plan.target.name, target=plan.target.name)
    missing_count = len(plan.missing)
    try:
        is_bar_shown = should_show_progress() and missing_count > 0
        with show_progress_bar("Kernels", missing_count, is_bar_shown) as advance:
            written_roots = run_compilation(plan, n_jobs, advance)
    except BrokenProcessPool as error:
        raise UserError(
            "A compiler process was killed, probably for lack of memory. Pass a lower --jobs."
        ) from error
    except OSError as error:
        raise UserError(
            f"Can't write the compiled kernels: {error}. Set NUMBA_CACHE_DIR to a writable "
            "directory with free space."
        ) from error
    seconds = time.perf_counter() - start_time
    present_count = plan.total_count - missing_count
    reporter.print_status(
        "Compiled",
        f"{format_count(missing_count, 'kernel')} in {seconds:.0f} s; "
        f"{present_count} already present",
        compiled=missing_count,
        present=present_count,
        seconds=seconds,
        directories=sorted(map(str, written_roots)),
    )
    for root in sorted(written_roots):
        reporter.print_status("Cache", str(root))
