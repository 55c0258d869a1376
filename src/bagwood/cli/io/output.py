"""Write a table in batches to a file or to standard output."""

import contextlib
import gzip
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from bagwood.atomic_write import replace_atomically
from bagwood.cli.common.duckdb_session import open_session, translate_io_errors
from bagwood.cli.common.messages import UserError, quote_text
from bagwood.cli.io.formats import JSON_SUFFIXES, PARQUET_SUFFIXES
from bagwood.cli.io.writers import CsvWriter, JsonWriter, ParquetWriter, TableWriter


def check_not_input(path: Path | None, inputs: Iterable[Path | None]) -> None:
    """Raise UserError if `path` is the same file as one of `inputs`, under any name."""
    if path is None or str(path) == "-" or not path.is_file():
        return
    for source in filter(None, inputs):
        with contextlib.suppress(OSError, ValueError):  # The reader reports these errors.
            status = os.fstat(sys.stdin.fileno()) if str(source) == "-" else source.stat()
            if os.path.samestat(path.stat(), status):
                raise UserError(
                    f"{quote_text(str(path))} is read by this command, so it can't be "
                    "overwritten. Choose another name for the output."
                )


@contextlib.contextmanager
def open_output(
    path: Path | None, inputs: Iterable[Path | None]
) -> Iterator[Callable[[Mapping[str, np.ndarray]], None]]:
    """Yield a function that writes one batch of columns. A file is replaced atomically.

    The suffix of `path` selects the format. None or `-` writes CSV to standard output.
    """
    path = None if str(path) == "-" else path
    check_not_input(path, inputs)
    message_prefix = f"Can't write {'standard output' if path is None else repr(str(path))}"
    with contextlib.ExitStack() as stack:
        with translate_io_errors(message_prefix):
            writer = _choose_writer(path)(stack.enter_context(open_session()))
            stream = _open_stream(path, stack)

        def copy_chunk(chunk_path: Path | None) -> None:
            if chunk_path:
                with chunk_path.open("rb") as file:
                    shutil.copyfileobj(file, stream)

        def write(columns: Mapping[str, np.ndarray]) -> None:
            with translate_io_errors(message_prefix):
                copy_chunk(writer.write(columns))
                if path is None:
                    stream.flush()

        yield write
        with translate_io_errors(message_prefix):
            copy_chunk(writer.finish())
            stack.close()


def _choose_writer(path: Path | None) -> Callable[[Any], TableWriter]:
    is_device = path is not None and path.exists() and not (path.is_file() or path.is_dir())
    name = ".csv" if path is None else path.name.lower()
    if name.endswith(PARQUET_SUFFIXES):
        return ParquetWriter
    name = name.removesuffix(".gz")
    if name.endswith(JSON_SUFFIXES):
        return JsonWriter
    if name.endswith(".tsv"):
        return lambda session: CsvWriter(session, "\t")
    if name.endswith(".csv") or is_device:
        return CsvWriter
    raise UserError(
        f"Can't infer the output format of {quote_text(str(path))}. End its name in .csv, "
        ".tsv or .jsonl, with or without .gz, or in .parquet."
    )


def _open_stream(path: Path | None, stack: contextlib.ExitStack) -> IO[bytes] | gzip.GzipFile:
    if path is None:
        sys.stdout.flush()
        return sys.stdout.buffer
    if path.is_dir():
        raise UserError(f"{quote_text(str(path))} is a directory. Name a file to write.")
    file = stack.enter_context(stack.enter_context(replace_atomically(path)).open("wb"))
    if path.suffix.lower() != ".gz":
        return file
    # Omit the name and timestamp, so that the output is reproducible.
    return stack.enter_context(gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0))
