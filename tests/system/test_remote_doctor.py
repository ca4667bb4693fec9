"""`mecfl doctor DEVICE` against a real agent, directly and through a peer."""

import json

import pytest
from support.testbed import get_error_line
from support.wait import wait_until

pytestmark = pytest.mark.system

SECRET = "Zebulon-Quist"


def test_checks_run_on_the_board_and_no_data_value_is_sent(testbed, server):
    (data_path := testbed.directory / "log.csv").write_text("heat,y\n" + "10,a\n30,b\n" * 40)
    # Otherwise the board may move to the peer during its checks.
    address = server.read_log_events("serving")[0]["at"]
    agent = testbed.start_agent(server, "pi", data_path, "--label", "y", "--server", address)
    checks = json.loads(server.run_mecfl("doctor", "pi", "--json", check=False).stdout)["checks"]
    results = {check["check"]: check["result"] for check in checks}
    assert [results[name] for name in ("server", "data", "torch", "onnxruntime")] == ["ok"] * 4

    peer = testbed.start_peer(server)
    wait_until(lambda: "pi" in peer.get_online_devices())
    data_path.write_text(f"heat,{SECRET}\n" + f"10,{SECRET}\n" * 40)
    assert server.get_device("pi")["server"] == server.name
    result = peer.run_mecfl("doctor", "pi", check=False)
    assert result.returncode == 1 and "failed  data" in result.stdout
    assert "Zebulon" not in result.stdout + result.stderr

    agent.kill()
    wait_until(lambda: "pi" not in server.get_online_devices())
    assert "pi is offline" in get_error_line(server.run_mecfl("doctor", "pi", check=False))
