"""Converts a timm model or a user's ONNX model to the graph of a backbone file."""

import logging
import re
import warnings
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper, version_converter

from edge_agent.backbones.extractor import FeatureExtractor
from mec_core.backbones.file import INPUT_NAME, OUTPUT_NAME
from mec_core.backbones.validation import (
    get_dimensions,
    get_opset,
    make_backbone_error,
    parse_graph,
    validate_backbone,
    validate_image_shape,
)
from mec_core.errors import ConfigError, MecflError
from mec_core.optional_imports import require_dependency
from mec_core.tensors.onnx_builder import IR_VERSION, OPSET

DEFAULT_IMAGE_SIZE = 128  # for a model that takes any size: a third of the time of the usual 224
MAX_DEFAULT_TRANSFORMER_SIZE = 256
_TIMM_OPSET = 18  # the oldest that torch's exporter writes, and the newest of `IR_VERSION`


def convert_timm_model(name: str, image_size: int | None) -> bytes:
    """Download the timm model `name`, and return it without its classifier as a backbone graph."""
    with require_dependency("A timm backbone", "backbones"):
        import onnxscript  # noqa: F401
        import timm
        import torch

    try:
        config = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
        options: dict[str, Any] = {"pretrained": True, "num_classes": 0}
        if config and config.fixed_input_size:
            image_size = image_size or choose_transformer_image_size(name, config.input_size[-1])
            options |= {"img_size": image_size} if image_size else {}
        module: Any = timm.create_model(name, **options).eval()
    except Exception as error:  # timm and its download client raise many unrelated types
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise ConfigError(
            f'backbone = "timm/{name}" cannot be fetched ({cause}); check the name and the '
            "connection to huggingface.co, or give an .onnx file"
        ) from None
    data_config = module.pretrained_cfg  # its input size and normalisation
    channel_count, height, width = data_config["input_size"]
    if not data_config.get("fixed_input_size"):
        height = width = DEFAULT_IMAGE_SIZE
    example = torch.rand(2, channel_count, image_size or height, image_size or width)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                (example,),
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                opset_version=_TIMM_OPSET,
                verbose=False,
            )
    except RuntimeError as error:
        raise make_backbone_error(
            f"cannot be exported at size {example.shape[2]} ({type(error).__name__})",
            "change `image_size`, or use another model",
        ) from None
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    graph = model.SerializeToString()
    return convert_onnx_model(graph, None, data_config["mean"], data_config["std"])


def choose_transformer_image_size(name: str, own_size: int) -> int | None:
    """Return a smaller input size for a ViT whose own is too slow for a board, and otherwise None.

    It is the largest size up to `DEFAULT_IMAGE_SIZE` that has an even number of patches on a side.
    """
    match = re.match(r"vit_.*patch(\d+)", name)
    if not match or own_size <= MAX_DEFAULT_TRANSFORMER_SIZE:
        return None
    return DEFAULT_IMAGE_SIZE - DEFAULT_IMAGE_SIZE % (2 * int(match[1]))


def convert_onnx_model(
    graph: bytes,
    image_size: int | None,
    mean: tuple[float, ...] = (0,),
    deviation: tuple[float, ...] = (1,),
) -> bytes:
    """Return a backbone graph that feeds (pixels / 255 − `mean`) / `deviation` to `graph`."""
    model = parse_graph(graph)
    if get_opset(model) < OPSET:  # an exported model appends its head to this graph
        try:
            model = version_converter.convert_version(model, OPSET)
        except (RuntimeError, version_converter.ConvertError):
            raise make_backbone_error(
                f"has opset {get_opset(model)}", f"export it with opset {OPSET} or later"
            ) from None
    constant_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constant_names]
    if len(inputs) != 1 or len(model.graph.output) != 1:
        raise make_backbone_error(
            f"has {len(inputs)} inputs and {len(model.graph.output)} outputs",
            "it must have one of each",
        )
    if any(
        v.type.tensor_type.elem_type != TensorProto.FLOAT for v in (*inputs, *model.graph.output)
    ):
        raise make_backbone_error("has an input or output that is not float32", "convert it")
    image_shape = _resolve_image_shape(get_dimensions(inputs[0])[1:], image_size)
    _wrap_graph(model, inputs[0].name, image_shape, mean, deviation)
    feature_count = _measure_feature_count(model, image_shape)
    model.graph.output[0].CopyFrom(_make_value_info(OUTPUT_NAME, feature_count))
    validate_backbone(result := bytes(model.SerializeToString()))
    return result


