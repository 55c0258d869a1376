"""Run an ONNX model in the older Python, which has ONNX Runtime and no bagwood."""

import numpy as np


def predict(model: bytes, inputs: dict[str, np.ndarray], threads: int) -> list:
    """Return the outputs of the serialized `model` on `inputs`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options).run(None, inputs)
