"""Deployments, extensions and waiting for the fleet, on a real server with in-process devices."""

import pytest
from support.datasets import make_blobs
from support.wait import wait_until

from mec_core.errors import MecflError


def list_served_versions(server):
    serving = [device.get("serving") or {} for device in server.client.status()["devices"]]
    return [
        (version["model_id"], version["round"]) for s in serving if (version := s.get("version"))
    ]


def make_dataset(seed, class_count):
    dataset = make_blobs(seed, row_count=600, class_count=4)
    is_included = dataset.y < class_count
    return type(dataset)(dataset.x[is_included], dataset.y[is_included])


def test_boards_serve_only_a_model_that_passed_the_check_or_was_forced(testbed, server):
    for index in range(2):
        testbed.start_device(server, f"d{index}", make_dataset(index, class_count=3))
    testbed.enrol(server, "offline")
    server.client.steer_device("offline", "quarantine")
    server.run_job("good")
    assert list_served_versions(server) == [("good", 3)] * 2

    server.run_job("useless", learning_rate=1e-9)
    assert server.get_job("useless")["deployment"]["state"] == "rejected"
    server.run_job("manual", deploy="manual")
    assert server.get_job("manual")["deployment"]["state"] == "manual"
    server.client.steer_job("good", "stop")
    server.client.steer_job("good", "rollback", 1)
    assert list_served_versions(server) == [("good", 3)] * 2

    server.client.deploy("useless", force=True)
    assert list_served_versions(server) == [("useless", 3)] * 2
    server.client.deploy(previous=True)
    testbed.start_device(server, "late", make_dataset(2, class_count=4))
    wait_until(lambda: list_served_versions(server) == [("good", 3)] * 3)

    with pytest.raises(MecflError, match="has finished; `mecfl resume useless --rounds N`"):
        server.client.steer_job("useless", "resume")
    server.client.steer_job("good", "resume", 7)  # the late board brings a fourth class
    assert server.client.wait("good")["deployment"]["serving"] == ["d0", "d1", "late"]
    assert list_served_versions(server) == [("good", 10)] * 3
    assert server.get_job("good")["accuracy"] > 0.95


def test_a_job_waits_for_enrolled_boards_and_a_failed_jobs_name_can_be_reused(testbed, server):
    testbed.start_devices(server, 1)
    for name in ("absent1", "absent2"):
        testbed.enrol(server, name)
    server.client.submit({"name": "j", "model": "cnn"})
    wait_until(lambda: "1 of 3 enrolled boards are online" in server.get_job("j")["detail"])
    for name in ("absent1", "absent2"):
        server.client.steer_device(name, "revoke")
    wait_until(lambda: server.get_job("j")["state"] == "failed")
    assert len(server.run_job("j")) == 3
