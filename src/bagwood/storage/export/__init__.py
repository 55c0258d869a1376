"""Exports to ONNX, Treelite and scikit-learn."""
