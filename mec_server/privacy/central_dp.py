"""Clipping and Gaussian noise at the server (AutoFL, section 5.5; McMahan et al., 2018).

All devices have equal weight and none is screened out. Otherwise one device could change the result
by more than the sensitivity for which the noise is calibrated.
"""

from functools import partial

import numpy as np

from mec_core.job.plan import Plan
from mec_core.privacy.noise import add_gaussian_noise, clip_norm
from mec_server.aggregation.base import (
    AggregationResult,
    Defence,
    RoundUpdates,
    ScreeningResult,
    accept_all_updates,
)


def create_central_dp_defence(plan: Plan) -> Defence:
    """Return a defence that accepts all updates and computes their clipped, noisy mean."""
    aggregate = partial(_compute_noisy_mean, plan.job.clip, plan.noise_multiplier)
    return Defence(accept_all_updates, aggregate)


def _compute_noisy_mean(
    max_norm: float,
    noise_multiplier: float,
    round_updates: RoundUpdates,
    screening: ScreeningResult,
) -> AggregationResult:
    device_counts = np.array([len(update.contributors) for update in round_updates.updates])
    total = np.zeros(round_updates.layout.size, np.float32)
    for update, device_count in zip(round_updates.updates, device_counts, strict=True):
        total += clip_norm(update.delta.decode(), max_norm) * np.float32(device_count)
    # The sensitivity is 2 * max_norm: other data could negate a device's update.
    add_gaussian_noise(total, 2 * max_norm * noise_multiplier)
    total /= device_counts.sum()
    return AggregationResult(total, (device_counts / device_counts.sum()).tolist(), screening.state)
