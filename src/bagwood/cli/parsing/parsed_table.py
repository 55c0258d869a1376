"""The parsed table, and column lookup by a user-supplied name."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from bagwood.cli.common.messages import UserError, format_count, quote_list, quote_text
lazy from bagwood.cli.common.reporter import Reporter


@dataclass(frozen=True)
class ParsedTable:
    """Typed columns with missing values masked, and a note on each parsing decision.

    Attributes
    ----------
    parse_settings
        `ParseSettings` as JSON values, for parsing later files in the same way.
    verbatim
        The columns that were requested unparsed.
    """

    source: str
    columns: dict[str, np.ma.MaskedArray]
    notes: list[str] = field(default_factory=list)
    parse_settings: dict[str, Any] = field(default_factory=dict)
    verbatim: dict[str, np.ma.MaskedArray] = field(default_factory=dict)

    @property
    def n_rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def report_summary(self, reporter: Reporter) -> None:
        shape_text = (
            f"{format_count(self.n_rows, 'row')} and {format_count(len(self.columns), 'column')}"
        )
        reporter.print_status("Read", f"{shape_text} from {self.source}", rows=self.n_rows)
        reporter.report_notes(self.notes)


def get_column_type(values: np.ndarray) -> Literal["numbers", "dates", "times", "categories"]:
    """Return the user-facing name of the type of `values`."""
    if values.dtype.kind in "iuf":
        return "numbers"
    if values.dtype.kind == "m":
        return "times"
    return "dates" if values.dtype.kind == "M" else "categories"


def find_column(names: Iterable[str], requested_name: str) -> str:
    """Return the item of `names` that matches `requested_name` exactly, or else ignoring case."""
    normalized = {name: normalize_name(name) for name in names}
    if requested_name in normalized:
        return requested_name
    matches = [name for name in normalized if normalized[name] == normalize_name(requested_name)]
    if len(matches) == 1:
        return matches[0]
    close_matches = difflib.get_close_matches(
        normalize_name(requested_name), list(normalized.values()), n=1
    )
    if suggestions := [name for name in normalized if normalized[name] in close_matches]:
        hint = f"Did you mean {' or '.join(map(quote_text, suggestions))}?"
    else:
        hint = (
            f"The columns are {quote_list(list(normalized), limit=30)}. "
            "If these aren't the names in a CSV file, pass --skip LINES or --no-header."
        )
    raise UserError(f"There is no column {quote_text(requested_name)}. {hint}")


def match_columns(names: Iterable[str], requested_names: Iterable[str]) -> dict[str, str]:
    """Map each of `requested_names` that has a match to its column, as `find_column` does."""
    names = set(names)
    requested_names = list(requested_names)
    # A column that matches one name exactly can't also match another.
    unmatched = defaultdict(list)
    for name in names.difference(requested_names):
        unmatched[normalize_name(name)].append(name)
    matches = {}
    for name in requested_names:
        if name in names:
            matches[name] = name
        elif len(unmatched[normalize_name(name)]) == 1:
            matches[name] = unmatched[normalize_name(name)].pop()
    return matches


def normalize_name(name: str) -> str:
    """Normalize the Unicode form, letter case and whitespace of `name`."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())
