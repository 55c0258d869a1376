"""A builder that appends operators to an ONNX graph."""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bagwood.storage.optional_dependencies import require_extra

with require_extra("onnx"):
    import onnx

MAX_MODEL_BYTES = 2**31 - 2**20  # protobuf's limit, minus a margin for uncounted bytes.
DOUBLE = onnx.TensorProto.DOUBLE
INT64 = onnx.TensorProto.INT64

_ML_DOMAIN = "ai.onnx.ml"
_OPSETS = {
    "": 21,
    _ML_DOMAIN: 5,
}  # The first opsets that have TreeEnsemble, which can sum in float64.
_IR_VERSION = 10


class OnnxGraphBuilder:
    """Calling the builder appends an operator, and returns the name of its output.

    A string argument is the name of a value in the graph. Any other argument becomes a constant.
    """

    def __init__(self, name: str, input_names: Collection[str]) -> None:
        opsets = [onnx.helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        self.model = onnx.ModelProto(
            ir_version=_IR_VERSION, opset_import=opsets, producer_name="bagwood"
        )
        self._graph = self.model.graph
        self._n_bytes = 0
        reserved_names = set(input_names)
        self._graph.name = name
        self._names = (
            name for index in itertools.count() if (name := f"v{index}") not in reserved_names
        )

    def reserve_bytes(self, n_bytes: int) -> None:
        """Add `n_bytes` to the size estimate, to reject an oversized model before building it."""
        self._n_bytes += n_bytes
        if self._n_bytes > MAX_MODEL_BYTES:
            raise ValueError(
                f"to_onnx can't export this {self._graph.name}, which would pass the 2 GB that an "
                "ONNX model can hold. Fit fewer trees, or smaller ones with min_samples_leaf."
            )

    def add_input(self, name: str, dtype: DTypeLike, *trailing_shape: int) -> str:
        self._graph.input.append(_make_value_info(name, dtype, trailing_shape))
        return name

    def add_output(self, name: str, value: str, dtype: DTypeLike, *trailing_shape: int) -> None:
        self._graph.node.append(onnx.helper.make_node("Identity", [value], [name]))
        self._graph.output.append(_make_value_info(name, dtype, trailing_shape))

    def add_metadata(self, key: str, text: str) -> None:
        self.reserve_bytes(3 * len(text))  # Categories are in both the metadata and the encoders.
        self.model.metadata_props.add(key=key, value=text)

    def add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        name = next(self._names)
        self.reserve_bytes(array.nbytes)
        self._graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def __call__(self, operator: str, *arguments: Any, **attributes: Any) -> str:
        inputs = [
            argument if isinstance(argument, str) else self.add_constant(argument)
            for argument in arguments
        ]
        domain = _ML_DOMAIN if onnx.defs.has(operator, _ML_DOMAIN) else ""
        output_name = next(self._names)
        node = self._graph.node.add(
            op_type=operator, input=inputs, output=[output_name], domain=domain
        )
        for name, value in attributes.items():
            _add_attribute(node, name, value)
        return output_name


def _make_value_info(
    name: str, dtype: DTypeLike, trailing_shape: tuple[int, ...]
) -> onnx.ValueInfoProto:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, element_type, ["rows", *trailing_shape])


def _add_attribute(node: onnx.NodeProto, name: str, value: Any) -> None:
    """Add an attribute to `node`. An int64 array becomes INTS, and any other array a tensor."""
    if not isinstance(value, np.ndarray):
        node.attribute.append(onnx.helper.make_attribute(name, value))
    elif value.dtype == np.int64:  # make_attribute would type-check each element.
        node.attribute.add(name=name, type=onnx.AttributeProto.INTS, ints=value.tolist())
    else:
        node.attribute.append(onnx.helper.make_attribute(name, onnx.numpy_helper.from_array(value)))
