"""Call a function in a new process, which starts with the libraries already imported."""

import multiprocessing
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from harness import environment
from harness.libraries import MODULES, ON_OLDER_PYTHON


def call[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, or raise `BrokenProcessPool` if the process dies."""
    # A fork server imports once and fits nothing, so each child starts clean, and at once.
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    older = platform.python_version().startswith(f"{environment.OLDER.version}.")
    preloaded_modules = [
        module for name, module in MODULES.items() if (name in ON_OLDER_PYTHON) == older
    ]
    context.set_forkserver_preload(["sklearn.metrics", "pandas", *preloaded_modules])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments).result()
