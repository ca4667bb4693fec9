"""Time to 95% on MNIST for Flower and mecfl, with ten devices that share one 20 Mbit/s link.

The limit covers both directions together, as on Wi-Fi. Each device has a tenth of the training set.
The clock stops at the first round whose global model reaches the accuracy on the test set.
"""

import argparse
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness.federation import AGENT_COMMAND
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import (
    ProcessMonitor,
    read_sent_bytes,
    require_network_namespace,
)
from benchmarks.harness.systems import (
    SHARD_COUNT,
    start_baseline,
    start_federation,
    write_certificate,
    write_datasets,
)
from benchmarks.harness.workload import Workload, compute_accuracy, load_standardised
from edge_agent.data.readers.registry import read_dataset
from edge_agent.training.evaluation import evaluate_model
from mec_core.export.serialisation import load_model

TARGET_ACCURACY = 0.95
WORKLOAD = Workload("small", SHARD_COUNT, round_count=50, example_count=6000, saves_rounds=True)


@contextmanager
def limit_loopback_rate(megabits_per_second):
    """Give loopback the packet size of Ethernet, and one queue of 100 ms for all its traffic."""
    limit = f"root tbf rate {megabits_per_second}mbit burst 16kb latency 100ms"
    subprocess.run(["ip", "link", "set", "lo", "mtu", "1500"], check=True)
    subprocess.run(f"tc qdisc add dev lo {limit}".split(), check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def measure_training(monitor, launch_time, start_event, evaluate_round):
    """Return the cells of a row. Training starts with the server's log event `start_event`."""
    monitor.wait_for_event(start_event)
    start_time, start_bytes = time.perf_counter(), read_sent_bytes()
    for round_number in range(1, WORKLOAD.round_count):
        monitor.wait_for_event("round committed")
        end_time, byte_count = time.perf_counter(), read_sent_bytes() - start_bytes
        if (accuracy := evaluate_round(round_number)) >= TARGET_ACCURACY:
            return end_time - start_time, end_time - launch_time, round_number, byte_count, accuracy
    raise SystemExit(f"the accuracy is {accuracy:.1%} after {round_number} rounds; use MNIST")


def measure_flower(directory, python):
    inputs, labels = load_standardised(directory, "test")

    def evaluate_round(round_number):
        tensors = np.load(directory / f"round-{round_number}.npz").values()
        return compute_accuracy(tensors, inputs, labels)

    with ProcessMonitor() as monitor:
        launch_time = time.perf_counter()
        start_baseline(monitor, "flower", directory, WORKLOAD, python)
        return measure_training(monitor, launch_time, "job initialised", evaluate_round)


def measure_mecfl(directory):
    test, state_root = read_dataset(directory / "test.npz").train, directory / "state"

    def evaluate_round(round_number):
        (path,) = state_root.glob(f"server/checkpoints/*/{round_number}.safetensors")
        model = load_model(path)
        counts = evaluate_model(model.plan, model.weights, test)
        return counts.correct / counts.examples

    with ProcessMonitor() as monitor:
        client = start_federation(monitor, state_root, directory, SHARD_COUNT, AGENT_COMMAND)
        launch_time = time.perf_counter()
        client.submit(name="bench")
        return measure_training(monitor, launch_time, "job initialised", evaluate_round)


def print_result(system, result, reference):
    seconds, total_seconds, round_count, byte_count, accuracy = result
    print_row(
        system,
        round_count,
        f"{accuracy:.2%}",
        f"{byte_count / 1e6:.1f}",
        f"{seconds:.2f}",
        f"{reference[0] / seconds:.2f}×",
        f"{total_seconds:.2f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of MNIST")
    parser.add_argument("--flower", help="the Python of Flower's environment; else only mecfl runs")
    parser.add_argument("--rate", type=float, default=20, help="of the link, in Mbit/s")
    arguments = parser.parse_args()
    require_network_namespace()
    print_header("System", "Rounds", "Accuracy", "MB", "Seconds", "Speed", "With start-up")
    with (
        tempfile.TemporaryDirectory() as root,
        limit_loopback_rate(arguments.rate),
        threadpool_limits(1),
    ):
        directory, flower_result = Path(root), None
        write_datasets(directory, arguments.data, WORKLOAD.example_count)
        write_certificate(directory)
        if arguments.flower:
            flower_result = measure_flower(directory, arguments.flower)
            print_result("Flower", flower_result, flower_result)
        result = measure_mecfl(directory)
        print_result("mecfl", result, flower_result or result)


if __name__ == "__main__":
    main()
