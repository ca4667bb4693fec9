"""Whole programs, as processes."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from support.datasets import make_blobs
from support.testbed import BIN_DIRECTORY, run_command
from support.wait import wait_until

from mec_core.export.serialisation import load_model


def test_after_kill_9_the_job_resumes_with_no_committed_round_lost(testbed, server):
    testbed.start_devices(server, 3)
    server.client.submit({"name": "j", "rounds": 150, "epochs": 5})
    for _ in range(2):
        start = server.get_job("j")["round"]
        wait_until(lambda start=start: server.get_job("j")["round"] > start + 5)
        committed = list(server.client.history("j"))
        server.kill()
        server.start()
        assert list(server.client.history("j"))[: len(committed)] == committed
    wait_until(lambda: server.get_job("j")["state"] == "done")
    reports = list(server.client.history("j"))
    assert [report["round"] for report in reports] == list(range(1, 151))
    assert [report["parent"] for report in reports[1:]] == [r["digest"] for r in reports[:-1]]


def test_an_agent_outlives_its_worker_and_frees_its_memory_after_the_job(testbed, server):
    agent = testbed.start_agent(server, "pi", testbed.write_dataset("data", make_blobs(0)))
    assert not agent.list_children()
    server.client.submit({"name": "j", "rounds": 10**6})
    wait_until(lambda: server.get_job("j")["round"] > 3)
    (worker,) = agent.list_children()
    worker.kill()
    start_round = server.get_job("j")["round"]
    wait_until(lambda: server.get_job("j")["round"] > start_round + 3)
    assert "killed" in agent.read_log_events("worker died")[0]["reason"]

    server.client.steer_job("j", "stop")
    server.run_job("short")
    wait_until(lambda: not agent.list_children())
    assert load_model(agent.state / "personal.safetensors").plan.job.name == "short"
    process = psutil.Process(agent.process.pid)
    mapped_paths = [region.path for region in process.memory_maps()]
    assert any("/grpc/" in path for path in mapped_paths)
    assert not [path for path in mapped_paths if re.search("/(numpy|pydantic_core|torch)/", path)]
    assert not [c for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    for daemon in (agent, server):
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0


def test_the_demo_and_the_simulator_give_one_digest():
    options = ["--devices", 5, "--attackers", 0.2, "--rounds", 30, "--seed", 3, "--json"]
    real, simulated = (
        json.loads(run_command("mecfl", c, *options).stdout) for c in ("demo", "simulate")
    )
    for key in ("model_digest", "accuracy", "personal_accuracy", "true_positive_rate"):
        assert real[key] == simulated[key]
    assert real["accuracy"] > 0.8
    assert real["true_positive_rate"] > 0.9


@pytest.mark.system
def test_the_demo_cleans_up_on_ctrl_c(tmp_path):
    command = [BIN_DIRECTORY / "mecfl", "demo", "--devices", "2", "--rounds", "1000000"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            next(line for line in demo.stderr if line.startswith("round"))
            children = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.stderr.read()
    assert len(children) == 5
    assert all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children)
    assert not list(tmp_path.glob("mecfl-*"))


@pytest.mark.parametrize(
    "command", ["mecfl --help", "mecfl status", "edge_agent --help", "mec_server --help"]
)
def test_quick_commands_load_nothing_heavy(server, command):
    python = [sys.executable, "-X", "importtime", "-m", *command.split()]
    environment = os.environ | {"MECFL_STATE": str(server.state)}
    result = subprocess.run(python, capture_output=True, text=True, check=True, env=environment)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "zeroconf"}
