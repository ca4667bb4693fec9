"""The family of sequential networks: the built-in models and lists of layers."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mec_core.models import layers
from mec_core.models.base import ModelFamily, ModelProvider
from mec_core.models.layers import WIDTH_PATTERN, Layer
from mec_core.tasks.base import Task
from mec_core.tasks.registry import get_task
from mec_core.tensors.weights import Layout, Weights

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.job.plan import Plan
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

# Linear classifiers, each trained with the loss of the same name.
MARGIN_MODELS = ("perceptron", "passive-aggressive")
DEFAULT_CNN_WIDTH = 128
MIN_POOLED_LENGTH = 16
# In multiply-adds: the memory traffic of one activation, and the overhead of one layer per batch.
ACTIVATION_COST = 60
LAYER_COST = 300_000

_BUILT_IN_PATTERN = re.compile(
    rf"logistic|linear|mlp:{WIDTH_PATTERN}(,{WIDTH_PATTERN}){{0,63}}|cnn(:{WIDTH_PATTERN})?|"
    + "|".join(MARGIN_MODELS),
    re.ASCII,
)


class SequentialFamily(ModelFamily):
    name = "sequential"
    syntax = (
        "logistic, linear, mlp:WIDTH[,WIDTH...], cnn[:WIDTH], perceptron, passive-aggressive "
        "or a list of layers"
    )

    def __init__(self, model: str, hidden_layers: Sequence[Layer]) -> None:
        super().__init__(model)
        self.hidden_layers = tuple(hidden_layers)

    @classmethod
    def parse(cls, model: str) -> SequentialFamily | None:
        model = model.lower()
        if _BUILT_IN_PATTERN.fullmatch(model):
            return cls(model, _expand_built_in(model))
        if " " in model or model.partition(":")[0] in layers.LAYER_SYNTAX:
            return cls(model, layers.parse_layers(model))
        return None

    def validate_job(self, job: Job) -> None:
        if self.model in MARGIN_MODELS and not get_task(job.task).min_class_count:
            raise ValueError(
                f'model = "{self.model}" requires class labels, got task = "{job.task}"; '
                'use model = "linear"'
            )
        if layers.BatchNorm() not in self.hidden_layers:
            return
        if job.batch_size == 1:
            raise ValueError("batch-norm requires batch_size >= 2, got 1; raise batch_size")
        if job.privacy == "record":
            raise ValueError(
                "batch-norm mixes the examples of a batch, which voids DP-SGD "
                '(privacy = "record"); remove those layers'
            )

    def get_loss_name(self, task: Task) -> str:
        return self.model if self.model in MARGIN_MODELS else task.loss_name

    def get_layers(self, plan: Plan) -> tuple[Layer, ...]:
        """Return the hidden layers and the output layer, whose width depends on the data."""
        hidden_layers = self.hidden_layers
        if self.model.partition(":")[0] == "cnn" and len(plan.input_shape) == 2:
            hidden_layers = (*_build_series_convolutions(plan), *hidden_layers[-2:])
        return (*hidden_layers, layers.Dense(plan.output_count))

    def create_initial_weights(self, plan: Plan, devices: ModelProvider) -> Weights:
        weights = super().create_initial_weights(plan, devices)
        # Zero outputs are an unlabelled task's naive predictor. A linear head on a backbone has a
        # convex loss, so random weights would only be noise for it to unlearn.
        if not plan.task.requires_labels or (plan.job.backbone and not self.hidden_layers):
            weights.vector[plan.layout.spans[f"{len(self.get_layers(plan)) - 1}.weight"]] = 0
        return weights

    def get_layout(self, plan: Plan) -> Layout:
        return Layout.from_specs(layers.iter_tensor_specs(self.get_layers(plan), plan.input_shape))

    def estimate_relative_cost(self, plan: Plan) -> float:
        job, model_layers, model_size = plan.job, self.get_layers(plan), plan.layout.size
        pixel_count = math.prod(plan.input_shape[1:])
        cost = (LAYER_COST * len(model_layers) + 4 * model_size) / job.batch_size + model_size
        sizes = {tensor.name: tensor.size for tensor in plan.layout.tensors}
        for index, layer in enumerate(model_layers):
            match layer:
                case layers.Conv(filters):
                    cost += pixel_count * (sizes[f"{index}.weight"] + ACTIVATION_COST * filters)
                case layers.MaxPool(size) | layers.AveragePool(size):
                    pixel_count //= size ** (len(plan.input_shape) - 1)
                case layers.Lstm():
                    cost += pixel_count * (
                        sizes[f"{index}.weight_ih"] + sizes[f"{index}.weight_hh"]
                    )
        return cost * job.epochs * job.participation

    def add_onnx_body(
        self, graph: OnnxGraphBuilder, plan: Plan, weights: Weights, traced: bytes
    ) -> str:
        tensors, x = weights.clamp_variances().to_tensors(), graph.MODEL_INPUTS
        axis_count = len(plan.input_shape) - 1  # of an image or a series
        for index, layer in enumerate(self.get_layers(plan)):
            names = (f"{index}.{n}" for n in (*layers.PARAMETER_NAMES, *layers.NORM_BUFFER_NAMES))
            operands = [tensors[name] for name in names if name in tensors]
            match layer:
                case layers.Dense():
                    x = graph.add_node("Gemm", graph.add_node("Flatten", x), *operands, transB=1)
                case layers.Conv(_, kernel):
                    x = graph.add_node("Conv", x, *operands, pads=[kernel // 2] * 2 * axis_count)
                case layers.MaxPool(size) | layers.AveragePool(size):
                    window = [size] * axis_count
                    x = graph.add_node(type(layer).__name__, x, kernel_shape=window, strides=window)
                case layers.GlobalPool():
                    x = graph.add_node("Flatten", graph.add_node("GlobalAveragePool", x))
                case layers.Lstm():
                    x = graph.add_lstm(
                        x, *(tensors[f"{index}.{n}"] for n in layers.LSTM_TENSOR_NAMES)
                    )
                case layers.BatchNorm():
                    epsilon = layers.NORM_EPSILON
                    x = graph.add_node("BatchNormalization", x, *operands, epsilon=epsilon)
                case layers.Relu() | layers.Tanh():
                    x = graph.add_node(type(layer).__name__, x)
        return x


def _expand_built_in(model: str) -> list[Layer]:
    """Return the hidden layers of a model that matches `_BUILT_IN_PATTERN`."""
    name, _, widths = model.partition(":")
    hidden_layers: list[Layer] = []
    if name == "cnn":  # RAFL, section V-C, whose network is cnn:2048
        for filters in (32, 64):
            hidden_layers += [layers.Conv(filters, 5), layers.MaxPool(), layers.Relu()]
        widths = widths or str(DEFAULT_CNN_WIDTH)
    for width in filter(None, widths.split(",")):
        hidden_layers += [layers.Dense(int(width)), layers.Relu()]
    return hidden_layers


def _build_series_convolutions(plan: Plan) -> list[Layer]:
    """Return the layers of `cnn` for a series, up to its dense layer."""
    result: list[Layer] = []
    length = plan.input_shape[1]
    for filters in (32, 64):
        result += [layers.Conv(filters, 5), layers.Relu()]
        if length >= MIN_POOLED_LENGTH:
            result.append(layers.MaxPool())
            length //= 2
    result += [layers.Conv(64, 5), layers.Relu()]
    # A label does not depend on where in the window a pattern occurs, but the next value does.
    return [*result, layers.GlobalPool()] if plan.task.requires_labels else result
