"""Save a model to one file, and load it. docs/model-file.md describes the format.

    codec    the zip container, the field types, and the skops fallback for other objects
    records  the format's declaration for bagwood's and scikit-learn's estimators

Changing a type tag, a field or a field's meaning requires a new FORMAT, and a migration step for
older files in `_read_model`. A new optional field requires only the new FORMAT.
"""

import functools
import io
import os
import stat
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import numpy as np
import sklearn

from bagwood.atomic_write import replace_atomically
from bagwood.storage.model_file.codec.archive import ArchiveReader, ArchiveWriter
from bagwood.storage.model_file.codec.fields import ReadContext, WriteContext, require_condition
from bagwood.storage.model_file.codec.skops_objects import (
    TrustedTypes,
    check_trust,
    dump_skops_objects,
    load_skops_objects,
)
from bagwood.storage.model_file.records.estimators import MODEL

__all__ = ["FORMAT", "load", "load_with_notes", "save"]

FORMAT = 1
# The exceptions that a constructor or a check can raise for inconsistent field values.
_VALIDATION_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def save(model: Any, path: str | os.PathLike[str], *, notes: dict[str, Any] | None = None) -> None:
    """Save a model to a file that contains no code. On failure, an existing file is unchanged.

    Parameters
    ----------
    model : bagwood estimator
    path : str or path
    notes : dict, default=None
        JSON-serializable metadata, which `load_with_notes` returns.
    """
    if type(model) not in MODEL.classes:
        raise TypeError(
            "save takes one of bagwood's own estimators, and then a path. "
            f"Got a {type(model).__module__}.{type(model).__name__}."
        )
    if not isinstance(notes, dict | None):
        raise TypeError(f"notes must be a dict. Got a {type(notes).__name__}.")
    buffer = io.BytesIO()
    skops_types = _write_model(buffer, model, notes or {})
    try:  # Check that the file loads, while the model is still in memory.
        _read_model(buffer, buffer.tell(), skops_types)
    except ValueError as error:
        raise ValueError(f"This {type(model).__name__} would not load again: {error}.") from error
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def load(path: str | os.PathLike[str], *, trusted: TrustedTypes = None) -> Any:
    """Load and validate a model that `save` wrote. An invalid file raises ValueError.

    Parameters
    ----------
    path : str or path
    trusted : list of types or their full names, default=None
        Required only for members that were serialized with skops. The error lists their types.

    Returns
    -------
    estimator
    """
    return load_with_notes(path, trusted=trusted)[0]


def load_with_notes(
    path: str | os.PathLike[str], *, trusted: TrustedTypes = None
) -> tuple[Any, dict[str, Any]]:
    """Return `(model, notes)`: the result of `load`, and the `notes` passed to `save`."""
    if isinstance(trusted, bool | str):
        raise TypeError(f"trusted must be a list of types or their full names. Got {trusted!r}.")
    with Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        try:
            require_condition(stat.S_ISREG(status.st_mode), "it is not a regular file")
            return _read_model(file, status.st_size, trusted)
        except ValueError as error:
            raise ValueError(f"Cannot load {os.fspath(path)!r} as a model: {error}.") from error


@functools.cache
def _get_versions() -> dict[str, str]:
    bagwood_version = next(
        (distribution.version for distribution in metadata.distributions(name="bagwood")), "unknown"
    )
    return {"bagwood": bagwood_version, "scikit-learn": sklearn.__version__}


def _write_model(file: IO[bytes], model: Any, notes: dict[str, Any]) -> list[str]:
    """Write the archive to `file`, and return the names of the types serialized with skops."""
    context = WriteContext()
    document = MODEL.write(model, context)
    skops_bytes, skops_types = (
        dump_skops_objects(context.skops_objects) if context.skops_objects else (b"", [])
    )
    with ArchiveWriter(file) as archive:
        header = {
            "format": FORMAT,
            "written_by": _get_versions(),
            "skops_types": skops_types,
            "notes": notes,
        }
        archive.add_json("bagwood.json", header)
        archive.add_json("model.json", document)
        for dtype, arrays in context.arrays_by_dtype.items():
            archive.add_pool(dtype, arrays)
        if skops_types:
            archive.add_entry("objects.skops", [skops_bytes], len(skops_bytes))
    return skops_types


def _read_model(
    file: IO[bytes], file_size: int, trusted: TrustedTypes
) -> tuple[Any, dict[str, Any]]:
    archive = ArchiveReader(file, file_size)
    header = archive.read_json("bagwood.json")
    version, skops_types, notes = map(header.get, ("format", "skops_types", "notes"))
    if type(version) is not int or version < 1:
        raise ValueError("it states no format")
    require_condition(
        version <= FORMAT,
        f"its format is {version}, and this bagwood reads up to {FORMAT}. Upgrade bagwood",
    )
    if not (
        type(notes) is dict and type(skops_types) is list and set(map(type, skops_types)) <= {str}
    ):
        raise ValueError("its bagwood.json lacks the notes or the list of types")
    check_trust(skops_types, trusted)
    skops_objects = (
        load_skops_objects(archive.read_entry("objects.skops"), skops_types) if skops_types else []
    )
    document = archive.read_json("model.json")
    context = ReadContext(functools.cache(archive.read_pool), skops_objects)
    try:
        with np.errstate(all="ignore"):
            return MODEL.read(document, context), notes
    except _VALIDATION_ERRORS as error:
        location = "/".join(map(str, ["model", *context.path[:16]]))
        raise ValueError(f"at {location}, {str(error).rstrip('.')}") from error
