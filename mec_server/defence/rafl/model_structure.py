"""The layers of a model's flat vector that the checks read, inferred from tensor shapes alone."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mec_core.tensors.weights import Floats, Layout, TensorSpec

MAX_LARGE_MODEL_NOISE = 0.125  # the `cosine_noise` of 64 degrees of freedom
MAX_LAYER_GROUPS = 4  # a deeper network is ranked in this many groups of consecutive layers
MIN_LAYER_SIZE = 64  # the mean rank of fewer values is dominated by sampling error


@dataclass(frozen=True)
class ModelStructure:
    layer_spans: tuple[range, ...]  # the coordinates that are ranked together
    # Both are empty unless the outputs can be classes.
    output_span: range  # the output layer's weights, and then its biases
    output_bias_span: range
    # The standard deviation of the cosine between unrelated updates: 1 / √(degrees of freedom).
    cosine_noise: float

    def split_output_rows(self, values: Floats) -> Floats:
        """Return the values of `output_span` with a row for each class, which ends in its bias."""
        class_count = len(self.output_bias_span)
        weights = values[:-class_count].reshape(class_count, -1)
        return np.concatenate([weights, values[-class_count:, None]], axis=1)


@lru_cache(8)
def infer_model_structure(layout: Layout) -> ModelStructure:
    tensors = [tensor for tensor in layout.tensors if tensor.role == "trained"]
    dense_indices = [index for index, tensor in enumerate(tensors) if len(tensor.shape) == 2]
    output_count, output_span, output_bias_span = 0, range(0), range(0)
    if dense_indices:
        output_layer, *following = tensors[dense_indices[-1] :]
        output_count = output_layer.shape[0]
        if output_count >= 2 and following and following[0].shape == (output_count,):
            output_span = _get_span(layout, output_layer, following[0])
            output_bias_span = _get_span(layout, following[0], following[0])

    # The inputs and outputs limit the degrees of freedom, however wide the hidden layers are.
    # A convolution's shape does not give its input's size, so the widest layer stands for it.
    matrices = [tensor for tensor in tensors if tensor.shape[1:]]
    input_layers = matrices if matrices and matrices[0].shape[2:] else matrices[:1]
    fan_in = max((tensor.size // tensor.shape[0] for tensor in input_layers), default=0)
    degrees_of_freedom = fan_in * max(output_count - 1, 1) or layout.trainable_size
    return ModelStructure(
        layer_spans=_group_layers(layout, tensors) or (range(layout.trainable_size),),
        output_span=output_span,
        output_bias_span=output_bias_span,
        cosine_noise=1 / math.sqrt(max(degrees_of_freedom, 1)),
    )


def _group_layers(layout: Layout, tensors: list[TensorSpec]) -> tuple[range, ...]:
    """Skip a layer with one output: all its coordinates are proportional to one residual."""
    layers = [
        tensor
        for tensor in tensors
        if len(tensor.shape) > 1 and tensor.shape[0] > 1 and tensor.size >= MIN_LAYER_SIZE
    ]
    groups = np.array_split(np.arange(len(layers)), MAX_LAYER_GROUPS)
    return tuple(
        _get_span(layout, layers[group[0]], layers[group[-1]]) for group in groups if len(group)
    )


def _get_span(layout: Layout, first: TensorSpec, last: TensorSpec) -> range:
    return range(layout.spans[first.name].start, layout.spans[last.name].stop)
