"""The backdoor check: a device's trigger scores, averaged over rounds, lower its trust."""

import statistics

import numpy as np
from numpy.random import Generator

from mec_core.tensors.weights import Array
from mec_server.aggregation.base import MIN_UPDATES_TO_SCREEN, RoundUpdates
from mec_server.defence.rafl.input_sketch import select_weight_matrices, sketch_inputs
from mec_server.defence.rafl.sketch import compute_median
from mec_server.defence.rafl.trigger_score import compute_trigger_scores

TRIGGER_RANGE = 2.5, 4.0  # the scores between which trust falls from 1 to 0
HISTORY_WEIGHT = 0.8  # in a device's moving geometric mean
SINGLE_ROUND_FACTOR = 0.4  # one round's score counts this much, however low the mean is
MAX_SCORE = 20  # bounds the number of rounds for which one score keeps a device rejected
# Sparsification adds the same noise to every update, which moves all scores towards 1.
SPARSE_EXPONENT = 1.3
# A smaller update, from a slow or converged device, is mostly noise, so its score is reduced.
SMALL_RELATIVE_NORM = 0.5
# The typical energy of fewer updates is uncertain, so their scores are moved towards 1.
RELIABLE_UPDATE_COUNT = 6


def update_trigger_scores(
    round_updates: RoundUpdates,
    means: Array,
    density_weights: Array,
    relative_norms: Array,
    rng: Generator,
) -> Array:
    """Add this round's scores to the senders' `means` in place, and return the scores to judge.

    A mean is 0 for a device without history. A round that cannot be scored changes no mean.
    """
    deltas = [update.delta for update in round_updates.updates]
    matrices = select_weight_matrices(round_updates.layout)
    if len(deltas) < MIN_UPDATES_TO_SCREEN or not matrices:
        return means.copy()
    reference = _resample_indices(density_weights)
    sketches = (sketch_inputs(deltas, matrix, rng) for matrix in matrices)
    scores = np.max([compute_trigger_scores(layer, reference) for layer in sketches], axis=0)
    if statistics.mode(delta.encoding for delta in deltas) == "sparse":
        scores **= SPARSE_EXPONENT
    scores *= (relative_norms / SMALL_RELATIVE_NORM).clip(max=1)
    if compute_median(scores) > TRIGGER_RANGE[0]:  # most devices are honest, so this is no trigger
        return means.copy()
    # Few examples have strong directions by chance. Claiming few must cost an attacker its weight.
    if round_updates.is_weighted_by_examples:
        example_counts = np.array([update.example_count for update in round_updates.updates])
        scores *= (example_counts / compute_median(example_counts)).clip(max=1)
    scores **= min(1, len(deltas) / RELIABLE_UPDATE_COUNT)
    scores = scores.clip(1, MAX_SCORE)  # a low score cannot offset a high one
    history = np.where(means > 0, means, scores)
    means[:] = history**HISTORY_WEIGHT * scores ** (1 - HISTORY_WEIGHT)
    return np.asarray(np.maximum(means, SINGLE_ROUND_FACTOR * scores))


def compute_trigger_trust(scores: Array) -> Array:
    return np.asarray(np.interp(scores, TRIGGER_RANGE, (1, 0)))


def _resample_indices(weights: Array) -> Array:
    """Return as many indices as weights, in proportion to them, so that copies are no majority."""
    positions = (np.arange(len(weights)) + 0.5) / len(weights)
    return np.asarray(np.searchsorted(np.cumsum(weights) / weights.sum(), positions))
