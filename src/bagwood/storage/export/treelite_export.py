"""Export to Treelite, by writing version 4 of its serialization format.

Treelite's model builder would need several Python calls for each node.
"""

import json
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bagwood.storage.export.inputs import build_export_metadata
from bagwood.storage.export.model import ExportModel, ExportTask
from bagwood.storage.export.tree import ExportTree, SplitCategoryLists
from bagwood.storage.optional_dependencies import require_extra

with require_extra("treelite"):
    import treelite

MAX_LISTED_CATEGORIES = 2**29  # 2 GB.

_VERSION = 4, 0, 0
_FLOAT64 = 3
_LESS_OR_EQUAL = 3
# Treelite's task type code and postprocessor name.
_TASKS = {
    ExportTask.REGRESSION: (1, "identity"),
    ExportTask.CLASSIFICATION: (2, "identity_multiclass"),
    ExportTask.OUTLIER_DETECTION: (4, "exponential_standard_ratio"),
}


def _serialize_array(values: ArrayLike, dtype: str) -> bytes:
    array = np.asarray(values).astype(f"<{dtype}")
    return struct.pack("<Q", array.size) + array.tobytes()


def _serialize_text(text: str) -> bytes:
    return _serialize_array(np.frombuffer(text.encode(), np.uint8), "u1")


def _get_path_divisor(exported: ExportModel) -> float:
    """Return the average path length rounded to float32, as Treelite stores it.

    The leaf values compensate for the rounding. The divisor is 1 except for isolation forests.
    """
    return (
        float(np.float32(exported.average_path_length or 1))
        if exported.task is ExportTask.OUTLIER_DETECTION
        else 1.0
    )


def _serialize_header(exported: ExportModel) -> Iterator[bytes]:
    n_trees = len(exported.trees)
    n_classes = exported.n_classes
    (task, postprocessor) = _TASKS[exported.task]
    shape = (len(n_classes), int(n_classes.max()))
    yield struct.pack("<3i2BQ", *_VERSION, _FLOAT64, _FLOAT64, n_trees)
    # True is the flag that averages the trees' outputs.
    yield struct.pack("<iB?i", exported.schema.n_features, task, True, len(n_classes))
    yield _serialize_array(n_classes, "i4")
    yield _serialize_array(shape, "i4")
    for size in shape:  # Each tree's output and class, where -1 is all.
        yield _serialize_array(np.full(n_trees, -1 if size > 1 else 0), "i4")
    yield _serialize_text(postprocessor)
    yield struct.pack("<2f", 1, _get_path_divisor(exported))
    yield _serialize_array(np.zeros(shape), "f8")  # Base scores.
    yield _serialize_text(json.dumps(build_export_metadata(exported)))
    yield struct.pack("<i", 0)  # No optional fields.


def _serialize_ranges(sizes: np.ndarray) -> Iterator[bytes]:
    """Yield the start offsets and the end offsets of consecutive ranges of `sizes`."""
    ends = sizes.cumsum()
    yield _serialize_array(ends - sizes, "u8")
    yield _serialize_array(ends, "u8")


def _serialize_tree(
    exported: ExportModel, tree: ExportTree, category_lists: SplitCategoryLists
) -> Iterator[bytes]:
    is_split = tree.is_split
    is_categorical = tree.is_categorical
    missing_right = tree.missing_right
    is_numeric = is_split & ~is_categorical
    n_nodes = len(is_split)
    values, row_counts = exported.compute_node_values(tree)
    values = values.reshape(n_nodes, -1)
    if exported.task is ExportTask.OUTLIER_DETECTION:
        average_path_length = exported.average_path_length
        values = (
            values * (_get_path_divisor(exported) / average_path_length)
            if average_path_length
            else np.ones_like(values)
        )
    has_vector = ~is_split & (values.shape[1] > 1)
    yield struct.pack("<i?", n_nodes, is_categorical.any())
    yield _serialize_array(is_numeric + 2 * is_categorical, "i1")
    yield _serialize_array(np.where(is_split, tree.left, -1), "i4")
    yield _serialize_array(np.where(is_split, tree.left + 1, -1), "i4")
    yield _serialize_array(tree.features, "i4")
    yield _serialize_array(is_split & ~missing_right, "?")
    yield _serialize_array(np.where(is_split | has_vector, 0, values[:, 0]), "f8")
    yield _serialize_array(np.where(is_numeric, tree.nodes["value"], 0), "f8")
    yield _serialize_array(is_numeric * _LESS_OR_EQUAL, "i1")
    yield _serialize_array(
        is_categorical & ~missing_right, "?"
    )  # Whether the listed categories go right.
    yield _serialize_array(values[has_vector], "f8")
    yield from _serialize_ranges(has_vector * values.shape[1])
    node_ids = np.arange(n_nodes).repeat(category_lists.sizes)
    # Each node's list must be ascending.
    sorted_entries = np.sort(node_ids << 32 | category_lists.concatenate_lists(np.arange(n_nodes)))
    yield _serialize_array(sorted_entries & 0xFFFFFFFF, "u4")
    yield from _serialize_ranges(category_lists.sizes)
    for statistic, dtype in (
        (row_counts, "u8"),
        (tree.source_tree.arrays.weights, "f8"),
        ((), "f8"),
    ):  # No gains.
        yield _serialize_array(statistic, dtype)
        yield _serialize_array(np.ones(len(statistic)), "?")
    yield struct.pack("<2i", 0, 0)  # No optional fields.


def _collect_category_lists(exported: ExportModel) -> list[SplitCategoryLists]:
    category_lists = []
    entry_counts = np.zeros(exported.schema.n_features)
    for tree in exported.trees:
        category_lists.append(tree.build_category_lists())
        np.add.at(entry_counts, tree.features, category_lists[-1].sizes)
        if entry_counts.sum() > MAX_LISTED_CATEGORIES:
            raise exported.make_export_error(
                f"{exported.schema.describe_column(int(entry_counts.argmax()))} has so many "
                "categories that listing them at each split, as Treelite must, would take over "
                "2 GB. Use to_onnx, or fit fewer or smaller trees."
            )
    return category_lists


def to_treelite(model: Any) -> treelite.Model:
    """Export a forest, a CART tree or bagged CART trees to Treelite.

    The result takes a float64 matrix with ordinal-encoded categories, which `treelite_input`
    returns. Its `attributes` list each column's categories ("levels"), and the classes.

    Returns
    -------
    treelite.Model
        It gives `predict_proba` for a classifier, `predict` for a regressor, and `anomaly_score`
        for an isolation forest.

    Raises
    ------
    TypeError, ValueError
        If Treelite can't express the model.
    """
    exported = ExportModel.from_model("to_treelite", model)
    exported.require_binary_splits()
    if exported.task is ExportTask.EMBEDDING:
        raise TypeError(
            "to_treelite can't export an embedding, as Treelite only predicts numbers and classes. "
            "Use to_onnx or to_sklearn."
        )
    chunks = list(_serialize_header(exported))
    for tree, category_lists in zip(exported.trees, _collect_category_lists(exported), strict=True):
        chunks += _serialize_tree(exported, tree, category_lists)
    return treelite.Model.deserialize_bytes(b"".join(chunks))
