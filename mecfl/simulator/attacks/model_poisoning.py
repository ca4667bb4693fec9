"""Model poisoning: attackers replace their true updates with crafted ones.

An attack is called with `own` (the attackers' true updates) and `honest` (the other updates), one
row for each update. It returns the rows that the attackers send.
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from mec_core.errors import ConfigError
from mec_core.tensors.weights import Array

Attack: TypeAlias = Callable[[Array, Array, int, Generator], Array]

MIMIC_NOISE_RANGE = 0.2, 1.0  # the norm of the noise, relative to that of the copied update


def craft_sign_flip(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    return -own


def craft_gaussian(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    """Add noise, with a different standard deviation for each attacker (RAFL, section V-D)."""
    deviations = rng.uniform(0.1, 1, (len(own), 1)).astype(np.float32)
    rows: Array = own + deviations * rng.standard_normal(own.shape, np.float32)
    return rows


def craft_zero_gradient(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    """Cancel the honest updates, so that the unweighted mean is zero."""
    return _copy_row(-honest.sum(axis=0) / len(own), len(own))


def craft_alie(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    """A little is enough (Baruch et al., 2019): shift each coordinate within the honest spread."""
    supporter_count = max((len(own) + len(honest)) // 2 + 1 - len(own), 1)
    z_score = NormalDist().inv_cdf(max(1 - supporter_count / len(honest), 0.6))
    return _copy_row(honest.mean(axis=0) - z_score * honest.std(axis=0), len(own))


def craft_ipm(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    """Inner-product manipulation (Xie et al., 2020): send -2 times the honest mean."""
    return _copy_row(-2 * honest.mean(axis=0), len(own))


def craft_min_max(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    """Min-max (Shejwalkar and Houmansadr, 2021): move from the honest mean against its direction.

    The step is the largest that keeps the distance to every honest update within the honest
    updates' diameter. Each honest update bounds it by a quadratic inequality.
    """
    mean = honest.mean(axis=0)
    direction = -mean / max(float(np.linalg.norm(mean)), 1e-30)
    offsets = honest - mean
    gram = offsets @ offsets.T
    squared_norms, projections = gram.diagonal(), offsets @ direction
    squared_diameter = (squared_norms[:, None] + squared_norms - 2 * gram).max()
    discriminants = np.maximum(projections**2 - squared_norms + squared_diameter, 0)
    step = (projections + np.sqrt(discriminants)).min()
    return _copy_row(mean + step * direction, len(own))


def craft_mimic(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    """Copy one honest update, so that its data is over-represented (Karimireddy et al., 2022)."""
    return _copy_row(honest[0], len(own))


def craft_noisy_mimic(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    """Copy one honest update, and add independent noise so that no two rows are duplicates."""
    noise = rng.standard_normal(own.shape, np.float32) / np.sqrt(own.shape[1])
    relative_norms = rng.uniform(*MIMIC_NOISE_RANGE, (len(own), 1))
    rows: Array = honest[0] + relative_norms * np.linalg.norm(honest[0]) * noise
    return rows


def craft_bloc(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
    """Form a dense cluster at the honest mean, so that honest updates look like outliers.

    Each row keeps a fraction of its true update, so that no two rows are duplicates.
    """
    rows: Array = 0.8 * honest.mean(axis=0) + 0.2 * own
    return rows


def _copy_row(row: Array, row_count: int) -> Array:
    return np.tile(row, (row_count, 1))


ATTACKS: dict[str, Attack] = {
    "sign-flip": craft_sign_flip,
    "gaussian": craft_gaussian,
    "zero-gradient": craft_zero_gradient,
    "alie": craft_alie,
    "ipm": craft_ipm,
    "min-max": craft_min_max,
    "mimic": craft_mimic,
    "noisy-mimic": craft_noisy_mimic,
    "bloc": craft_bloc,
}
INDEPENDENT_ATTACKS = ("sign-flip", "gaussian")  # these never read `honest`


def wrap_user_attack(name: str, attack: Attack) -> Attack:
    """Report errors of `attack` under `name`, and broadcast a single returned row."""

    def craft_rows(own: Array, honest: Array, round_number: int, rng: Generator) -> Array:
        try:
            rows = np.asarray(attack(own, honest, round_number, rng), np.float32)
        except Exception as error:
            raise ConfigError(
                f"the attack {name} failed in round {round_number}: {type(error).__name__}: {error}"
            ) from error
        if rows.shape not in (own.shape, own.shape[1:], (1, own.shape[1])):
            raise ConfigError(
                f"the attack {name} returned shape {rows.shape}; "
                f"return the shape of `own`, {own.shape}"
            )
        return np.broadcast_to(rows, own.shape)

    return craft_rows
