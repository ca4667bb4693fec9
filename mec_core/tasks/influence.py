"""Bounds the effect of one device on a pooled metric.

Counts of examples are bounded by the device's example count, but its loss and its sums are not:
one example with a huge value could decide a pooled loss, RMSE or R².
"""

from collections.abc import Sequence

import numpy as np

from mec_core.data.schema import Schema
from mec_core.tasks.base import Task
from mec_core.tasks.metric_counts import BASIC_COUNT_FIELDS, MetricCounts

MAX_MEAN_RATIO = 4


def limit_influence(
    task: Task, schema: Schema, device_counts: Sequence[MetricCounts]
) -> list[MetricCounts]:
    """Return `device_counts` with each device's loss and sums capped per example.

    The cap is `MAX_MEAN_RATIO` times the median device's mean, and at least `MAX_MEAN_RATIO` in
    standardised units. A device's effect is therefore proportional to its share of the examples.
    Counts without examples are dropped.
    """
    counts = [item for item in device_counts if item.examples]
    loss_factors = _compute_cap_factors([item.loss / item.examples for item in counts])
    sum_factors = _compute_cap_factors([_get_largest_mean(task, schema, item) for item in counts])
    limited_counts = []
    for item, loss_factor, sum_factor in zip(counts, loss_factors, sum_factors, strict=True):
        sums = item.sums and tuple(value * sum_factor for value in item.sums)
        limited_counts.append(
            item.model_copy(update={"loss": item.loss * loss_factor, "sums": sums})
        )
    return limited_counts


def _get_largest_mean(task: Task, schema: Schema, counts: MetricCounts) -> float:
    """Return the largest of the sums per example, in standardised units."""
    if not counts.sums:
        return 0.0
    try:
        details = task.flatten_counts(schema, counts)[len(BASIC_COUNT_FIELDS) :]
    except ValueError:  # the sums have the wrong length, so pooling ignores these counts
        return 0.0
    return float(np.abs(details).max(initial=0)) / counts.examples


def _compute_cap_factors(means: Sequence[float]) -> list[float]:
    median = sorted(means)[(len(means) - 1) // 2] if means else 0
    cap = MAX_MEAN_RATIO * max(1, median)
    return [cap / max(mean, cap) for mean in means]
