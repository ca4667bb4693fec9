"""Split scores: an example is held out if its score, from 0 to 1, is below the job's `holdout`."""

import numpy as np

from edge_agent.data.dataset import Dataset
from mec_core.job.config import Job
from mec_core.tensors.weights import Array

# Rows that arrive later form cycles of this fraction of the data's length. Shorter cycles keep the
# held-out rows more recent; longer ones have fewer rows that adjoin a training row.
CYCLE_FRACTION = 0.25
MIN_CYCLE_LENGTH = 200


def is_time_split(job: Job, dataset: Dataset) -> bool:
    """Whether `job` holds out contiguous spans of `dataset`, and not random examples.

    DP-SGD cannot: one more record would move another across the boundary, which doubles the
    sensitivity.
    """
    if job.split:
        return job.split == "time"
    return dataset.times is not None and job.privacy_unit != "record"


def compute_time_scores(dataset: Dataset, known_scores: Array | None = None) -> Array:
    """Return scores that fall with time, so that `scores < f` is the last fraction of each group.

    Where `known_scores` is not NaN it is kept, and the other rows continue from it as a sawtooth.
    """
    scores = np.full(len(dataset), np.nan) if known_scores is None else known_scores.copy()
    for rows in _split_into_groups(dataset):
        is_new = np.isnan(scores[rows])
        if not len(new_rows := rows[is_new]):
            continue
        if dataset.times is not None:
            new_rows = new_rows[np.argsort(dataset.times[new_rows], kind="stable")]
        if is_new.all():
            scores[new_rows] = _compute_ramp(len(new_rows), len(new_rows))
            continue
        first_index = int(is_new.argmax())
        previous_score = scores[rows[first_index - 1]] if first_index else 0.0
        cycle_length = max(MIN_CYCLE_LENGTH, round(CYCLE_FRACTION * len(rows)))
        continued = previous_score - np.arange(1, len(new_rows) + 1) / cycle_length
        continued = continued[continued > 0]
        remaining_count = len(new_rows) - len(continued)
        next_cycle = _compute_ramp(remaining_count, max(cycle_length, remaining_count))
        scores[new_rows] = np.concatenate([continued, next_cycle])
    return scores


def _compute_ramp(count: int, cycle_length: int) -> Array:
    return 1 - (np.arange(count) + 0.5) / cycle_length


def _split_into_groups(dataset: Dataset) -> list[Array]:
    """Image files are listed class by class, so each class is a group."""
    groups = dataset.groups if dataset.image_paths is None else dataset.y
    if groups is None:
        return [np.arange(len(dataset))]
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(groups[order][1:] != groups[order][:-1]) + 1)
