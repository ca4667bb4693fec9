"""A builder for ONNX graphs. Importing `onnx` is slow, so only export imports this module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from mec_core.tensors.weights import Array

OPSET = 17
IR_VERSION = 8  # the newest that onnxruntime on a Jetson Nano reads


class OnnxGraphBuilder:
    """Each `add_` method returns the name of the value that it defines."""

    MODEL_INPUTS = "mecfl/inputs"  # the preprocessed inputs
    TRACED_OUTPUTS = "mecfl/outputs"  # the raw outputs of a traced model

    def __init__(self) -> None:
        self._graph = helper.make_graph([], "mecfl", [], [])
        self._opset = OPSET

    def add_node(
        self, operator: str, *inputs: str | Array, output: str = "", **attributes: Any
    ) -> str:
        """Append a node. Each input is the name of a value, or a constant array."""
        output = output or f"mecfl/{len(self._graph.node)}"
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_nan_to_zero(self, values: str) -> str:
        return self.add_node(
            "Where", self.add_node("IsNaN", values), np.zeros((), np.float32), values
        )

    def add_clip(self, values: str, limit: float) -> str:
        return self.add_node("Clip", values, *(np.array(v, np.float32) for v in (-limit, limit)))

    def add_lstm(self, inputs: str, weight_ih: Array, weight_hh: Array, bias: Array) -> str:
        """Add an LSTM over inputs of shape (examples, channels, time), with torch's tensors.

        The result is its last hidden state.
        """

        def reorder_gates(tensor: Array) -> Array:  # from i, f, g, o to ONNX's i, o, f, g
            return tensor.reshape(4, -1)[[0, 3, 1, 2]].reshape(1, *tensor.shape)

        biases = np.concatenate([reorder_gates(bias), np.zeros_like(bias)[None]], axis=1)
        states = self.add_node(
            "LSTM",
            self.add_node("Transpose", inputs, perm=[2, 0, 1]),
            *(reorder_gates(weight_ih), reorder_gates(weight_hh), biases),
            hidden_size=weight_hh.shape[1],
        )
        last_state = self.add_node("Gather", states, np.array(-1), axis=0)
        return self.add_node("Reshape", last_state, np.array([-1, weight_hh.shape[1]]))

    def add_input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> str:
        """Declare an input. `shape` excludes the batch axis; the dtype of strings is `object`."""
        self._graph.input.append(_make_value_info(name, dtype, shape))
        return name

    def add_output(self, name: str, dtype: DTypeLike, shape: Sequence[int] = ()) -> str:
        """Declare an output, with arguments as in `add_input`."""
        self._graph.output.append(_make_value_info(name, dtype, shape))
        return name

    def add_traced_model(self, traced: bytes) -> str:
        """Append a serialised ONNX model from `MODEL_INPUTS` to `TRACED_OUTPUTS`."""
        model = onnx.load_from_string(traced)
        traced_graph = model.graph
        # The operators that mecfl itself adds are the same in every later opset.
        self._opset = max(OPSET, *(item.version for item in model.opset_import if not item.domain))
        self._graph.node.extend(traced_graph.node)
        self._graph.initializer.extend(traced_graph.initializer)
        return self.TRACED_OUTPUTS

    def serialise(self, metadata: dict[str, str]) -> bytes:
        opsets = [helper.make_opsetid("", self._opset), helper.make_opsetid("ai.onnx.ml", 2)]
        model = helper.make_model(
            self._graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="mecfl"
        )
        helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())

    def _add_constant(self, array: Array) -> str:
        name = f"mecfl/constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name


def _make_value_info(name: str, dtype: DTypeLike, shape: Sequence[int]) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, ["examples", *shape])
