"""The statistics with which a device calibrates an anomaly detector on its own training rows.

Values are in units of each channel's standard deviation on the device. A *block* is half a window.
"""

from statistics import NormalDist

import numpy as np

from mec_core.tensors.weights import Array

MAX_STATIONARY_SLOW_VARIANCE = 0.5  # the fraction of a channel's variance that is between blocks
CROSSING_HYSTERESIS = 0.5  # a block must be this far from the mean to complete a crossing
DRIFT_LIMIT_MARGIN = 2
MIN_SAMPLE_COUNT = 6  # with fewer independent windows, the threshold would be too high to reach
MIN_STATISTIC_SCALE = 0.05
# A log does not show variation that is slower than itself. These minimum thresholds allow for it,
# and are divided by the square root of the log's block count.
MIN_LEVEL_THRESHOLD = 3
MIN_DRIFTING_LEVEL_THRESHOLD = 9
MIN_RELATIVE_ROUGHNESS_THRESHOLD = 2  # relative to the mean roughness


def compute_drift_limits(values: Array, block_length: int, false_alarm_rate: float) -> Array:
    """Return how far each channel's level may drift from its mean: 0 if it is stationary.

    `values` has consecutive standardised rows. Each crossing of the mean counts as one independent
    sample of the level. A daily cycle therefore gets a finite range, and a trend almost no limit.
    """
    length = min(len(values), block_length)
    levels = values[len(values) % length :].reshape(-1, length, values.shape[1]).mean(1)
    sides = (column[np.abs(column) > CROSSING_HYSTERESIS] > 0 for column in levels.T)
    crossing_counts = np.array([np.count_nonzero(np.diff(side)) for side in sides])
    bounds = _compute_prediction_bounds(
        false_alarm_rate / values.shape[1], (crossing_counts + 1.0).clip(2)
    )
    return np.where(levels.var(0) > MAX_STATIONARY_SLOW_VARIANCE, DRIFT_LIMIT_MARGIN * bounds, 0)


def compute_thresholds(
    statistics: Array, is_drifting: Array, block_count: float, false_alarm_rate: float
) -> Array:
    """Return the distance from its mean at which each statistic raises an alarm.

    `statistics` has a row per window, in time order: each channel's level error, then each one's
    roughness. The windows cover `block_count` blocks.
    """
    mean, scale = statistics.mean(0), np.maximum(statistics.std(0), MIN_STATISTIC_SCALE)
    scores = (statistics - mean) / scale
    # Windows that overlap are not independent, nor are successive ones of a slow channel.
    disjoint_count = min(len(scores), block_count)
    lag = round(len(scores) / disjoint_count)
    correlations = ((scores[lag:] * scores[:-lag]).sum(0) / max(1, len(scores) - lag)).clip(0, 1)
    sample_counts = disjoint_count * (1 - correlations) / (1 + correlations)
    bounds = _compute_prediction_bounds(
        false_alarm_rate / scores.shape[1], sample_counts.clip(MIN_SAMPLE_COUNT)
    )
    # The bounds assume normal distributions, so heavy tails need a wider margin.
    margin = max(1, np.quantile(np.abs(scores / bounds).max(1), 1 - false_alarm_rate))
    min_thresholds = np.r_[
        np.where(is_drifting, MIN_DRIFTING_LEVEL_THRESHOLD, MIN_LEVEL_THRESHOLD),
        MIN_RELATIVE_ROUGHNESS_THRESHOLD * mean[len(is_drifting) :],
    ]
    return np.asarray(np.maximum(scale * bounds * margin, min_thresholds / np.sqrt(block_count)))


def _compute_prediction_bounds(probability: float, sample_counts: Array) -> Array:
    """Return the |z| that a new normal sample exceeds with `probability`.

    The mean and deviation are estimated from `sample_counts` samples, so this is a quantile of
    Student's t, in the approximation of Wallace (1959).
    """
    z, degrees = NormalDist().inv_cdf(1 - probability / 2), sample_counts - 1
    return np.asarray(
        np.sqrt(degrees * np.expm1(z * z / (degrees - 0.5)) * (1 + 1 / sample_counts))
    )
