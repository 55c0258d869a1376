"""Check output paths, and save and load models with the command's metadata."""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bagwood.atomic_write import replace_atomically
from bagwood.cli.common.messages import UserError, quote_text, translate_library_errors
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.common.reporter import Reporter
from bagwood.cli.io.file_sets import is_table_name
from bagwood.cli.io.output import check_not_input
from bagwood.cli.parsing.parsed_table import ParsedTable
lazy from bagwood.storage.model_file import load_with_notes, save

_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id)|.*[a-z](Id|ID)")
_LIST_OPTIONS = "drop", "categorical", "missing"


def check_outputs(
    artifact_paths: Sequence[Path | None], inputs: Sequence[Path], table_path: Path | None = None
) -> None:
    """Validate output paths before any slow work. `artifact_paths` are models and reports."""
    paths = [path for path in artifact_paths if path is not None]
    for path in paths:
        check_not_input(path, inputs)
        if str(path) == "-" or is_table_name(path):
            raise UserError(
                f"{quote_text(str(path))} is a table path, but this output is a model or a "
                "report. Use a name such as model.bagwood or report.html."
            )
    paths += [] if table_path is None or str(table_path) == "-" else [table_path]
    for index, path in enumerate(paths):
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a directory" if path.is_dir() else "its directory doesn't exist"
            raise UserError(f"Can't write {str(path)!r}: {cause}.")
        if path.resolve() in {other.resolve() for other in paths[:index]}:
            raise UserError(f"Two outputs are both named {str(path)!r}.")


@dataclass(frozen=True)
class CommandMetadata:
    """Metadata in a model file, used to read later tables like the training table."""

    # The field names are file keys, and must not change.
    habits: dict[str, Any] = field(default_factory=dict)  # `ParseSettings` as JSON values.
    options: dict[str, Any] = field(default_factory=dict)  # The non-default read options.
    ids: list[str] = field(default_factory=list)
    target: str = ""
    groups: str = ""

    @classmethod
    def from_fit(
        cls,
        table: ParsedTable,
        read_options: ReadOptions,
        ids: Sequence[str],
        target: str = "",
        groups: str = "",
    ) -> CommandMetadata:
        """Build the metadata of a fit on `table`.

        A dropped column may be private, so it is an id only if its name matches `_ID_NAME`.
        """
        ids = [*ids, *filter(_ID_NAME.fullmatch, read_options.drop)]
        return cls(
            table.parse_settings, _get_non_default_options(read_options), ids, target, groups
        )

    @classmethod
    def from_notes(cls, notes: dict[str, Any]) -> CommandMetadata:
        """Validate `notes["command"]`, which is absent if the model was saved from Python."""
        stored = notes.get("command", {})
        try:
            metadata = cls(**stored)
            texts = [metadata.target, metadata.groups, *metadata.ids]
            for name, value in metadata.options.items():
                texts += (
                    value
                    if name in _LIST_OPTIONS
                    else []
                    if name in ("skip", "header")
                    else [value]
                )
            ReadOptions(**metadata.options)
            if (
                all(isinstance(text, str) for text in texts)
                and metadata.options.get("skip", 0) >= 0
            ):
                return metadata
        except TypeError, AttributeError:
            pass
        raise UserError("The model file's note 'command' is not valid command metadata.")

    def merge_read_options(self, current_options: ReadOptions) -> ReadOptions:
        """Return the training read options, merged with `current_options`."""
        list_options = {
            name: (*self.options.get(name, ()), *getattr(current_options, name))
            for name in _LIST_OPTIONS
        }
        merged_options: dict[str, Any] = (
            self.options | _get_non_default_options(current_options) | list_options
        )
        return ReadOptions(**merged_options)


def _get_non_default_options(read_options: ReadOptions) -> dict[str, Any]:
    defaults = asdict(ReadOptions())
    return {name: value for name, value in asdict(read_options).items() if value != defaults[name]}


@contextlib.contextmanager
def save_in_background(
    model: Any, metadata: CommandMetadata, path: Path | None, reporter: Reporter
) -> Iterator[None]:
    """Save `model` while the block runs. `path` is replaced only if the block succeeds."""
    if path is None:
        yield
        return
    model_copy = copy.copy(model).set_params(n_jobs=None)  # Core counts differ between machines.
    with replace_atomically(path) as temporary_path, ThreadPoolExecutor(1) as pool:
        future = pool.submit(save, model_copy, temporary_path, notes={"command": asdict(metadata)})
        yield
        with translate_library_errors():
            future.result()
    reporter.print_status("Saved", f"the model to {quote_text(str(path))}", model_file=str(path))


def save_model(
    model: Any, metadata: CommandMetadata, path: Path | None, reporter: Reporter
) -> None:
    with save_in_background(model, metadata, path, reporter):
        pass


def load_model(path: Path, trusted_types: Sequence[str]) -> tuple[Any, CommandMetadata]:
    with translate_library_errors():
        model, notes = load_with_notes(path, trusted=list(trusted_types) or None)
    return model, CommandMetadata.from_notes(notes)
