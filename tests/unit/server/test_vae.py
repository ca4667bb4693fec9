"""The default defence's variational autoencoder."""

import numpy as np
import pytest

from mec_server.defence.rafl.sketch import normalise_rows
from mec_server.defence.rafl.vae import LATENT_WIDTH, STEP_COUNT, Vae


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    vae = Vae(tuple(layer.astype(float) for layer in Vae.from_random_weights(6, rng).layers))
    rows, noise = normalise_rows(rng.normal(size=(5, 6))), rng.normal(size=(5, LATENT_WIDTH))
    _, gradients = vae.compute_losses_and_gradients(rows, noise)
    for layer, gradient in zip(vae.layers, gradients, strict=True):
        perturbation = 1e-6 * rng.normal(size=layer.shape)
        layer += perturbation
        forward_loss = vae.compute_losses_and_gradients(rows, noise)[0].mean()
        layer -= 2 * perturbation
        backward_loss = vae.compute_losses_and_gradients(rows, noise)[0].mean()
        layer += perturbation
        expected = np.vdot(gradient, perturbation)
        assert (forward_loss - backward_loss) / 2 == pytest.approx(expected, rel=1e-5)


def test_scores_are_low_in_the_training_subspace_and_high_outside_it():
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((5, 128), np.float32)
    inliers = normalise_rows(rng.standard_normal((120, 5), np.float32) @ basis)
    vae = Vae.from_random_weights(128, rng)
    for _ in range(80 // STEP_COUNT):
        vae = vae.fit(inliers[:100], rng)
    outliers = normalise_rows(rng.standard_normal((20, 128), np.float32))
    assert vae.compute_scores(inliers[100:]).max() < 0.3
    assert vae.compute_scores(outliers).min() > 0.8
