"""The progress bar of a verbose fit."""

import contextlib
from collections.abc import Callable, Iterator

lazy from rich import progress

from bagwood.console import get_stderr_console


@contextlib.contextmanager
def show_progress_bar(
    label: str, total: int, is_enabled: bool
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a progress bar on standard error by `step_count`."""
    if not is_enabled:
        yield lambda step_count: None
        return
    with progress.Progress(
        *progress.Progress.get_default_columns()[:2],
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=get_stderr_console(),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda step_count: bar.advance(task, step_count)
