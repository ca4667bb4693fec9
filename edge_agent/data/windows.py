"""Windows over the rows of a data set. A window is identified by the index of its last row."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from edge_agent.data.dataset import Dataset
from mec_core.tensors.weights import Array

MAX_STEP_RATIO = 2.5  # a longer step in time, relative to the median one, is a gap


@dataclass(frozen=True)
class RowSequence:
    """The rows of a data set, recording by recording, each in file order."""

    order: Array  # row indices
    positions: Array  # the inverse of `order`
    times: Array | None  # in `order`
    starts_recording: Array  # in `order`: whether a row is the first of its recording
    follows_gap: Array  # in `order`: whether time jumps, or runs backwards, before a row
    mean_step: float | None  # between rows without a gap, in the unit of `times`

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "RowSequence":
        """Without a time column, nothing shows that one file continues another."""
        groups, order = dataset.groups, np.arange(len(dataset))
        if groups is not None:
            order = np.argsort(groups, kind="stable")
        starts_recording, follows_gap = np.zeros((2, len(order)), bool)
        starts_recording[:1] = True
        for ids in (groups, dataset.file_ids if dataset.times is None else None):
            if ids is not None:
                starts_recording[1:] |= ids[order][1:] != ids[order][:-1]
        times, mean_step = None if dataset.times is None else dataset.times[order], None
        if times is not None:
            steps, is_inner = np.diff(times), ~starts_recording[1:]
            follows_gap[1:] = _find_gaps(steps, steps[is_inner])
            regular_steps = steps[is_inner & ~follows_gap[1:]]
            mean_step = float(regular_steps.mean()) if regular_steps.any() else None
        return cls(order, np.argsort(order), times, starts_recording, follows_gap, mean_step)

    def find_windows(self, rows: Array, length: int, stride: int) -> Array:
        """Return the windows that lie within `rows`, within one recording, and between gaps."""
        is_included = np.zeros(len(self.order), bool)
        is_included[self.positions[rows]] = True
        starts_run = self.starts_recording | self.follows_gap | ~np.roll(is_included, 1)
        return self.order[is_included & _mark_window_ends(starts_run, length, stride)]

    def find_disjoint_windows(self, length: int, stride: int) -> Array:
        """Return windows of which each depends only on its own rows, as DP-SGD requires.

        They are counted from the start of each recording, and one that has a gap is left out.
        """
        ends = np.flatnonzero(_mark_window_ends(self.starts_recording, length, stride))
        if self.times is not None:
            all_steps = (np.diff(self.times[end + 1 - length : end + 1]) for end in ends)
            ends = ends[np.array([not _find_gaps(s, s).any() for s in all_steps], bool)]
        return self.order[ends]

    def find_last_rows(self, count: int) -> Array:
        """Return the last `count` rows of each recording, in ascending order."""
        recording_ids = np.cumsum(self.starts_recording)
        ends = np.searchsorted(recording_ids, recording_ids, side="right")
        return np.sort(self.order[ends - np.arange(len(ends)) <= count])

    def get_window_rows(self, last_rows: Array, length: int) -> Array:
        """Return the row indices of each window, with shape (windows, length)."""
        rows: Array = self.order[self.positions[last_rows, None] + np.arange(1 - length, 1)]
        return rows


_SEQUENCES: WeakKeyDictionary[Dataset, RowSequence] = WeakKeyDictionary()


def get_row_sequence(dataset: Dataset) -> RowSequence:
    """Return the `RowSequence` of `dataset`, which is cached for as long as `dataset` exists."""
    if dataset not in _SEQUENCES:
        _SEQUENCES[dataset] = RowSequence.from_dataset(dataset)
    return _SEQUENCES[dataset]


def get_sample_period(dataset: Dataset) -> float | None:
    """Return the mean number of seconds between rows, if the data shows it."""
    return get_row_sequence(dataset).mean_step if dataset.times_are_seconds else None


def _find_gaps(steps: Array, reference_steps: Array) -> Array:
    # Timestamps may be coarser than the sample period, in which case most steps are zero.
    positive_steps = reference_steps[reference_steps > 0]
    max_step = MAX_STEP_RATIO * np.median(positive_steps) if len(positive_steps) else np.inf
    return np.asarray((steps < 0) | (steps > max_step))


def _mark_window_ends(starts_run: Array, length: int, stride: int) -> Array:
    positions = np.arange(len(starts_run))
    offsets = positions - np.maximum.accumulate(positions * starts_run) + 1 - length
    return np.asarray((offsets >= 0) & (offsets % stride == 0))
