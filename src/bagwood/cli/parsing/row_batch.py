"""The interface of all table readers: batches of rows whose columns may be unparsed text."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

NO_SEPARATOR = "\x1f"  # For a single-column file, whose cells may contain any separator.

type DecimalMark = Literal["point", "comma"]
# Maps a row index in a batch to a location, as in "Line 12".
type RowLocator = Callable[[int], str]


class TextColumn(NamedTuple):
    """A dictionary-encoded column: row `i` is `values[codes[i]]`, so each value is parsed once."""

    values: list[str]
    codes: np.ndarray  # -1 where the cell is null.
    # True if a typed format declares the column as text: "007" and "NA" are not parsed.
    is_literal: bool = False

    @classmethod
    def from_cells(cls, cells: Sequence[str | None], is_literal: bool = False) -> Self:
        factorizer = TextFactorizer()
        codes = factorizer.encode_cells(cells)
        return cls(factorizer.values, codes, is_literal)

    def expand_to_rows(
        self, parsed: np.ndarray, is_parsed: Sequence[bool] | np.ndarray
    ) -> np.ma.MaskedArray:
        """Return one value per row. `parsed` has an item for each of `values` where `is_parsed`."""
        is_parsed_by_code = np.append(np.asarray(is_parsed, dtype=bool), False)  # For code -1.
        lookup_table = np.zeros(len(is_parsed_by_code), parsed.dtype)
        if lookup_table.dtype == object:
            lookup_table.fill("")
        lookup_table[is_parsed_by_code] = parsed
        return np.ma.array(lookup_table[self.codes], mask=~is_parsed_by_code[self.codes])

    def get_normalized_values(self) -> list[str]:
        return self.values if self.is_literal else normalize_text(self.values)


class TextFactorizer:
    """Assigns an integer code to each distinct cell of a column that is read in chunks."""

    def __init__(self) -> None:
        self._code_of: dict[str | None, int] = defaultdict(itertools.count().__next__, {None: -1})

    def encode_cells(self, cells: Sequence[str | None]) -> np.ndarray:
        return np.fromiter(map(self._code_of.__getitem__, cells), np.intp, len(cells))

    @property
    def values(self) -> list[str]:
        return [value for value in self._code_of if value is not None]


type RawColumn = TextColumn | np.ma.MaskedArray


@dataclass
class RowBatch:
    """A batch of rows of the requested columns."""

    columns: dict[str, RawColumn]
    locate_row: RowLocator
    verbatim: dict[str, np.ma.MaskedArray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    decimal: DecimalMark | None = None  # Set if the reader saw numbers that determine it.
    null_marker: str = ""  # The text of the cells that the reader masked.

    @property
    def n_rows(self) -> int:
        cells = next(iter(self.columns.values()))
        return len(cells.codes if isinstance(cells, TextColumn) else cells)


class ReadRequest(NamedTuple):
    """The columns to read from a file, and whether to stream them."""

    names: Sequence[str]
    as_text: Sequence[str] = ()  # The subset of `names` not to parse as numbers.
    verbatim: Sequence[str] = ()
    # For prediction: batches have a bounded size, and empty rows are kept.
    streaming: bool = False


class TableReader(Protocol):
    names: list[str]
    notes: list[str]
    separator: str | None  # Only a CSV file has one.
    decimal: DecimalMark | None  # The caller sets it once it is known, for later batches.
    has_header: bool

    def iterate_batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        """Yield the rows in order, in a single batch unless `request.streaming`."""


def normalize_text(values: Iterable[str]) -> list[str]:
    """Normalize `values` to NFC, replace no-break spaces and strip whitespace."""
    return [
        (
            value if value.isascii() else unicodedata.normalize("NFC", value).replace("\xa0", " ")
        ).strip()
        for value in values
    ]


def to_verbatim_column(text: TextColumn) -> np.ma.MaskedArray:
    """Return `text` unparsed. Empty cells are masked unless `text.is_literal`."""
    is_parsed = [text.is_literal or value != "" for value in text.values]
    return text.expand_to_rows(
        np.array(list(itertools.compress(text.values, is_parsed)), object), is_parsed
    )
