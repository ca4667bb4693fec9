"""Round time of Flower, a gRPC echo and mecfl on the same workload. `make bench` runs this."""

import argparse
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.federation import AGENT_COMMAND, NO_OP_AGENT_COMMAND, evaluate_job
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import (
    WARM_UP_ROUNDS,
    ProcessMonitor,
    require_network_namespace,
)
from benchmarks.harness.systems import (
    start_baseline,
    start_federation,
    write_certificate,
    write_datasets,
)
from benchmarks.harness.workload import EXAMPLES_PER_DEVICE, HIDDEN_WIDTHS, Workload
from edge_agent.data.readers.registry import read_dataset
from mec_core.job.config import Job

# mecfl holds some examples out, and then trains on as many as Flower does.
SHARD_SIZE = round(EXAMPLES_PER_DEVICE / (1 - Job.model_fields["holdout"].default))


@dataclass
class Case:
    model_size: str
    device_count: int
    measured_rounds: int  # a multiple of the default `evaluate_every`
    repetition_count: int = 3  # of each system; the one with the median time is printed
    is_training: bool = False
    variants: dict = field(default_factory=dict)  # row label -> job keys, besides the defaults

    @property
    def workload(self):
        """Only a job that trains must finish, so that its accuracy can be measured."""
        round_count = WARM_UP_ROUNDS + self.measured_rounds * 4 // 3 if self.is_training else 10_000
        example_count = EXAMPLES_PER_DEVICE if self.is_training else 0
        return Workload(self.model_size, self.device_count, round_count, example_count)


CASES = {
    "small": Case("small", 10, 200, variants={"mecfl, no defence": {"defence": "none"}}),
    "training": Case("small", 10, 100, is_training=True),
    "large": Case("large", 10, 5, repetition_count=1),
    "hundred": Case("small", 100, 30, repetition_count=1),
}


def measure_baseline(case, module_name, directory, *python):
    with ProcessMonitor() as monitor:
        start_baseline(monitor, module_name, directory, case.workload, *python)
        costs = monitor.measure_rounds(case.measured_rounds)
        if case.is_training:
            costs.accuracy = monitor.wait_for_event("job done")["accuracy"]
        return costs


def measure_mecfl(case, variant_keys, directory):
    agent_command = AGENT_COMMAND if case.is_training else NO_OP_AGENT_COMMAND
    with tempfile.TemporaryDirectory(dir=directory) as root, ProcessMonitor() as monitor:
        client = start_federation(monitor, Path(root), directory, case.device_count, agent_command)
        model = f"mlp:{HIDDEN_WIDTHS[case.model_size]}"
        client.submit(name="bench", model=model, rounds=case.workload.round_count, **variant_keys)
        costs = monitor.measure_rounds(case.measured_rounds)
        reports = list(client.history("bench"))
        accepted = [each["accepted"] for report in reports for each in report["verdicts"].values()]
        assert np.mean(accepted) > 0.9, "rejected updates cost less, so the time would be too low"
        assert any(report["meta"] for report in reports), "no round was evaluated"
        if case.is_training:
            monitor.wait_for_event("job done")
            test = read_dataset(directory / "test.npz").train
            costs.accuracy = evaluate_job(client, "bench", test, directory / "final")["accuracy"]
        return costs


def print_costs(case_name, system, costs, reference_costs):
    print_row(
        case_name,
        system,
        f"{costs.seconds * 1000:.1f}",
        f"{reference_costs.seconds / costs.seconds:.2f}×",
        f"{costs.cpu_seconds * 1000:.0f} ({costs.server_cpu_seconds * 1000:.0f})",
        f"{costs.byte_count / 1e6:.3f}",
        f"{costs.server_peak_mib:.0f}",
        f"{costs.device_peak_mib:.0f}",
        "" if costs.accuracy is None else f"{costs.accuracy:.1%}",
    )


def run_case(name, directory, flower_python):
    """Repetitions are interleaved, because a shared host's speed drifts within a minute."""
    case, measure_by_system = CASES[name], {}
    if flower_python:
        measure_by_system["Flower"] = partial(
            measure_baseline, case, "flower", directory, flower_python
        )
        if not case.is_training:
            measure_by_system["gRPC echo"] = partial(measure_baseline, case, "grpc_echo", directory)
    for system, variant_keys in ({"mecfl": {}} | case.variants).items():
        measure_by_system[system] = partial(measure_mecfl, case, variant_keys, directory)
    repetitions = [
        [measure() for measure in measure_by_system.values()] for _ in range(case.repetition_count)
    ]
    medians = [
        sorted(runs, key=lambda costs: costs.seconds)[len(runs) // 2]
        for runs in zip(*repetitions, strict=True)
    ]
    for system, costs in zip(measure_by_system, medians, strict=True):
        print_costs(name, system, costs, medians[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--flower", help="the Python of Flower's environment; else only mecfl runs")
    parser.add_argument("--data", type=Path, help="28 × 28 images in ten classes, such as MNIST")
    arguments = parser.parse_args()
    require_network_namespace()
    time_columns = "ms per round", "Speed", "CPU ms (server)"
    print_header("Workload", "System", *time_columns, "MB", "Server MiB", "Device MiB", "Accuracy")
    with tempfile.TemporaryDirectory() as directory:
        write_datasets(Path(directory), arguments.data, SHARD_SIZE)
        write_certificate(directory)
        for name in arguments.cases:
            run_case(name, Path(directory), arguments.flower)


if __name__ == "__main__":
    main()
