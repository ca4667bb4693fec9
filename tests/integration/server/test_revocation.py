"""Revocation and tokens, through the commands."""

import json

import pytest
from support.datasets import make_blobs
from support.wait import wait_until

from edge_agent.rpc import revocation_monitor
from mec_core.errors import MecflError
from mec_core.pki.identity import Identity
from mec_core.wire.enrolment import enrol_with_token
from mec_core.wire.tokens import EnrolmentToken


def test_devices_leave_a_revoked_server_that_keeps_running(testbed, server, monkeypatch):
    monkeypatch.setattr(revocation_monitor, "POLL_INTERVAL_SECONDS", 0.2)
    peer = testbed.start_peer(server)
    testbed.start_device(peer, "pi", make_blobs(0))
    wait_until(lambda: server.get_device("pi").get("server") == peer.name)
    server.client.steer_device(peer.name, "revoke")
    wait_until(lambda: server.get_device("pi").get("server") == server.name)
    assert peer.read_log_events("device detached")
    assert peer.process.poll() is None


def test_tokens_are_listed_and_cancelled_and_the_host_operator_is_replaced(testbed, server):
    def enrol_device(token, name):
        decoded_token, path = EnrolmentToken.decode(token, "device"), testbed.directory / name
        enrol_with_token(decoded_token, path, name, addresses=[server.address])

    used_token, unused_token = server.client.token(uses=10), server.client.token(cluster="lab")
    enrol_device(used_token, "pi")
    used, unused = json.loads(server.run_mecfl("tokens", "--json").stdout)["tokens"]
    assert (used["remaining_uses"], used["redeemed_by"], unused["cluster"]) == (9, ["pi"], "lab")

    assert used["id"] in server.client.steer_device("pi", "revoke")
    assert unused["id"] in server.run_mecfl("tokens").stdout
    server.run_mecfl("tokens", "--cancel", unused["id"])
    assert server.client.tokens() == []
    for token in (used_token, unused_token):
        with pytest.raises(MecflError, match="the token is cancelled"):
            enrol_device(token, "pi")

    operator_path = server.state / "operator.json"
    revoked_key = Identity.load(operator_path).key
    server.client.steer_device(f"operator@{server.name}", "revoke")
    wait_until(lambda: Identity.load(operator_path).key != revoked_key)
    enrol_device(server.client.token(), "new")
