"""Robust aggregators from the literature, as baselines. They ignore example counts.

`attacker_fraction` is the job's `assumed_attackers`: of n updates, a rule tolerates
f = attacker_fraction × n. Distance-based rules use the Gram matrix, so they take O(n²) time.
"""

from functools import partial

import numpy as np

from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.compression import EncodedVector
from mec_core.tensors.weights import Array, Floats
from mec_server.aggregation.base import AggregationResult, RoundUpdates, ScreeningResult, Verdict
from mec_server.aggregation.chunked import apply_coordinatewise, compute_gram_matrix
from mec_server.aggregation.mean import compute_sum_with_median_buffers

MIN_DENOMINATOR = 1e-30
WEISZFELD_ITERATIONS = 50
CLIPPING_ITERATIONS = 3


def aggregate_median(round_updates: RoundUpdates, screening: ScreeningResult) -> AggregationResult:
    """The median of each coordinate (Yin et al., 2018)."""
    return aggregate_trimmed_mean(round_updates, screening, attacker_fraction=0.5)


def aggregate_trimmed_mean(
    round_updates: RoundUpdates, screening: ScreeningResult, attacker_fraction: float
) -> AggregationResult:
    """The mean of each coordinate without its f largest and f smallest (Yin et al., 2018)."""
    deltas = _get_deltas(round_updates)
    trim = partial(_trim_and_average, trim_count=_count_attackers(len(deltas), attacker_fraction))
    delta = apply_coordinatewise(trim, deltas, 0, round_updates.layout.size)
    return _build_uniform_result(delta, screening)


def aggregate_geometric_median(
    round_updates: RoundUpdates, screening: ScreeningResult
) -> AggregationResult:
    """The geometric median, by Weiszfeld's iteration (Pillutla et al., 2022)."""
    gram = _compute_trainable_gram(round_updates)
    weights = np.zeros(len(gram))
    for _ in range(WEISZFELD_ITERATIONS):
        distances = _compute_distances_to_sum(weights, gram)
        weights = 1 / np.maximum(distances, 1e-6 * np.median(distances) + MIN_DENOMINATOR)
        weights /= weights.sum()
    delta = compute_sum_with_median_buffers(round_updates, weights)
    return AggregationResult(delta, weights.tolist(), screening.state)


def aggregate_centred_clipping(
    round_updates: RoundUpdates, screening: ScreeningResult
) -> AggregationResult:
    """Move a centre by the mean of the clipped differences from it (Karimireddy et al., 2021).

    The centre starts at zero and the radius is the median norm, so the rule has no parameter
    and stores no model-sized vector.
    """
    gram = _compute_trainable_gram(round_updates)
    radius = np.median(np.sqrt(gram.diagonal()))
    weights = np.full(len(gram), MIN_DENOMINATOR)
    for _ in range(CLIPPING_ITERATIONS):
        distances = np.maximum(_compute_distances_to_sum(weights, gram), MIN_DENOMINATOR)
        increments = np.minimum(1, radius / distances) / len(gram)
        weights = weights * (1 - increments.sum()) + increments
    delta = compute_sum_with_median_buffers(round_updates, weights)
    return AggregationResult(delta, (weights / weights.sum()).tolist(), screening.state)


def screen_with_krum(
    round_updates: RoundUpdates, attacker_fraction: float, multi_krum: bool = False
) -> ScreeningResult:
    """Accept the update nearest to its n - f - 2 neighbours (Blanchard et al., 2017).

    With `multi_krum`, accept the n - f updates with the lowest scores.
    """
    distances = _compute_squared_distances(_compute_trainable_gram(round_updates))
    honest_count = len(distances) - _count_attackers(len(distances), attacker_fraction)
    scores = np.sort(distances, axis=1)[:, 1 : max(honest_count - 1, 2)].sum(axis=1)
    selected = set(np.argsort(scores, kind="stable")[: honest_count if multi_krum else 1].tolist())
    reason = Reason(ReasonCode.NOT_SELECTED_BY_KRUM)
    verdicts = [
        Verdict(index in selected, None if index in selected else reason, {"krum": score})
        for index, score in enumerate(scores.tolist())
    ]
    return ScreeningResult(verdicts, round_updates.state)


