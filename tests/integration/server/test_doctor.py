"""The `doctor` commands, and other diagnoses of a faulty installation."""

import json
import os
import re
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.datasets import make_blobs
from support.testbed import get_error_line
from support.wait import wait_until

from edge_agent import doctor as agent_doctor
from edge_agent.enrolment import enrol_device
from edge_agent.state_directory import AgentStateDirectory
from mec_core.diagnostics import check_throttling, run_checks
from mec_core.errors import MecflError
from mec_core.wire import PROTOCOL_VERSION, enrolment
from mec_core.wire.tokens import EnrolmentToken
from mec_server import doctor as server_doctor
from mec_server.federation.certificate_authority import create_root_identity
from mec_server.federation.join import join_federation
from mec_server.storage.state_directory import ServerStateDirectory

PACKAGING_DIRECTORY = Path(__file__).parents[3] / "packaging"
COOLING_DEVICE = "class/thermal/cooling_device0"


@pytest.fixture
def run_doctor(capsys):
    """Run checks and return each result by name. Skips torch and this host's sensors."""

    def run_selected_checks(checks):
        exit_code, selected = 0, checks.keys() - {"torch", "throttling"}
        try:
            run_checks({name: checks[name] for name in checks if name in selected}, True)
        except SystemExit as error:
            exit_code = error.code
        rows = json.loads(capsys.readouterr().out)["checks"]
        assert exit_code == any(row["result"] == "failed" for row in rows)
        return {row["check"]: f"{row['result']}: {row['detail']}" for row in rows}

    return run_selected_checks


def test_protocol_mismatch_is_reported_before_the_token_is_redeemed(testbed, server, monkeypatch):
    token, data = server.client.token(), testbed.write_dataset("data", make_blobs(0))
    state_directory, server_version = (
        AgentStateDirectory(testbed.directory / "pi"),
        PROTOCOL_VERSION,
    )
    for agent_version, side in (server_version + 1, "on that server"), (server_version - 1, "here"):
        monkeypatch.setattr(enrolment, "PROTOCOL_VERSION", agent_version)
        with pytest.raises(
            MecflError,
            match=f"protocol {server_version}, .* protocol {agent_version}.*{side}",
        ):
            enrol_device(state_directory, token, data, "pi")
    monkeypatch.undo()
    assert enrol_device(state_directory, token, data, "pi")[0].name == "pi"


def test_agent_doctor_finds_each_fault(testbed, server, run_doctor, monkeypatch):
    state_directory = AgentStateDirectory(testbed.directory / "pi")
    data = testbed.write_dataset("data", make_blobs(0))
    assert (
        "edge-agent join"
        in run_doctor(agent_doctor.build_checks(state_directory, ()))["certificate"]
    )
    enrol_device(state_directory, server.client.token(), data, "pi")
    results = run_doctor(agent_doctor.build_checks(state_directory, ()))
    assert all(text.startswith("ok") for text in results.values()), results

    server.client.steer_device("pi", "revoke")
    data.unlink()
    state_directory.policy_path.write_text("min_free_memory_mib = 1e12")
    with monkeypatch.context() as patch:
        patch.setattr(enrolment, "time", SimpleNamespace(time=lambda: time.time() - 3 * 86_400))
        results = run_doctor(agent_doctor.build_checks(state_directory, ()))
    assert re.match("failed: .* is revoked; join again", results["certificate"])
    assert results["clock"].startswith("warning") and "3 days behind" in results["clock"]
    assert results["data"].startswith("failed") and "--data" in results["data"]
    assert results["policy"].startswith("failed") and "short of memory" in results["policy"]

    server.kill()
    results = run_doctor(agent_doctor.build_checks(state_directory, ()))
    assert results["server"].startswith(f"failed: no server responds at {server.address}")
    assert results["multicast"].startswith("warning")

    state_directory.path.chmod(0o755)
    state_directory.identity_path.chmod(0o644)
    assert "chmod 600" in run_doctor(agent_doctor.build_checks(state_directory, ()))["certificate"]


def test_illegal_instruction_in_torch_is_explained(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(f"import os; os.kill(os.getpid(), {int(signal.SIGILL)})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(MecflError, match=r"instructions that the processor lacks.*installer"):
        agent_doctor.check_torch()


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ({"devices/platform/soc/soc:firmware/get_throttled": "0"}, "ok: none"),
        ({"devices/platform/soc/soc:firmware/get_throttled": "50005"}, "failed: .*voltage.*supply"),
        ({"devices/platform/soc/soc:firmware/get_throttled": "e0000"}, "warning: .*throttled.*fan"),
        ({"class/hwmon/h/in0_lcrit_alarm": "1", "class/hwmon/h/name": "rpi_volt"}, "failed"),
        ({f"{COOLING_DEVICE}/cur_state": "2", f"{COOLING_DEVICE}/type": "cpufreq-cpu0"}, "failed"),
        ({f"{COOLING_DEVICE}/cur_state": "2", f"{COOLING_DEVICE}/type": "pwm-fan"}, "ok"),
    ],
)
def test_throttling_is_read_from_sysfs(tmp_path, run_doctor, files, pattern):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert re.match(pattern, run_doctor({"power": lambda: check_throttling(tmp_path)})["power"])


def test_server_joins_as_peer_and_its_doctor_finds_each_fault(testbed, server, run_doctor):
    second = testbed.start_server("second")
    state_directory, token = ServerStateDirectory(second.state), server.client.token("server")
    second.kill()
    with pytest.raises(MecflError, match="truncated"):
        join_federation(state_directory, token[:-9], ())
    name = join_federation(state_directory, token, ())
    assert len(list(state_directory.path.glob("replaced-*/root.json"))) == 1
    assert not state_directory.root_identity_file.exists()
    assert second.start().name == name
    wait_until(lambda: server.is_peer_online(second) and second.is_peer_online(server))

    results = run_doctor(server_doctor.build_checks(state_directory))
    assert results.pop("ports").startswith("warning: the server listens on loopback")
    assert results["peers"] == f"ok: {server.name} reachable"
    assert all(text.startswith("ok") for text in results.values()), results

    for daemon in server, second:
        daemon.kill()
    for path in state_directory.path.glob("mecfl.db*"):
        path.write_bytes(b"torn" * 2000)
    os.utime(state_directory.identity_file, (0, time.time() + 86_400))
    results = run_doctor(server_doctor.build_checks(state_directory))
    assert "start the server" in results["ports"]
    assert results["peers"].startswith(f"warning: no response from {server.name}")
    assert "mecfl restore" in results["database"]
    assert results["clock"].startswith("failed")

    foreign = replace(EnrolmentToken.decode(token, "server"), root=create_root_identity().root)
    with pytest.raises(MecflError, match="with members or jobs"):
        join_federation(ServerStateDirectory(server.state), foreign.encode(), ())


def test_installer_explains_why_it_refuses_a_32_bit_system(tmp_path):
    (getconf := tmp_path / "getconf").write_text("#!/bin/sh\necho 32\n")
    getconf.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    command = ["sh", PACKAGING_DIRECTORY / "install.sh"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert re.search("32-bit.*torch.*64-bit image", get_error_line(result))
