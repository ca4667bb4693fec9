"""Measure the figures in docs/data.md and docs/models.md.

Run `python -m benchmarks.quality.datasets` with one of:

    occupancy DIRECTORY    one raw log file for each real agent
    resnet DIRECTORY       ResNet-18 on CIFAR-10's class directories, over gRPC
    personal DIRECTORY     personalisation on MNIST
    scaling                time and memory of loading and predicting, by row count
"""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from support.factories import install_example_plugins, make_fleet, train_job
from support.testbed import BIN_DIRECTORY, Testbed

from edge_agent.state_directory import AgentStateDirectory
from edge_agent.training.learner import InMemoryLearner
from mec_core.tensors.weights import create_random_weights
from mecfl.simulator.environment import build_environment
from mecfl.simulator.scenario import Scenario

# A child process inherits its parent's peak memory, so a small process must be the parent.
LAUNCHER_SOURCE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{usage.ru_utime + usage.ru_stime:.2f} s, {usage.ru_maxrss >> 10} MiB", file=sys.stderr)
"""


def run_edge_agent(*arguments: object) -> tuple[str, str]:
    """Return the command's output, and a line with its CPU time and peak memory."""
    command = [BIN_DIRECTORY / "edge-agent", *map(str, arguments)]
    process = subprocess.run(
        [sys.executable, "-c", LAUNCHER_SOURCE, *command], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout, process.stderr.splitlines()[-1]


def measure_occupancy(testbed: Testbed, directory: Path) -> None:
    server, paths = testbed.start_server(), sorted(directory.glob("*.txt"))
    agents = [testbed.start_agent(server, p.stem, p, "--label", "Occupancy") for p in paths]
    report = server.run_job("occupancy", model="mlp:100", rounds=50)[-1]
    print("meta-model", report["meta"], "\npersonalised", report["personal"])
    server.kill()
    for agent, path in zip(agents, paths, strict=True):
        output, cost = run_edge_agent("predict", path, "--state", agent.state)
        predictions = [row[1] for row in csv.reader(output.splitlines()[1:])]
        labels = [row[-1] for row in csv.reader(path.read_text().splitlines()[1:])]
        accuracy = np.mean([a == b for a, b in zip(predictions, labels, strict=True)])
        print(path.name, f"{accuracy:.1%} correct;", cost)


def measure_resnet(testbed: Testbed, directory: Path, images_per_class: int = 8) -> None:
    install_example_plugins(pytest.MonkeyPatch(), testbed.directory)
    server, agents = testbed.start_server(), []
    for index in range(3):
        data_directory = testbed.directory / f"images{index}"
        for class_directory in (directory / "train").iterdir():
            (data_directory / class_directory.name).mkdir(parents=True)
            images = sorted(class_directory.iterdir())[index * images_per_class :]
            for image in images[:images_per_class]:
                (data_directory / class_directory.name / image.name).symlink_to(image.absolute())
        agents.append(testbed.start_agent(server, f"d{index}", data_directory))
    server.client.submit({"name": "resnet", "model": "plugin:resnet18", "rounds": 2})
    peak_bytes = 0
    for _ in server.client.follow("resnet"):
        peak_bytes = max([peak_bytes, *(p.memory_info().rss for p in agents[0].list_children())])
    for report in server.client.history("resnet"):
        print(report["round"], len(report["verdicts"]), "updates,", report["bytes"], "bytes")
    print(f"one worker's peak memory: {peak_bytes >> 20} MiB")
    print(*run_edge_agent("predict", image, "--state", agents[0].state))


def measure_personalisation(_: Testbed, directory: Path) -> None:
    """Train on 40 devices; on the other 60, compare adaptation with training from scratch."""
    scenario = Scenario(data=[directory], devices=100, partition="shards:2", rounds=150)
    environment = build_environment(scenario)
    datasets = list(environment.device_datasets.values())
    checkpoint = train_job(environment.job, make_fleet(*datasets[:40]))
    plan, report = checkpoint.plan, checkpoint.report
    print("meta-model", report.meta["accuracy"], "personal", report.personal["accuracy"])
    random_weights = create_random_weights(plan.layout, 0)
    new_datasets = [d[np.random.default_rng(0).permutation(len(d))] for d in datasets[40:]]
    for example_count in (600, 50):
        for label, initial_weights, epochs in [
            ("adapted", checkpoint.weights, 1),
            ("from scratch", random_weights, 1),
            ("from scratch", random_weights, 20),
        ]:
            counts = []
            for dataset in new_datasets:
                learner = InMemoryLearner("new", dataset[np.arange(example_count)])
                weights = learner.train_local_model(plan, initial_weights, 1, epochs)[0]
                counts.append(InMemoryLearner("new", dataset).evaluate_model(plan, weights))
            accuracy = plan.task.pool_metrics(counts)["accuracy"]
            print(f"{example_count} examples, {label}, {epochs} epochs: {accuracy}")


def measure_scaling(testbed: Testbed) -> None:
    server, state_directory = testbed.start_server(), testbed.directory / "d"
    values = np.random.default_rng(0).normal(size=(1000, 6))
    readings = [",".join(f"{value:.4f}" for value in row) for row in values]
    labels = (values[:, 0] > 0).astype(int)  # learnable, so that the model is deployed
    data_options = "--label", "y", "--categorical", "mode"
    lines = [f"2026-01-01 10:{n % 60:02},{readings[n]},m{n % 3},{labels[n]}\n" for n in range(1000)]
    for row_count in (10**3, 10**4, 10**5, 10**6):
        log_path = testbed.directory / f"{row_count}.csv"
        with log_path.open("w") as file:
            file.write("time,a,b,c,d,e,f,mode,y\n")
            for _ in range(row_count // len(lines)):
                file.writelines(lines)
        predict_command = "predict", log_path, "--state", state_directory
        if not AgentStateDirectory(state_directory).personal_model_path.exists():
            testbed.start_agent(server, "d", log_path, *data_options)
            server.run_job("scaling", model="mlp:100")
            print("the first predict:", run_edge_agent(*predict_command)[1])
        join_options = "--data", log_path, *data_options, "--name", log_path.stem
        _, join_cost = run_edge_agent(
            "join", server.client.token(), *join_options, "--state", log_path.with_suffix("")
        )
        _, predict_cost = run_edge_agent(*predict_command)
        print(f"{row_count:,} rows: join {join_cost}; predict {predict_cost}")


MEASUREMENTS = {
    "occupancy": measure_occupancy,
    "resnet": measure_resnet,
    "personal": measure_personalisation,
    "scaling": measure_scaling,
}


def main() -> None:
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, Testbed(Path(directory)) as testbed:
        MEASUREMENTS[sys.argv[1]](testbed, *map(Path, sys.argv[2:]))
    print(f"{time.monotonic() - start_time:.0f} s in total")


if __name__ == "__main__":
    main()
