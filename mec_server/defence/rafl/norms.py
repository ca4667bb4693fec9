"""The reference norm of a round, and the clipping of updates that exceed it."""

import numpy as np

from mec_core.tensors.weights import Array
from mec_server.defence.rafl.sketch import (
    MIN_NORM,
    UpdateSketches,
    compute_median,
    compute_row_cosines,
)
from mec_server.defence.rafl.trajectory import ModelTrajectory

MAX_RELATIVE_NORM = 10.0  # above it, an update is rejected
REFERENCE_FLOOR_FRACTION = 0.3  # of the first round's reference norm
MAX_REFERENCE_GROWTH = 1.5  # from one round to the next, for clipping
CLIP_RANGE = 1.5, 4.0  # of the clipping threshold, in reference norms
EXCESS_BUDGET = 0.25, 2.0  # a constant, and a multiple of the cosine noise


def compute_reference_norm(norms: Array, trajectory: ModelTrajectory | None) -> float:
    """Return the lower median of the non-zero `norms`, or a floor if that is larger.

    Without the floor, devices that have converged would cause the others to be clipped.
    """
    floor = max(REFERENCE_FLOOR_FRACTION * trajectory.first_norm if trajectory else 0, MIN_NORM)
    norms = np.sort(norms[norms > 0])
    return max(float(norms[(len(norms) - 1) // 2]), floor) if len(norms) else floor


def compute_relative_norms(
    sketches: UpdateSketches, reference_norm: float, trust: Array | float = 1
) -> Array:
    """Return each norm as a multiple of `reference_norm`, adjusted for its example count.

    More examples mean more local steps, so the reference grows in proportion to the count. Counts
    are self-reported, so that allowance falls with `trust`.
    """
    relative_counts = sketches.example_counts / compute_median(sketches.example_counts)
    relative_norms: Array = sketches.norms / (reference_norm * relative_counts.clip(1) ** trust)
    return relative_norms


def compute_clip_factors(
    sketches: UpdateSketches,
    reference_norm: float,
    cosine_noise: float,
    shares: Array,
    trust: Array,
) -> Array:
    """Return the factor, at most 1, that clips each update.

    The part of an update that points along the others' mean direction only speeds training up, so
    it is bounded by the top of `CLIP_RANGE` alone. The remainder is bounded by a threshold, which
    falls to the reference norm as the device's `trust` falls to 0.
    """
    relative_norms = compute_relative_norms(sketches, reference_norm, trust)
    if relative_norms.max() <= 1:
        return np.ones(len(shares))
    directions, votes = sketches.medium_directions, shares.astype(np.float32)
    cosines = compute_row_cosines(directions, votes @ directions - votes[:, None] * directions)
    remainders = relative_norms * np.sqrt(1 - np.square(cosines.clip(0, 1)))
    threshold = _find_clip_threshold(remainders, shares, cosine_noise)
    excess = np.maximum(remainders / (1 + trust * (threshold - 1)), relative_norms / CLIP_RANGE[1])
    factors: Array = 1 / excess.clip(1)
    return factors


def _find_clip_threshold(relative_norms: Array, shares: Array, cosine_noise: float) -> float:
    """Return the largest threshold t in `CLIP_RANGE` at which the excess is within its budget.

    The excess is Σ share · (min(relative norm, t) - 1) over the updates above the reference norm.
    One unusual device can thus keep a large update, and a group that scales its updates cannot.
    With high `cosine_noise` the budget admits a group too, since honest norms then differ widely.
    """
    thresholds = np.linspace(*CLIP_RANGE, 11)
    excess = (np.minimum(relative_norms, thresholds[:, None]) - 1).clip(0) @ shares
    budget = EXCESS_BUDGET[0] + EXCESS_BUDGET[1] * cosine_noise
    return float(thresholds[excess <= budget].max(initial=CLIP_RANGE[0]))
