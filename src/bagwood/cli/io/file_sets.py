"""Expand a directory or a glob pattern to the files of one table."""

import glob
import re
from pathlib import Path

from bagwood.cli.common.messages import UserError, quote_text
from bagwood.cli.io.formats import JSON_SUFFIXES, PARQUET_SUFFIXES

_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *PARQUET_SUFFIXES)


def is_table_name(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((*_SUFFIXES, ".xlsx"))


def _make_natural_sort_key(path: Path) -> list[str | int]:
    """Return a sort key that orders part.2 before part.10."""
    return [
        int(token) if index % 2 else token
        for index, token in enumerate(re.split(r"(\d+)", str(path)))
    ]


def list_table_files(path: Path) -> list[Path] | None:
    """Return the files of `path` in natural order, or None for a single file or stream."""
    if path.is_dir():
        candidates = [
            file
            for file in path.rglob("*")
            if file.name.lower().removesuffix(".gz").endswith(_SUFFIXES)
            and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
        ]
    elif not path.exists() and re.search(r"[*?\[]", str(path)):
        candidates = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    else:
        return None
    if not (
        files := sorted(
            (file.absolute() for file in candidates if file.is_file()), key=_make_natural_sort_key
        )
    ):
        raise UserError(f"{quote_text(str(path))} has no Parquet, CSV or JSON Lines files.")
    return files
