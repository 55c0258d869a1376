"""Installation hints for optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def require_extra(extra_name: str) -> Iterator[None]:
    """Wrap imports, so that ModuleNotFoundError says to install the extra `extra_name`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs the {error.name} package. "
            f'Install it with: pip install "bagwood[{extra_name}]"',
            name=error.name,
        ) from error
