"""Rollbacks across restarts, failures and peers."""

from support.wait import wait_until

from mec_core.pki.identity import Identity
from mec_server.federation.registry import FederationRegistry
from mec_server.storage.database import Database
from mec_server.storage.events import JobStateChanged


def list_digests(server):
    return [report["digest"] for report in server.client.history("j")]


def test_a_server_that_missed_two_rollbacks_truncates_to_the_earlier_round(testbed, server):
    testbed.start_devices(server, 2)
    server.run_job("j", rounds=6)
    server.client.steer_job("j", "stop")
    server.client.steer_job("j", "rollback", 4)
    peer = testbed.start_peer(server)
    wait_until(
        lambda: peer.get_job("j")["round"] == 4 and list_digests(peer) == list_digests(server)
    )
    peer.kill()
    wait_until(lambda: len(server.get_online_devices()) == 2 and not server.is_peer_online(peer))
    server.client.steer_device("d1", "quarantine")  # so that the new rounds have different digests
    server.client.steer_job("j", "rollback", 2)
    server.client.steer_job("j", "resume")
    wait_until(lambda: server.get_job("j")["state"] == "done")
    server.client.steer_job("j", "stop")
    server.client.steer_job("j", "rollback", 5)
    peer.start()
    wait_until(lambda: list_digests(peer) == list_digests(server), 20)
    assert peer.get_job("j")["round"] == 5


def test_a_failed_job_resumes_after_a_rollback(testbed, server):
    testbed.start_devices(server, 2)
    server.run_job("j")
    server.kill()
    database = Database(server.state / "mecfl.db")
    registry = FederationRegistry(database, Identity.load(server.state / "server.json"))
    registry.append_event(JobStateChanged(kind="failed", job="j", reason="it diverged"))
    database.close()
    server.start()
    server.client.steer_job("j", "rollback", 1)
    assert server.get_job("j")["state"] != "failed"
    wait_until(lambda: server.get_job("j")["state"] == "done")
