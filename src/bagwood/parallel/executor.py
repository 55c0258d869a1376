"""The protocol for fitting an ensemble's members on other machines.

`current_executor` is None unless the caller has set an executor.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol


class RemoteExecutor(Protocol):
    """Runs slices of an ensemble's members on other machines."""

    def map_members[Result](
        self, function: Callable[..., Result], shared_arguments: tuple[Any, ...], n_members: int
    ) -> Iterator[Result]:
        """Yield `function(*shared_arguments, members, n_threads)` for each slice of members.

        The slices cover `range(n_members)`, and the results are in that order.
        """


current_executor: ContextVar[RemoteExecutor | None] = ContextVar("executor", default=None)
