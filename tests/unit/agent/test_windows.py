import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.data.dataset import Dataset
from edge_agent.data.windows import RowSequence, get_sample_period


def make_dataset(times=None, **arrays):
    rows = np.arange(len(times if times is not None else next(iter(arrays.values()))))
    times = None if times is None else np.array(times, float)
    return Dataset(rows[:, None], rows, times=times, times_are_seconds=True, **arrays)


@given(st.integers(0, 2**32), st.integers(2, 5))
def test_windows_are_exactly_the_runs_within_one_recording_gap_and_split(seed, length):
    rng = np.random.default_rng(seed)
    groups, is_included = rng.integers(2, size=80), rng.random(80) < 0.9
    times, expected = np.zeros(80), []
    for group in (0, 1):  # the two recordings are interleaved
        rows = np.flatnonzero(groups == group)
        steps = rng.choice([1, 30, -5], len(rows), p=[0.9, 0.05, 0.05])
        times[rows] = steps.cumsum()
        for start in range(len(rows) - length + 1):
            window = rows[start : start + length]
            if is_included[window].all() and (steps[start + 1 : start + length] == 1).all():
                expected.append(window.tolist())
    sequence = RowSequence.from_dataset(make_dataset(times, groups=groups))
    last_rows = sequence.find_windows(np.flatnonzero(is_included), length, stride=1)
    assert sequence.get_window_rows(last_rows, length).tolist() == expected


def test_the_stride_restarts_after_a_gap():
    sequence = RowSequence.from_dataset(make_dataset([*range(7), *range(50, 56)]))
    assert sequence.find_windows(np.arange(13), 3, stride=3).tolist() == [2, 5, 9, 12]


def test_files_are_joined_only_if_their_times_show_that_they_continue():
    file_ids = np.repeat([0, 1], 3)
    for times, expected in ((None, [2, 5]), (range(6), [2, 3, 4, 5])):
        sequence = RowSequence.from_dataset(make_dataset(times, file_ids=file_ids))
        assert sequence.find_windows(np.arange(6), 3, stride=1).tolist() == expected


def test_timestamps_coarser_than_the_period_are_not_gaps():
    dataset = make_dataset(np.arange(1000) // 50)
    assert len(RowSequence.from_dataset(dataset).find_windows(np.arange(1000), 100, 1)) == 901
    assert get_sample_period(dataset) == pytest.approx(0.02, rel=0.1)


def test_removing_one_disjoint_window_changes_no_other():
    times = np.array([*range(9), *range(40, 51)])  # the third window has a gap

    def list_windows(times):
        sequence = RowSequence.from_dataset(make_dataset(times))
        return times[sequence.get_window_rows(sequence.find_disjoint_windows(4, 4), 4)].tolist()

    windows = list_windows(times)
    assert [window[0] for window in windows] == [0, 4, 43, 47]
    assert list_windows(np.delete(times, range(4, 8))) == [windows[0], *windows[2:]]
