"""Run a function on the older Python, for peers that have no build for bagwood's Python."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from harness import environment, processes


def call[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in a new process. Its module must not import bagwood."""
    server = _start_server()
    pickle.dump((function, *arguments), server.stdin)
    server.stdin.flush()
    try:
        return pickle.load(server.stdout)
    except EOFError:
        sys.exit(f"{function.__qualname__} failed in {environment.OLDER.directory}. See above.")


@functools.cache
def _start_server() -> subprocess.Popen:
    """Start one server for all calls, because the peers take seconds to import."""
    server = subprocess.Popen(
        [environment.OLDER.python, "-m", __name__],
        cwd=environment.BENCHMARKS,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(server.communicate)
    return server


def _serve_requests() -> None:
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # Keep library output out of the reply stream.
        while sys.stdin.buffer.peek():
            pickle.dump(processes.call(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


if __name__ == "__main__":
    _serve_requests()
