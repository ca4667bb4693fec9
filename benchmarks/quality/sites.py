"""Measure a site of three devices on a second real server, against ten devices on the first.

python -m benchmarks.quality.sites DIRECTORY [WORKLOAD...]    # the defence benchmark's --data
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from support.sites import SMALLER_SITE_SIZE, TwoSites
from support.testbed import Testbed
from threadpoolctl import threadpool_limits

from benchmarks.harness.markdown import print_header, print_row
from benchmarks.quality.defence import device_data
from benchmarks.quality.defence.workloads import WORKLOADS

DEVICE_COUNT = 13
ROUND_SECONDS = 0.3  # added to each device's training time
SEED = 3
ATTACKS = {
    "sign flip": {"scale": -1},
    "sign flip × 5, examples × 1000": {"scale": -5, "example_factor": 1000},
    "sign flip × 3 from round 15": {"scale": -3, "start_round": 15},
    "label flip": {"flips_labels": True},
    "label flip, examples × 1000": {"flips_labels": True, "example_factor": 1000},
    "noise": {"noise": 0.3},
}


def split_by_class(directory, device_count, rng):
    """MNIST, of which only the smaller site has the digits 7, 8 and 9."""
    devices, test = device_data.split_images("mnist", "iid", directory, device_count, rng)
    rows = device_data.concatenate_datasets(devices)
    parts = np.array_split(np.flatnonzero(rows.y < 7), device_count - SMALLER_SITE_SIZE)
    parts += np.array_split(np.flatnonzero(rows.y >= 7), SMALLER_SITE_SIZE)
    return [rows[part] for part in parts], test


def measure_workload(name, split_data, job_keys, directory):
    """Return the test scores in the order of the columns that `main` prints."""
    datasets, test_set = split_data(directory, DEVICE_COUNT, np.random.default_rng(SEED))
    keys = job_keys | {"seed": SEED, "evaluate_every": 0, "deploy": "manual"}
    with (
        tempfile.TemporaryDirectory() as state_directory,
        Testbed(Path(state_directory)) as testbed,
    ):
        server = testbed.start_server()
        sites = TwoSites(testbed, server, testbed.start_peer(server), datasets, test_set, name)
        all_score, oracle_score = (sites.simulate_one_server(keys, flag) for flag in (True, False))
        scores = [all_score, sites.run_job(keys, ROUND_SECONDS)[1], oracle_score]
        scores += [sites.run_job(keys, ROUND_SECONDS, **attack)[1] for attack in ATTACKS.values()]
    return [f"{100 * score:.1f}" for score in scores]


def main():
    workloads = {each.name: (each.split_data, each.job_keys) for each in WORKLOADS}
    workloads["own-classes"] = split_by_class, workloads["mnist"][1]
    directory, *names = sys.argv[1:]
    print_header("", "one server, 13 devices", "honest site", "one server, 10 devices", *ATTACKS)
    for name in names or ["mnist", "own-classes", "occupancy"]:
        with threadpool_limits(1):
            print_row(name, *measure_workload(name, *workloads[name], Path(directory)))


if __name__ == "__main__":
    main()
