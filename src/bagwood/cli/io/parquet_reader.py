"""Read Parquet files, preserving their column types."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bagwood.cli.common.duckdb_session import DuckDBSession, escape_path
from bagwood.cli.common.messages import UserError, quote_text
from bagwood.cli.io.csv_dialect import make_unique_names
from bagwood.cli.parsing.row_batch import (
    DecimalMark,
    RawColumn,
    ReadRequest,
    RowBatch,
    RowLocator,
    TextColumn,
)

BATCH_CELLS = 2_000_000
_MAX_BATCH_ROWS = 122_880  # DuckDB's row group size.
# NumPy has a dtype for each of these, so they need no cast.
_NATIVE = {"boolean", "float", "double", "varchar", "timestamp", "timestamp_ns", "interval"} | {
    sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint")
}
_CASTS = {
    "decimal": "DOUBLE",
    **dict.fromkeys(["date", "timestamp_s", "timestamp_ms"], "TIMESTAMP"),
    **dict.fromkeys(["time", "time_ns"], "VARCHAR::INTERVAL"),  # Since midnight.
    "timestamp with time zone": "TIMESTAMP",
    **dict.fromkeys(["enum", "uuid", "null", '"null"'], "VARCHAR"),
}
# In a verbatim column, any other non-native type is copied as text, which is lossless.
_COPIED_AS_TIMESTAMP = {name for name, cast in _CASTS.items() if cast == "TIMESTAMP"}


class ParquetReader:
    separator: str | None = None
    decimal: DecimalMark | None = None
    has_header = True

    def __init__(self, path: Path, session: DuckDBSession) -> None:
        # Hive partitioning would turn a directory such as "year=2024" into a column.
        self._table = session.database.read_parquet(escape_path(path), hive_partitioning=False)
        # Read names from the schema: DuckDB renames columns that differ only in letter case.
        fields = session.database.execute(
            "SELECT name, num_children FROM parquet_schema(?)", [escape_path(path)]
        ).fetchall()
        self.names = _get_top_level_names(fields[1:])
        self.notes = list[str]()
        if len(set(self.names)) < len(self.names):
            self.names, self.notes = make_unique_names(self.names)
        self._types = {
            column_name: column_type.id
            for column_name, column_type in zip(self.names, self._table.types, strict=True)
        }
        self._ids = {name: f"#{position}" for position, name in enumerate(self.names, start=1)}

    def iterate_batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        # Parquet columns are typed, so they are cast to text only at the user's request.
        as_text = () if request.streaming else request.as_text
        selected = [self._build_column_sql(name, name in as_text) for name in request.names]
        selected += map(self._build_verbatim_sql, request.verbatim)
        table = self._table.project(
            ", ".join(f"{expression} AS c{index}" for index, expression in enumerate(selected))
        )
        batch_rows = min(_MAX_BATCH_ROWS, max(1, BATCH_CELLS // len(selected)))
        starts = range(0, len(self._table) or 1, batch_rows) if request.streaming else [0]
        for start in starts:
            fetched = (table.limit(batch_rows, start) if request.streaming else table).fetchnumpy()
            arrays = (np.ma.asarray(values) for values in fetched.values())
            batch = RowBatch(
                {name: _to_raw_column(next(arrays)) for name in request.names},
                _make_row_locator(start),
            )
            for name, values in zip(request.verbatim, arrays, strict=True):
                is_date = self._types[name] == "date"
                batch.verbatim[name] = np.ma.array(values, "datetime64[D]") if is_date else values
            yield batch

    def _build_column_sql(self, name: str, as_text: bool) -> str:
        column = self._ids[name]
        type_name = self._types[name]
        if as_text:
            return f"{column}::VARCHAR"
        if type_name in _CASTS:
            return f"{column}::{_CASTS[type_name]}"
        if type_name in _NATIVE:
            return column
        raise make_unsupported_type_error(name, type_name)

    def _build_verbatim_sql(self, name: str) -> str:
        return self._build_column_sql(name, self._types[name] not in _NATIVE | _COPIED_AS_TIMESTAMP)


def make_unsupported_type_error(name: str, type_name: str) -> UserError:
    return UserError(
        f"Column {quote_text(name)} is of type {type_name}, which a forest can't split. "
        "Leave it out with --drop."
    )


def _get_top_level_names(fields: list[tuple[str, int | None]]) -> list[str]:
    """Return the top-level names of `fields`, a schema tree of (name, child count) in preorder."""
    names = []
    n_nested = 0
    for name, n_children in fields:
        if n_nested:
            n_nested -= 1
        else:
            names.append(name)
        n_nested += n_children or 0
    return names


def _to_raw_column(values: np.ma.MaskedArray) -> RawColumn:
    return (
        TextColumn.from_cells(values.tolist(), is_literal=True)
        if values.dtype == object
        else values
    )


def _make_row_locator(start: int) -> RowLocator:
    return lambda row: f"Row {start + row + 1:,}"
