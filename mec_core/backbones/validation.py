"""Static validation of a backbone's graph, which servers and boards treat as untrusted input."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from mec_core.backbones.file import INPUT_NAME, MAX_BACKBONE_BYTES, OUTPUT_NAME
from mec_core.errors import ConfigError
from mec_core.job.config import MAX_IMAGE_SIZE

MAX_FEATURE_COUNT = 10_000
MAX_NODE_COUNT = 20_000
STANDARD_DOMAINS = "", "ai.onnx"
_RANDOM_OPERATOR_PREFIXES = "Random", "Bernoulli", "Multinomial"


class BackboneShape(NamedTuple):
    image_shape: tuple[int, ...]  # channels, height, width
    feature_count: int


def parse_graph(graph: bytes) -> onnx.ModelProto:
    """Parse `graph`, and require self-contained, deterministic, standard operators."""
    if len(graph) > MAX_BACKBONE_BYTES:
        raise make_backbone_error(
            f"has {len(graph) >> 20:,} MiB, and the limit is {MAX_BACKBONE_BYTES >> 20:,} MiB",
            "use a smaller model",
        )
    try:
        model = onnx.load_model_from_string(graph)
    except DecodeError:
        raise make_backbone_error("is not an ONNX model", "export it again") from None
    if len(model.graph.node) > MAX_NODE_COUNT:
        raise make_backbone_error(f"has over {MAX_NODE_COUNT:,} nodes", "use a smaller model")
    if model.functions:
        raise make_backbone_error("defines its own operators", "export it with inlined functions")
    for node in model.graph.node:
        _validate_node(node)
    # External data is a path, which would make onnxruntime read any file on a board.
    if any(t.external_data or t.data_location == t.EXTERNAL for t in _iter_tensors(model.graph)):
        raise make_backbone_error("has external data", "save it as one file")
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        cause = str(error).strip().splitlines()[0][:200]
        raise make_backbone_error(f"is not valid ONNX ({cause})", "export it again") from None
    return model


def validate_backbone(graph: bytes) -> BackboneShape:
    """Check that `graph` has the interface of a backbone file, and return its dimensions."""
    model = parse_graph(graph)
    inputs, outputs = list(model.graph.input), list(model.graph.output)
    if [value.name for value in (*inputs, *outputs)] != [INPUT_NAME, OUTPUT_NAME]:
        raise make_backbone_error("was not prepared by mecfl", "submit its .onnx file")
    image_shape, feature_shape = get_dimensions(inputs[0])[1:], get_dimensions(outputs[0])[1:]
    validate_image_shape(image_shape)
    if len(feature_shape) != 1 or not 0 < math.prod(feature_shape) <= MAX_FEATURE_COUNT:
        raise make_backbone_error(
            f"outputs features of shape {feature_shape}",
            f"output one vector of at most {MAX_FEATURE_COUNT:,} values for each image",
        )
    return BackboneShape(image_shape, feature_shape[0])


def validate_image_shape(shape: tuple[int, ...]) -> None:
    """Raise `ConfigError` unless `shape` is that of one greyscale or colour image."""
    if (
        len(shape) != 3
        or shape[0] not in (1, 3)
        or not 0 < min(shape) <= max(shape) <= MAX_IMAGE_SIZE
    ):
        raise make_backbone_error(
            f"takes examples of shape {shape}",
            "it must take a batch of shape (examples, channels, height, width), with 1 or 3 "
            f"channels and sides of at most {MAX_IMAGE_SIZE}",
        )


def get_dimensions(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    """Return the declared shape of `value`, with 0 for a dynamic dimension."""
    return tuple(max(0, dimension.dim_value) for dimension in value.type.tensor_type.shape.dim)


def get_opset(model: onnx.ModelProto) -> int:
    """Return the version of the standard operators that `model` imports."""
    versions = [item.version for item in model.opset_import if item.domain in STANDARD_DOMAINS]
    return max(versions, default=0)


def make_backbone_error(cause: str, remedy: str) -> ConfigError:
    return ConfigError(f"the backbone {cause}; {remedy}")


def _validate_node(node: onnx.NodeProto) -> None:
    operator = f"{node.op_type[:60]!r}"
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
        raise make_backbone_error(
            f"uses the custom operator {operator}", "export it with standard ONNX operators"
        )
    has_subgraph = any(item.HasField("g") or item.graphs for item in node.attribute)
    if has_subgraph or node.op_type.startswith(_RANDOM_OPERATOR_PREFIXES):
        raise make_backbone_error(
            f"uses the operator {operator}", "export it without control flow or randomness"
        )


def _iter_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    sparse_tensors = list(graph.sparse_initializer)
    yield from graph.initializer
    for attribute in (item for node in graph.node for item in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        sparse_tensors += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for sparse_tensor in sparse_tensors:
        yield from (sparse_tensor.values, sparse_tensor.indices)
