"""Layer specifications, their syntax, and their tensors. None of this requires torch."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mec_core.errors import ConfigError
from mec_core.tensors.weights import TensorSpec

MAX_LAYERS = 200
NORM_EPSILON = 1e-5
PARAMETER_NAMES = ("weight", "bias")
NORM_BUFFER_NAMES = ("running_mean", "running_var")
LSTM_TENSOR_NAMES = ("weight_ih", "weight_hh", "bias")
WIDTH_PATTERN = r"[1-9]\d{0,5}"


@dataclass(frozen=True)
class Dense:
    units: int


@dataclass(frozen=True)
class Conv:
    """A convolution with "same" padding: 1-D over a series, and 2-D over an image."""

    filters: int
    kernel: int = 3


@dataclass(frozen=True)
class MaxPool:
    size: int = 2


@dataclass(frozen=True)
class AveragePool:
    size: int = 2


@dataclass(frozen=True)
class GlobalPool:
    """The mean of each channel."""


@dataclass(frozen=True)
class Lstm:
    """An LSTM over a series. Its output is the last hidden state."""

    units: int


@dataclass(frozen=True)
class BatchNorm:
    pass


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class Relu:
    pass


@dataclass(frozen=True)
class Tanh:
    pass


Layer: TypeAlias = (
    Dense | Conv | MaxPool | AveragePool | GlobalPool | Lstm | BatchNorm | Dropout | Relu | Tanh
)

# For each layer name: its constructor, and the pattern of the arguments that follow the name.
LAYER_SYNTAX: dict[str, tuple[Callable[..., Layer], str]] = {
    "dense": (Dense, f":{WIDTH_PATTERN}"),
    "conv": (Conv, f":{WIDTH_PATTERN}(,1?[13579])?"),
    "max-pool": (MaxPool, r"(:[1-9]\d{0,2})?"),
    "average-pool": (AveragePool, r"(:[1-9]\d{0,2})?"),
    "global-pool": (GlobalPool, ""),
    "lstm": (Lstm, f":{WIDTH_PATTERN}"),
    "batch-norm": (BatchNorm, ""),
    "dropout": (Dropout, r":0?\.\d{1,6}"),
    "relu": (Relu, ""),
    "tanh": (Tanh, ""),
}


def parse_layers(model: str) -> list[Layer]:
    """Parse a space-separated list of layers, or raise `ValueError`."""
    if len(tokens := model.split()) > MAX_LAYERS:
        raise ValueError(
            f"a model can have at most {MAX_LAYERS} layers, got {len(tokens)}; use a plug-in"
        )
    return [_parse_layer(token) for token in tokens]


def _parse_layer(token: str) -> Layer:
    name, _, arguments = token.partition(":")
    if name not in LAYER_SYNTAX or not re.fullmatch(name + LAYER_SYNTAX[name][1], token, re.ASCII):
        raise ValueError(
            f"{token[:40]!r} is not a layer; use dense:UNITS, conv:FILTERS[,ODD_KERNEL], "
            "max-pool[:SIZE], average-pool[:SIZE], global-pool, lstm:UNITS, "
            "batch-norm, dropout:RATE, relu or tanh"
        )
    numbers = [float(text) if "." in text else int(text) for text in arguments.split(",") if text]
    return LAYER_SYNTAX[name][0](*numbers)


def iter_tensor_specs(layers: Sequence[Layer], shape: tuple[int, ...]) -> Iterator[TensorSpec]:
    """Yield the tensors of `layers` for inputs of `shape`, named as `torch.nn.Sequential` does."""
    for index, layer in enumerate(layers):
        match layer, shape:
            case Dense(units), _:
                yield TensorSpec(f"{index}.weight", (units, math.prod(shape)))
                yield TensorSpec(f"{index}.bias", (units,))
                shape = (units,)
            case Conv(filters, kernel), (channels, *sizes) if sizes:
                yield TensorSpec(f"{index}.weight", (filters, channels, *[kernel] * len(sizes)))
                yield TensorSpec(f"{index}.bias", (filters,))
                shape = (filters, *sizes)
            case Lstm(units), (channels, _):
                shapes = (4 * units, channels), (4 * units, units), (4 * units,)
                for name, tensor_shape in zip(LSTM_TENSOR_NAMES, shapes, strict=True):
                    yield TensorSpec(f"{index}.{name}", tensor_shape)
                shape = (units,)
            case GlobalPool(), (channels, _, *_):
                shape = (channels,)
            case BatchNorm(), _:
                for name in PARAMETER_NAMES:
                    yield TensorSpec(f"{index}.{name}", shape[:1])
                for name in NORM_BUFFER_NAMES:
                    yield TensorSpec(f"{index}.{name}", shape[:1], role="buffer")
            case MaxPool(size) | AveragePool(size), (channels, *sizes) if sizes:
                if min(sizes) < size:
                    raise ConfigError(
                        f"layer {index + 1} of the model has pool size {size} and an input of only "
                        f"{'×'.join(map(str, sizes))}; use fewer pooling layers, or larger inputs"
                    )
                shape = (channels, *(length // size for length in sizes))
            case Conv() | MaxPool() | AveragePool() | GlobalPool() | Lstm(), _:
                expected = "a series" if isinstance(layer, Lstm) else "an image or a series"
                raise ConfigError(
                    f"layer {index + 1} of the model requires {expected}, got an input of shape "
                    f"{shape}; use logistic or mlp:WIDTH, or set `window` for a log"
                )
