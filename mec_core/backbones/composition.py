"""Joins a backbone and a trained head into one ONNX model."""

import json

import onnx
from onnx import helper, version_converter

from mec_core.backbones.file import INPUT_NAME, OUTPUT_NAME
from mec_core.backbones.validation import get_dimensions, get_opset, parse_graph
from mec_core.data.schema import Schema


def prepend_backbone(
    backbone_graph: bytes, head_graph: bytes, schema: Schema
) -> tuple[bytes, Schema]:
    """Return a model from images to the head's outputs, and `schema` with images as its input."""
    backbone, head = parse_graph(backbone_graph), onnx.load_model_from_string(head_graph)
    image_shape = get_dimensions(backbone.graph.input[0])[1:]
    metadata = {item.key: item.value for item in head.metadata_props}
    if get_opset(head) < get_opset(backbone):
        head = version_converter.convert_version(head, get_opset(backbone))
    (head_input,) = head.graph.input
    for node in head.graph.node:
        node.input[:] = [OUTPUT_NAME if name == head_input.name else name for name in node.input]
    nodes = [helper.make_node("Identity", [head_input.name], [INPUT_NAME])]
    nodes += [*backbone.graph.node, *head.graph.node]
    del head.graph.node[:], head.graph.value_info[:]
    head.graph.node.extend(nodes)
    head.graph.initializer.extend(backbone.graph.initializer)
    head_input.type.CopyFrom(backbone.graph.input[0].type)
    head.ir_version = max(head.ir_version, backbone.ir_version)
    helper.set_model_props(head, metadata | {"shape": json.dumps(image_shape)})

    # The graph normalises the pixels itself.
    scaling = {"mean": (0.0,) * image_shape[0], "scale": (1.0,) * image_shape[0]}
    image_schema = schema.model_copy(update={"shape": image_shape, **scaling})
    return bytes(head.SerializeToString()), image_schema
