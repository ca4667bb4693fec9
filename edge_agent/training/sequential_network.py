"""The sequential family in torch: convolutions, LSTMs, batch normalisation and DP-SGD."""

import secrets
import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from edge_agent.training.autograd_network import AutogradNetwork
from edge_agent.training.dp_sgd import GhostClippingGradient, PerExampleGradient, PrivateGradient
from edge_agent.training.torch_backend import get_tensor_views
from mec_core.job.plan import Plan
from mec_core.models import layers


class SequentialNetwork(AutogradNetwork):
    """Runs the layers through `torch.nn.functional`, without the overhead of modules."""

    def __init__(
        self, plan: Plan, model_layers: Sequence[layers.Layer], flat: torch.Tensor, seed: int | None
    ) -> None:
        super().__init__(plan, flat, seed)
        self._layers = model_layers
        self._generator: torch.Generator | None = None

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        x, is_training = inputs, self._seed is not None
        for index, layer in enumerate(self._layers):
            match layer:
                case layers.Dense():
                    x = F.linear(x.flatten(1), *self._get_weight_and_bias(index))
                case layers.Conv() if x.ndim == 3:
                    x = F.conv1d(x, *self._get_weight_and_bias(index), padding="same")
                case layers.Conv():
                    # Torch's CPU kernels for this memory format take half the time.
                    x = x.to(memory_format=torch.channels_last)
                    x = F.conv2d(x, *self._get_weight_and_bias(index), padding="same")
                case layers.MaxPool(size):
                    x = (F.max_pool1d if x.ndim == 3 else F.max_pool2d)(x, size)
                case layers.AveragePool(size):
                    x = (F.avg_pool1d if x.ndim == 3 else F.avg_pool2d)(x, size)
                case layers.GlobalPool():
                    x = x.flatten(2).mean(2)
                case layers.Lstm(units):
                    x = self._run_lstm(index, x, units)
                case layers.BatchNorm():
                    mean, variance = (
                        self._tensors[f"{index}.{name}"] for name in layers.NORM_BUFFER_NAMES
                    )
                    weight, bias = self._get_weight_and_bias(index)
                    x = F.batch_norm(x, mean, variance, weight, bias, is_training)
                case layers.Dropout(rate) if is_training:
                    x = x * self._draw_dropout_mask(x, 1 - rate)
                case layers.Relu():
                    x = F.relu(x)
                case layers.Tanh():
                    x = x.tanh()
        return x

    def _run_lstm(self, index: int, x: torch.Tensor, units: int) -> torch.Tensor:
        tensors = [self._tensors[f"{index}.{name}"] for name in layers.LSTM_TENSOR_NAMES]
        tensors.append(torch.zeros_like(tensors[-1]))  # torch's second bias is redundant
        state = x.new_zeros(1, len(x), units)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # cuDNN copies weights that are not in its own layout
            options = True, 1, 0.0, torch.is_grad_enabled(), False, False  # as nn.LSTM passes them
            return torch.lstm(x.permute(2, 0, 1), (state, state), tensors, *options)[1][0]

    def _draw_dropout_mask(self, x: torch.Tensor, keep_probability: float) -> torch.Tensor:
        self._generator = self._generator or torch.Generator(x.device).manual_seed(self._seed or 0)
        mask = torch.empty_like(x).bernoulli_(keep_probability, generator=self._generator)
        return mask.div_(keep_probability)

    def _get_weight_and_bias(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._tensors[f"{index}.weight"], self._tensors[f"{index}.bias"]


def create_private_gradient(
    plan: Plan, model_layers: Sequence[layers.Layer], flat: torch.Tensor
) -> PrivateGradient:
    # Opacus supports neither an LSTM's fused kernel nor several inputs for one record.
    has_lstm = any(isinstance(layer, layers.Lstm) for layer in model_layers)
    if has_lstm or not plan.task.requires_labels:
        network = SequentialNetwork(plan, model_layers, flat, secrets.randbits(63))
        return PerExampleGradient(plan, flat, network)
    return GhostClippingGradient(plan, flat, _build_module(plan, model_layers, flat))


def _build_module(
    plan: Plan, model_layers: Sequence[layers.Layer], flat: torch.Tensor
) -> nn.Module:
    """Return the model as modules, which Opacus requires, with weights that are views of `flat`."""
    shapes = {tensor.name: tensor.shape for tensor in plan.layout.tensors}
    module = nn.Sequential()
    for index, layer in enumerate(model_layers):
        weight_shape = shapes.get(f"{index}.weight", ())
        module.append(_build_layer(layer, weight_shape, is_series=len(plan.input_shape) == 2))
    tensors = get_tensor_views(plan.layout, flat)
    for name, parameter in module.named_parameters():
        parameter.data = tensors[name]
    return module


def _build_layer(layer: layers.Layer, weight_shape: tuple[int, ...], is_series: bool) -> nn.Module:
    match layer:
        case layers.Dense(units):
            dense = nn.Linear(weight_shape[1], units)
            dense.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(1))
            return dense
        case layers.Conv(filters, kernel):
            conv_type = nn.Conv1d if is_series else nn.Conv2d
            return conv_type(weight_shape[1], filters, kernel, padding=kernel // 2)
        case layers.MaxPool(size):
            return (nn.MaxPool1d if is_series else nn.MaxPool2d)(size)
        case layers.AveragePool(size):
            return (nn.AvgPool1d if is_series else nn.AvgPool2d)(size)
        case layers.GlobalPool():
            pool = nn.AdaptiveAvgPool1d(1) if is_series else nn.AdaptiveAvgPool2d(1)
            return nn.Sequential(pool, nn.Flatten())
        case layers.Dropout(rate):
            return nn.Dropout(rate)
        case layers.Relu():
            return nn.ReLU()
        case layers.Tanh():
            return nn.Tanh()
    raise AssertionError(f"{layer} does not support ghost clipping")
