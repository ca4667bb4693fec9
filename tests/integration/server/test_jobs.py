"""The job lifecycle on a real server."""

import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.datasets import make_blobs
from support.testbed import get_error_line, run_command
from support.wait import wait_until

from edge_agent.data.dataset import Dataset
from mec_core.errors import MecflError
from mec_core.messages import TrainRequest
from mec_core.reasons import ReasonCode

ENDLESS_JOB = {"model": "logistic", "rounds": 10**6}


def write_job_file(testbed, text):
    (path := testbed.directory / "job.toml").write_text(text)
    return path


def test_submit_waits_and_status_shows_the_result(testbed, server):
    testbed.start_devices(server, 3)
    server.run_mecfl("submit", write_job_file(testbed, 'name = "[b]blobs"\nrounds = 8'), "--wait")
    status = json.loads(server.run_mecfl("status", "--json").stdout)
    (job,) = status["jobs"]
    assert (job["name"], job["state"], job["round"]) == ("[b]blobs", "done", 8)
    assert job["accuracy"] > 0.9
    assert [(device["name"], device["online"]) for device in status["devices"]] == [
        (f"d{index}", True) for index in range(3)
    ]
    assert all(device["memory_bytes"] > 0 for device in status["devices"])
    assert "[b]blobs" in server.run_mecfl("status").stdout
    assert server.run_mecfl("devices").stdout.count("accepted") == 3


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        ('model = "cnn"', "requires an image"),
        ("learning_rate = 100\nepochs = 50\nproximal = 0", "diverged"),
    ],
)
def test_waiting_on_a_job_that_fails_exits_non_zero(testbed, server, keys, expected_error):
    testbed.start_devices(server, 2)
    result = server.run_mecfl(
        "submit", write_job_file(testbed, f'name = "j"\n{keys}'), "--wait", check=False
    )
    assert result.returncode == 1
    assert expected_error in result.stderr.splitlines()[-1]
    assert server.get_job("j")["state"] == "failed"


def test_a_misspelt_key_a_busy_port_and_a_locked_state_directory_each_give_a_one_line_error(
    testbed, server
):
    misspelt = server.run_mecfl(
        "submit", write_job_file(testbed, 'name = "j"\nround = 3'), check=False
    )
    assert "unknown key 'round'; did you mean 'rounds'?" in get_error_line(misspelt)

    def run_second_server(state, port):
        return run_command(
            "mec-server", "run", "--state", state, "--listen", f"127.0.0.1:{port}", check=False
        )

    assert "busy" in get_error_line(
        run_second_server(testbed.directory / "other", server.endpoint.port)
    )
    assert "in use" in get_error_line(run_second_server(server.state, 0))
    assert "no job named" in get_error_line(server.run_mecfl("stop", "nothing", check=False))


def test_a_job_stored_under_the_earlier_default_compression_can_be_submitted_again(testbed, server):
    server.run_mecfl("submit", write_job_file(testbed, 'name = "old"\ncompression = "int8"'))
    result = server.run_mecfl("submit", write_job_file(testbed, 'name = "old"'))
    assert "submitted before" in result.stdout


def test_status_reports_why_a_job_is_waiting(testbed, server):
    server.client.submit({"name": "first", "min_devices": 2, "rounds": 2})
    server.client.submit({"name": "second", "rounds": 2})
    wait_until(lambda: "0 of the 2 devices needed" in server.get_job("first")["detail"])
    assert server.get_job("second")["state"] == "queued"
    testbed.start_devices(server, 2)
    wait_until(lambda: server.get_job("second")["state"] == "done")
    assert server.get_job("first")["state"] == "done"


def test_clusters_train_concurrently(testbed, server):
    testbed.start_devices(server, 2, "doors", prefix="door")
    testbed.start_device(server, "camera", make_blobs(0, feature_count=5, class_count=2), "cameras")
    server.client.submit({"name": "slow", "cluster": "doors", **ENDLESS_JOB})
    assert list(server.run_job("quick", cluster="cameras")[-1]["verdicts"]) == ["camera"]
    assert wait_until(lambda: server.get_job("slow")["round"])
    assert server.get_job("slow")["state"] == "running"


