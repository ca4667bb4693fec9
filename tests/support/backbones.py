"""A tiny ONNX feature extractor, and images whose class it can separate."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
FEATURE_COUNT = 8


def make_backbone_model(input_shape=("batch", 3, 16, 16), opset=17, filter_count=FEATURE_COUNT):
    """Return one convolution with a ReLU. Its output is a feature map."""
    kernel = np.random.default_rng(0).normal(size=(filter_count, 3, 3, 3)).astype("f4")
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "kernel"], ["convolved"]),
            helper.make_node("Relu", ["convolved"], ["map"]),
        ],
        "tiny",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("map", TensorProto.FLOAT, [None, filter_count, None, None])],
        [numpy_helper.from_array(kernel, "kernel")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def write_backbone(path, model=None):
    path.write_bytes((model or make_backbone_model()).SerializeToString())
    return path


def write_colour_images(directory, seed, count_per_class=12):
    rng = np.random.default_rng(seed)
    for label, colour in COLOURS.items():
        (directory / label).mkdir(parents=True)
        for index in range(count_per_class):
            pixels = rng.normal(colour, 30, size=(20, 24, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / label / f"{index}.png")
    return directory
