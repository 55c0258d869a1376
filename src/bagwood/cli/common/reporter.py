"""Command output: status lines and tables while it runs, or one JSON object at the end."""

import contextlib
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from bagwood.cli.common.messages import (
    UserError,
    escape_control_characters,
    format_count,
    quote_text,
)
from bagwood.console import get_stderr_console


class Reporter:
    """Prints output, and records `lines` for the HTML report and `json_fields` for `--json`."""

    def __init__(self, is_quiet: bool, to_stderr: bool) -> None:
        console_options = {"markup": False, "emoji": False, "highlight": False}
        self._console = Console(quiet=is_quiet, stderr=to_stderr, **console_options)  # type: ignore[arg-type]
        self._console.on_broken_pipe = _raise_broken_pipe  # type: ignore[method-assign]
        self.lines: list[tuple[str, str]] = []
        self.json_fields: dict[str, Any] = {"notes": []}

    @property
    def bar_character(self) -> str:
        """The character used to draw bars."""
        return "#" if self._console.options.ascii_only else "█"

    def print_status(self, label: str, text: str, **json_fields: Any) -> None:
        self.json_fields |= json_fields
        self.lines.append((label, escape_control_characters(text)))
        self._console.print(
            Text.assemble((f"{label:<10}", "bold"), escape_control_characters(text)), soft_wrap=True
        )

    def report_notes(self, notes: Iterable[str]) -> None:
        """Print each of `notes` that has not been printed before."""
        for note in notes:
            if note not in self.json_fields["notes"]:
                self.json_fields["notes"].append(note)
                self.print_status("Note", note)

    def report_output(self, n_rows: int, output_path: Path) -> None:
        if not _is_standard_output(output_path):
            text = f"{format_count(n_rows, 'row')} to {quote_text(str(output_path))}"
            self.print_status("Wrote", text, rows=n_rows, out=str(output_path))

    def print_hint(self, text: str = "") -> None:
        self._console.print(text)

    def print_table(
        self, columns: Sequence[Column], rows: Iterable[Sequence[str]], **json_fields: Any
    ) -> None:
        self.json_fields |= json_fields
        table = Table(*columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
        self._console.print("", table, "", sep="\n")


def _is_standard_output(path: Path | None) -> bool:
    return str(path) in ("-", "/dev/stdout")


def _raise_broken_pipe() -> None:
    raise BrokenPipeError


def should_show_progress() -> bool:
    return sys.stderr.isatty()


@contextlib.contextmanager
def show_spinner(text: str) -> Iterator[None]:
    """Show a spinner with `text` if standard error is a terminal."""
    with (
        get_stderr_console().status(Text(text))
        if should_show_progress()
        else contextlib.nullcontext()
    ):
        yield


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity in `value` with None, recursively, because JSON lacks them."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def open_reporter(as_json: bool, table: Path | None = None) -> Iterator[Reporter]:
    """Yield a `Reporter`. It prints to standard error if the `table` path is standard output."""
    is_piped = _is_standard_output(table)
    if as_json and is_piped:
        raise UserError("--json and the table can't both go to standard output. Pass --out FILE.")
    yield (reporter := Reporter(as_json, is_piped))
    if as_json:
        print(json.dumps(_replace_non_finite(reporter.json_fields), indent=2, default=str))
