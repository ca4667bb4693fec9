"""Asynchronous rounds: the buffer, its weights, restarts, and devices that are seldom online."""

from collections import Counter
from dataclasses import replace

import pytest
from support.datasets import make_blobs
from support.factories import make_fleet, make_job
from support.tampering import (
    forward_reply,
    make_tampered_fleet,
    replace_updates_with_refusal,
    transform_updates,
)

import mecfl
from mec_core.errors import ConfigError
from mec_core.reasons import ReasonCode
from mec_server.clustering.cluster_fleet import ClusterFleet
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mec_server.rounds.asynchronous import AsyncDependencies, compute_default_buffer_size
from mec_server.rounds.fleet import TooFewDevicesError
from mec_server.rounds.synchronous import TrainingDivergedError
from mec_server.rounds.update_buffer import UpdateBufferStore
from mec_server.storage.update_buffer_store import FileUpdateBufferStore


class AsyncFederation:
    """An asynchronous job on `fleet`, whose devices are online only when a test says so."""

    def __init__(self, fleet, store=None, **keys):
        self.members, self.online = set(fleet.list_ready_devices()), set()
        job = make_job(**{"model": "logistic", "schedule": "async", "rounds": 100} | keys)
        self._fleet = ClusterFleet(fleet, lambda: self.online)
        self.restart(create_initial_checkpoint(job, fleet), store or UpdateBufferStore())

    def restart(self, checkpoint, store):
        dependencies = AsyncDependencies(lambda: self.members, store=store)
        self.loop = create_outer_loop(checkpoint, self._fleet, 1, async_dependencies=dependencies)

    def run_with(self, *online_devices):
        """Return the round's report, or None if the buffer is not full."""
        self.online = set(online_devices)
        try:
            return self.loop.run_round().report
        except TooFewDevicesError as error:
            self.wait_reason = str(error)
            return None


def make_blob_fleet(device_count):
    return make_fleet(*map(make_blobs, range(device_count)))


def test_buffer_fills_from_devices_that_are_never_online_together():
    federation = AsyncFederation(make_blob_fleet(5))
    assert (
        federation.run_with("d0") is federation.run_with("d0") is federation.run_with("d3") is None
    )
    assert federation.wait_reason.startswith("2 of 3 updates")
    assert federation.run_with("d4").verdicts.keys() == {"d0", "d3", "d4"}


def test_late_update_is_used_in_the_next_round_with_a_staleness_weight():
    federation = AsyncFederation(
        make_blob_fleet(4), buffer_size=2, evaluate_every=1, weighting="equal"
    )
    first = federation.run_with("d0", "d1", "d2")
    assert first.verdicts.keys() == {"d0", "d1"}
    assert (
        "accuracy" in first.meta
    )  # evaluation ran, and must not have cancelled the pending update
    verdicts = federation.run_with("d3").verdicts
    assert {name: v.signals["staleness"] for name, v in verdicts.items()} == {"d2": 1, "d3": 0}
    assert verdicts["d2"].share / verdicts["d3"].share == pytest.approx(2**-0.5)


def test_device_that_is_always_online_gets_about_an_equal_share():
    federation, total_shares = AsyncFederation(make_blob_fleet(9), evaluate_every=0), Counter()
    for step in range(64):
        if report := federation.run_with("d0", f"d{1 + step % 8}"):
            total_shares.update({name: verdict.share for name, verdict in report.verdicts.items()})
    assert federation.loop.checkpoint.round == 16
    equal_share = 16 / 9  # without the participation weight, d0 would get 16 / 5
    assert total_shares["d0"] < 1.2 * equal_share


@pytest.mark.parametrize("device_count, expected", [(1, 1), (2, 2), (3, 3), (4, 3), (16, 9)])
def test_default_buffer_is_a_majority_that_can_be_screened(device_count, expected):
    assert compute_default_buffer_size(device_count) == expected


@pytest.mark.parametrize("compression", ["int4", "sparse", "float32"])
def test_restart_resumes_from_the_stored_buffer(tmp_path, compression):
    def run_round(should_restart):
        store = FileUpdateBufferStore(tmp_path / str(should_restart), "history")
        federation = AsyncFederation(make_blob_fleet(3), store, compression=compression)
        federation.run_with("d0", "d2")
        if should_restart:
            federation.restart(federation.loop.checkpoint, store)
        return federation.run_with("d1").digest

    assert run_round(should_restart=True) == run_round(should_restart=False)


