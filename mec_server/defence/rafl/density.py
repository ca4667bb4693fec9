"""RAFL's CCA weights (Eq. 11), inverted: similar updates share one weight.

Weighting by similarity to the mean would favour colluding devices and penalise rare data. CCA also
scores any two wide matrices as 1, so similarity is linear centred kernel alignment (CKA; Kornblith
et al., 2019), the form of CCA that stays informative. For two vectors it is the squared cosine.
"""

import numpy as np
from numpy.random import Generator

from mec_core.tensors.weights import Array, Floats
from mec_server.defence.rafl.model_structure import MAX_LARGE_MODEL_NOISE

MAX_BATCH_SIZE = 128  # devices that are compared pairwise, so that total time stays linear
KERNEL_POWER = 5  # of the CKA, so that a cosine of 0.9 counts as a third of a neighbour
SMALL_MODEL_KERNEL_POWER = 1000  # honest updates are often close, so only exact copies count
HARMLESS_GROUP_FRACTION = 0.05  # of the devices: the least density that counts as typical
MIN_PERSISTENCE = 0.3  # bounds the correction for noise
MAX_RELATIVE_DENSITY = 1.5  # above it, an update's weight falls


def compute_density_weights(
    directions: Floats, mean_directions: Floats, cosine_noise: float, rng: Generator
) -> Array:
    """Return 1 for a device with a typical number of close neighbours, and less for one with more.

    `directions` has each device's update, and `mean_directions` its moving mean before that update,
    both of unit length. The typical density is the lower median, which a minority and the device
    that it copies cannot raise. A dense group gets the total weight of one typical neighbourhood.
    """
    device_count = len(directions)
    batch_count, weights = -(-device_count // MAX_BATCH_SIZE), np.ones(device_count)
    order = rng.permutation(device_count)
    is_large_model = cosine_noise < MAX_LARGE_MODEL_NOISE
    power = 2 * (KERNEL_POWER if is_large_model else SMALL_MODEL_KERNEL_POWER)
    for batch in (order[start::batch_count] for start in range(batch_count)):
        rows = directions[batch]
        cosines = rows @ rows.T
        if is_large_model:
            cosines = np.maximum(cosines, _compute_denoised_cosines(rows, mean_directions[batch]))
        kernel = cosines.astype(float).clip(0, 1) ** power
        np.fill_diagonal(kernel, 1)
        densities = kernel.sum(axis=1)
        typical_density = np.sort(densities)[max(len(batch) // 2 - 1, 0)]
        ratios = densities / max(typical_density, HARMLESS_GROUP_FRACTION * len(batch))
        weights[batch] = 1 / np.minimum(ratios, np.square(ratios / MAX_RELATIVE_DENSITY)).clip(1)
    return weights


def _compute_denoised_cosines(directions: Floats, mean_directions: Floats) -> Floats:
    """Estimate the pairwise cosines without each round's noise.

    Fresh noise is unrelated to every moving mean, so it lowers an update's cosine with another
    device's mean and with its own by the same factor. The ratio is 1 for copies, however noisy.
    """
    lagged = (directions @ mean_directions.T).clip(0)
    scales = np.maximum(lagged.diagonal(), MIN_PERSISTENCE) ** -0.5
    cosines: Floats = np.sqrt(lagged * lagged.T) * scales * scales[:, None]
    return cosines
