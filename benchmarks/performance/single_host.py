"""Start-up time, the simulator's speed, and the accuracy cost of compression.

python -m benchmarks.performance.single_host MNIST_DIRECTORY [start_up|simulator|compression ...]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mecfl
from benchmarks.harness.federation import start_server
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import ProcessMonitor, require_network_namespace

MECFL_PATH = Path(sys.executable).with_name("mecfl")
COMPRESSIONS = "float32", "int4", "int8", "sparse"
SKEWED = {"partition": "dirichlet:0.5"}
COMPRESSION_CASES = {  # the options, and how many of `COMPRESSIONS` run
    "iid": ({}, 4),
    "dirichlet:0.5": (SKEWED, 4),
    "3 of 10 devices a round": (SKEWED | {"participation": 0.3, "rounds": 20}, 2),
    "Adam": (SKEWED | {"optimiser": "adam"}, 2),
    "batch-norm": (SKEWED | {"model": "dense:100 batch-norm relu", "rounds": 5}, 2),
    "logistic": (SKEWED | {"model": "logistic"}, 2),
    "logistic, epsilon = 8": ({"model": "logistic", "epsilon": 8}, 2),
}


def measure_command_seconds(*arguments):
    start_time = time.perf_counter()
    subprocess.run([MECFL_PATH, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start_time


def measure_start_up(data_path):
    with tempfile.TemporaryDirectory() as state_directory, ProcessMonitor() as monitor:
        start_server(monitor, Path(state_directory)).submit({"name": "waiting"})
        for command in (["--help"], ["status", "--state", state_directory]):
            seconds = statistics.median(measure_command_seconds(*command) for _ in range(9))
            print(f"mecfl {command[0]}: {seconds:.2f} s")


def measure_simulator(data_path):
    options = ["--devices=100", "--partition=shards:2", "--model=logistic", "--rounds=100"]
    seconds = measure_command_seconds("simulate", "--data", data_path, *options)
    print(f"simulate, 100 rounds of 100 devices: {seconds:.1f} s")


def measure_compression(data_path):
    """Each cell has the accuracy, and how many times fewer bytes than float32 the job moved."""
    print_header("Case", *COMPRESSIONS)
    for name, (options, compression_count) in COMPRESSION_CASES.items():
        results = [
            mecfl.simulate(data=data_path, compression=compression, **{"rounds": 10} | options)
            for compression in COMPRESSIONS[:compression_count]
        ]
        exact_bytes = results[0].bytes_per_round
        cells = [f"{r.accuracy:.2%}, {exact_bytes / r.bytes_per_round:.1f}×" for r in results]
        print_row(name, *cells, *[""] * (len(COMPRESSIONS) - compression_count))


MEASUREMENTS = {
    "start_up": measure_start_up,
    "simulator": measure_simulator,
    "compression": measure_compression,
}

if __name__ == "__main__":
    require_network_namespace()
    for name in sys.argv[2:] or MEASUREMENTS:
        MEASUREMENTS[name](Path(sys.argv[1]))
