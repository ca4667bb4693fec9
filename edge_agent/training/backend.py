"""The array library that a model runs on: NumPy, or torch in `torch_backend`.

Losses and optimisers are written once, with the operators and functions that both libraries have.
"""

import sys
from typing import Any, TypeAlias

import numpy as np

from mec_core.tensors.weights import Array, Layout, Weights

Tensor: TypeAlias = Any  # a NumPy array or a torch tensor

BLOCK_SIZE = 100_000  # stays in the CPU's cache between the operations of an optimiser step


class Backend:
    """Converts between NumPy arrays and a library's tensors. This base class is NumPy's own."""

    def from_numpy(self, array: Array) -> Tensor:
        return array

    def to_flat_tensor(self, weights: Weights) -> Tensor:
        """Return `weights` as one tensor, which may share their memory."""
        return weights.vector

    def to_weights(self, layout: Layout, flat: Tensor) -> Weights:
        """Invert `to_flat_tensor`."""
        return Weights(layout, flat)

    def get_trainable_size(self, layout: Layout, flat: Tensor) -> int:
        """Return the number of leading values of `flat` that an optimiser updates."""
        return layout.trainable_size

    def split_blocks(self, size: int) -> list[slice]:
        """Divide `size` values into the blocks on which element-wise operations are fastest."""
        return [slice(start, min(size, start + BLOCK_SIZE)) for start in range(0, size, BLOCK_SIZE)]


NUMPY_BACKEND = Backend()


def get_namespace(tensor: Tensor) -> Any:
    """Return the module of `tensor`: `numpy` or `torch`. By convention it is bound to `xp`."""
    return np if isinstance(tensor, np.ndarray) else sys.modules["torch"]


def copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.copy() if isinstance(tensor, np.ndarray) else tensor.clone()


def get_row_indices(tensor: Tensor) -> Tensor:
    """Return the indices of the first axis of `tensor`, on its device."""
    if isinstance(tensor, np.ndarray):
        return np.arange(len(tensor))
    return get_namespace(tensor).arange(len(tensor), device=tensor.device)
