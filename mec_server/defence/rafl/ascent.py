"""The ascent score, which detects an update that climbs a loss instead of descending it.

The gradient of a locally convex loss is monotone: after the model moves in one direction, a descent
step has a smaller component in that direction than it had before. That holds whatever the device's
data or the task. An update that reverses or cancels honest ones has a larger component.
"""

import numpy as np

from mec_core.tensors.weights import Array, Floats
from mec_server.defence.rafl.population import Population
from mec_server.defence.rafl.sketch import (
    MEDIUM_WIDTH,
    MIN_NORM,
    compute_median,
    normalise_rows,
    reduce_sketch_width,
)

ASCENT_RANGE = 0.1, 0.6  # over which a device's trust falls from 1 to 0
ASCENT_RATE = 0.3  # the weight of the latest round in the score
MAX_EVIDENCE = 1.5  # of one round, in either direction
MIN_CONFIRMING_EVIDENCE = 0.15  # above it, evidence is added to a positive score without decay
TYPICAL_QUANTILE = 0.3  # the median honest device, if the top 40% are attackers
SKEWNESS_THRESHOLD = 0.6
SKETCH_NOISE = 0.02  # of a response, to which the model's cosine noise is added,
MAX_RESPONSE_NOISE = 0.2  # up to this value
REVERSAL_COSINE_RANGE = 0.5, 0.9  # from a large model to a small one


def apply_reversals(population: Population) -> Array:
    """Negate the history of each device whose update is opposite to its moving mean.

    If `u` descends a loss then `-u` ascends it, so the score changes sign too. A sign flip is thus
    rejected in its first round, and the device is accepted when the flip ends. If training
    oscillates, most devices reverse, and no history is negated. Returns a mask of the senders.
    """
    statistics, count = population.sender_statistics, population.sender_count
    low, high = REVERSAL_COSINE_RANGE
    is_stable = compute_median(population.statistics["persistence"]) > low
    max_persistence = -min(low + population.cosine_noise, high)
    reversed_mask: Array = (statistics["persistence"] < max_persistence) & is_stable
    if reversed_mask.any():
        population.moving_means[:count][reversed_mask] *= -1
        statistics["ascent"][reversed_mask] *= -1
        statistics["opposition"][reversed_mask & (statistics["ascent"] < 0)] = 0
    return reversed_mask


def update_ascent_scores(population: Population, recent_step: Floats | None) -> None:
    """Measure each sender's response, and move its score towards it.

    The *response* is the cosine between the update minus its moving mean and `recent_step`, the
    model minus its moving mean. It is divided by the size of a typical response, so a typical
    honest device scores about -1 and a sign flip about +1. The evidence shrinks to 0
    as that size approaches the noise, since the loss is then not convex along the model's path.
    """
    statistics, has_history = population.sender_statistics, population.has_history
    changes = population.updates - population.moving_means[: population.sender_count]
    if recent_step is not None:
        direction = normalise_rows(reduce_sketch_width(recent_step, MEDIUM_WIDTH))
        statistics["response"] = normalise_rows(changes) @ direction * has_history
    responses = np.sort(population.statistics["response"])
    typical = max(-float(responses[int(TYPICAL_QUANTILE * len(responses))]), 0)
    noise = SKETCH_NOISE + min(population.cosine_noise, MAX_RESPONSE_NOISE)
    evidence = statistics["response"] * typical / (typical**2 + noise**2)
    evidence = evidence.clip(-MAX_EVIDENCE, MAX_EVIDENCE)
    is_negated = find_negated_biases(population)
    evidence[is_negated], scores = MAX_EVIDENCE, statistics["ascent"]
    is_confirmed = (scores > 0) & (evidence > MIN_CONFIRMING_EVIDENCE)
    changes = ASCENT_RATE * (has_history | is_negated) * (evidence - scores * ~is_confirmed)
    scores[:] = np.minimum(scores + changes, MAX_EVIDENCE)


def find_negated_biases(population: Population) -> Array:
    """Mark the updates that lower a few output biases, if most updates raise a few.

    Training on a few classes raises their biases, so the skewness Σ b³ / Σ |b|³ of the changes is
    near 1. Unlike a response, that needs no earlier update from the device.
    """
    cubes = population.sketches.bias_changes.astype(float) ** 3
    skewness = cubes.sum(axis=1) / np.maximum(np.abs(cubes).sum(axis=1), MIN_NORM)
    has_label_skew = population.has_classes and compute_median(skewness) > SKEWNESS_THRESHOLD
    mask: Array = (skewness < -SKEWNESS_THRESHOLD) & has_label_skew
    return mask


def compute_ascent_trust(ascent_scores: Array) -> Array:
    trust: Array = np.interp(ascent_scores, ASCENT_RANGE, (1, 0))
    return trust
