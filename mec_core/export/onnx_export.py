"""ONNX export without torch: the preprocessing, then the family's body, then the task's head."""

import json

import numpy as np
from onnx import TensorProto

from mec_core.export.serialisation import describe_model
from mec_core.job.plan import Plan
from mec_core.tensors.onnx_builder import OnnxGraphBuilder
from mec_core.tensors.weights import Weights


def export_onnx(plan: Plan, weights: Weights, traced: bytes = b"") -> bytes:
    """Return a serialised ONNX model from raw inputs to predictions.

    `traced` is the result of `trace_model`, for a family that requires it.
    """
    graph = OnnxGraphBuilder()
    task = plan.task.with_calibration(plan.data, weights)
    features = _add_preprocessing(graph, plan)
    if plan.job.window:
        channels_first = graph.add_node("Transpose", features, perm=[0, 2, 1])
        features = task.add_onnx_inputs(graph, plan.data, channels_first)
    graph.add_node("Identity", features, output=graph.MODEL_INPUTS)
    task.add_onnx_head(graph, plan.data, plan.family.add_onnx_body(graph, plan, weights, traced))
    metadata = {key: json.dumps(value) for key, value in describe_model(plan, weights).items()}
    return graph.serialise(metadata)


def _add_preprocessing(graph: OnnxGraphBuilder, plan: Plan) -> str:
    """Add the scaling and one-hot encoding that `Schema` defines. A time axis comes before them."""
    schema, time_shape = plan.data, (plan.job.window,) if plan.job.window else ()
    features, axis = [], 1 + len(time_shape)
    if schema.mean:
        shape = (len(schema.numeric_columns),) if schema.columns else schema.shape
        mean, inverse_scale = schema.get_scaling()
        centred = graph.add_node("Sub", graph.add_input("x", np.float32, time_shape + shape), mean)
        scaled = graph.add_node("Mul", centred, inverse_scale)
        if not plan.task.handles_missing_values:
            scaled = graph.add_nan_to_zero(scaled)
            scaled = graph.add_clip(scaled, schema.input_limit) if schema.input_limit else scaled
        features.append(scaled)
    if schema.categorical_columns:
        graph.add_input("categories", object, [*time_shape, len(schema.categorical_columns)])
    for index, column in enumerate(schema.categorical_columns):
        codes = np.arange(len(column.categories))
        code = graph.add_node(
            "LabelEncoder",
            graph.add_node("Gather", "categories", np.array([index]), axis=axis),
            domain="ai.onnx.ml",
            keys_strings=column.categories,
            values_int64s=codes.tolist(),
            default_int64=-1,
        )
        one_hot = graph.add_node("Equal", code, codes)
        features.append(graph.add_node("Cast", one_hot, to=TensorProto.FLOAT))
    return graph.add_node("Concat", *features, axis=axis)
