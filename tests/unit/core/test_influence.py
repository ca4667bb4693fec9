"""No device changes a pooled metric by much more than its share of the examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mec_core.data.schema import Schema
from mec_core.tasks.influence import limit_influence
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tasks.registry import get_task

TASK = get_task("regression")
SCHEMA = Schema(shape=(1,), classes=(), mean=(0,), scale=(1,), target=(20.0, 50.0))
magnitudes = st.floats(0, 1e15)


def count_predictions(seed, error_scale, label_offset=0.0):
    rng = np.random.default_rng(seed)
    labels = rng.normal(label_offset, 0.9, size=100)
    outputs = labels + rng.normal(0, error_scale, size=100)
    return TASK.count_metrics(SCHEMA, outputs[:, None], labels, 30.0)


def pool_metrics(counts):
    return TASK.pool_metrics(limit_influence(TASK, SCHEMA, counts))


@given(magnitudes, st.tuples(magnitudes, magnitudes, st.floats(-1e15, 1e15), magnitudes))
def test_one_false_example_barely_changes_the_metrics(loss, sums):
    honest_counts = [count_predictions(seed, error_scale=0.9) for seed in range(3)]
    false_counts = MetricCounts(examples=1, correct=0, loss=loss, sums=sums)
    expected, actual = pool_metrics(honest_counts), pool_metrics([*honest_counts, false_counts])
    assert actual["r2"] == pytest.approx(expected["r2"], abs=0.025)
    for name in ("loss", "rmse", "mae"):
        assert actual[name] == pytest.approx(expected[name], rel=0.05)


@pytest.mark.parametrize("error_scales", [(0.01, 0.1, 1.5), (30, 40, 50)])
def test_honest_devices_with_different_data_are_not_capped(error_scales):
    offsets = 0, 0.3, -1.4
    counts = list(map(count_predictions, range(3), error_scales, offsets))
    assert pool_metrics(counts) == TASK.pool_metrics(counts)


def test_sums_of_the_wrong_length_are_ignored():
    honest_counts = [count_predictions(seed, error_scale=0.5) for seed in range(2)]
    false_counts = MetricCounts(examples=1, correct=0, loss=0, sums=(1e9, 1e9))
    assert pool_metrics([*honest_counts, false_counts]) == pool_metrics(honest_counts)
