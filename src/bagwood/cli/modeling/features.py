"""Select the feature columns of a parsed table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bagwood.cli.common.messages import UserError, format_count, quote_list
from bagwood.cli.common.reporter import Reporter
from bagwood.cli.parsing.parsed_table import ParsedTable, get_column_type

_MIN_ROWS_FOR_ID_CHECK = 50  # With fewer rows, any column may be unique by chance.


@dataclass(frozen=True)
class FeatureColumns:
    columns: dict[str, np.ma.MaskedArray]
    ids: list[str]  # The names of columns that look like identifiers.
    notes: list[str]

    def take_rows(self, rows: np.ndarray) -> dict[str, np.ma.MaskedArray]:
        return {name: column[rows] for name, column in self.columns.items()}

    def report_summary(self, reporter: Reporter) -> None:
        column_types = {name: get_column_type(column) for name, column in self.columns.items()}
        type_counts = Counter(column_types.values()).most_common()
        type_summary = ", ".join(
            f"{column_count:,} of {column_type}" for column_type, column_count in type_counts
        )
        text = format_count(len(column_types), "column") + (
            f": {type_summary}" if len(type_counts) > 1 else f" of {type_counts[0][0]}"
        )
        n_missing = sum(int(np.ma.count_masked(column)) for column in self.columns.values())
        text += f"; {format_count(n_missing, 'missing value')}"
        reporter.print_status("Features", text, features=column_types, id_like=self.ids)


def select_features(
    table: ParsedTable, excluded_names: Sequence[str], rows: np.ndarray | None = None
) -> FeatureColumns:
    """Select all columns except `excluded_names` and those with no value in the mask `rows`."""
    row_selection = slice(None) if rows is None or rows.all() else rows
    candidates = {
        name: values[row_selection]
        for name, values in table.columns.items()
        if name not in excluded_names
    }
    columns = {name: column for name, column in candidates.items() if column.count()}
    if not columns:
        besides = (
            f" besides {quote_list(list(dict.fromkeys(excluded_names)))}" if excluded_names else ""
        )
        raise UserError(f"No non-empty column{besides} remains to use as a feature.")
    notes = []
    if empty_names := [name for name in candidates if name not in columns]:
        notes.append(
            f"Left out {format_count(len(empty_names), 'empty column')}: {quote_list(empty_names)}."
        )
    if ids := [name for name, column in columns.items() if looks_like_id(column)]:
        notes.append(
            f"Possible id columns: no value repeats in {quote_list(ids)}. Exclude ids with --drop."
        )
    return FeatureColumns(columns, ids, notes)


def looks_like_id(column: np.ma.MaskedArray) -> bool:
    """Return whether `column` is unique text, or unique integers within a narrow range."""
    if column.dtype.kind not in "Oiu" or column.count() < _MIN_ROWS_FOR_ID_CHECK:
        return False
    values = column.compressed()
    if values.dtype != object and int(values.max()) - int(values.min()) > 10 * len(values):
        return False
    # Test a prefix first, because it rules out nearly every column.
    return all(len(set(subset.tolist())) == len(subset) for subset in (values[:1000], values))
