"""The fast path for well-formed CSV: DuckDB splits rows and parses unformatted numbers.

On irregular input, `scan_csv` returns None, and the caller parses or rejects it row by row.
"""

import csv
import io
import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np
lazy import duckdb

from bagwood.cli.common.duckdb_session import DuckDBSession, escape_path, to_sql_literal
from bagwood.cli.io.csv_dialect import SAMPLE_LINES, SEPARATORS, CsvDialect, has_padded_quotes
from bagwood.cli.parsing.missing_values import MISSING_MARKERS
from bagwood.cli.parsing.numbers import (
    are_integers,
    are_unformatted_numbers,
    find_unparsable_values,
)
from bagwood.cli.parsing.row_batch import DecimalMark, RawColumn, TextColumn

_SAMPLE_CHARACTERS = 100_000
_MAX_RETRIES = 4  # Each retry adds one unparsable value to the sample.
_NULLS = MISSING_MARKERS | {""}
_DECIMAL_MARKS: tuple[DecimalMark, DecimalMark] = ("point", "comma")
_CONVERSION_ERROR = re.compile(r'converting column "c(\d+)"\. Could not convert string "(.*)" to')
_DIGIT_UNDERSCORE = re.compile(r"_(?<=\d_)\d")


class CsvScanResult(NamedTuple):
    columns: dict[str, RawColumn]
    decimal: DecimalMark | None
    null_marker: str


class _NumericColumnGuess(NamedTuple):
    numeric_columns: set[str]  # The columns whose sampled values are unformatted numbers.
    decimal: DecimalMark | None
    null_marker: str  # The single missing-value marker of those columns.


def scan_csv(
    text: str,
    dialect: CsvDialect,
    requested_names: Sequence[str],
    as_text: Container[str],
    decimal: DecimalMark | None,
    session: DuckDBSession,
) -> CsvScanResult | None:
    """Return the columns `requested_names` of `text`, or None if any row is irregular."""
    separator = dialect.separator
    if separator not in SEPARATORS or has_padded_quotes(text, separator):
        return None
    sample = {name: cells for name, cells in _sample_columns(text, dialect) if name not in as_text}
    sample = {name: sample[name] for name in requested_names if name in sample}
    # DuckDB parses 3_4 and +-1 as numbers. Testing for one character first is much faster.
    if ("_" in text and _DIGIT_UNDERSCORE.search(text)) or ("+" in text and "+-" in text):
        sample = {}
    path = session.directory / "rows.csv"
    path.write_text(text, encoding="utf-8", newline="")
    for attempts_left in reversed(range(_MAX_RETRIES + 1)):
        guess = _guess_numeric_columns(sample if attempts_left else {}, text, separator, decimal)
        try:
            arrays = _query_columns(session, escape_path(path), dialect, requested_names, guess)
        except duckdb.ConversionException as error:
            if not (error_match := _CONVERSION_ERROR.search(str(error))):
                return None
            sample.setdefault(dialect.names[int(error_match[1])], set()).add(error_match[2])
            continue
        except duckdb.InvalidInputException:
            return None
        numeric_columns = {
            name: _to_exact_numeric(arrays[name], sample[name] - _NULLS)
            for name in guess.numeric_columns
        }
        exact_columns = {
            name: values for name, values in numeric_columns.items() if values is not None
        }
        if len(exact_columns) < len(numeric_columns):
            sample = {name: sample[name] for name in exact_columns}
            continue
        columns: dict[str, RawColumn] = {
            name: exact_columns[name]
            if name in exact_columns
            else TextColumn.from_cells(np.ma.filled(values, guess.null_marker).tolist())
            for name, values in arrays.items()
        }
        n_rows = len(arrays[requested_names[0]])
        if _has_empty_row(columns.values(), n_rows) or _has_extra_field(text, dialect, n_rows):
            return None
        return CsvScanResult(columns, guess.decimal, guess.null_marker)
    return None


def _sample_columns(text: str, dialect: CsvDialect) -> Iterable[tuple[str, set[str]]]:
    """Return each column's name and its distinct cells in the first rows of `text`."""
    stop = text.find("\n", max(_SAMPLE_CHARACTERS, 8 * text.find("\n"))) + 1 or len(text)
    reader = csv.reader(io.StringIO(text[:stop]), delimiter=dialect.separator)
    rows = [cells for cells in reader if len(cells) == len(dialect.names)][: 5 * SAMPLE_LINES]
    columns = (set(map(str.strip, cells)) for cells in zip(*rows, strict=True))
    return zip(dialect.names, columns, strict=False)


