"""Read pickled (model bytes, inputs) pairs from stdin, and write ONNX Runtime's outputs to stdout.

The script runs in a separate Python environment.
"""

import pickle
import sys

import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
while sys.stdin.buffer.peek(1):
    model, inputs = pickle.load(sys.stdin.buffer)
    try:
        outputs = onnxruntime.InferenceSession(model, options).run(None, inputs)
    except Exception as error:
        # The parent process cannot unpickle ONNX Runtime's exception types.
        outputs = RuntimeError(f"{error}")
    pickle.dump(outputs, sys.stdout.buffer)
    sys.stdout.flush()
