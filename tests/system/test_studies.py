"""Studies on real servers and agents."""

import json
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.datasets import make_blobs
from support.testbed import get_error_line, run_command
from support.wait import wait_until

from edge_agent.privacy.ledger import compute_account_epsilon
from edge_agent.privacy.ledger_file import open_ledger
from edge_agent.state_directory import AgentStateDirectory
from mec_core.export.serialisation import load_model
from mecfl.experiments.simulated_study import run_simulated_study
from mecfl.simulator.memory_probe import measure_peak_memory_mib
from mecfl.simulator.scenario import Scenario
from mecfl.study_client import StudyClient

pytestmark = pytest.mark.system


def start_agents(testbed, server, agent_count, **shape):
    return [
        testbed.start_agent(
            server, f"pi{n}", testbed.write_dataset(f"pi{n}", make_blobs(n, **shape))
        )
        for n in range(agent_count)
    ]


def load_served_plan(agent):
    return load_model(AgentStateDirectory(agent.state).personal_model_path).plan


def write_study_file(testbed, text):
    (path := testbed.directory / "study.toml").write_text(text)
    return path


def test_sealed_private_study_survives_sigkill_within_its_budgets(testbed, server):
    agents = start_agents(testbed, server, 3, row_count=3000)
    path = write_study_file(
        testbed,
        'name = "ward"\nprotection = "sealed"\nepsilon = 4\nbudget_rounds = 50\n'
        'objectives = ["score", "cpu_seconds"]\n',
    )
    server.run_mecfl("tune", path, "--detach")
    for rounds in (6, 32):  # in the search, and in the final training
        client = StudyClient(server.state)
        wait_until(lambda: client.get_study("ward")["rounds_spent"] >= rounds, 200)  # noqa: B023
        assert client.get_study("ward")["state"] != "done"
        # A trial's model is never served.
        assert not AgentStateDirectory(agents[0].state).personal_model_path.exists()
        server.kill()
        server.start()
    study = json.loads(server.run_mecfl("tune", path, "--json", "--out", testbed.directory).stdout)

    assert study["accuracy"] > 0.9
    assert study["rounds_spent"] <= 50
    assert "forest" in study["left_out"]
    assert max(trial["rounds"] for trial in study["trials"]) >= 15
    for agent in agents:
        assert load_served_plan(agent).job.name == f"ward-{study['chosen']}"
        with open_ledger(AgentStateDirectory(agent.state).ledger_path) as ledger:
            entries = ledger.entries
        (account,) = {entry.job for entry in entries}
        assert 3 < compute_account_epsilon(account, entries, 1e-5) <= study["epsilon"] + 1e-9 <= 4


def test_memory_limit_holds_when_chosen_trial_is_resubmitted(testbed, server):
    (agent,) = start_agents(testbed, server, 1, row_count=400, feature_count=2000)
    code = "import edge_agent.worker.resource_monitor as m; print(m.read_peak_memory_mib())"
    import_mib = float(run_command("python", "-c", code).stdout)
    limit = round(import_mib) + 90
    path = write_study_file(
        testbed,
        f'name = "fit"\nbudget_rounds = 12\n[limits]\nmemory_mib = {limit}\n'
        '[space]\nfamily = ["mlp:4096", "mlp:8"]\n',
    )
    study = json.loads(server.run_mecfl("tune", path, "--json", "--out", testbed.directory).stdout)
    large, small = study["trials"][:2]
    assert (large["state"], large["rounds"]) == ("excluded", 1)
    assert "on pi0" in large["reason"]
    large_model_mib = 2000 * 4096 * 4 / 2**20
    assert small["values"]["memory_mib"] < large["values"]["memory_mib"] - 2 * large_model_mib
    assert load_served_plan(agent).job.name == f"fit-{study['chosen']}"

    wait_until(lambda: not agent.list_children())
    server.run_mecfl("pick", "fit", job := testbed.directory / "job.toml")
    server.run_mecfl("submit", job)
    peaks = [0]

    def is_done():
        for worker in agent.list_children():
            with suppress(OSError, IndexError):  # the process has just exited
                status = Path(f"/proc/{worker.pid}/status").read_text()
                peaks.append(int(status.partition("VmHWM:")[2].split()[0]) / 1024)
        return server.get_job(f"fit-{study['chosen']}")["state"] == "done"

    wait_until(is_done)
    assert import_mib < max(peaks) <= limit
    assert study["pareto"][0]["values"]["memory_mib"] == pytest.approx(max(peaks), rel=0.05)
    plan = load_served_plan(agent)
    for trial in (large, small):  # the memory probe agrees with a real agent
        trial_plan = plan.replace(job=plan.job.model_copy(update={"model": trial["model"]}))
        simulated = measure_peak_memory_mib(
            trial_plan, make_blobs(0, row_count=400, feature_count=2000)
        )
        assert simulated >= 0.95 * trial["values"]["memory_mib"]


def test_study_queues_with_jobs_stops_resumes_and_is_backed_up(testbed, server):
    path = write_study_file(
        testbed, 'name = "turns"\nbudget_rounds = 30\nobjectives = ["score", "latency_ms"]\n'
    )
    server.run_mecfl("tune", path, "--detach")
    client = StudyClient(server.state)
    wait_until(lambda: "devices needed" in client.get_study("turns")["detail"])
    server.client.submit({"name": "later", "model": "forest:10", "rounds": 2})
    assert server.get_job("later")["state"] == "queued"
    server.run_mecfl("tune", path, "--stop")
    assert client.get_study("turns")["state"] == "stopped"
    assert "has not chosen" in get_error_line(server.run_mecfl("pick", "turns", path, check=False))

    server.run_mecfl("tune", path, "--detach")
    wait_until(lambda: "busy" in client.get_study("turns")["detail"])
    start_agents(testbed, server, 1, row_count=600)
    output = server.run_mecfl("tune", path, "--out", testbed.directory).stdout
    assert "LATENCY MS" in output
    assert "pi0" in output
    assert server.get_job("later")["accuracy"] > 0.9
    assert "different study" in get_error_line(
        server.run_mecfl("tune", path, "--seed", 1, check=False)
    )

    server.run_mecfl("backup", backup := testbed.directory / "backup.tar")
    with tarfile.open(backup) as tar:
        assert any(name.endswith("study.json") for name in tar.getnames())


def test_simulated_trials_run_on_dask(tmp_path):
    from distributed import LocalCluster

    data = make_blobs(0, row_count=1000)
    np.savez(tmp_path / "blobs.npz", x=data.x, y=data.y)
    keys = {"budget_rounds": 40, "objectives": ["score", "cpu_seconds"]}
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    two_workers = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "scheduler_kwargs": {"dashboard": False},
    }
    details = []
    with LocalCluster(**loopback, **two_workers) as cluster:
        scenario, address = Scenario([tmp_path / "blobs.npz"], devices=4), cluster.scheduler_address
        state, _ = run_simulated_study(
            keys, scenario, tmp_path / "s", address, lambda state: details.append(state.detail)
        )
    assert any(detail.count("trial") == 2 for detail in details)
    assert not [trial.reason for trial in state.trials if trial.status == "failed"]
    assert state.test_metrics["accuracy"] > 0.95
    assert state.rounds_spent <= 40
