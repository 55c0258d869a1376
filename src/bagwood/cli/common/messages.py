"""User-facing errors and message formatting."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

lazy import numpy as np


class UserError(Exception):
    """An error in the command line or an input file. The message gives the cause and the remedy."""


class NoRowsError(UserError):
    pass


def format_count(number: int, noun: str) -> str:
    """Format `number` with `noun`, as in '1 row' or '2,500 rows'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quote_text(text: str) -> str:
    """Quote `text`, truncated to 80 characters."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def quote_list(texts: Sequence[str], limit: int = 10) -> str:
    """Quote the first `limit` items of `texts`, and append the count of the rest."""
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(map(quote_text, texts[:limit])) + suffix


def format_label(label: Any) -> str:
    """Format a class `label` as it appears in the input, without NumPy's notation."""
    if isinstance(label, np.timedelta64):
        return str(label.astype("m8[us]").item())
    return str(np.datetime_as_string(label, "auto") if isinstance(label, np.datetime64) else label)


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would interpret."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def format_significant_digits(number: float) -> str:
    """Format `number` with four significant digits, or more if that avoids an exponent."""
    return f"{number:,.0f}" if 1e3 <= abs(number) < 1e12 else f"{number:.4g}"


@contextlib.contextmanager
def translate_library_errors() -> Iterator[None]:
    """Convert the library's errors for invalid data, parameters and files to UserError."""
    try:
        yield
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(" ".join(str(error).splitlines())) from error
