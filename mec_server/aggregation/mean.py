"""Weighted sums of updates: federated averaging, and the last step of most robust rules."""

import numpy as np

from mec_core.tensors.compression import sum_vectors
from mec_core.tensors.weights import Array, Floats
from mec_server.aggregation.base import AggregationResult, RoundUpdates, ScreeningResult
from mec_server.aggregation.chunked import apply_coordinatewise


def aggregate_fedavg(round_updates: RoundUpdates, screening: ScreeningResult) -> AggregationResult:
    """FedAvg (McMahan et al., 2017) over the accepted updates."""
    weights = compute_example_weights(round_updates, screening)
    delta = compute_weighted_sum(round_updates, weights)
    return AggregationResult(delta, weights.tolist(), screening.state)


def compute_example_weights(round_updates: RoundUpdates, screening: ScreeningResult) -> Array:
    """Return weights that sum to 1: 0 for a rejected update, and otherwise by example count."""
    example_counts = compute_effective_example_counts(round_updates)
    example_counts *= [verdict.accepted for verdict in screening.verdicts]
    weights: Array = example_counts / example_counts.sum()
    return weights


def compute_effective_example_counts(round_updates: RoundUpdates) -> Array:
    """Return each update's example count, multiplied by its weight factor."""
    factors, updates = round_updates.weight_factors, round_updates.updates
    return np.array([max(u.example_count, 1) * factors.get(u.sender, 1) for u in updates], float)


def compute_weighted_sum(round_updates: RoundUpdates, weights: Array) -> Floats:
    indices = np.flatnonzero(weights)
    deltas = [round_updates.updates[index].delta for index in indices.tolist()]
    return sum_vectors(deltas, weights[indices].tolist(), round_updates.layout.size)


def compute_sum_with_median_buffers(round_updates: RoundUpdates, weights: Array) -> Floats:
    """Return the weighted sum of the trainable values and the median of the buffers.

    Buffers are not screened, and clipping a running statistic would bias it. The median needs
    neither, and keeps a variance positive while most devices are honest.
    """
    layout = round_updates.layout
    total = compute_weighted_sum(round_updates, weights)
    deltas = [round_updates.updates[index].delta for index in np.flatnonzero(weights).tolist()]
    if deltas:
        total[layout.trainable_size :] = apply_coordinatewise(
            lambda rows: np.median(rows, axis=0), deltas, layout.trainable_size, layout.size
        )
    return total
