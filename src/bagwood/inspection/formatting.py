"""Text formatting and plot setup shared by the inspection results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
lazy from matplotlib import pyplot  # Slow to import, and selects a backend.
lazy from matplotlib.axes import Axes

from bagwood.data import Schema

# A colorblind-safe palette.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GRAY = "#bbbbbb"
MAX_FEATURES_SHOWN = 20


def get_feature_names(schema: Schema) -> list[str]:
    """Return the column names of `schema`, or scikit-learn's defaults: x0, x1, ..."""
    return list(schema.column_names or (f"x{index}" for index in range(schema.n_features)))


def truncate_label(name: Any, max_length: int = 40) -> str:
    """Return `name` as one line of at most `max_length` characters."""
    text = str(name) if str(name).isprintable() else repr(name)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def make_number_formatter(reference_value: float) -> Callable[[float], str]:
    """Return a formatter with the decimals that give `reference_value` three significant digits."""
    reference_value = abs(reference_value) or 1
    if not 1e-5 < reference_value < 1e12:
        return "{:.2e}".format
    return f"{{:z,.{max(0, 2 - math.floor(math.log10(reference_value)))}f}}".format


def format_text_table(rows: Sequence[Sequence[str]], n_text: int = 1) -> str:
    """Format `rows` as a table: the leading text columns left-aligned, the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < n_text else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def format_truncation_note(n_shown: int, n_total: int, item_name: str) -> list[str]:
    """Return the footer line of a truncated table, or no line if all items are shown."""
    return [f"({n_total - n_shown:,} more {item_name})"] if n_shown < n_total else []


def prepare_axes(ax: Axes | None, height: float = 4) -> Axes:
    """Return `ax`, or the axes of a new figure, without the top and right spines."""
    if ax is None:
        ax = pyplot.subplots(figsize=(7, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def prepare_bar_axes(ax: Axes | None, names: Sequence[str], pitch: float = 0.3) -> Axes:
    """Return axes for horizontal bars labeled with `names`, the first at the top."""
    ax = prepare_axes(ax, 1.3 + pitch * len(names))
    ax.set_yticks(np.arange(len(names)), names, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
    return ax
