"""Read JSON Lines: one object per line. An absent key is a missing value."""

import functools
import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
lazy import duckdb

from bagwood.cli.common.duckdb_session import DuckDBSession, escape_path, to_sql_literal
from bagwood.cli.common.messages import UserError, quote_text
from bagwood.cli.io.parquet_reader import make_unsupported_type_error
from bagwood.cli.parsing.dates import are_times, looks_like_date
from bagwood.cli.parsing.missing_values import MISSING_MARKERS
from bagwood.cli.parsing.numbers import are_unformatted_numbers, has_decimal_mark
from bagwood.cli.parsing.row_batch import DecimalMark, RawColumn, ReadRequest, RowBatch, TextColumn

BATCH_CHARACTERS = 8_000_000
_NESTED: dict[type, str] = {list: "list", dict: "struct"}
_INTEGERS = {"BIGINT", "UBIGINT"}


class JsonReader:
    separator: str | None = None
    decimal: DecimalMark | None = None
    has_header = True

    def __init__(self, stream: IO[str], session: DuckDBSession) -> None:
        """Scan all of `stream`, because a key or type may first occur on the last line."""
        self._session = session
        self._chunks: list[tuple[str, int]] = []  # (UTF-8 temporary file, first line number).
        self._types: dict[str, set[str]] = {}
        first_line = 1
        while text := stream.read(BATCH_CHARACTERS) + stream.readline():
            chunk = f"part{len(self._chunks)}.jsonl"
            (session.directory / chunk).write_text(text.removeprefix("\ufeff"), "utf-8", newline="")
            self._chunks.append((chunk, first_line))
            self._collect_types(chunk, first_line)
            first_line += text.count("\n")
        if not self._types:
            raise UserError("The file is empty.")
        self.names = list(self._types)
        self.notes = list[str]()

    def iterate_batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        as_text = () if request.streaming else request.as_text
        requested_columns = [
            (name, "VARCHAR" if name in as_text else None) for name in request.names
        ]
        requested_columns += [(name, None) for name in request.verbatim]
        casts = [cast or self._get_sql_type(name) for name, cast in requested_columns]
        pointers = [
            "/" + name.replace("~", "~0").replace("/", "~1") for name, _ in requested_columns
        ]
        selected = ", ".join(f"cells[{i}]::{cast} AS c{i}" for i, cast in enumerate(casts, start=1))
        for chunks in [[chunk] for chunk in self._chunks] if request.streaming else [self._chunks]:
            cells = (
                f"json_extract_string(json, [{', '.join(map(to_sql_literal, pointers))}]) AS cells"
            )
            fetched = self._session.database.execute(
                f"SELECT {selected} FROM (SELECT {cells} FROM {self._build_source_sql(chunks)})"
            ).fetchnumpy()
            arrays = (np.ma.asarray(values) for values in fetched.values())
            columns = {n: self._to_raw_column(n, next(arrays), n in as_text) for n in request.names}
            batch = RowBatch(columns, functools.partial(self._locate_row, chunks))
            if any("DOUBLE" in self._types[name] for name in columns):
                batch.decimal = "point"
            batch.verbatim = dict(zip(request.verbatim, arrays, strict=True))
            yield batch

    def _collect_types(self, chunk: str, first_line: int) -> None:
        query = f"SELECT json_structure(json) FROM {self._build_source_sql([(chunk, first_line)])}"
        try:
            structures = self._session.database.execute(query).fetchall()
        except duckdb.InvalidInputException:
            self._check_lines(chunk, first_line)
            raise
        for (structure,) in dict.fromkeys(structures):
            if not isinstance(types := json.loads(structure), dict):
                self._check_lines(chunk, first_line)
            for name, type_ in types.items():
                type_name = type_ if isinstance(type_, str) else _NESTED[type(type_)]
                self._types.setdefault(name, set()).update({type_name} - {"NULL"})

    def _check_lines(self, chunk: str, first_line: int) -> None:
        for line_number, text in self._iterate_lines([(chunk, first_line)]):
            try:
                value: Any = json.loads(text)
            except ValueError, RecursionError:
                value = None
            if not isinstance(value, dict):
                raise UserError(
                    f"Line {line_number:,} is not a JSON object: {quote_text(text.strip())}. "
                    "JSON Lines has one whole object on each line."
                )

    def _get_sql_type(self, name: str) -> str:
        types = self._types[name]
        if nested := types.intersection(_NESTED.values()):
            raise make_unsupported_type_error(name, min(nested))
        if len(types) == 1:
            return min(types)
        if types and types <= {"DOUBLE", *_INTEGERS}:
            return "DOUBLE" if "DOUBLE" in types else "BIGINT"
        return "VARCHAR"

    def _to_raw_column(self, name: str, values: np.ma.MaskedArray, as_text: bool) -> RawColumn:
        if values.dtype != object:
            return values
        text = TextColumn.from_cells(values.tolist())
        is_mixed = len(self._types[name]) > 1
        return text._replace(is_literal=as_text or not (is_mixed or _are_quantities(text.values)))

    def _build_source_sql(self, chunks: list[tuple[str, int]]) -> str:
        paths = ", ".join(
            to_sql_literal(escape_path(self._session.directory / chunk)) for chunk, _ in chunks
        )
        return f"read_ndjson_objects([{paths}], hive_partitioning = false)"

    def _iterate_lines(self, chunks: list[tuple[str, int]]) -> Iterator[tuple[int, str]]:
        for chunk, start in chunks:
            text = (self._session.directory / chunk).read_text("utf-8")
            yield from ((n, line) for n, line in enumerate(text.split("\n"), start) if line.strip())

    def _locate_row(self, chunks: list[tuple[str, int]], row: int) -> str:
        return f"Line {list(self._iterate_lines(chunks))[row][0]:,}"


def _are_quantities(strings: list[str]) -> bool:
    """Return whether `strings` are dates, times or decimals, which JSON stores as strings.

    Other strings, such as codes made of digits, stay text.
    """
    non_missing = [string for string in strings if string and string not in MISSING_MARKERS]
    return bool(non_missing) and (
        are_times(non_missing)
        or all(map(looks_like_date, non_missing))
        or (
            are_unformatted_numbers(non_missing, "point")
            and any(map(has_decimal_mark, non_missing))
        )
    )
