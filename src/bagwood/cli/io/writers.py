"""Table writers. DuckDB writes each batch to a temporary file in the output format."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bagwood.cli.common.duckdb_session import DuckDBSession, escape_path, to_sql_literal
from bagwood.cli.common.messages import UserError, quote_list

# A spreadsheet evaluates a cell that matches `_FORMULA`, unless it is a number.
_FORMULA = r"^([\t\r\n]|\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
_NUMBER = r"\s*[+-]?[\d.,]*\d[.,]?([eE][+-]?\d+)?%?|[+-]"


class TableWriter:
    """`write` and `finish` return a temporary file with the next bytes of output, or None."""

    def __init__(self, session: DuckDBSession) -> None:
        self._session = session

    def write(self, columns: Mapping[str, np.ndarray]) -> Path | None:
        raise NotImplementedError

    def finish(self) -> Path | None:
        return None

    def _register_batch(self, columns: Mapping[str, np.ndarray]) -> dict[str, str]:
        """Register `columns` as the table `batch`, and return each column's SQL expression."""
        arrays = {}
        expressions = {}
        for index, (name, values) in enumerate(columns.items()):
            arrays[f"c{index}"], cast = _to_duckdb_array(values)
            expressions[name] = f"c{index}{cast}"
        self._session.database.register("batch", arrays)
        return expressions

    def _copy_to_file(self, query: str, name: str, options: str) -> Path:
        path = self._session.directory / name
        self._session.database.execute(f"COPY ({query}) TO {to_sql_literal(str(path))} ({options})")
        return path


class CsvWriter(TableWriter):
    def __init__(self, session: DuckDBSession, separator: str = ",") -> None:
        super().__init__(session)
        self._separator = separator
        self._has_started = False

    def write(self, columns: Mapping[str, np.ndarray]) -> Path:
        selected = ", ".join(
            _escape_formula_sql(sql) if sql.endswith("::VARCHAR") else sql
            for sql in self._register_batch(columns).values()
        )
        options = f"FORMAT csv, HEADER false, DELIMITER {to_sql_literal(self._separator)}"
        path = self._copy_to_file(f"SELECT {selected} FROM batch", "rows.csv", options)
        if not self._has_started:
            self._has_started = True
            path.write_bytes(self._format_header(list(columns)) + path.read_bytes())
        return path

    def _format_header(self, names: list[str]) -> bytes:
        """Format the header here, because DuckDB renames columns that differ only in case."""
        query = f"SELECT {_escape_formula_sql('name')} FROM unnest(?) AS names(name)"
        rows = self._session.database.execute(query, [names]).fetchall()
        line = io.StringIO()
        csv.writer(line, delimiter=self._separator).writerow(itertools.chain(*rows))
        return line.getvalue().removesuffix("\r\n").encode() + b"\n"


class JsonWriter(TableWriter):
    def write(self, columns: Mapping[str, np.ndarray]) -> Path:
        pairs = []
        for name, sql in self._register_batch(columns).items():
            if columns[name].dtype.kind == "f":  # JSON has no infinity.
                sql = f"CASE WHEN isinf({sql}) THEN to_json({sql}::VARCHAR) ELSE to_json({sql}) END"
            pairs.append(f"{to_sql_literal(name)}, {sql}")
        query = f"SELECT json_object({', '.join(pairs)}) FROM batch"
        return self._copy_to_file(
            query, "rows.jsonl", "FORMAT csv, HEADER false, QUOTE '', ESCAPE ''"
        )


class ParquetWriter(TableWriter):
    """Concatenates the batches in `finish`, because Parquet doesn't support appending."""

    def __init__(self, session: DuckDBSession) -> None:
        super().__init__(session)
        self._parts: list[Path] = []

    def write(self, columns: Mapping[str, np.ndarray]) -> None:
        counts = Counter(name.lower() for name in columns)
        if conflicting_names := [name for name in columns if counts[name.lower()] > 1]:
            raise UserError(
                f"The columns {quote_list(conflicting_names)} differ only in letter case, "
                "so they can't be written as Parquet. Write .csv or .jsonl."
            )
        selected = ", ".join(
            f'{sql} AS "{name.replace('"', '""')}"'
            for name, sql in self._register_batch(columns).items()
        )
        name = f"part{len(self._parts)}.parquet"
        self._parts.append(
            self._copy_to_file(f"SELECT {selected} FROM batch", name, "FORMAT parquet")
        )

    def finish(self) -> Path | None:
        if len(self._parts) < 2:
            return next(iter(self._parts), None)
        paths = ", ".join(to_sql_literal(escape_path(chunk_path)) for chunk_path in self._parts)
        # Multiple threads would buffer rows in memory to preserve their order.
        self._session.database.execute("SET threads = 1")
        query = f"FROM read_parquet([{paths}], hive_partitioning = false, union_by_name = true)"
        return self._copy_to_file(query, "whole.parquet", "FORMAT parquet")


def _escape_formula_sql(expression: str) -> str:
    """Return SQL that prefixes `expression` with an apostrophe if it is a spreadsheet formula."""
    is_formula = (
        f"regexp_matches({expression}, '{_FORMULA}') "
        f"AND NOT regexp_full_match({expression}, '{_NUMBER}')"
    )
    return f"CASE WHEN {is_formula} THEN '''' || {expression} ELSE {expression} END"


def _to_duckdb_array(values: np.ndarray) -> tuple[np.ndarray, str]:
    """Return an array that DuckDB can scan, and a cast that keeps its type equal in all batches."""
    kind = values.dtype.kind
    if kind in "biuf":
        return values, ""
    if kind in "mM":
        unit, _ = np.datetime_data(values.dtype)
        exact = values if unit == "ns" and kind == "M" else values.astype(f"{kind}8[us]")
        cast = "::DATE" if values.dtype == "datetime64[D]" else ""
        return np.ma.filled(exact, exact.dtype.type("NaT", "us")), cast
    cells = values.tolist()
    if not set(map(type, cells)) <= {str, type(None)}:
        cells = [None if cell is None else str(cell) for cell in cells]
    return np.array(cells, dtype=object), "::VARCHAR"
