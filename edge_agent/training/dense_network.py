"""Dense networks in NumPy, with a hand-written backward pass, so that they need no torch."""

from collections.abc import Iterator, Sequence

import numpy as np

from edge_agent.training.dense_layers import (
    DenseLayer,
    DropoutLayer,
    NumpyLayer,
    ReluLayer,
    TanhLayer,
)
from edge_agent.training.network import Network
from mec_core.job.plan import Plan
from mec_core.models import layers
from mec_core.tensors.weights import Array, Floats

DENSE_NETWORK_LAYERS = (layers.Dense, layers.Relu, layers.Tanh, layers.Dropout)


class DenseNetwork(Network):
    """`model_layers` are instances of `DENSE_NETWORK_LAYERS`, and the last one is dense."""

    def __init__(
        self, plan: Plan, model_layers: Sequence[layers.Layer], flat: Floats, seed: int | None
    ) -> None:
        super().__init__(plan, seed)
        self._gradient = np.empty(plan.layout.trainable_size, np.float32)
        self._layers = list(self._iter_layers(model_layers, flat))
        # The backward pass ends at the first dense layer, whose inputs need no gradient.
        self._first_dense = next(each for each in self._layers if isinstance(each, DenseLayer))
        self._backward_layers = self._layers[: self._layers.index(self._first_dense) : -1]

    def predict_outputs(self, inputs: Array) -> Array:
        with np.errstate(all="ignore"):  # the caller reports outputs that are not finite
            return self._run_forward_pass(inputs)

    def compute_gradient(self, inputs: Array, targets: Array) -> Floats:
        losses, output_gradient = self._loss_function(
            inputs, self._run_forward_pass(inputs), targets
        )
        self._record_losses(losses)
        error = np.asarray(self._scale_output_gradient(output_gradient, targets), np.float32).T
        for layer in self._backward_layers:
            error = layer.run_backward(error)
        self._first_dense.write_gradients(error)
        return self._gradient

    def _run_forward_pass(self, inputs: Array) -> Array:
        activations = np.asarray(inputs, np.float32).reshape(len(inputs), -1).T
        for layer in self._layers:
            activations = layer.run_forward(activations)
        return activations.T

    def _iter_layers(
        self, model_layers: Sequence[layers.Layer], flat: Floats
    ) -> Iterator[NumpyLayer]:
        spans = self._plan.layout.spans
        for index, layer in enumerate(model_layers):
            match layer:
                case layers.Dense(units):
                    weight, bias = spans[f"{index}.weight"], spans[f"{index}.bias"]
                    parameters, gradients = (
                        (vector[weight].reshape(units, -1), vector[bias])
                        for vector in (flat, self._gradient)
                    )
                    yield DenseLayer(parameters, gradients)
                case layers.Relu():
                    yield ReluLayer()
                case layers.Tanh():
                    yield TanhLayer()
                case layers.Dropout(rate) if self._seed is not None:
                    yield DropoutLayer(rate, np.random.default_rng([self._seed, index]))