def aggregate_uniform_mean(
    round_updates: RoundUpdates, screening: ScreeningResult
) -> AggregationResult:
    """The unweighted mean of the accepted updates."""
    accepted_mask = np.array([verdict.accepted for verdict in screening.verdicts])
    weights = accepted_mask / accepted_mask.sum()
    delta = compute_sum_with_median_buffers(round_updates, weights)
    return AggregationResult(delta, weights.tolist(), screening.state)


def aggregate_arc_nnm(
    round_updates: RoundUpdates, screening: ScreeningResult, attacker_fraction: float
) -> AggregationResult:
    """Adaptive clipping, nearest-neighbour mixing, trimmed mean (Allouah et al., 2023, 2025)."""
    deltas, layout = _get_deltas(round_updates), round_updates.layout
    attacker_count = _count_attackers(len(deltas), attacker_fraction)
    mixing = _build_mixing_matrix(_compute_trainable_gram(round_updates), attacker_count)
    trim = partial(_trim_and_average, trim_count=attacker_count)
    trainable = apply_coordinatewise(
        lambda rows: trim(mixing @ rows), deltas, 0, layout.trainable_size
    )
    buffers = apply_coordinatewise(trim, deltas, layout.trainable_size, layout.size)
    return _build_uniform_result(np.concatenate([trainable, buffers]), screening)


def _build_mixing_matrix(gram: Array, attacker_count: int) -> Floats:
    """Return the matrix that clips each update and averages it with its n - f nearest."""
    update_count = len(gram)
    honest_count = update_count - attacker_count
    norms = np.sqrt(gram.diagonal())
    radius = np.sort(norms)[update_count - 1 - 2 * attacker_count * honest_count // update_count]
    clip_factors = np.minimum(1, radius / np.maximum(norms, MIN_DENOMINATOR))
    distances = _compute_squared_distances(gram * np.outer(clip_factors, clip_factors))
    neighbours = np.argsort(distances, axis=1, kind="stable")[:, :honest_count]
    mixing = np.zeros((update_count, update_count))
    np.put_along_axis(mixing, neighbours, 1 / honest_count, axis=1)
    clipped_mixing: Floats = (mixing * clip_factors).astype(np.float32)
    return clipped_mixing


def _count_attackers(update_count: int, attacker_fraction: float) -> int:
    return min(round(attacker_fraction * update_count), (update_count - 1) // 2)


def _get_deltas(round_updates: RoundUpdates) -> list[EncodedVector]:
    return [update.delta for update in round_updates.updates]


def _compute_trainable_gram(round_updates: RoundUpdates) -> Array:
    return compute_gram_matrix(_get_deltas(round_updates), round_updates.layout.trainable_size)


def _trim_and_average(rows: Floats, trim_count: int) -> Floats:
    means: Floats = np.sort(rows, axis=0)[trim_count : len(rows) - trim_count].mean(axis=0)
    return means


def _compute_squared_distances(gram: Array) -> Array:
    squared_distances: Array = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    return squared_distances


def _compute_distances_to_sum(weights: Array, gram: Array) -> Array:
    """Return the distance from each update to the sum of all updates under `weights`."""
    squared_distances = gram.diagonal() - 2 * gram @ weights + weights @ gram @ weights
    distances: Array = np.sqrt(np.maximum(squared_distances, 0))
    return distances


def _build_uniform_result(delta: Floats, screening: ScreeningResult) -> AggregationResult:
    update_count = len(screening.verdicts)
    return AggregationResult(delta, [1 / update_count] * update_count, screening.state)
