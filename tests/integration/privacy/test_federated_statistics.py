"""Federated statistics are correct, and reveal no single device's response."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import make_blobs
from support.recording_fleet import (
    DECLARED_SCHEMA,
    RecordingFleet,
    make_outer_loop,
    run_to_completion,
)
from support.testbed import get_error_line

from edge_agent.data.dataset import Dataset
from edge_agent.policy import OwnerPolicy
from edge_agent.privacy.local_statistics import compute_statistic
from edge_agent.worker import request_handler
from mec_core.data.schema import Column, DataSummary, TableHeader
from mec_core.errors import MecflError
from mec_core.messages import QueryResponse
from mec_core.privacy.fixed_point import decode_statistics
from mec_core.privacy.queries import PrefixCountQuery, SumQuery
from mec_server.privacy.secagg.server import SecAggServer
from mecfl.commands.stats import build_statistics_view
from mecfl.simulator.devices import create_simulated_device

ROOMS = ["kitchen", "hall", "küche", "kit"]


def make_sensor_table(seed, row_count=60, rooms=ROOMS[:2]):
    """Return columns with a large offset, missing values, a constant and categories."""
    rng = np.random.default_rng(seed)
    heat, light = rng.normal(1000 + seed, 5, row_count), rng.normal(-2, 3, row_count)
    x = np.c_[heat, np.where(rng.random(row_count) < 0.2, np.nan, light), np.full(row_count, 7.1)]
    columns = [Column(name=name) for name in ("heat", "light", "mains")]
    header = TableHeader(columns=[*columns, Column(name="room", categories=rooms)])
    x = np.c_[x, rng.integers(len(rooms), size=row_count)].astype("f4")
    return Dataset(x, np.where(light > 0, "occupied", "empty"), header)


@pytest.mark.parametrize("protection", ["sealed", "grouped"])
def test_a_spike_does_not_set_the_scale_of_a_masked_job(protection):
    shards = [make_sensor_table(seed) for seed in range(9)]
    shards[0].x[7, :2] = 1e9, -65535
    plain, masked = (
        make_outer_loop(RecordingFleet(shards), protection=value).checkpoint.plan.data
        for value in ("tls", protection)
    )
    assert masked.mean == pytest.approx(plain.mean, abs=0.1)
    assert masked.scale == pytest.approx(plain.scale, rel=0.01)
    assert max(masked.scale) < 10


@pytest.mark.parametrize("round_count", [0, 3])
def test_masked_statistics_equal_those_of_the_pooled_data(round_count):
    shards = [make_sensor_table(0), make_sensor_table(1, 90), make_sensor_table(2, rooms=ROOMS[1:])]
    loop = make_outer_loop(fleet := RecordingFleet(shards), protection="sealed", rounds=round_count)
    run_to_completion(loop)
    view = build_statistics_view(loop.checkpoint)
    x = np.concatenate([shard.x for shard in shards]).astype(float)
    for row, column in zip(view["quantities"], x.T[:3], strict=True):
        expected_range = (None, None) if round_count else (np.nanmin(column), np.nanmax(column))
        assert (row["min"], row["max"]) == expected_range
        assert row["mean"] == pytest.approx(np.nanmean(column))
        assert row["variance"] == pytest.approx(np.nanvar(column))
    classes = Counter(np.concatenate([shard.y for shard in shards]).tolist())
    assert view["classes"] == classes
    assert view["imbalance"] == classes["empty"] / classes["occupied"]
    assert set(view["categories"]["room"]) == set(ROOMS)
    assert sum(view["categories"]["room"].values()) == view["examples"] == 210
    assert view["by_device"] == {}
    plain_schema = make_outer_loop(RecordingFleet(shards)).checkpoint.plan.data
    assert loop.checkpoint.plan.data.columns == plain_schema.columns
    assert loop.checkpoint.plan.data.scale == pytest.approx(plain_schema.scale)
    assert not any(b"hall" in summary.to_json() for summary in fleet.get_replies(DataSummary))


@settings(max_examples=8)
@given(st.lists(st.floats(-(2.0**90), 2.0**90, width=32), min_size=6, max_size=6))
def test_minimum_and_maximum_are_exact(numbers):
    x = np.array(numbers, "f4").reshape(3, 2, 1)
    shards = [Dataset(part, np.arange(2)) for part in x]
    (row,) = build_statistics_view(
        make_outer_loop(RecordingFleet(shards), protection="sealed", rounds=0).checkpoint
    )["quantities"]
    assert (row["min"], row["max"]) == (min(numbers), max(numbers))


def test_sealed_regression_has_the_metrics_of_a_plain_one():
    shards = [Dataset(b.x, 1e6 + 300 * b.x[:, 0].astype(float)) for b in map(make_blobs, range(3))]
    keys = {"task": "regression", "model": "linear", "defence": "none", "compression": "float32"}
    plain, sealed = (
        run_to_completion(make_outer_loop(RecordingFleet(shards), protection=p, **keys))
        for p in ("tls", "sealed")
    )
    assert sealed[-1].meta == pytest.approx(plain[-1].meta, rel=1e-3)


def test_noisy_statistics_find_frequent_values_and_hide_outliers():
    shards = [make_sensor_table(n, 6000) for n in range(3)]
    shards[0].y[5], shards[0].x[5, 0] = "intruder", 1e9
    loop = make_outer_loop(RecordingFleet(shards), epsilon=8, rounds=1, batch_size=6000)
    view = build_statistics_view(loop.checkpoint)
    assert view["noisy"]
    assert set(view["classes"]) == {"empty", "occupied"}
    assert set(view["categories"]["room"]) == {"kitchen", "hall"}
    heat, light, _ = view["quantities"]
    assert heat["max"] is None
    assert heat["mean"] == pytest.approx(1001, abs=3)
    assert light["variance"] == pytest.approx(9, rel=0.5)
    # A refusal by d0 would reveal that it has the rare label.
    assert len(run_to_completion(loop)[-1].verdicts) == 3


def test_one_record_changes_a_response_by_at_most_the_sensitivity():
    make_outer_loop(
        fleet := RecordingFleet([make_sensor_table(n, 3000) for n in range(2)]),
        epsilon=8,
        batch_size=6000,
    )
    queries = [r for name, r, _ in fleet.exchanges if name == "d0" and isinstance(r, SumQuery)]
    assert len({query.question.kind for query in queries}) == 4
    dataset = make_sensor_table(0)
    dataset.x[0, :3] = 1e20, -1e20, 1e20
    for query in queries:
        change = compute_statistic(query, dataset) - compute_statistic(
            query, dataset[np.arange(1, 60)]
        )
        assert np.linalg.norm(change) <= query.question.compute_sensitivity(query.data) + 1e-9


def test_duplicate_prefixes_are_refused():
    with pytest.raises(MecflError, match="distinct and of equal length"):
        PrefixCountQuery.parse({"prefixes": [["", [1]], ["", [1]]]}, "the query")


def test_insufficient_data_for_epsilon_is_refused_with_a_remedy():
    with pytest.raises(MecflError, match="raise epsilon, or set `declared`"):
        make_outer_loop(RecordingFleet(2), epsilon=0.1)


@pytest.fixture
def unmasked_sums(monkeypatch):
    """The words of each sum of query responses that the server unmasks."""
    sums, compute_sums = [], SecAggServer.compute_sums

    def record_sums(*arguments):
        totals = compute_sums(*arguments)
        sums.extend(total.words for total in totals if total.words.itemsize == 8)
        return totals

    monkeypatch.setattr(SecAggServer, "compute_sums", record_sums)
    return sums


def test_dropout_during_queries_does_not_reveal_its_class_counts(unmasked_sums):
    def should_drop(name, request):
        question = getattr(request, "question", None)
        return (
            name == "d4" and isinstance(question, PrefixCountQuery) and question.prefix_length == 3
        )

    shards = [make_sensor_table(n, 200) for n in range(5)]
    (fleet := RecordingFleet(shards)).should_drop = should_drop
    checkpoint = make_outer_loop(fleet, protection="sealed").checkpoint
    assert list(checkpoint.report.absent) == ["d4"]
    survivor_counts, total_counts = (
        Counter(np.concatenate([s.y for s in shards[:n]])) for n in (4, 5)
    )
    assert build_statistics_view(checkpoint)["classes"] == survivor_counts
    revealed_values = set(decode_statistics(np.concatenate(unmasked_sums)).tolist())
    assert set(survivor_counts.values()) <= revealed_values
    assert not set(total_counts.values()) & revealed_values


def test_per_class_metric_counts_are_queried_once(unmasked_sums):
    loop = make_outer_loop(RecordingFleet(4), protection="sealed", evaluate_every=1)
    unmasked_sums.clear()
    *earlier_reports, final_report = run_to_completion(loop)
    assert [set(report.meta) for report in earlier_reports] == [{"accuracy", "loss"}] * 2
    assert "f1" in final_report.meta
    assert [len(words) for words in unmasked_sums] == [6, 6, 24 + 18]  # two confusion matrices


@pytest.mark.parametrize("false_count", [-1e9, 1e9])
@pytest.mark.parametrize(
    "keys", [{"protection": "grouped"}, {"epsilon": 50}, {"protection": "grouped", "epsilon": 50}]
)
def test_false_example_count_does_not_break_a_job_with_a_declared_schema(
    monkeypatch, keys, false_count
):
    false_responses = [np.array([false_count])]

    def compute_false_statistic(query, dataset):
        return false_responses.pop() if false_responses else compute_statistic(query, dataset)

    monkeypatch.setattr(request_handler, "compute_statistic", compute_false_statistic)
    fleet = RecordingFleet(9)
    loop = make_outer_loop(fleet, **keys, declared=DECLARED_SCHEMA)
    if "epsilon" in keys:
        assert 100 < loop.checkpoint.plan.mean_example_count < 400
    else:
        assert run_to_completion(loop)[-1].meta["accuracy"] > 0.9


@pytest.mark.parametrize("protection", ["tls", "sealed"])
def test_per_device_class_counts_require_the_owners_consent(protection):
    fleet = RecordingFleet(3)
    fleet.participants["d1"] = create_simulated_device(
        "d1", make_blobs(1), OwnerPolicy(share_class_counts=True)
    )
    run_to_completion(loop := make_outer_loop(fleet, protection=protection))
    ((name, device_view),) = build_statistics_view(loop.checkpoint)["by_device"].items()
    assert (name, device_view["classes"]) == ("d1", Counter(map(str, make_blobs(1).y)))


@pytest.mark.parametrize("keys", [{}, {"epsilon": 8}])
def test_job_with_zero_rounds_only_computes_statistics(keys):
    fleet = RecordingFleet([make_sensor_table(n, 1000) for n in range(3)])
    checkpoint = make_outer_loop(fleet, protection="sealed", rounds=0, **keys).checkpoint
    assert checkpoint.is_final
    assert build_statistics_view(checkpoint)["examples"] == pytest.approx(3000, abs=25)
    assert 0.9 * keys.get("epsilon", 0) <= fleet.get_replies(QueryResponse)[-1].epsilon <= 8


def test_statistics_of_a_study_leave_most_of_the_budget_for_trials():
    make_outer_loop(
        fleet := RecordingFleet([make_sensor_table(n, 3000) for n in range(2)]),
        rounds=0,
        epsilon=8,
        study="s",
    )
    assert fleet.get_replies(QueryResponse)[-1].epsilon < 2.5


def test_stats_command_runs_queries_unless_the_cluster_is_busy(testbed, server):
    assert "requires 3 devices" in get_error_line(server.run_mecfl("stats", check=False))
    testbed.start_devices(server, 3)
    view = json.loads(server.run_mecfl("stats", "--json").stdout)
    assert view["classes"] == Counter(str(y) for n in range(3) for y in make_blobs(n).y)
    assert view["quantities"][0]["max"] == max(make_blobs(n).x[:, 0].max() for n in range(3))
    server.client.submit({"name": "long", "min_devices": 4})
    assert "`mecfl stats long`" in get_error_line(server.run_mecfl("stats", check=False))
