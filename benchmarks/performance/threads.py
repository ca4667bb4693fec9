"""The cost of a real agent's rounds on default threading, relative to one thread.

python -m benchmarks.performance.threads

One agent alternates between no limit and `max_threads = 1`, first on an idle host and then beside a
busy process for each core but one. The idle figures mean nothing if the host has other work.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from support.testbed import Testbed
from support.wait import wait_until

from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import read_cpu_seconds
from edge_agent.data.dataset import Dataset

MODELS = "cnn", "mlp:100"
EXAMPLE_COUNT = 500
ROUNDS_PER_SAMPLE = 3
SAMPLE_COUNT = 2
BUSY_SCRIPT = "import time\nend = time.time() + 300\nwhile time.time() < end: pass"


def measure_rounds(server, agent, job, policy):
    """Return the CPU and wall-clock seconds per round under `policy`."""
    (agent.state / "policy.toml").write_text(policy)

    def read_counters(round_count):
        target_round = server.get_job(job)["round"] + round_count
        wait_until(lambda: server.get_job(job)["round"] >= target_round, 300)
        (worker,) = psutil.Process(agent.process.pid).children()
        return np.array([read_cpu_seconds(worker), time.monotonic(), server.get_job(job)["round"]])

    start_counters = read_counters(2)
    cpu_seconds, wall_seconds, round_count = read_counters(ROUNDS_PER_SAMPLE) - start_counters
    return np.array([cpu_seconds, wall_seconds]) / round_count


def compare_policies(server, agent, job, busy_count):
    """Return the ratios of CPU and of wall-clock time: default threading to one thread."""
    with ExitStack() as stack:
        for _ in range(busy_count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", BUSY_SCRIPT]))
            stack.callback(process.kill)
        samples = [
            [measure_rounds(server, agent, job, policy) for policy in ("", "max_threads = 1")]
            for _ in range(SAMPLE_COUNT)
        ]
    default_costs, single_thread_costs = np.sum(samples, axis=0)
    return default_costs / single_thread_costs


def main():
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.pop(name, None)
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(EXAMPLE_COUNT, 3, 32, 32), dtype=np.uint8)
    dataset = Dataset(images, rng.integers(10, size=EXAMPLE_COUNT))
    busy_counts = {"idle": 0, "busy": max(1, len(os.sched_getaffinity(0)) - 1)}
    print_header("Model", "Host", "CPU time", "Wall-clock time")
    with tempfile.TemporaryDirectory() as directory, Testbed(Path(directory)) as testbed:
        server = testbed.start_server()
        agent = testbed.start_agent(server, "board", testbed.write_dataset("board", dataset))
        for index, model in enumerate(MODELS):
            keys = {"rounds": 10**6, "evaluate_every": 0, "adapt_to_speed": False}
            server.client.submit(name=(job := f"job{index}"), model=model, **keys)
            for host, busy_count in busy_counts.items():
                ratios = compare_policies(server, agent, job, busy_count)
                print_row(model, host, *(f"{ratio:.2f}" for ratio in ratios))
            server.client.steer_job(job, "stop")


if __name__ == "__main__":
    main()
