"""Defences for comparison in simulations only: an oracle, and RAFL as its paper defines it."""

from collections.abc import Callable

import numpy as np

from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.state import export_state
from mec_core.tensors.weights import Array
from mec_server.aggregation.base import (
    AggregationResult,
    Defence,
    RoundUpdates,
    ScreeningResult,
    Verdict,
)
from mec_server.aggregation.mean import (
    aggregate_fedavg,
    compute_example_weights,
    compute_weighted_sum,
)
from mec_server.defence.rafl.outlier_checks import compute_column_ranks
from mec_server.defence.rafl.sketch import (
    COARSE_WIDTH,
    MIN_NORM,
    UpdateSketches,
    normalise_rows,
    sketch_updates,
)
from mec_server.defence.rafl.vae import Vae

RANK_CHECK_INTERVAL = 10  # rounds
LLOYD_ITERATIONS = 20

_TRAINING_SET_KEY = "sanitised"  # the sketches that passed the latest rank check
_KNOWN_MALICIOUS = Reason(ReasonCode.BASELINE_OUTLIER, "the device is known to be malicious")
_MINORITY_RANKS = Reason(ReasonCode.BASELINE_OUTLIER, "in the smaller 2-means cluster of ranks")
_HIGH_VAE_SCORE = Reason(ReasonCode.BASELINE_OUTLIER, "the VAE score is above the round's mean")


def create_oracle_defence(is_malicious: Callable[[str, int], bool]) -> Defence:
    """Average exactly the honest updates, given `is_malicious(device_name, round_number)`."""

    def screen_updates(round_updates: RoundUpdates) -> ScreeningResult:
        verdicts = [
            Verdict(False, _KNOWN_MALICIOUS)
            if any(is_malicious(name, round_updates.round_number) for name in update.contributors)
            else Verdict(True)
            for update in round_updates.updates
        ]
        return ScreeningResult(verdicts, round_updates.state)

    return Defence(screen_updates, aggregate_fedavg)


def create_paper_rafl_defence() -> Defence:
    """Algorithm 1, on sketches. The only change is that the weights are normalised."""
    return Defence(_screen_as_published, _aggregate_as_published)


def _screen_as_published(round_updates: RoundUpdates) -> ScreeningResult:
    """Lines 13 to 26. The rank check also runs in round 1, since the VAE needs a training set."""
    sketches, state = sketch_updates(round_updates), dict(round_updates.state)
    if _TRAINING_SET_KEY not in state or round_updates.round_number % RANK_CHECK_INTERVAL == 0:
        moments = _compute_magnitude_rank_moments(sketches)
        accepted_mask, reason = _find_larger_cluster(moments), _MINORITY_RANKS
        signals = [{"rank_mean": mean, "rank_spread": spread} for mean, spread in moments.tolist()]
        state[_TRAINING_SET_KEY] = sketches.coarse_directions[accepted_mask]
    else:
        rng = np.random.default_rng([round_updates.secret_seed, round_updates.round_number])
        vae = Vae.from_state(state) or Vae.from_random_weights(COARSE_WIDTH, rng)
        vae = vae.fit(state[_TRAINING_SET_KEY], rng)
        scores = vae.compute_scores(sketches.coarse_directions)
        accepted_mask, reason = scores <= max(scores.mean(), scores.min()), _HIGH_VAE_SCORE
        threshold = float(scores.mean())
        signals = [{"vae_score": score, "vae_threshold": threshold} for score in scores.tolist()]
        state |= export_state(vae)
    verdicts = [
        Verdict(is_accepted, None if is_accepted else reason, update_signals)
        for is_accepted, update_signals in zip(accepted_mask.tolist(), signals, strict=True)
    ]
    return ScreeningResult(verdicts, state)


def _compute_magnitude_rank_moments(sketches: UpdateSketches) -> Array:
    """Eq. 6 and 8: magnitudes divided by the example count, ranked over the whole model."""
    scale = sketches.norms / sketches.example_counts
    sample = np.concatenate(sketches.layer_samples, axis=1)
    ranks = compute_column_ranks((np.abs(sample) * scale[:, None]).astype(np.float32))
    return np.stack([ranks.mean(axis=1), ranks.std(axis=1)], axis=1)


def _find_larger_cluster(points: Array) -> Array:
    """Run 2-means (Lloyd's algorithm) from the extremes of the coordinate with most variance."""
    coordinate = points[:, points.std(axis=0).argmax()]
    centres = points[[coordinate.argmin(), coordinate.argmax()]]
    for _ in range(LLOYD_ITERATIONS):
        labels = np.square(points[:, None] - centres).sum(axis=2).argmin(axis=1)
        if labels.any():
            centres = np.stack([points[labels == label].mean(axis=0) for label in (0, 1)])
    mask: Array = labels == np.bincount(labels).argmax()
    return mask


def _aggregate_as_published(
    round_updates: RoundUpdates, screening: ScreeningResult
) -> AggregationResult:
    """Eq. 11. The canonical correlation of two vectors is their absolute correlation."""
    sketches = sketch_updates(round_updates)
    weights = compute_example_weights(round_updates, screening)
    accepted_sum = (sketches.norms * (weights > 0)) @ sketches.directions
    weights *= np.abs(sketches.directions @ normalise_rows(accepted_sum)) + MIN_NORM
    weights /= weights.sum()
    delta = compute_weighted_sum(round_updates, weights)
    return AggregationResult(delta, weights.tolist(), screening.state)
