"""The inputs of exported ONNX and Treelite models, and the metadata that describes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Schema, extended_precision
from bagwood.data.encoders import CategoryEncoder, TextCategoryEncoder
from bagwood.storage.export.model import ExportModel, ExportTask, get_export_schema

MATRIX_INPUT_NAME = "X"  # The only input of an ONNX graph that has no text columns.
_OUTPUT_NAMES = ("label", "probabilities", "prediction", "anomaly_score", "embedding")


def get_column_categories(schema: Schema, column: int) -> NDArray | None:
    """Return the categories of `column` as strings or float64, or None if it is not categorical."""
    encoder = schema.encoders.get(column)
    if isinstance(encoder, TextCategoryEncoder):
        return np.array(encoder.levels, object)
    return (
        extended_precision.round_to_floats(encoder.levels).astype(float)
        if isinstance(encoder, CategoryEncoder)
        else None
    )


def find_text_columns(schema: Schema) -> set[int]:
    return {
        column
        for column, encoder in schema.encoders.items()
        if isinstance(encoder, TextCategoryEncoder)
    }


def make_unique_name(name: str, used_names: Any) -> str:
    """Return `name` with underscores appended until it is not in `used_names`."""
    while name in used_names:
        name += "_"
    return name


def choose_missing_text(schema: Schema) -> str:
    """Return a string that is not a category. It marks missing text, which ONNX cannot express."""
    encoders = [
        encoder for encoder in schema.encoders.values() if isinstance(encoder, TextCategoryEncoder)
    ]
    return make_unique_name("", {category for encoder in encoders for category in encoder.levels})


def make_output_names(prefix: str, n_outputs: int) -> list[str]:
    return (
        [prefix]
        if n_outputs == 1
        else [f"{prefix}_{output_index}" for output_index in range(n_outputs)]
    )


def make_input_names(schema: Schema, n_outputs: int) -> list[str]:
    """Return an input name for each column. ONNX forbids empty names and the names of outputs."""
    column_names = schema.column_names or [f"x{column}" for column in range(schema.n_features)]
    reserved_names = {"", *_OUTPUT_NAMES}
    reserved_names.update(
        name for prefix in _OUTPUT_NAMES for name in make_output_names(prefix, n_outputs)
    )
    names = []
    used_names = {*column_names, *reserved_names}
    for name in column_names:
        names.append(make_unique_name(name, used_names) if name in reserved_names else name)
        used_names.add(names[-1])
    return names


def to_export_labels(classes: NDArray) -> NDArray:
    """Return `classes` as they are if Boolean or numeric of up to 64 bits, and else as strings."""
    if classes.dtype.kind in "biuf" and classes.dtype.itemsize <= 8:
        return classes.astype(classes.dtype.newbyteorder("="))
    texts = (
        label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
        for label in classes
    )
    return np.fromiter(texts, object)


def build_export_metadata(exported: ExportModel) -> dict[str, Any]:
    """Return the JSON-serializable metadata that is needed to use the export without bagwood."""
    schema = exported.schema
    columns = []
    for column, column_type in enumerate(schema.kinds):
        name = schema.column_names[column] if schema.column_names else None
        categories = get_column_categories(schema, column)
        category_list = None if categories is None else categories.tolist()
        columns.append({"name": name, "holds": str(column_type), "levels": category_list})
    metadata: dict[str, Any] = {"estimator": type(exported.model).__name__, "columns": columns}
    if exported.task is ExportTask.CLASSIFICATION:
        classes = [to_export_labels(output_classes).tolist() for output_classes in exported.classes]
        metadata["classes"] = classes if len(classes) > 1 else classes[0]
    if exported.task is ExportTask.OUTLIER_DETECTION:
        metadata["outlier_above"] = exported.outlier_above
    return metadata


def _to_float_matrix(schema: Schema, model: Any, X: Any) -> NDArray[np.float64]:
    table = schema.read(X, type(model).__name__)
    if not model._takes_infinity:
        table.check_finite(slice(None))
    return np.array(table.values.toarray() if table.is_sparse else table.values, float, order="C")


def treelite_input(model: Any, X: Any) -> NDArray[np.float64]:
    """Convert X to the input matrix of `to_treelite(model)`.

    A category becomes its index in the column's sorted categories, and a date becomes seconds since
    1970. A missing value or an unknown category becomes NaN.
    """
    return _to_float_matrix(get_export_schema("treelite_input", model), model, X)


def onnx_inputs(model: Any, X: Any) -> dict[str, NDArray]:
    """Convert X to the inputs of `to_onnx(model)`, as a dict from input name to array."""
    schema = get_export_schema("onnx_inputs", model)
    matrix = _to_float_matrix(schema, model, X)
    text_column_indices = find_text_columns(schema)
    missing_placeholder = choose_missing_text(schema)
    columns = list(matrix.T)
    for column, codes in enumerate(columns):
        if (categories := get_column_categories(schema, column)) is not None:
            categories = np.append(
                categories, missing_placeholder if column in text_column_indices else np.nan
            )
            columns[column] = categories[np.nan_to_num(codes, nan=-1).astype(np.intp)]
    if not text_column_indices:
        return {MATRIX_INPUT_NAME: np.column_stack(columns)}
    names = make_input_names(schema, model._fitted.n_outputs)
    return dict(zip(names, map(np.ascontiguousarray, columns), strict=True))
