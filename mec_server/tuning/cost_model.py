"""Estimates of a trial's time per round and of its error after further training."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from mec_core.tensors.weights import Array
from mec_server.tuning.ranking import compute_error_matrix, compute_trimmed_value
from mec_server.tuning.state import Trial, TrialScore

# Slopes of log error against log round.
DEFAULT_SLOPE = 0.1
MAX_SLOPE = 0.3
SLOPE_DAMPING = 0.5  # learning curves flatten, so a measured slope overestimates the future one

MIN_ROUND_SECONDS = 1e-9  # prevents division by zero


def get_mean_round_seconds(trial: Trial) -> float:
    """Return the measured wall time per round, which is always positive."""
    return max(trial.costs["seconds"] / trial.rounds if trial.rounds else 0, MIN_ROUND_SECONDS)


def estimate_round_seconds(trial: Trial, other_trials: Iterable[Trial]) -> float:
    """Estimate an untrained trial's time per round from the trained trials of its family.

    Returns 0 if there are none.
    """
    seconds_per_cost_unit = [
        get_mean_round_seconds(other) / other.relative_cost
        for other in other_trials
        if other.family == trial.family and other.rounds
    ]
    return trial.relative_cost * statistics.median(seconds_per_cost_unit or [0])


def project_errors(
    trial: Trial, metric: str, extra_rounds: int, other_trials: Iterable[Trial]
) -> Array:
    """Extrapolate the trial's error matrix by the power law `error ∝ round ** -slope`.

    A steep slope may only reflect a poor first round. So a trial's slope is limited to that of
    any trial of its family that had a lower error after the same number of rounds, including one
    that has since been promoted.
    """
    errors = compute_error_matrix(trial.scores[-1], metric)
    slope = _estimate_slope(trial.scores, metric)
    for other in other_trials:
        scores = [s for s in other.scores if s.round <= trial.rounds and s.leave_out_matrix]
        is_comparable = scores and (other.family, scores[-1].round) == (trial.family, trial.rounds)
        if is_comparable and other.has_model:
            difference = errors - compute_error_matrix(scores[-1], metric)
            if compute_trimmed_value(difference) > 0:
                slope = np.minimum(slope, _estimate_slope(scores, metric))
    projected_errors: Array = errors * (1 + extra_rounds / trial.rounds) ** -slope
    return projected_errors


def _estimate_slope(scores: Sequence[TrialScore], metric: str) -> Array:
    if len(scores) < 2:
        return np.asarray(DEFAULT_SLOPE)
    previous, latest = scores[-2:]
    error_ratio = compute_error_matrix(previous, metric) / compute_error_matrix(latest, metric)
    measured_slope = np.log(error_ratio) / math.log(latest.round / previous.round)
    return np.asarray(np.clip(SLOPE_DAMPING * measured_slope, 0, MAX_SLOPE))
