"""A DuckDB session that accesses only the local files passed to it."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

lazy import duckdb

from bagwood.cli.common.messages import UserError


class DuckDBSession:
    """A temporary directory and a lazily opened DuckDB connection."""

    def __init__(self, directory: Path, stack: contextlib.ExitStack) -> None:
        self.directory = directory
        self._stack = stack

    @cached_property
    def database(self) -> duckdb.DuckDBPyConnection:
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": str(self.directory),
        }
        database = self._stack.enter_context(duckdb.connect(config=config))
        database.execute(
            "SET TimeZone = 'UTC'; SET enable_progress_bar = false; "
            "SET enable_external_file_cache = false"  # The cache would retain streamed files.
        )
        return database


@contextlib.contextmanager
def open_session() -> Iterator[DuckDBSession]:
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="bagwood-"))
        yield DuckDBSession(Path(directory), stack)


@contextlib.contextmanager
def translate_io_errors(message_prefix: str) -> Iterator[None]:
    """Convert OS and DuckDB errors to a UserError that starts with `message_prefix`."""
    try:
        yield
    except UserError, BrokenPipeError, GeneratorExit:
        raise
    except OSError as error:
        raise UserError(f"{message_prefix}: {error.strerror or error}.") from error
    except duckdb.Error as error:
        raise UserError(f"{message_prefix}: {str(error).splitlines()[0]}") from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # DuckDB's error for Ctrl-C.
            raise KeyboardInterrupt from None
        raise


def escape_path(path: Path) -> str:
    """Return `path` absolute and escaped, so that DuckDB doesn't treat it as a glob or URL."""
    return glob.escape(str(path.absolute()))


def to_sql_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
