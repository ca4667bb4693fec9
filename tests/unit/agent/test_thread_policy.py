"""The worker uses only idle cores, and only for models that gain from them."""

import math

import pytest
from support.recording_fleet import make_plan_and_weights

from edge_agent.worker import thread_policy
from edge_agent.worker.thread_policy import CoreMonitor, is_parallelisable

IMAGE_SCHEMA = {"shape": [1, 28, 28], "classes": ["0", "1"], "mean": [0], "scale": [1]}


@pytest.mark.parametrize(
    ("unused_cores", "max_threads", "configured_count", "expected_count"),
    [
        (3.9, math.inf, "", 4),
        (3.0, math.inf, "", 3),
        (1.4, math.inf, "", 1),
        (0.0, math.inf, "", 1),
        (4.0, 2, "", 2),
        (4.0, 0, "", 1),
        (4.0, math.inf, "3", 3),
    ],
)
def test_thread_count_is_the_unused_cores_within_the_limits(
    monkeypatch, unused_cores, max_threads, configured_count, expected_count
):
    clock = [0.0]
    monkeypatch.setattr(thread_policy, "monotonic", lambda: clock[0])
    monkeypatch.setattr(thread_policy, "_read_unused_seconds", lambda: clock[0] * unused_cores)
    monkeypatch.setattr(thread_policy.os, "sched_getaffinity", lambda pid: {0, 1, 2, 3})
    monkeypatch.setenv("OMP_NUM_THREADS", configured_count)
    monitor = CoreMonitor()
    clock[0] = 10.0
    assert monitor.choose_thread_count(max_threads) == expected_count


def test_unused_time_of_this_host_never_decreases():
    assert 0 < thread_policy._read_unused_seconds() <= thread_policy._read_unused_seconds() + 0.1


@pytest.mark.parametrize(
    ("model", "expected"),
    [("logistic", False), ("mlp:100", False), ("mlp:1000", True), ("cnn", True)],
)
def test_only_large_or_convolutional_models_use_threads(model, expected):
    plan, _ = make_plan_and_weights(schema=IMAGE_SCHEMA, model=model)
    assert is_parallelisable(plan.layout) is expected
