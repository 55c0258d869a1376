"""Saving and loading models, and exporting them to ONNX, Treelite and scikit-learn."""

# The imports are lazy, so that a format's package is required only to export to that format.
lazy from bagwood.storage.export.inputs import onnx_inputs, treelite_input
lazy from bagwood.storage.export.onnx_export import to_onnx
lazy from bagwood.storage.export.sklearn_export import to_sklearn
lazy from bagwood.storage.export.treelite_export import to_treelite

__all__ = ["onnx_inputs", "to_onnx", "to_sklearn", "to_treelite", "treelite_input"]