def test_restart_before_a_commit_repeats_the_round_without_any_device(tmp_path):
    store = FileUpdateBufferStore(tmp_path, "history")
    federation = AsyncFederation(make_blob_fleet(3), store, rounds=2)
    initial = federation.loop.checkpoint
    digest = federation.run_with("d0", "d1", "d2").digest
    federation.run_with()
    federation.restart(initial, store)
    assert federation.run_with().digest == digest
    assert federation.run_with("d0", "d1", "d2").final
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cause", ["damage", "rollback", "quarantine"])
def test_stored_update_is_dropped(tmp_path, cause):
    federation = AsyncFederation(
        make_blob_fleet(3), FileUpdateBufferStore(tmp_path, "history"), buffer_size=2
    )
    federation.run_with("d0")
    (path,) = tmp_path.iterdir()
    if cause == "damage":
        path.write_bytes(path.read_bytes()[:-1])
    if cause == "quarantine":
        federation.members.remove("d0")
    history_id = "other history" if cause == "rollback" else "history"
    federation.restart(federation.loop.checkpoint, FileUpdateBufferStore(tmp_path, history_id))
    assert federation.run_with("d1") is None
    assert federation.run_with("d2").verdicts.keys() == {"d1", "d2"}


def test_failing_devices_are_reported_and_do_not_block_the_buffer():
    tampers = [
        replace_updates_with_refusal("too hot"),
        transform_updates(lambda update: replace(update, base_digest="0" * 32)),
        forward_reply,
        forward_reply,
    ]
    report = AsyncFederation(make_tampered_fleet(tampers)).run_with("d0", "d1", "d2", "d3")
    assert report.absent_codes == {"d0": ReasonCode.OWNER_POLICY}
    codes = {name: verdict.code for name, verdict in report.verdicts.items()}
    assert codes == {"d1": ReasonCode.STALE_UPDATE, "d2": None, "d3": None}


def test_device_that_lost_its_model_is_sent_the_full_model():
    fleet = make_blob_fleet(2)
    federation = AsyncFederation(fleet)
    federation.run_with("d0", "d1")
    fleet.participants["d1"] = make_blob_fleet(2).participants["d1"]
    assert federation.run_with("d0", "d1").verdicts.keys() == {"d0", "d1"}


def test_job_fails_if_most_devices_diverge():
    diverge = replace_updates_with_refusal("", ReasonCode.TRAINING_DIVERGED)
    federation = AsyncFederation(make_tampered_fleet([diverge, diverge, forward_reply]))
    with pytest.raises(TrainingDivergedError):
        federation.run_with("d0", "d1", "d2")


def test_job_ends_only_when_offline_devices_have_no_budget_either():
    exhaust = replace_updates_with_refusal("", ReasonCode.PRIVACY_BUDGET_EXHAUSTED)
    federation = AsyncFederation(make_tampered_fleet([exhaust, exhaust]), epsilon=8)
    assert federation.run_with("d0") is federation.run_with("d0") is None
    report = federation.run_with("d1")
    assert report.final
    assert "privacy budget" in report.note


@pytest.mark.parametrize(
    "keys, expected_message",
    [
        ({"protection": "sealed"}, "online together"),
        ({"protection": "grouped"}, "online together"),
        ({"privacy": "central", "epsilon": 8}, "sensitivity bound"),
        ({"auto_cluster": True}, "online together"),
        ({"participation": 0.5}, "set buffer_size instead"),
        ({"buffer_size": 2, "min_devices": 3}, "raise buffer_size"),
        ({"buffer_size": 2, "schedule": "sync"}, "requires schedule"),
    ],
)
def test_job_that_the_schedule_cannot_honour_is_refused(keys, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        make_job(**{"schedule": "async"} | keys)


def test_simulated_job_learns_and_screens_with_seldom_online_devices():
    options = {"devices": 16, "attackers": 0.2, "model": "logistic", "rounds": 16, "epochs": 3}
    result = mecfl.simulate(schedule="async", availability=0.15, **options)
    assert all(len(report.verdicts) == 9 for report in result.history)
    assert result.accuracy > 0.85
    assert result.true_positive_rate > 0.9


def test_synchronous_rounds_use_the_devices_that_are_online():
    result = mecfl.simulate(availability=0.3, model="logistic", rounds=24, attack="none")
    counts = Counter(name for report in result.history for name in report.verdicts)
    assert len(counts) == 10
    assert max(counts.values()) <= 24 / 2
