"""Export to ONNX: the leaf values that each task sums, and the outputs computed from the sums."""

import json
from typing import Any

import numpy as np
lazy from onnx import ModelProto

from bagwood.estimators.tree.multiway import BaseMultiwayTree
from bagwood.storage.export.inputs import (
    build_export_metadata,
    choose_missing_text,
    make_input_names,
    make_output_names,
    to_export_labels,
)
from bagwood.storage.export.model import ExportModel, ExportTask
from bagwood.storage.export.onnx_features import FeatureMatrixBuilder
from bagwood.storage.export.onnx_graph import OnnxGraphBuilder
from bagwood.storage.export.onnx_multiway import build_multiway_probabilities
from bagwood.storage.export.onnx_trees import OnnxLeafEntries, TreeEnsembleBuilder


def _sum_leaves(ensemble: TreeEnsembleBuilder, exported: ExportModel, first: int = 0) -> str:
    """Add the trees, and return the sums for all outputs' classes from column `first` on."""
    n_classes = exported.n_classes
    is_valid_class = np.arange(n_classes.max()) < n_classes[:, None]
    for tree in exported.trees:
        leaves = np.flatnonzero(~tree.is_split)
        values = exported.compute_node_values(tree)[0][leaves][:, is_valid_class][:, first:]
        rows, targets = values.nonzero()
        ensemble.add_tree(tree, OnnxLeafEntries(leaves[rows], targets, values[rows, targets]))
    return ensemble.build_sums(int(n_classes.sum()) - first)


def _add_label_outputs(
    graph: OnnxGraphBuilder, exported: ExportModel, all_probabilities: str
) -> None:
    n_outputs = len(exported.classes)
    start = 0
    names = make_output_names("label", n_outputs), make_output_names("probabilities", n_outputs)
    for classes, label_name, probabilities_name in zip(exported.classes, *names, strict=True):
        output_probabilities = graph(
            "Slice", all_probabilities, [start], [start + len(classes)], [1]
        )
        labels = to_export_labels(classes)
        class_indices = graph("ArgMax", output_probabilities, axis=1, keepdims=0)
        graph.add_output(label_name, graph("Gather", labels, class_indices), labels.dtype)
        graph.add_output(probabilities_name, output_probabilities, np.float64, len(classes))
        start += len(classes)


def _add_classifier_outputs(
    graph: OnnxGraphBuilder, ensemble: TreeEnsembleBuilder, exported: ExportModel
) -> None:
    n_trees = float(len(exported.trees))
    if exported.n_classes.tolist() == [2]:
        positive_sums = _sum_leaves(ensemble, exported, first=1)
        sums = graph("Concat", graph("Sub", n_trees, positive_sums), positive_sums, axis=1)
    else:
        sums = _sum_leaves(ensemble, exported)
    _add_label_outputs(graph, exported, graph("Div", sums, n_trees))


def _add_regressor_output(
    graph: OnnxGraphBuilder, ensemble: TreeEnsembleBuilder, exported: ExportModel
) -> None:
    means = graph("Div", _sum_leaves(ensemble, exported), float(len(exported.trees)))
    if (n_outputs := len(exported.n_classes)) > 1:
        graph.add_output("prediction", means, np.float64, n_outputs)
    else:
        graph.add_output("prediction", graph("Squeeze", means, [1]), np.float64)


def _add_outlier_outputs(
    graph: OnnxGraphBuilder, ensemble: TreeEnsembleBuilder, exported: ExportModel
) -> None:
    sums = graph("Squeeze", _sum_leaves(ensemble, exported), [1])
    normalizer = exported.average_path_length * len(exported.trees)
    # Trees grown on one row have path length 0, and their anomaly score is 0.5.
    ratios = graph("Div", sums, -normalizer) if normalizer else graph("Sub", sums, 1.0)
    scores = graph("Pow", 2.0, ratios)
    is_outlier = graph("Greater", scores, exported.outlier_above)
    graph.add_output("label", graph("Where", is_outlier, -1, 1), np.int64)
    graph.add_output("anomaly_score", scores, np.float64)


def _add_embedding_output(
    graph: OnnxGraphBuilder, ensemble: TreeEnsembleBuilder, exported: ExportModel
) -> None:
    n_leaves = 0
    for tree in exported.trees:
        leaves = np.flatnonzero(~tree.is_split)
        columns = n_leaves + tree.source_tree.node_ids[leaves].argsort().argsort()
        ensemble.add_tree(tree, OnnxLeafEntries(leaves, columns, np.ones(len(leaves))))
        n_leaves += len(leaves)
    graph.add_output("embedding", ensemble.build_sums(n_leaves), np.float64, n_leaves)


_OUTPUT_BUILDERS = {
    ExportTask.CLASSIFICATION: _add_classifier_outputs,
    ExportTask.REGRESSION: _add_regressor_output,
    ExportTask.OUTLIER_DETECTION: _add_outlier_outputs,
    ExportTask.EMBEDDING: _add_embedding_output,
}


def to_onnx(model: Any) -> ModelProto:
    """Export a forest, a single tree or bagged CART trees to ONNX.

    A model without text columns takes one float64 matrix, "X". Any other model takes one named
    vector for each column: strings for text, otherwise float64. `onnx_inputs` converts a table to
    either.

    Returns
    -------
    onnx.ModelProto
        Its outputs are "label" and "probabilities" for a classifier, "prediction" for a regressor,
        "label" and "anomaly_score" for an isolation forest, and "embedding" for the embedding.

    Raises
    ------
    TypeError, ValueError
        If ONNX can't express the model.
    """
    exported = ExportModel.from_model("to_onnx", model)
    names = make_input_names(exported.schema, len(exported.n_classes))
    graph = OnnxGraphBuilder(type(model).__name__, names)
    metadata = build_export_metadata(exported) | {
        "missing_text": choose_missing_text(exported.schema)
    }
    graph.add_metadata("bagwood", json.dumps(metadata))
    features = FeatureMatrixBuilder(graph, exported, names)
    if isinstance(model, BaseMultiwayTree):
        _add_label_outputs(
            graph, exported, build_multiway_probabilities(graph, features, model._fitted.tree)
        )
    else:
        _OUTPUT_BUILDERS[exported.task](
            graph, TreeEnsembleBuilder(graph, features, exported), exported
        )
    return graph.model
