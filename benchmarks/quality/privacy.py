"""Measure and print the tables of docs/privacy.md.

    python -m benchmarks.quality.privacy MNIST_DIRECTORY [PART ...] [--store FILE] [--report]

Each result is appended to the store, so a second run resumes the first. `--report` only prints
the stored results. Delete the store when the code changes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np

from benchmarks.harness.federation import AGENT_COMMAND, enrol_device, evaluate_job, start_server
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import (
    ENVIRONMENT,
    WARM_UP_ROUNDS,
    ProcessMonitor,
    read_cpu_seconds,
)
from benchmarks.harness.result_cache import ResultCache
from edge_agent.data.readers.registry import read_dataset
from edge_agent.rpc.worker_proxy import WORKER_ENVIRONMENT_OVERRIDES

MECFL_PATH = Path(sys.executable).with_name("mecfl")
PROTECTIONS = "tls", "sealed"
POOL_COUNT = 2
POOL_COMMAND = sys.executable, "-m", "benchmarks.harness.agent_pool"
SCALED_SIGN_FLIP_SOURCE = "def attack(own, honest, round, rng):\n    return -10 * own\n"
RATE_TITLES = {
    "accuracy": "Accuracy",
    "false_positive_rate": "False positives",
    "true_positive_rate": "True positives",
}


@dataclass(frozen=True)
class OverheadCase:
    """The protections alternate on one fleet, so that background load affects them equally."""

    device_count: int
    examples_per_device: int
    model: str
    round_count: int
    repetition_count: int
    is_pooled: bool = False  # whether the agents are threads of `POOL_COUNT` processes


OVERHEAD_CASES = {
    "ten": OverheadCase(10, 6000, "mlp:100", 12, 3),
    "light": OverheadCase(10, 600, "mlp:100", 20, 3),
    "hundred": OverheadCase(100, 600, "mlp:100", 7, 1, is_pooled=True),
    "large": OverheadCase(10, 600, "mlp:10816", 4, 1, is_pooled=True),
}


def start_fleet(monitor, state_root, case, dataset):
    client = start_server(monitor, state_root / "server")
    directories = [state_root / str(index) for index in range(case.device_count)]
    shards = np.random.default_rng(0).permutation(len(dataset))
    for directory, rows in zip(
        directories, shards.reshape(-1, case.examples_per_device), strict=False
    ):
        data_path = directory.with_suffix(".npz")
        np.savez(data_path, x=dataset[rows].x, y=dataset[rows].y)
        enrol_device(client, directory, data_path)
        monitor.wait_for_event("enrolled")
    if case.is_pooled:
        for index in range(POOL_COUNT):
            environment = ENVIRONMENT | WORKER_ENVIRONMENT_OVERRIDES  # as a real worker has
            monitor.start_device(
                *POOL_COMMAND, *directories[index::POOL_COUNT], environment=environment
            )
    else:
        for directory in directories:
            monitor.start_device(*AGENT_COMMAND, directory)
    monitor.wait_for_event("device attached", case.device_count)
    return client


def measure_cpu_per_round(monitor, round_count):
    """Measure all processes during the next job, without its first and last rounds."""

    def read_total_cpu_seconds():
        workers = [child for device in monitor.devices for child in device.children()]
        return sum(map(read_cpu_seconds, [monitor.server, *monitor.devices, *workers]))

    monitor.wait_for_event("round committed")
    start_cpu_seconds = read_total_cpu_seconds()
    monitor.wait_for_event("round committed", round_count - 2)
    cpu_seconds = read_total_cpu_seconds() - start_cpu_seconds
    monitor.wait_for_event("job done")
    return cpu_seconds / (round_count - 2)


def measure_overhead(case, data_path):
    """Return, for each protection and repetition, the median round's costs and test metrics."""
    splits, results = read_dataset(data_path), defaultdict(list)
    jobs = [(mode, seed) for seed in range(case.repetition_count) for mode in PROTECTIONS]
    shared_keys = {"model": case.model, "rounds": case.round_count, "adapt_to_speed": False}
    with tempfile.TemporaryDirectory() as state_root, ProcessMonitor() as monitor:
        client = start_fleet(monitor, Path(state_root), case, splits.train)
        # All jobs are queued together, so that each worker process starts only once.
        for index, (protection, seed) in enumerate(jobs):
            client.submit(name=str(index), seed=seed, protection=protection, **shared_keys)
        cpu_seconds = [measure_cpu_per_round(monitor, case.round_count) for _ in jobs]
        for index, (protection, _) in enumerate(jobs):
            reports = [r for r in client.history(str(index)) if r["round"] >= WARM_UP_ROUNDS]
            assert all(len(report["verdicts"]) == case.device_count for report in reports)
            costs = {key: median(report[key] for report in reports) for key in ("seconds", "bytes")}
            metrics = evaluate_job(client, str(index), splits.test, Path(state_root, "final"))
            results[protection].append(costs | {"cpu_seconds": cpu_seconds[index]} | metrics)
    return results


