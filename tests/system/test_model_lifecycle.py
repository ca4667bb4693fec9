"""Served models across bad jobs, crashes and weeks of retraining, with real daemons."""

import random
import time

import numpy as np
import psutil
import pytest
from support.testbed import run_command
from support.wait import wait_until

from edge_agent.inference.inputs import read_inputs
from edge_agent.inference.outputs import build_predictions_json
from edge_agent.inference.predictor import ReloadingPredictor
from edge_agent.state_directory import AgentStateDirectory
from mec_core.wire.v1 import operator_pb2 as pb

pytestmark = pytest.mark.system

CLASS_CENTRES = np.random.default_rng(0).normal(size=(4, 4)) * 2.5


def append_rows(path, rng, row_count, class_count=3, drift=0.0, is_corrupt=False):
    """Append sensor readings to a log, and return their labels. `drift` offsets sensor `a`."""
    classes = rng.integers(class_count, size=row_count)
    readings = CLASS_CENTRES[classes] + rng.normal(size=(row_count, 4)) + [drift, 0, 0, 0]
    labels = [f"state{index}" for index in (rng.permutation(classes) if is_corrupt else classes)]
    header = "" if path.exists() else "a,b,c,d,state\n"
    rows = (
        f"{a:.3f},{b:.3f},{c:.3f},{d:.3f},{y}\n"
        for (a, b, c, d), y in zip(readings, labels, strict=True)
    )
    with path.open("a") as file:
        file.write(header + "".join(rows))
    return labels


def start_board(testbed, server, name, rng):
    append_rows(log := testbed.directory / f"{name}.csv", rng, 400)
    return testbed.start_agent(server, name, log, "--label", "state")


def predict(agent, input_path):
    """Return what `edge-agent predict --json` prints, without starting a process."""
    state = AgentStateDirectory(agent.state)
    predictor = ReloadingPredictor(
        state.personal_model_path, state.graph_cache_path
    ).get_predictor()
    return build_predictions_json(predictor, read_inputs(input_path, predictor.schema))


def list_served_jobs(server):
    serving = [device.get("serving") or {} for device in server.client.status()["devices"]]
    return [(each.get("version") or {}).get("model_id") for each in serving]


def test_boards_serve_a_complete_and_good_model_whatever_happens(testbed, server):
    rng, inputs = np.random.default_rng(1), testbed.directory / "inputs.csv"
    append_rows(inputs, rng, 50)
    agents = [start_board(testbed, server, f"pi{index}", rng) for index in range(2)]

    def predict_on_all():
        return [predict(agent, inputs) for agent in agents]

    def run_to_end(name, **keys):
        server.client.submit({"name": name, "rounds": 5, **keys})
        wait_until(lambda: server.get_job(name)["state"] in ("done", "failed"))

    (job_file := testbed.directory / "job.toml").write_text('name = "good"')
    assert "2 of 2 online boards serve it" in server.run_mecfl("submit", job_file, "--wait").stdout
    good_predictions = predict_on_all()
    assert (
        "state0" in run_command("edge-agent", "predict", inputs, "--state", agents[0].state).stdout
    )

    run_to_end("diverged", learning_rate=100, epochs=50, proximal=0)
    run_to_end("useless", learning_rate=1e-9)
    server.client.submit({"name": "stopped", "rounds": 10**6})
    wait_until(lambda: server.get_job("stopped")["round"] > 3)
    server.client.deploy("useless", force=True)  # while another job is running
    useless_predictions = predict_on_all()
    assert useless_predictions != good_predictions
    started_at = time.monotonic()
    server.client.deploy(previous=True)
    print(f"--previous took {time.monotonic() - started_at:.1f} s")
    server.client.steer_job("stopped", "stop")
    server.client.steer_job("good", "rollback", 45)
    assert "the deployed model" in server.client.wait("good")["deployment"]["detail"]
    assert predict_on_all() == good_predictions

    delays = random.Random(0)
    for victim in (server, agents[0]):
        command = pb.DeployCommand(job="useless", force=True)
        server.client._call_for_text(lambda stub: stub.Deploy, command)  # without waiting
        time.sleep(delays.uniform(0, 0.3))
        victim.kill()
        for actual, *allowed in zip(
            predict_on_all(), good_predictions, useless_predictions, strict=True
        ):
            assert actual in allowed
        victim.start()
        wait_until(lambda: predict_on_all() == useless_predictions)
        server.client.deploy(previous=True)
        wait_until(lambda: predict_on_all() == good_predictions)

    server.client.submit({"name": "next", "rounds": 300})
    wait_until(lambda: server.get_job("next")["round"] > 250)
    agents[1].kill()
    wait_until(lambda: server.get_job("next")["round"] == 300)
    server.client.deploy("next", force=True)
    started_at = time.monotonic()
    agents[1].start()
    agents.append(start_board(testbed, server, "pi2", rng))
    wait_until(lambda: list_served_jobs(server) == ["next"] * 3, timeout_seconds=60)
    print(f"a returning and a new board served it after {time.monotonic() - started_at:.1f} s")


def test_thirty_retraining_cycles_follow_the_data_and_skip_a_corrupt_one(testbed, server):
    drift_cycle, new_class_cycle, corrupt_cycle = 6, 14, 22
    rng = np.random.default_rng(2)
    agents = [start_board(testbed, server, f"pi{index}", rng) for index in range(3)]
    server.client.submit({"name": "j", "rounds": 5, "retrain_every": "1s"})
    server.client.wait("j")
    accuracies, states, memory_mib, disk_mib = {}, {}, {}, {}
    for cycle in range(1, 31):
        changes = {
            "class_count": 3 + (cycle >= new_class_cycle),
            "drift": 8.0 * (cycle >= drift_cycle),
        }
        for agent in agents:
            log = agent.state.with_suffix(".csv")
            append_rows(log, rng, 300, is_corrupt=cycle == corrupt_cycle, **changes)
        wait_until(lambda cycle=cycle: server.get_job("j")["rounds"] >= 5 * (cycle + 1))
        states[cycle] = server.client.wait("j")["deployment"]["state"]

        (fresh := testbed.directory / "fresh.csv").unlink(missing_ok=True)
        labels = append_rows(fresh, rng, 500, **changes)
        predictions = predict(agents[0], fresh)["predictions"]
        accuracies[cycle] = float(np.mean(np.array(predictions) == labels))
        memory_mib[cycle] = psutil.Process(server.process.pid).memory_info().rss / 2**20
        files = [*(server.state / "checkpoints").rglob("*"), *server.state.glob("starts/*")]
        disk_mib[cycle] = sum(path.stat().st_size for path in files if path.is_file()) / 2**20
        print(
            cycle,
            states[cycle],
            f"{accuracies[cycle]:.3f}",
            f"{memory_mib[cycle]:.0f}",
            f"{disk_mib[cycle]:.2f}",
        )

    assert states[corrupt_cycle] == "rejected"
    for cycle in (new_class_cycle - 1, corrupt_cycle - 1, corrupt_cycle, 30):
        assert accuracies[cycle] > accuracies[drift_cycle - 1] - 0.05
    assert memory_mib[30] < 1.1 * memory_mib[15]
    assert disk_mib[30] < 1.25 * disk_mib[21]
