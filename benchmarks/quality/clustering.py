"""How well automatic clusters recover the applications. Prints the tables of docs/clusters.md.

    python -m benchmarks.quality.clustering MNIST FASHION_MNIST [--seeds N] [--only WORD]

MNIST and FASHION_MNIST are directories. Only the clustering probe runs, and it
does not depend on the job's model.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from benchmarks.harness.markdown import print_header, print_row
from edge_agent.data.readers.registry import read_dataset
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mecfl.simulator.environment import build_environment
from mecfl.simulator.run import create_simulated_fleet, find_cluster_members
from mecfl.simulator.scenario import Scenario

EXAMPLE_COUNT = 6000  # in each data set but the full ones; fewer examples make clustering harder
PARTITIONS = "shards:1 shards:2 dirichlet:0.1 dirichlet:0.3 dominant:1 dominant:2 unbalanced"
ATTACKS = (
    "sign-flip gaussian alie ipm zero-gradient min-max mimic bloc label-flip backdoor noisy-labels"
)
DEFAULT_OPTIONS = {"devices": 100, "partition": "shards:2", "attack": "none", "attackers": 0.4}


def iter_cases() -> Iterator[tuple[str, dict[str, Any]]]:
    mixed = "mnist fashion"
    yield from ((data, {}) for data in ("full-mnist full-fashion", "full-mnist", "full-fashion"))
    for data in ("mnist", "fashion", ""):
        yield from ((data, {"partition": partition}) for partition in PARTITIONS.split())
    yield from ((mixed, {"partition": partition}) for partition in PARTITIONS.split())
    for devices in (10, 20):
        yield "mnist", {"devices": devices}
        yield mixed, {"devices": devices}
        yield mixed, {"devices": devices, "partition": "dirichlet:0.3"}
    for variant in ("rotated", "inverted", "permuted", "swapped", "fashion rotated"):
        yield f"mnist {variant}", {}
    yield "mnist " * 9 + "fashion", {}
    harder_cases = [(mixed, {"partition": "dirichlet:0.3"}), (mixed, {"devices": 20})]
    for data, options in [("mnist", {}), (mixed, {}), *harder_cases]:
        yield from ((data, options | {"attack": attack}) for attack in ATTACKS.split())
    yield "mnist", {"partition": "shards:1", "attack": "label-flip"}


def write_datasets(mnist_path: Path, fashion_path: Path, directory: Path) -> None:
    mnist, fashion = read_dataset(mnist_path).train, read_dataset(fashion_path).train
    x, y = mnist.x[-EXAMPLE_COUNT:], mnist.y[-EXAMPLE_COUNT:]  # disjoint from "mnist"
    variants = {
        "full-mnist": (mnist.x, mnist.y),
        "full-fashion": (fashion.x, fashion.y),
        "mnist": (mnist.x[:EXAMPLE_COUNT], mnist.y[:EXAMPLE_COUNT]),
        "fashion": (fashion.x[:EXAMPLE_COUNT], fashion.y[:EXAMPLE_COUNT]),
        "rotated": (np.rot90(x, axes=(2, 3)), y),
        "inverted": (255 - x, y),
        "permuted": (x, (y + 3) % 10),
        "swapped": (x, np.where(y < 2, 1 - y, y)),
    }
    for name, (x, y) in variants.items():
        np.savez(directory / f"{name}.npz", x_train=x, y_train=y, x_test=x[:1], y_test=y[:1])


def measure_clustering(scenario: Scenario) -> tuple[float, int, float]:
    """Return the honest devices' adjusted Rand index, the cluster count, and the highest fraction
    of attackers in any cluster that has an honest device."""
    environment = build_environment(scenario)
    fleet, attackers = create_simulated_fleet(environment), environment.adversary.attackers
    checkpoint = create_initial_checkpoint(environment.job, fleet)
    clusters = find_cluster_members(environment, fleet, checkpoint)
    index_by_device = {name: index for index, members in enumerate(clusters) for name in members}
    honest_devices = sorted(environment.device_datasets.keys() - attackers)
    applications = [environment.application_by_device[name] for name in honest_devices]
    indices = [index_by_device[name] for name in honest_devices]
    attacker_fractions = (len(clusters[i] & attackers) / len(clusters[i]) for i in indices)
    return adjusted_rand_score(applications, indices), len(clusters), max(attacker_fractions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("fashion", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only the cases whose row has this text")
    arguments = parser.parse_args()
    print_header("Data", "Settings", "Adjusted Rand index", "Clusters", "Malicious")
    with tempfile.TemporaryDirectory() as directory, threadpool_limits(1):
        write_datasets(arguments.mnist, arguments.fashion, Path(directory))
        for names, case_options in iter_cases():
            labels = names or "digits", " ".join(f"{k}={v}" for k, v in case_options.items())
            if arguments.only not in f"| {' | '.join(labels)} |":
                continue
            data = [Path(directory, f"{name}.npz") for name in names.split()]
            options = DEFAULT_OPTIONS | case_options | {"data": data, "auto_cluster": True}
            scenarios = (Scenario(**options, seed=seed) for seed in range(arguments.seeds))
            columns = zip(*map(measure_clustering, scenarios), strict=True)
            print_row(*labels, *(", ".join(f"{v:.2g}" for v in column) for column in columns))


if __name__ == "__main__":
    main()
