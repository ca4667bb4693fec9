"""A model's tensors as one flat vector, so that aggregation is plain vector arithmetic."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from mec_core.errors import MecflError

Floats: TypeAlias = NDArray[np.float32]
Array: TypeAlias = NDArray[Any]
TensorRole: TypeAlias = Literal["trained", "buffer", "frozen"]

ROLES: tuple[TensorRole, ...] = ("trained", "buffer", "frozen")
DTYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    role: TensorRole = "trained"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """The order of the tensors in the vector: trained, then buffers, then frozen."""

    tensors: tuple[TensorSpec, ...]

    @classmethod
    def from_specs(cls, tensors: Iterable[TensorSpec]) -> "Layout":
        return cls(tuple(sorted(tensors, key=lambda tensor: ROLES.index(tensor.role))))

    @cached_property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @cached_property
    def trainable_size(self) -> int:
        """The number of leading values that gradient descent updates."""
        return sum(tensor.size for tensor in self.tensors if tensor.role == "trained")

    @cached_property
    def without_frozen(self) -> "Layout":
        """The layout of an update: frozen tensors never change, so they are not sent."""
        return Layout(tuple(tensor for tensor in self.tensors if tensor.role != "frozen"))

    @cached_property
    def spans(self) -> dict[str, slice]:
        """The slice of the vector for each tensor name."""
        ends = accumulate(tensor.size for tensor in self.tensors)
        return {
            tensor.name: slice(end - tensor.size, end)
            for tensor, end in zip(self.tensors, ends, strict=True)
        }

    def split(self, vector: Floats) -> dict[str, Floats]:
        """Return a view of `vector` for each tensor name."""
        return {
            tensor.name: vector[self.spans[tensor.name]].reshape(tensor.shape)
            for tensor in self.tensors
        }


@dataclass(frozen=True, eq=False)
class Weights:
    layout: Layout
    vector: Floats

    @classmethod
    def from_tensors(cls, layout: Layout, tensors: Mapping[str, Array]) -> "Weights":
        """Copy `tensors` into a vector, matching them by name."""
        vector = np.empty(layout.size, np.float32)
        for name, view in layout.split(vector).items():
            if name not in tensors or tensors[name].shape != view.shape:
                raise MecflError(
                    f"the weights have no tensor {name!r} of shape {view.shape}; "
                    "use weights that were saved from the same model"
                )
            view[...] = tensors[name]
        return cls(layout, vector)

    def to_tensors(self) -> dict[str, Array]:
        """Return a state dict, with each tensor in its declared dtype."""
        views = self.layout.split(self.vector)
        return {
            tensor.name: views[tensor.name].astype(tensor.dtype, copy=False)
            for tensor in self.layout.tensors
        }

    def clamp_variances(self) -> "Weights":
        """Return weights without negative running variances, which quantisation can produce."""
        spans = [span for name, span in self.layout.spans.items() if name.endswith("running_var")]
        if not spans:
            return self
        vector = self.vector.copy()
        for span in spans:
            np.maximum(vector[span], 0, out=vector[span])
        return Weights(self.layout, vector)

    @cached_property
    def digest(self) -> str:
        """A non-cryptographic hash of the values. It detects drift and corruption, not forgery."""
        return xxhash.xxh3_128_hexdigest(self.vector.data)


def create_random_weights(layout: Layout, seed: int) -> Weights:
    """Draw weights uniformly within ±1/√fan-in, as torch does. Biases start at zero."""
    rng = np.random.default_rng(seed)
    vector = np.zeros(layout.size, np.float32)
    for name, tensor in layout.split(vector).items():
        if tensor.ndim > 1:
            tensor[...] = (rng.random(tensor.shape, np.float32) * 2 - 1) / math.sqrt(tensor[0].size)
        elif name.endswith((".weight", ".running_var")):  # of a batch norm layer
            tensor[...] = 1
    return Weights(layout, vector)
