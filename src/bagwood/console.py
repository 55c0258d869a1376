"""The console for progress bars and status lines."""

import functools

lazy from rich.console import Console


@functools.cache
def get_stderr_console() -> Console:
    """Return the one console on standard error. Live displays nest only if they share it."""
    return Console(stderr=True)
