"""Tell the user when a kernel is being compiled, and count the time. Imports no Numba."""

import contextlib
import multiprocessing
import sys
import time
from collections.abc import Iterator

lazy from IPython.display import display
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.text import Text

from bagwood.console import get_stderr_console

STATUS_TEXT = "bagwood is compiling a kernel. `bagwood compile` does this ahead of time."
# Save the cursor, disable line wrapping, write the text, and undo both.
_OVERLAY = "\x1b7\x1b[?7l{}\x1b[?7h\x1b8"
_ERASE_FROM_CURSOR = "\x1b[K"

_durations: list[float] = []


class JitDisabledError(RuntimeError):
    """NUMBA_DISABLE_JIT is set."""


def get_compile_seconds() -> float:
    """Return the wall time that this process has spent compiling kernels."""
    return sum(_durations)


@contextlib.contextmanager
def report_compilation() -> Iterator[None]:
    """Show the status line during the block, and time it. The caller holds the compiler's lock."""
    start_time = time.perf_counter()
    try:
        with _show_status():
            yield
    finally:
        _durations.append(time.perf_counter() - start_time)


def _show_status() -> contextlib.AbstractContextManager[None]:
    console = get_stderr_console()
    if console.is_jupyter:
        return _show_in_notebook()
    # Worker processes share the terminal, and would overwrite each other's lines.
    if not _is_terminal(console) or multiprocessing.parent_process() is not None:
        return contextlib.nullcontext()
    is_progress_bar_active = sys.stderr is not console.file  # rich redirects it meanwhile.
    return _show_under_progress_bar(console) if is_progress_bar_active else _show_at_cursor(console)


def _is_terminal(console: Console) -> bool:
    """Unlike rich, ignore FORCE_COLOR. sys.stderr may be closed, or an adapter without isatty."""
    with contextlib.suppress(AttributeError, ValueError):
        return console.file.isatty() and not (console.is_dumb_terminal or console.legacy_windows)
    return False


@contextlib.contextmanager
def _show_in_notebook() -> Iterator[None]:
    """rich needs ipywidgets for a transient display. An empty MIME bundle renders as nothing."""
    handle = display({"text/plain": STATUS_TEXT}, raw=True, display_id=True)
    try:
        yield
    finally:
        handle.update({}, raw=True)


@contextlib.contextmanager
def _show_under_progress_bar(console: Console) -> Iterator[None]:
    with Live(Text(STATUS_TEXT, style="dim"), console=console, transient=True) as live:
        live.refresh()
        yield


@contextlib.contextmanager
def _show_at_cursor(console: Console) -> Iterator[None]:
    """Leave the cursor where it is. rich would erase the start of the user's unfinished line."""
    with contextlib.suppress(OSError):
        print(_OVERLAY.format(STATUS_TEXT), end="", file=console.file, flush=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            print(_ERASE_FROM_CURSOR, end="", file=console.file, flush=True)
