"""Replication and failover between two real servers."""

import re
import threading
import time

import numpy as np
import pytest
from support.datasets import make_blobs
from support.recording_fleet import DECLARED_SCHEMA
from support.testbed import get_error_line
from support.wait import wait_until

from mec_core.errors import MecflError
from mec_core.export.serialisation import load_model, save_model
from mec_core.messages import Refusal, TrainRequest
from mec_core.pki.certificates import CertificateSubject, load_certificate
from mec_core.pki.identity import Identity
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.weights import Weights
from mec_server.storage.checkpoint_store import CheckpointStore
from mecfl.study_client import StudyClient


def test_any_server_accepts_commands_and_the_peer_continues_alone(testbed, server):
    peer = testbed.start_peer(server)
    assert not (peer.state / "root.json").exists()
    testbed.start_devices(server, 2)
    assert wait_until(lambda: peer.get_online_devices() == {"d0", "d1"})
    peer.run_job("first", rounds=6)
    assert peer.get_model_digest("first") == server.get_model_digest("first")
    server.client.steer_job("first", "stop")
    server.client.steer_job("first", "rollback", 4)
    wait_until(lambda: peer.get_job("first")["round"] == server.get_job("first")["round"] == 4)
    assert peer.get_model_digest("first") == server.get_model_digest("first")

    server.kill()
    testbed.start_device(peer, "new", make_blobs(2))
    wait_until(lambda: len(peer.get_online_devices()) == 3)
    peer.client.steer_device("d0", "revoke")
    assert list(peer.run_job("second", start_from="first")[0]["verdicts"]) == ["d1", "new"]
    assert next(peer.client.history("second"))["parent"] == peer.get_model_digest("first")
    assert "only the first server" in get_error_line(
        peer.run_mecfl("token", "--role", "server", check=False)
    )


def test_a_device_cannot_evade_screening_by_choosing_the_other_server(testbed, server):
    peer = testbed.start_peer(server)
    testbed.start_devices(server, 3)
    testbed.start_device(peer, "isolated", make_blobs(3))
    wait_until(lambda: len(server.get_online_devices()) == len(peer.get_online_devices()) == 4)
    peer.run_job("j", rounds=20)
    assert not peer.read_log_events("round committed")
    assert "standing by" in peer.read_log_events("job waits")[-1]["reason"]
    assert peer.get_model_digest("j") == server.get_model_digest("j")


@pytest.mark.parametrize(
    "code", [ReasonCode.PRIVACY_BUDGET_EXHAUSTED, ReasonCode.TRAINING_DIVERGED]
)
def test_a_site_that_cannot_continue_does_not_end_the_job_for_other_sites(testbed, server, code):
    peer, peer_is_waiting = testbed.start_peer(server), threading.Event()

    def wait_for_peer(request, reply):
        # The smaller site trains only after a new checkpoint of this one, so rounds must continue.
        if isinstance(request, TrainRequest):
            peer_is_waiting.wait(30 if request.round_number == 5 else 2)
        return reply

    def reject_training(request, reply):
        if not isinstance(request, TrainRequest):
            return reply
        wait_until(lambda: server.get_job("j")["state"] == "running")
        time.sleep(1)  # until the peer has polled that state
        return Refusal(Reason(code))

    for index in range(4):
        testbed.start_device(server, f"d{index}", make_blobs(index), tamper=wait_for_peer)
    for index in range(3):
        testbed.start_device(peer, f"e{index}", make_blobs(index), tamper=reject_training)
    wait_until(lambda: len(server.get_online_devices()) == len(peer.get_online_devices()) == 7)
    keys = {"privacy": "local", "epsilon": 8, "declared": DECLARED_SCHEMA}
    server.client.submit({"name": "j", "model": "logistic", "rounds": 5, **keys})
    wait_until(
        lambda: re.search("a peer continues|standing by", str(peer.read_log_events("job waits")))
    )
    peer_is_waiting.set()
    assert server.client.wait("j", 30)["round"] == peer.client.wait("j", 30)["round"] == 5


def test_a_study_is_searched_for_on_peers_that_mdns_does_not_find(testbed, server, monkeypatch):
    testbed.start_peer(server)
    monkeypatch.setattr("mec_core.network.discovery.discover_endpoints", lambda identity: ())
    with pytest.raises(MecflError, match="no reachable server has a study named"):
        StudyClient(server.state).get_study("s")


def test_a_revoked_servers_devices_move_to_another_server(testbed, server):
    peer = testbed.start_peer(server)
    testbed.start_device(peer, "pi", make_blobs(0))
    wait_until(lambda: server.get_device("pi"))
    server.run_mecfl("revoke", peer.name)
    peer.kill()
    wait_until(lambda: server.get_device("pi").get("server") == server.name)

    def load_identity():
        return Identity.load(testbed.directory / "pi/identity.json")

    wait_until(lambda: load_identity().dismissed == (peer.name,))
    assert (
        CertificateSubject.from_x509_name(load_certificate(load_identity().chain).issuer).name
        == server.name
    )
    peer.start()
    wait_until(lambda: "revoked" in peer.log_path.read_text())
    assert not server.is_peer_online(peer)


def test_weights_uploaded_to_one_server_start_a_job_on_another(testbed, server):
    peer = testbed.start_peer(server)
    testbed.start_devices(server, 2)
    server.run_job("first")
    server.run_mecfl("export", "first", testbed.directory / "start.safetensors")
    job_file = testbed.directory / "job.toml"
    job_file.write_text(
        'name = "j"\nmodel = "logistic"\nrounds = 1\nstart_from = "start.safetensors"'
    )
    peer.run_mecfl("submit", job_file, "--wait")
    assert next(server.client.history("j"))["parent"] == server.get_model_digest("first")


def test_a_peers_non_finite_checkpoint_is_rejected(testbed, server):
    testbed.start_devices(server, 2)
    server.run_job("j")
    path = CheckpointStore(server.state / "checkpoints", None).get_path("j", 3)
    model = load_model(path)
    nan_weights = Weights(model.weights.layout, model.weights.vector * np.nan)
    note = model.note.replace(model.weights.digest, nan_weights.digest)
    save_model(path, model.plan, nan_weights, model.arrays, note)
    peer = testbed.start_peer(server)
    (event,) = wait_until(lambda: peer.read_log_events("peer checkpoint rejected"))
    assert "not finite" in event["reason"]
    assert peer.get_job("j")["round"] == 0