def _resolve_image_shape(declared: tuple[int, ...], image_size: int | None) -> tuple[int, ...]:
    defaults = 3, *[image_size or DEFAULT_IMAGE_SIZE] * 2
    if len(declared) == len(defaults):
        declared = tuple(size or default for size, default in zip(declared, defaults, strict=True))
    validate_image_shape(declared)
    if image_size and declared[1:] != defaults[1:]:
        raise make_backbone_error(
            f"takes images of {declared[2]}×{declared[1]}", f"remove image_size = {image_size}"
        )
    return declared


def _wrap_graph(
    model: onnx.ModelProto,
    input_name: str,
    image_shape: tuple[int, ...],
    mean: tuple[float, ...],
    deviation: tuple[float, ...],
) -> None:
    """Add the normalisation and the pooling, and move the graph's names under one prefix."""
    prefix = "backbone/model/"
    graph = compose.add_prefix_graph(model.graph, prefix, inplace=True)
    output_name, is_feature_map = graph.output[0].name, len(get_dimensions(graph.output[0])) == 4
    constants = {"offset": 255 * np.array(mean), "factor": 1 / (255 * np.array(deviation))}
    for name, values in constants.items():
        array = values.astype(np.float32).reshape(-1, 1, 1)
        graph.initializer.append(numpy_helper.from_array(array, f"backbone/{name}"))
    pooling = "GlobalAveragePool" if is_feature_map else "Identity"
    nodes = [
        helper.make_node("Sub", [INPUT_NAME, "backbone/offset"], ["backbone/centred"]),
        helper.make_node("Mul", ["backbone/centred", "backbone/factor"], [prefix + input_name]),
        *graph.node,
        helper.make_node(pooling, [output_name], ["backbone/pooled"]),
        helper.make_node("Flatten", ["backbone/pooled"], [OUTPUT_NAME]),
    ]
    for item in (*nodes, *graph.initializer, graph):  # these hold the exporter's file paths
        for field in {"metadata_props", "doc_string"}.intersection(item.DESCRIPTOR.fields_by_name):
            item.ClearField(field)
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.input.append(_make_value_info(INPUT_NAME, *image_shape))
    graph.output.append(_make_value_info(OUTPUT_NAME, "features"))
    model.ir_version = max(model.ir_version, IR_VERSION)


def _measure_feature_count(model: onnx.ModelProto, image_shape: tuple[int, ...]) -> int:
    """Run the graph, and check that an image has the same features alone and in a batch."""
    images = np.random.default_rng(0).integers(256, size=(3, *image_shape))
    try:
        extractor = FeatureExtractor(model.SerializeToString())
        single, batch = extractor.run_batch(images[:1]), extractor.run_batch(images)
    except MecflError as error:
        raise ConfigError(
            f"{' '.join(str(error).split())}; it must take batches of any size, of images of "
            f"shape {image_shape}"
        ) from None
    is_consistent = len(single) == 1 and batch.shape == (3, single.shape[1])
    if not (is_consistent and np.allclose(single, batch[:1], atol=1e-3 * np.abs(single).max())):
        raise make_backbone_error(
            "gives an image other features in a batch than alone, or non-finite ones",
            "export it in evaluation mode, with a dynamic batch size",
        )
    return int(single.shape[1])


def _make_value_info(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["examples", *shape])
