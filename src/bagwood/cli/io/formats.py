"""Open a table file with the reader for its format."""

import contextlib
import gzip
import io
import shutil
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from bagwood.cli.common.duckdb_session import DuckDBSession, open_session, translate_io_errors
from bagwood.cli.common.messages import UserError, quote_text
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.csv_dialect import ExpectedColumns
from bagwood.cli.io.csv_reader import CsvReader
from bagwood.cli.io.json_reader import JsonReader
from bagwood.cli.io.parquet_reader import ParquetReader
from bagwood.cli.parsing.row_batch import TableReader
lazy from bagwood.cli.io.workbook_reader import open_workbook

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
JSON_SUFFIXES = (".jsonl", ".ndjson")
_SUFFIXES: dict[str, Sequence[str]] = {
    "parquet": PARQUET_SUFFIXES,
    "json": (*JSON_SUFFIXES, ".json"),
    "workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
}
# File signatures, needed because a pipe has no suffix.
_MAGIC_BYTES = {
    "parquet": (b"PAR1\x15",),
    "json": (b'{"', b'{ "', b'\xef\xbb\xbf{"'),
    "workbook": (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"),
}


def describe_source(path: Path) -> str:
    return "standard input" if str(path) == "-" else quote_text(path.name)


@contextlib.contextmanager
def translate_read_errors(path: Path, options: ReadOptions) -> Iterator[None]:
    """Convert I/O, decompression and decoding errors for `path` to UserError."""
    try:
        with translate_io_errors(
            f"Can't read {describe_source(path) if path.is_file() else repr(str(path))}"
        ):
            yield
    except (EOFError, zlib.error) as error:
        raise UserError(f"{describe_source(path)} is corrupt or truncated: {error}.") from error
    except UnicodeError as error:
        raise UserError(
            f"{describe_source(path)} is not {options.encoding} text. Name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16. Of compressed files, only gzip is read."
        ) from error


@contextlib.contextmanager
def open_table(
    path: Path, options: ReadOptions, expected: ExpectedColumns
) -> Iterator[TableReader]:
    """Yield a reader for `path`. Open and iterate it inside `translate_read_errors`."""
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(open_session())
        is_stdin = str(path) == "-"
        if is_stdin and (sys.stdin is None or sys.stdin.isatty()):
            raise UserError("Nothing is piped into the command. Name a file in place of '-'.")
        stream: Any = sys.stdin.buffer if is_stdin else stack.enter_context(path.open("rb"))
        if not hasattr(stream, "peek"):
            stream = io.BufferedReader(stream)
        is_gzipped = stream.peek(2).startswith(b"\x1f\x8b")
        if is_gzipped:
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        file_format = _detect_format(path, stream.peek(8))
        if options.sheet is not None and file_format != "workbook":
            raise UserError(
                f"{describe_source(path)} is not a workbook, so --sheet doesn't apply to it."
            )
        if file_format == "workbook":
            yield open_workbook(
                io.BytesIO(stream.read()), describe_source(path), options, expected, session
            )
        elif file_format == "parquet":
            is_on_disk = path.is_file() and not (is_stdin or is_gzipped)
            yield ParquetReader(path if is_on_disk else _spool_to_file(stream, session), session)
        else:
            text = _open_text_stream(stream, options.encoding)
            stack.callback(text.detach)  # Avoids closing standard input.
            if file_format == "json":
                yield JsonReader(text, session)
            else:
                yield CsvReader(text, options, expected, session)


def _detect_format(path: Path, first_bytes: bytes) -> str:
    name = path.name.lower().removesuffix(".gz")
    by_signature = (
        file_format
        for file_format, signatures in _MAGIC_BYTES.items()
        if first_bytes.startswith(signatures)
    )
    by_suffix = (
        file_format for file_format, suffixes in _SUFFIXES.items() if name.endswith(tuple(suffixes))
    )
    return next(by_signature, None) or next(by_suffix, "csv")


def _open_text_stream(stream: IO[bytes], encoding: str) -> io.TextIOWrapper:
    try:
        return io.TextIOWrapper(stream, encoding)
    except LookupError as error:
        raise UserError(f"There is no text encoding {quote_text(encoding)}.") from error


def _spool_to_file(stream: IO[bytes], session: DuckDBSession) -> Path:
    """Copy `stream` to a temporary file, because Parquet needs seeking and a pipe can't seek."""
    spool_path = session.directory / "piped.parquet"
    with spool_path.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return spool_path