def print_overhead(name, cache, data_path):
    case = OVERHEAD_CASES[name]
    results = cache.get_or_measure(asdict(case), lambda: measure_overhead(case, data_path)) or {}
    columns = "Mode", "ms per round", "Ratio to tls", "By repetition", "CPU ms", "MB", "Accuracy"
    print_header(*columns, title=f"{name}: {case}")
    for protection, runs in results.items():
        pairs = zip(runs, results["tls"], strict=True)
        ratios = [run["seconds"] / tls_run["seconds"] for run, tls_run in pairs]
        print_row(
            protection,
            f"{1000 * mean(run['seconds'] for run in runs):.0f}",
            f"{mean(ratios):.2f}",
            " ".join(f"{ratio:.2f}" for ratio in ratios),
            f"{1000 * mean(run['cpu_seconds'] for run in runs):.0f}",
            f"{runs[0]['bytes'] / 1e6:.1f}",
            f"{mean(run['accuracy'] for run in runs):.2%}",
        )


def simulate_cached(cache, data_path, **options):
    """Return the output of `mecfl simulate --json`."""

    def run_command():
        arguments = [f"--{key}={value}" for key, value in options.items()]
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "tenfold.py").write_text(SCALED_SIGN_FLIP_SOURCE)
            command = [MECFL_PATH, "simulate", "--json", "--data", data_path, *arguments]
            process = subprocess.run(command, cwd=directory, env=ENVIRONMENT, capture_output=True)
        assert process.returncode == 0, process.stderr.decode()
        return json.loads(process.stdout)

    return cache.get_or_measure(options, run_command) or {}


def format_mean_rates(*results):
    columns = ([result.get(key) for result in results] for key in RATE_TITLES)
    return ["" if None in column else f"{mean(column):.2%}" for column in columns]


def print_grouped_defence(simulate):
    title = "100 devices in groups, of which 10 attack"
    print_header("Attack", "Defence", *RATE_TITLES.values(), title=title)
    options = {"devices": 100, "protection": "grouped", "rounds": 30, "attackers": 0.1}
    scaled = "tenfold.py:attack"
    for attack, defence in (
        ("none", "rafl"),
        ("gaussian", "rafl"),
        (scaled, "rafl"),
        (scaled, "none"),
    ):
        result = simulate(**options, attack=attack, defence=defence)
        print_row(attack, defence, *format_mean_rates(result))


def print_record_privacy(simulate):
    title = "Per-record privacy on 10 devices"
    print_header("Model", "Rounds", "ε", *RATE_TITLES.values(), title=title)
    for model, rounds in ("mlp:100", 50), ("mlp:100", 15), ("logistic", 15):
        result = simulate(model=model, rounds=rounds, epsilon=8)
        print_row(model, rounds, f"{result.get('epsilon', 0):.3f}", *format_mean_rates(result))


def print_defence_under_noise(simulate):
    title = "The defence under per-record noise"
    print_header("Fleet", "ε", "Attack", *RATE_TITLES.values(), title=title)
    for devices, partition, epsilon, attack, seed_count in [
        (10, "iid", 1, "none", 5),
        (10, "dirichlet:0.5", 8, "none", 1),
        (10, "iid", 8, "sign-flip", 1),
        (50, "shards:2", 8, "none", 1),
    ]:
        options = {"model": "logistic", "rounds": 15, "attackers": 0.2, "attack": attack}
        options |= {"devices": devices, "partition": partition, "epsilon": epsilon}
        results = [simulate(**options, seed=seed) for seed in range(seed_count)]
        print_row(f"{devices}, {partition}", epsilon, attack, *format_mean_rates(*results))


def print_device_privacy(simulate):
    title = "Per-device privacy on 100 devices"
    print_header("Privacy", "Protection", *RATE_TITLES.values(), title=title)
    options = {"model": "logistic", "rounds": 15, "devices": 100, "epsilon": 8}
    for privacy, protection in ("central", "tls"), ("distributed", "sealed"), ("local", "tls"):
        result = simulate(**options, privacy=privacy, protection=protection)
        print_row(privacy, protection, *format_mean_rates(result))


SIMULATED_TABLES = {
    "grouped": print_grouped_defence,
    "record": print_record_privacy,
    "defence": print_defence_under_noise,
    "device": print_device_privacy,
}


def main():
    parser, parts = (
        argparse.ArgumentParser(description=__doc__),
        [*OVERHEAD_CASES, *SIMULATED_TABLES],
    )
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--store", type=Path, default=Path("privacy.jsonl"))
    parser.add_argument("--report", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(parts)}")
    cache = ResultCache(arguments.store, read_only=arguments.report)
    for part in arguments.parts or parts:
        if part in OVERHEAD_CASES:
            print_overhead(part, cache, arguments.data)
        else:
            SIMULATED_TABLES[part](partial(simulate_cached, cache, arguments.data))


if __name__ == "__main__":
    main()
