"""Jobs and deployments while the fleet changes, with real servers and in-process devices."""

import threading
import time
from dataclasses import replace

import pytest
from support.datasets import make_blobs
from support.recording_fleet import DECLARED_SCHEMA
from support.wait import wait_until

from edge_agent.data.dataset import Dataset
from mec_core.data.schema import DataSummary
from mec_core.deployment import ModelCheckReply
from mec_core.messages import Refusal, TrainRequest, Update
from mec_core.reasons import Reason, ReasonCode

pytestmark = pytest.mark.system


def get_served_model_id(server, device):
    return ((server.get_device(device).get("serving") or {}).get("version") or {}).get("model_id")


def test_rounds_continue_after_one_retry_when_every_device_becomes_20_times_slower(testbed, server):
    requested_rounds = []

    def sleep_in_training(request, reply):
        if isinstance(request, TrainRequest):
            requested_rounds.append(request.round_number)
            time.sleep(0.55 if request.round_number < 4 else 11)  # the adaptive timeout is 10 s
        return reply

    for index in range(3):
        testbed.start_device(server, f"d{index}", make_blobs(index), tamper=sleep_in_training)
    reports = server.run_job("j", rounds=4)
    assert [len(report["verdicts"]) for report in reports] == [3] * 4
    assert requested_rounds.count(4) == 2 * 3


def test_a_peer_delivers_the_right_automatic_clusters_model_to_a_late_device(testbed, server):
    def make_dataset(seed, label_offset):
        dataset = make_blobs(seed)
        return replace(dataset, y=(dataset.y + label_offset) % 3)

    for index in range(8):
        testbed.start_device(server, f"d{index}", make_dataset(index, index % 2))
    server.run_job("j", auto_cluster=True)
    expected_model_id = get_served_model_id(server, "d1")
    assert {expected_model_id, get_served_model_id(server, "d0")} == {"j/1", "j/2"}

    peer = testbed.start_peer(server)
    wait_until(
        lambda: len(list(peer.state.glob("*/deployed-*"))) == 2 and peer.get_job("j")["round"]
    )
    server.kill()
    testbed.start_device(peer, "late", make_dataset(9, 1))
    assert wait_until(lambda: get_served_model_id(peer, "late")) == expected_model_id


def test_a_continuous_job_survives_a_diverged_cycle_and_lets_other_jobs_run(testbed, server):
    has_new_data, is_diverging = threading.Event(), threading.Event()

    def transform_reply(request, reply):
        if isinstance(reply, DataSummary) and has_new_data.is_set():
            return reply.model_copy(update={"examples": reply.examples + 1})
        if isinstance(reply, Update) and is_diverging.is_set():
            return Refusal(Reason(ReasonCode.TRAINING_DIVERGED))
        return reply

    for index in range(2):
        testbed.start_device(server, f"d{index}", make_blobs(index), tamper=transform_reply)
    server.run_job("continuous", retrain_every="0.5s")
    reports = server.run_job("other", deploy="manual", min_round_interval="0.5s")
    assert server.get_job("continuous")["rounds"] == 3  # its data has not changed
    assert len(reports) == 3

    is_diverging.set()
    has_new_data.set()
    wait_until(lambda: server.read_log_events("retraining cycle abandoned"))
    assert get_served_model_id(server, "d0") == "continuous"
    is_diverging.clear()
    wait_until(lambda: len(server.read_log_events("model deployed")) == 2)


@pytest.mark.parametrize(
    ("keys", "expected_detail"),
    [
        ({"protection": "sealed"}, "passed the check on 3 of 3 boards"),
        ({"privacy": "record", "epsilon": 8, "declared": DECLARED_SCHEMA}, "checks it privately"),
    ],
)
def test_a_protected_job_is_deployed_without_revealing_scores(
    testbed, server, keys, expected_detail
):
    replies = []

    def record_reply(request, reply):
        replies.append(reply)
        return reply

    for index in range(3):
        testbed.start_device(server, f"d{index}", make_blobs(index), tamper=record_reply)
    server.run_job("j", **keys)
    assert expected_detail in server.get_job("j")["deployment"]["detail"]
    assert not any(isinstance(reply, ModelCheckReply) and reply.candidate for reply in replies)


def test_start_from_adds_a_new_class_and_a_job_names_the_boards_that_took_no_part(testbed, server):
    dataset = make_blobs(0, row_count=800, class_count=4)
    is_old = dataset.y < 3
    testbed.start_device(server, "old", Dataset(dataset.x[is_old], dataset.y[is_old]))
    server.run_job("first")
    testbed.start_device(server, "new", dataset)
    testbed.start_device(server, "mismatched", make_blobs(0, feature_count=5))
    reports = server.run_job("second", start_from="first")
    assert list(reports[0]["verdicts"]) == ["new", "old"]
    assert server.get_job("second")["missing_devices"] == ["mismatched"]
    assert get_served_model_id(server, "old") == "second"
