"""A white-box attack that tries candidate updates against the server's defence before sending.

It knows the defence's state and secret seed, which no real attacker does, so it overestimates the
damage. Its rotations are small on purpose: a larger one does more damage for a round or two, is
then rejected, and does less in total.
"""

from collections.abc import Callable

import numpy as np

from mec_core.tensors.weights import Array, Floats

ROTATION_FRACTIONS = 0.05, 0.1, 0.15, 0.19, 0.23  # weights of the reversed honest mean
RELATIVE_NORM = 2.0  # times the median honest norm


def craft_adaptive_updates(
    own: Array, honest: Array, simulate_aggregation: Callable[[Array], Floats]
) -> Array:
    """Rotate the `own` rows against the mean of `honest`, by the fraction that harms most.

    `simulate_aggregation` returns the server's step if the attackers sent the given rows.
    """
    honest_direction = _scale_to_norm(honest.mean(axis=0), 1)
    own_directions = _scale_to_norm(own, 1)
    norm = RELATIVE_NORM * float(np.median(np.linalg.norm(honest, axis=1)))
    candidates = (
        _scale_to_norm((1 - fraction) * own_directions - fraction * honest_direction, norm)
        for fraction in ROTATION_FRACTIONS
    )
    return min(candidates, key=lambda rows: float(simulate_aggregation(rows) @ honest_direction))


def _scale_to_norm(rows: Array, norm: float) -> Array:
    scaled: Array = rows * (norm / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-20))
    return scaled
