"""RAFL's rank rule, which rejects updates that are computed from the others, and not from data.

The threshold is a fixed fraction of the round's median. It is no multiple of the spread, which
colluding attackers could reduce until honest updates became outliers.
"""

import numpy as np

from mec_core.tensors.weights import Array, Floats
from mec_server.defence.rafl.model_structure import MAX_LARGE_MODEL_NOISE
from mec_server.defence.rafl.sketch import UpdateSketches, compute_median

MIN_RELATIVE_RANK_DEVIATION = 0.45  # times the median standard deviation of ranks
MIN_UPDATES_TO_RANK = 5


def compute_rank_moments(sketches: UpdateSketches) -> tuple[Array, Array]:
    """RAFL's Eq. 8 on signed values: the mean and standard deviation of ranks, layers × updates."""
    layer_ranks = [compute_column_ranks(sample) for sample in sketches.layer_samples]
    means = np.array([ranks.mean(axis=1) for ranks in layer_ranks])
    return means, np.array([ranks.std(axis=1) for ranks in layer_ranks])


def find_rank_outliers(deviations: Array, cosine_noise: float) -> Array:
    """Mark the updates whose ranks are nearly constant in most layers.

    An honest update ranks high in some coordinates and low in others. That does not hold with
    very few updates or a very small model, so the check is then skipped.
    """
    median_deviations = np.array([[compute_median(row)] for row in deviations])
    is_constant = deviations < MIN_RELATIVE_RANK_DEVIATION * median_deviations
    is_applicable = (
        deviations.shape[1] >= MIN_UPDATES_TO_RANK and cosine_noise < MAX_LARGE_MODEL_NOISE
    )
    outlier_mask: Array = (2 * is_constant.sum(axis=0) > len(deviations)) & is_applicable
    return outlier_mask


def compute_column_ranks(rows: Floats) -> Floats:
    """Return each value's rank within its column, between 0 and 1. Ties get their mean rank."""
    row_count = len(rows)
    columns = np.ascontiguousarray(rows.T)
    order = columns.argsort(axis=1)
    order += np.arange(0, columns.size, row_count)[:, None]
    order = order.ravel()
    sorted_values = columns.ravel()[order]
    is_run_start = np.ones(len(order), bool)  # of a run of equal values within one column
    is_run_start[1:] = sorted_values[1:] != sorted_values[:-1]
    is_run_start[::row_count] = True
    run_starts = np.flatnonzero(is_run_start)
    run_lengths = np.diff(run_starts, append=len(order))
    ranks = np.empty(len(order), np.float32)
    ranks[order] = np.repeat((run_starts % row_count + run_lengths / 2) / row_count, run_lengths)
    return ranks.reshape(columns.shape).T
