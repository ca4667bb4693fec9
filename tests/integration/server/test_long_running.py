"""Faults of long-running deployments: corruption, restores, upgrades and paused boards."""

import tarfile

from support.datasets import make_blobs
from support.testbed import get_error_line, run_command
from support.wait import wait_until

from mec_server.storage.checkpoint_store import CheckpointStore

ENDLESS_JOB = {"name": "j", "model": "logistic", "rounds": 10**6}


def test_a_corrupt_checkpoint_falls_back_to_the_previous_round(testbed, server):
    testbed.start_devices(server, 2)
    server.client.submit(ENDLESS_JOB)
    wait_until(lambda: server.get_job("j")["round"] > 5)
    server.client.steer_job("j", "stop")
    *_, intact, corrupt = server.client.history("j")
    path = CheckpointStore(server.state / "checkpoints", None).get_path("j", corrupt["round"])
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    server.client.steer_job("j", "resume")
    wait_until(lambda: server.get_job("j")["round"] > corrupt["round"])
    assert "is damaged" in server.read_log_events("falling back to an earlier round")[0]["reason"]
    assert next(server.client.history("j", after=intact["round"]))["parent"] == intact["digest"]


def test_restoring_a_running_server_keeps_later_revocations(testbed, server):
    server.kill()
    server.start()  # now with a fixed port, so that the restore binds the same one
    testbed.start_devices(server, 3)
    server.client.submit(ENDLESS_JOB)
    wait_until(lambda: server.get_job("j")["round"] > 5)
    server.run_mecfl("backup", backup_file := testbed.directory / "backup.tar")
    assert backup_file.stat().st_mode & 0o077 == 0
    server.client.steer_job("j", "stop")
    server.client.steer_device("d2", "revoke")
    history = list(server.client.history("j"))

    server.run_mecfl("restore", backup_file)
    # The job runs again, because it was stopped after the backup.
    wait_until(lambda: server.get_job("j")["round"] > len(history) + 5)
    assert list(server.client.history("j"))[:5] == history[:5]
    assert server.get_device("d2")["state"] == "revoked"
    assert not server.read_log_events("falling back to an earlier round")
    assert len(list(server.state.glob("replaced-*/mecfl.db"))) == 1


def test_restoring_an_invalid_backup_changes_nothing(testbed, server):
    server.run_mecfl("backup", complete := testbed.directory / "complete.tar")
    (truncated := testbed.directory / "truncated.tar").write_bytes(complete.read_bytes()[:20_000])
    with tarfile.open(escaping := testbed.directory / "escaping.tar", "w") as tar:
        tar.add(truncated, "../../../escaped")
    for backup_file in (truncated, escaping, server.log_path):
        assert "not a complete mecfl backup" in get_error_line(
            server.run_mecfl("restore", backup_file, check=False)
        )
    assert not list(testbed.directory.rglob("escaped")) + list(server.state.glob("replaced*"))


def test_state_from_a_newer_release_is_refused(server):
    server.kill()
    path = server.state / "server.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    result = run_command(
        "mec-server", "run", "--state", server.state, "--listen", "127.0.0.1:0", check=False
    )
    assert "newer mecfl" in get_error_line(result)


def test_a_device_pauses_under_its_owners_policy_and_reports_why(testbed, server):
    (policy_file := testbed.directory / "busy/policy.toml").parent.mkdir()
    policy_file.write_text("min_free_memory_mib = 1e9")
    testbed.start_device(server, "busy", make_blobs(2))
    testbed.start_devices(server, 2)
    assert list(server.run_job("j")[-1]["verdicts"]) == ["d0", "d1"]
    assert server.get_device("busy")["state"] == "resting"
    assert "short of memory" in server.get_device("busy")["reason"]
    policy_file.unlink()
    wait_until(lambda: server.get_device("busy")["state"] == "idle")