def test_a_job_stops_rolls_back_and_resumes(testbed, server):
    testbed.start_devices(server, 2)
    server.client.submit({"name": "j", **ENDLESS_JOB})
    wait_until(lambda: server.get_job("j")["round"] > 21)
    server.run_mecfl("stop", "j")
    history = list(server.client.history("j"))
    assert (server.get_job("j")["state"], server.get_job("j")["round"]) == ("stopped", len(history))

    assert "choose one of 0, " in get_error_line(server.run_mecfl("rollback", "j", 1, check=False))
    target_round = len(history) - 3
    server.run_mecfl("rollback", "j", target_round)
    assert server.get_job("j")["tracks"][0]["model_digest"] == history[target_round - 1]["digest"]
    server.run_mecfl("resume", "j")
    next_report = wait_until(lambda: next(server.client.history("j", after=target_round), None))
    assert next_report["parent"] == history[target_round - 1]["digest"]
    with pytest.raises(MecflError, match="already named"):
        server.client.submit({"name": "j", "rounds": 1})


def test_a_quarantined_device_is_excluded_until_pardoned(testbed, server):
    testbed.start_devices(server, 3)
    server.run_mecfl("quarantine", "d1")
    assert list(server.run_job("without")[-1]["verdicts"]) == ["d0", "d2"]
    server.run_mecfl("pardon", "d1")
    assert list(server.run_job("with")[-1]["verdicts"]) == ["d0", "d1", "d2"]


def test_an_unresponsive_device_causes_only_one_timeout(testbed, server):
    may_reply = threading.Event()

    def wait_in_round_2(request, reply):
        if isinstance(request, TrainRequest) and request.round_number == 2:
            may_reply.wait()
        return reply

    testbed.start_devices(server, 2)
    testbed.start_device(server, "blocked", make_blobs(2), tamper=wait_in_round_2)
    server.client.submit({"name": "j", "deadline": 2, **ENDLESS_JOB})
    wait_until(lambda: server.get_job("j")["round"] > 10)
    may_reply.set()
    wait_until(lambda: server.get_device("blocked")["verdict"] == "accepted")
    server.client.steer_job("j", "stop")
    reports = list(server.client.history("j"))
    assert [report["round"] for report in reports if "blocked" in report["absent"]] == [2]
    assert any(
        ReasonCode.STALE_UPDATE.message in report["discarded"].get("blocked", "")
        for report in reports
    )


def test_a_duplicate_update_is_discarded(testbed, server):
    testbed.start_devices(server, 2)
    session = testbed.start_device(server, "duplicator", make_blobs(2))
    send_frames = session._router._send_queue.put
    session._router._send_queue = SimpleNamespace(put=lambda frames: send_frames([*frames] * 2))
    reports = server.run_job("j", rounds=6, defence="none")
    assert all(report["verdicts"]["duplicator"]["share"] < 0.4 for report in reports)
    assert any(
        ReasonCode.DUPLICATE_UPDATE.message in report["discarded"].get("duplicator", "")
        for report in reports
    )


def test_a_model_larger_than_the_message_limit_is_transferred(testbed, server):
    testbed.start_device(server, "pi", make_blobs(0, row_count=8, feature_count=2100))
    (report,) = server.run_job("big", model="mlp:2100", rounds=1, compression="float32")
    assert report["verdicts"]["pi"]["accepted"]
    assert report["bytes"] > 2 * 2100 * 2100 * 4  # the update, and the delta back


def test_automatic_clusters_get_their_own_models_and_a_new_device_is_assigned(testbed, server):
    def make_dataset(seed, label_offset):
        dataset = make_blobs(seed)
        return replace(dataset, y=(dataset.y + label_offset) % 3)

    for index in range(8):
        testbed.start_device(server, f"{'ab'[index % 2]}{index}", make_dataset(index, index % 2))
    server.client.submit({"name": "j", "auto_cluster": True, **ENDLESS_JOB})
    wait_until(lambda: server.get_job("j")["round"] > 5)
    testbed.start_device(server, "b9", make_dataset(9, 1))
    wait_until(lambda: server.get_device("b9")["verdict"] == "accepted")
    server.client.steer_job("j", "stop")
    models = server.get_job("j")["tracks"]
    members = [
        {device for report in server.client.history(model["name"]) for device in report["verdicts"]}
        for model in models
    ]
    assert sorted(map(sorted, members)) == [
        ["a0", "a2", "a4", "a6"],
        ["b1", "b3", "b5", "b7", "b9"],
    ]
    assert all(model["accuracy"] > 0.9 for model in models)


def test_a_device_whose_data_does_not_match_the_schema_is_excluded_with_the_reason(testbed, server):
    testbed.start_devices(server, 2)
    testbed.start_device(
        server, "mismatched", Dataset(np.ones((9, 4), np.float32), np.arange(9) % 3)
    )
    server.run_job("j")
    assert "shape (4,)" in server.get_device("mismatched")["reason"]
