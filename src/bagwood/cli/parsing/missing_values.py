"""Detect and mask missing-value markers."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bagwood.cli.common.messages import quote_list, quote_text
from bagwood.cli.parsing.row_batch import DecimalMark, TextColumn

_SPREADSHEET_ERRORS = "#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC!"
MISSING_MARKERS = frozenset(f"NA N/A n/a NaN nan NULL null ? {_SPREADSHEET_ERRORS}".split())


class MaskedTextColumn(NamedTuple):
    """A text column with missing cells masked. `values` has the non-missing distinct values."""

    text: TextColumn
    values: list[str]
    is_known: list[bool]  # For each of `text.values`, whether it is in `values`.

    def expand_to_rows(self, parsed: np.ndarray) -> np.ma.MaskedArray:
        return self.text.expand_to_rows(parsed, self.is_known)

    def to_categorical(self) -> np.ma.MaskedArray:
        # Equal cells share one object, so the estimator hashes each only once.
        return self.expand_to_rows(np.array(self.values, dtype=object))

    def has_percentages(self) -> bool:
        return any("%" in value for value in self.values)

    def find_first_row(self, values: Collection[str]) -> tuple[int, str]:
        """Return the index and value of the first row that contains one of `values`."""
        search_values = set(values)
        is_match = self.expand_to_rows(np.array([value in search_values for value in self.values]))
        row = int(is_match.filled(False).argmax())
        return row, self.to_categorical()[row]


class MissingValueMasker:
    """Masks default and user-specified markers, and records the columns that contain them."""

    def __init__(self, user_markers: Sequence[str]) -> None:
        self._user_markers = user_markers
        self._columns_by_marker: dict[str, dict[str, None]] = {}
        self._reported: set[tuple[str, str]] = set()

    def record_marker(self, marker: str, name: str) -> None:
        if marker:
            self._columns_by_marker.setdefault(marker, {})[name] = None

    def mask_text(
        self,
        name: str,
        text: TextColumn,
        use_default_markers: bool = True,
        categories: Collection[str] = (),
    ) -> MaskedTextColumn:
        """Normalize `text` and mask its missing cells. Values in `categories` aren't normalized."""
        markers = {*self._user_markers, *(MISSING_MARKERS if use_default_markers else ())}
        if use_default_markers or not text.is_literal:
            markers.add("")
        values = text.get_normalized_values()
        if categories:
            values = [
                raw if raw in categories else normalized
                for raw, normalized in zip(text.values, values, strict=True)
            ]
            markers = {
                candidate
                for candidate in markers
                if candidate in self._user_markers or candidate not in categories
            }
        for marker in markers.intersection(values):
            self.record_marker(marker, name)
        is_known = [value not in markers for value in values]
        return MaskedTextColumn(text, list(itertools.compress(values, is_known)), is_known)

    def mask_values(
        self, name: str, values: np.ma.MaskedArray, decimal_mark: DecimalMark | None
    ) -> np.ma.MaskedArray:
        """Mask NaN and the user's markers, compared by value so that -200 matches -200.0."""
        data = values.data
        mask = np.ma.getmaskarray(values)
        if data.dtype.kind == "f":
            mask = mask | np.isnan(data)
        for marker in self._user_markers:
            if np.any(rows := _match_marker(data, marker, decimal_mark) & ~mask):
                mask = mask | rows
                self.record_marker(marker, name)
        return np.ma.array(data, mask=mask)

    def iterate_new_notes(self, names: Sequence[str]) -> Iterator[str]:
        """Yield notes on the markers found in the columns `names` since the last call."""
        for marker, column_names in sorted(self._columns_by_marker.items()):
            if unreported := [
                column_name
                for column_name in names
                if column_name in column_names and (marker, column_name) not in self._reported
            ]:
                self._reported.update((marker, name) for name in unreported)
                yield f"Read {quote_text(marker)} as missing in {quote_list(unreported, limit=5)}."

    def get_unused_markers(self) -> list[str]:
        return [marker for marker in self._user_markers if marker not in self._columns_by_marker]


def _match_marker(
    data: np.ndarray, marker: str, decimal_mark: DecimalMark | None
) -> np.ndarray | bool:
    with contextlib.suppress(ValueError):
        if data.dtype.kind in "iuf":
            return data == float(marker.replace(",", ".") if decimal_mark == "comma" else marker)
        if data.dtype.kind == "M" and re.fullmatch(r"\d{4}-\d\d-\d\d[ T\d:.]*", marker):
            return data == np.datetime64(marker)
    return False
