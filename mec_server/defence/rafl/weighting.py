"""Aggregation: FedAvg, with the weights that screening lowered, and with clipping."""

from dataclasses import dataclass

import numpy as np

from mec_core.tensors.state import export_state
from mec_core.tensors.weights import Array
from mec_server.aggregation.base import AggregationResult, RoundUpdates, ScreeningResult
from mec_server.aggregation.mean import (
    compute_effective_example_counts,
    compute_sum_with_median_buffers,
)
from mec_server.defence.rafl import norms
from mec_server.defence.rafl.density import compute_density_weights
from mec_server.defence.rafl.sketch import MIN_NORM, UpdateSketches, sketch_updates
from mec_server.defence.rafl.trajectory import ModelTrajectory

MIN_TRUSTED_FRACTION = 0.4  # of a round's weight; with less, the step shrinks in proportion


@dataclass(frozen=True, kw_only=True)
class WeightedScreeningResult(ScreeningResult):
    """Passes to the aggregator what screening has computed. Each array has a row per update."""

    sketches: UpdateSketches
    reference_norm: float
    cosine_noise: float
    needs_output_step: bool = False  # see `ModelTrajectory.output_step`
    trust: Array  # from 0 to 1
    density_weights: Array


def aggregate_by_similarity(
    round_updates: RoundUpdates, screening: ScreeningResult
) -> AggregationResult:
    """Weight and clip the accepted updates, sum them, and add the step to the trajectory."""
    trajectory = ModelTrajectory.from_state(round_updates.state)
    if not isinstance(screening, WeightedScreeningResult):
        screening = _add_weights(round_updates, screening, trajectory)
    sketches, reference_norm = screening.sketches, screening.reference_norm
    if trajectory:  # attackers can be the majority of a population
        reference_norm = min(reference_norm, norms.MAX_REFERENCE_GROWTH * trajectory.last_norm)
    accepted_mask = np.array([verdict.accepted for verdict in screening.verdicts])
    base_weights = compute_effective_example_counts(round_updates) * screening.density_weights
    weights = base_weights * screening.trust * accepted_mask
    shares = weights / max(weights.sum(), MIN_NORM)

    clip_factors = norms.compute_clip_factors(
        sketches, reference_norm, screening.cosine_noise, shares, screening.trust
    )
    step_scale = min(weights.sum() / (MIN_TRUSTED_FRACTION * base_weights.sum()), 1)
    coefficients = step_scale * shares * clip_factors

    step = (coefficients * sketches.norms).astype(np.float32) @ sketches.directions
    delta = compute_sum_with_median_buffers(round_updates, coefficients)
    span = sketches.structure.output_span
    output_step = delta[span.start : span.stop].copy() if screening.needs_output_step else None
    if trajectory:
        trajectory = trajectory.add_step(step, output_step, reference_norm)
    else:
        trajectory = ModelTrajectory(step, step, reference_norm, reference_norm, output_step)
    new_state = export_state(trajectory) if trajectory.cumulative_step.any() else {}
    state = {**screening.state, **new_state}
    return AggregationResult(delta, shares.tolist(), state, coefficients.tolist())


def _add_weights(
    round_updates: RoundUpdates, screening: ScreeningResult, trajectory: ModelTrajectory | None
) -> WeightedScreeningResult:
    """Complete the result of another detector, which gives no trust."""
    sketches = sketch_updates(round_updates)
    rng = np.random.default_rng([round_updates.secret_seed, round_updates.round_number])
    directions, cosine_noise = sketches.medium_directions, sketches.structure.cosine_noise
    return WeightedScreeningResult(
        screening.verdicts,
        screening.state,
        sketches=sketches,
        reference_norm=norms.compute_reference_norm(sketches.norms, trajectory),
        cosine_noise=cosine_noise,
        trust=np.ones(len(sketches.norms)),
        density_weights=compute_density_weights(directions, directions, cosine_noise, rng),
    )