def _guess_numeric_columns(
    sample: dict[str, set[str]], text: str, separator: str, decimal: DecimalMark | None
) -> _NumericColumnGuess:
    non_missing = {name: list(cells - _NULLS) for name, cells in sample.items()}
    if decimal is None and len(detected_marks := _detect_decimal_marks(non_missing.values())) == 1:
        (decimal,) = detected_marks
    if decimal is None and "." in text:
        if separator != ",":
            return _NumericColumnGuess(set(), None, "")  # Resolving 1.234 requires all rows.
        decimal = "point" if not detected_marks else None
    candidates = [
        name
        for name, values in non_missing.items()
        if are_unformatted_numbers(values, decimal or "point") and not _may_be_codes(values)
    ]
    markers = [null_marker for name in candidates for null_marker in sample[name] & _NULLS]
    null_marker = max(sorted(set(markers)), key=markers.count, default="")
    numeric_columns = {
        name for name in candidates if non_missing[name] and sample[name] & _NULLS <= {null_marker}
    }
    return (
        _NumericColumnGuess(numeric_columns, decimal, null_marker)
        if numeric_columns
        else _NumericColumnGuess(set(), None, "")
    )


def _detect_decimal_marks(columns: Iterable[list[str]]) -> set[DecimalMark]:
    """Return each decimal mark that is the only valid one for some numeric column."""
    detected_marks: set[DecimalMark] = set()
    for values in columns:
        joined = "".join(values)
        if "," in joined or ("." in joined and "point" not in detected_marks):
            valid_marks = [
                decimal_mark
                for decimal_mark in _DECIMAL_MARKS
                if not find_unparsable_values(values, decimal_mark)
            ]
            detected_marks.update(valid_marks if len(valid_marks) == 1 else ())
    return detected_marks


def _may_be_codes(values: list[str]) -> bool:
    """Return whether a leading zero in a later row would make `values` zero-padded codes."""
    lengths = set(map(len, values))
    return len(lengths) == 1 and lengths != {1} and all(map(str.isdecimal, values))


def _query_columns(
    session: DuckDBSession,
    path: str,
    dialect: CsvDialect,
    requested_names: Sequence[str],
    guess: _NumericColumnGuess,
) -> dict[str, np.ndarray]:
    # Columns are aliased as c0, c1, ..., so user-supplied names never enter the SQL.
    ids = {name: f"c{position}" for position, name in enumerate(dialect.names)}
    types = ", ".join(
        f"{id_}: '{'DOUBLE' if name in guess.numeric_columns else 'VARCHAR'}'"
        for name, id_ in ids.items()
    )
    arrays = session.database.execute(
        f"""
        SELECT {", ".join(ids[name] for name in requested_names)} FROM read_csv(
            {to_sql_literal(path)}, columns = {{{types}}},
            delim = {to_sql_literal(dialect.separator)},
            quote = '"', escape = '"', new_line = '\\n', auto_detect = false, header = false,
            nullstr = {to_sql_literal(guess.null_marker)}, hive_partitioning = false,
            decimal_separator = '{"," if guess.decimal == "comma" else "."}'
        )
        """
    ).fetchnumpy()
    return {name: arrays[ids[name]] for name in requested_names}


def _to_exact_numeric(values: np.ndarray, sample: set[str]) -> np.ma.MaskedArray | None:
    """Return `values`, as int64 if exact.

    Return None if the text is needed: to identify a NaN marker, or for an integer that float64
    would round.
    """
    data = np.ma.getdata(values)
    mask = np.ma.getmaskarray(values)
    data[mask] = 0
    max_magnitude = max(data.max(initial=0), -data.min(initial=0))
    is_integer_sample = are_integers(list(sample))
    if np.isnan(max_magnitude) or (is_integer_sample and max_magnitude >= 2**53):
        return None
    if is_integer_sample and np.array_equal(integers := data.astype(np.int64), data):
        data = integers
    return np.ma.array(data, mask=mask)


def _has_empty_row(columns: Iterable[RawColumn], n_rows: int) -> bool:
    is_empty = np.ones(n_rows, dtype=bool)
    for cells in columns:
        if isinstance(cells, TextColumn):
            is_empty &= np.array([not value.strip() for value in cells.values], bool)[cells.codes]
        else:
            is_empty &= cells.mask
        if not is_empty.any():
            return False
    return True


def _has_extra_field(text: str, dialect: CsvDialect, n_rows: int) -> bool:
    """Detect an extra empty field, which DuckDB ignores although it may have shifted the row."""
    extra_separator_count = text.count(dialect.separator) - n_rows * (len(dialect.names) - 1)
    return extra_separator_count != 0 and extra_separator_count != "".join(
        text.split('"')[1::2]
    ).count(dialect.separator)
