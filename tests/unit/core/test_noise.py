"""Clipping and Gaussian noise."""

import numpy as np
import pytest
from support.distributions import assert_gaussian

from mec_core.privacy.noise import add_gaussian_noise, clip_norm


def test_noise_covers_a_long_vector_of_odd_length():
    samples = np.zeros((8, 70_001))
    for row in samples:
        add_gaussian_noise(row, 3)
    assert samples.all()
    assert_gaussian(samples, 3)


@pytest.mark.filterwarnings("error")
def test_clipping_handles_zero_and_non_finite_vectors():
    assert not clip_norm(np.zeros(5, "f4"), 1).any()
    assert not clip_norm(np.array([np.nan, 1], "f4"), 1).any()
    assert clip_norm(np.array([3e30, 4e30], "f4"), 1).tolist() == pytest.approx([0.6, 0.8])
