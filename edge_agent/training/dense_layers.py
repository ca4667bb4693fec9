"""The forward and backward passes of the layers that run in NumPy.

Activations have shape (features, examples), for which the matrix products are fastest. After each
large product the CPU's caches are cold, so the number of NumPy calls matters as much as their size.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from edge_agent.training.threads import run_in_parallel
from mec_core.tensors.weights import Array

MIN_SPLIT_PRODUCT_SIZE = 1 << 23  # in multiply-adds
MAX_BLOCK_COUNT = 8
MIN_BLOCK_ROW_COUNT = 128  # each block reads the whole right operand

_ZERO = np.zeros((), np.float32)


class NumpyLayer(ABC):
    @abstractmethod
    def run_forward(self, inputs: Array) -> Array:
        """Return the outputs, which the caller must not modify before the backward pass."""

    @abstractmethod
    def run_backward(self, error: Array) -> Array:
        """Convert the gradient of the last outputs, which it may overwrite, to the inputs'."""


class DenseLayer(NumpyLayer):
    """`parameters` and `gradients` are each a weight and a bias."""

    def __init__(self, parameters: tuple[Array, Array], gradients: tuple[Array, Array]) -> None:
        self._weight, self._bias = parameters[0], parameters[1][:, None]
        self._weight_gradient, self._bias_gradient = gradients
        self._inputs = self._ones = np.zeros(0, np.float32)

    def run_forward(self, inputs: Array) -> Array:
        self._inputs = inputs
        outputs = _compute_product(self._weight, inputs)
        outputs += self._bias
        return outputs

    def run_backward(self, error: Array) -> Array:
        self.write_gradients(error)
        return _compute_product(self._weight.T, error)

    def write_gradients(self, error: Array) -> None:
        if len(self._ones) != error.shape[1]:
            self._ones = np.ones(error.shape[1], np.float32)
        error.dot(self._ones, self._bias_gradient)  # faster than `sum`
        _compute_product(error, self._inputs.T, self._weight_gradient)


class ReluLayer(NumpyLayer):
    def run_forward(self, inputs: Array) -> Array:
        self._outputs = np.maximum(inputs, _ZERO)
        return self._outputs

    def run_backward(self, error: Array) -> Array:
        error *= np.sign(self._outputs)
        return error


class TanhLayer(NumpyLayer):
    def run_forward(self, inputs: Array) -> Array:
        self._outputs: Array = np.tanh(inputs)
        return self._outputs

    def run_backward(self, error: Array) -> Array:
        error *= 1 - np.square(self._outputs)
        return error


class DropoutLayer(NumpyLayer):
    """For training only."""

    def __init__(self, rate: float, rng: "np.random.Generator") -> None:
        self._keep_probability, self._rng = 1 - rate, rng

    def run_forward(self, inputs: Array) -> Array:
        is_kept = self._rng.random(inputs.shape, np.float32) < self._keep_probability
        self._mask = np.divide(is_kept, self._keep_probability, dtype=np.float32)
        return np.asarray(inputs * self._mask)

    def run_backward(self, error: Array) -> Array:
        error *= self._mask
        return error


def _compute_product(left: Array, right: Array, out: Array | None = None) -> Array:
    """Return `left @ right`. A large product is split by rows, whatever the thread count."""
    if left.size * right.shape[1] < MIN_SPLIT_PRODUCT_SIZE:
        small_product: Array = left.dot(right, out)
        return small_product
    product = np.empty((len(left), right.shape[1]), np.float32) if out is None else out
    row_count = max(MIN_BLOCK_ROW_COUNT, math.ceil(len(left) / MAX_BLOCK_COUNT))
    blocks = [slice(start, start + row_count) for start in range(0, len(left), row_count)]
    run_in_parallel(lambda rows: np.matmul(left[rows], right, out=product[rows]), blocks)
    return product
