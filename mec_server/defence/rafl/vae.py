"""RAFL's online variational autoencoder (Eq. 9 and 10), small enough to train in every round.

It is trained on the sketches of accepted updates, and scores a sketch by its loss. It is written
in NumPy, because importing torch would double a server's memory.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from mec_core.tensors.state import ComponentState, StatefulComponent, restore_state
from mec_core.tensors.weights import Array, Floats

HIDDEN_WIDTH, LATENT_WIDTH = 48, 24
KL_WEIGHT = 0.1  # twice the variance of the decoder's Gaussian
STEP_COUNT = 2
BATCH_SIZE = 64
LEARNING_RATE = 0.5
MOMENTUM = 0.7
INITIAL_LOG_VARIANCE = -3  # little sampling noise, so that learning starts in the first round

_LAYER_NAMES = "encode", "latent", "decode", "output"


@dataclass
class Vae(StatefulComponent):
    """Four dense layers. The last row of each matrix is its bias. Inputs have unit length."""

    state_prefix: ClassVar[str] = "vae"

    layers: tuple[Array, ...] = ()

    @classmethod
    def from_random_weights(cls, input_width: int, rng: Generator) -> "Vae":
        shapes = (
            (input_width, HIDDEN_WIDTH),
            (HIDDEN_WIDTH, 2 * LATENT_WIDTH),
            (LATENT_WIDTH, HIDDEN_WIDTH),
            (HIDDEN_WIDTH, input_width),
        )
        layers = [
            rng.standard_normal((fan_in + 1, fan_out), np.float32) * (0.7 / fan_in**0.5)
            for fan_in, fan_out in shapes
        ]
        layers[1][-1, LATENT_WIDTH:] = INITIAL_LOG_VARIANCE
        return cls(tuple(layers))

    @classmethod
    def from_state(cls, state: ComponentState) -> "Vae | None":
        """Return the VAE in a checkpoint's `state`, or None if none has been trained."""
        vae = cls()
        return vae if restore_state(vae, state) else None

    def state_dict(self) -> ComponentState:
        return dict(zip(_LAYER_NAMES, self.layers, strict=True))

    def load_state_dict(self, state: ComponentState) -> None:
        self.layers = tuple(state[name] for name in _LAYER_NAMES)

    def compute_scores(self, rows: Floats) -> Array:
        """Return each row's loss: near 0 if it is like the training data, 1 or more if not."""
        no_noise = np.zeros((len(rows), LATENT_WIDTH), np.float32)
        return self.compute_losses_and_gradients(rows, no_noise)[0]

    def fit(self, rows: Floats, rng: Generator) -> "Vae":
        """Return a copy trained on `rows` by SGD with momentum and gradient norm clipping."""
        vae = Vae(tuple(layer.copy() for layer in self.layers))
        velocities = [np.zeros_like(layer) for layer in vae.layers]
        for _ in range(STEP_COUNT):
            batch = rows[rng.permutation(len(rows))[:BATCH_SIZE]]
            noise = rng.standard_normal((len(batch), LATENT_WIDTH), np.float32)
            gradients = vae.compute_losses_and_gradients(batch, noise)[1]
            norm = sum(float(np.vdot(gradient, gradient)) for gradient in gradients) ** 0.5
            for layer, velocity, gradient in zip(vae.layers, velocities, gradients, strict=True):
                velocity *= MOMENTUM
                velocity -= LEARNING_RATE / max(norm, 1) * gradient
                layer += velocity
        return vae

    def compute_losses_and_gradients(self, rows: Array, noise: Array) -> tuple[Array, list[Array]]:
        """Return Eq. 10 for each row, with z = μ + σ ⊙ `noise`, and the gradients of its mean."""
        encode, latent, decode, output = self.layers
        row_count, input_width = rows.shape
        x = rows * input_width**0.5
        encoded = np.tanh(_apply_dense_layer(x, encode))
        moments = _apply_dense_layer(encoded, latent)
        mean, log_variance = moments[:, :LATENT_WIDTH], moments[:, LATENT_WIDTH:]
        deviation = np.exp(log_variance / 2)
        z = mean + deviation * noise
        decoded = np.tanh(_apply_dense_layer(z, decode))
        error = _apply_dense_layer(decoded, output) - x
        divergence = (mean**2 + deviation**2 - log_variance - 1).sum(axis=1) / 2
        losses = ((error**2).sum(axis=1) + KL_WEIGHT * divergence) / input_width

        scale = 1 / (row_count * input_width)
        d_output = 2 * scale * error
        d_decode = d_output @ output[:-1].T * (1 - decoded**2)
        d_z = d_decode @ decode[:-1].T
        d_mean = d_z + scale * KL_WEIGHT * mean
        d_log_variance = (d_z * noise * deviation + scale * KL_WEIGHT * (deviation**2 - 1)) / 2
        d_latent = np.concatenate([d_mean, d_log_variance], axis=1)
        d_encode = d_latent @ latent[:-1].T * (1 - encoded**2)
        by_layer = (x, d_encode), (encoded, d_latent), (z, d_decode), (decoded, d_output)
        return losses, [
            np.concatenate([inputs.T @ d_layer, d_layer.sum(axis=0)[None]])
            for inputs, d_layer in by_layer
        ]


def _apply_dense_layer(rows: Array, layer: Array) -> Array:
    outputs: Array = rows @ layer[:-1] + layer[-1]
    return outputs
