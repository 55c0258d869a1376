"""The implementation of `bagwood export`."""

import pickle
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bagwood import storage
from bagwood.atomic_write import replace_atomically
from bagwood.cli.common.messages import UserError, quote_text, translate_library_errors
from bagwood.cli.common.reporter import Reporter, show_spinner
from bagwood.cli.modeling.model_io import check_outputs, load_model

_SUFFIXES = {".onnx": "onnx", ".tl": "treelite", ".pkl": "sklearn"}
_SERIALIZERS: dict[str, Callable[[Any], bytes]] = {
    "onnx": lambda model: storage.to_onnx(model).SerializeToString(),
    "treelite": lambda model: storage.to_treelite(model).serialize_bytes(),
    "sklearn": lambda model: pickle.dumps(storage.to_sklearn(model)),
}


def run_export(
    model_file: Path,
    trusted_types: Sequence[str],
    export_format: str | None,
    output_path: Path,
    reporter: Reporter,
) -> None:
    check_outputs([output_path], [model_file])
    if not (export_format := export_format or _SUFFIXES.get(output_path.suffix.lower())):
        raise UserError(
            f"Can't infer the export format from the suffix of {quote_text(output_path.name)}. "
            "Pass --to onnx, treelite or sklearn."
        )
    model, metadata = load_model(model_file, trusted_types)
    # Only numeric markers matter: an unseen category already counts as missing.
    if marker := next(
        filter(re.compile(r"[+-]?[\d.]").match, metadata.options.get("missing", ())), None
    ):
        raise UserError(
            f"The command reads {quote_text(marker)} as missing for this model, but an "
            "exported model would read it as a number. Empty those cells in the table, and fit "
            "without --missing."
        )
    with show_spinner("Converting"), translate_library_errors():
        content = _SERIALIZERS[export_format](model)
    with replace_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(content)
    reporter.print_status(
        "Wrote",
        f"the model for {export_format} to {quote_text(str(output_path))}",
        format=export_format,
        out=str(output_path),
    )
