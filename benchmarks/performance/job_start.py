"""The time from `mecfl submit` to the first committed round, and a device's peak memory.

Real daemons train `mlp:100` with default settings. The memory is the sum of the peak resident sizes
of an agent and its worker, over the whole job and its deployment.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness.federation import AGENT_COMMAND, enrol_device, start_server
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import (
    ENVIRONMENT,
    ProcessMonitor,
    read_peak_mib,
    require_network_namespace,
)
from edge_agent.state_directory import AgentSettings, AgentStateDirectory

POLL_INTERVAL_SECONDS = 0.01


def write_dataset(directory, data_format, device_index):
    """Write 600 images, or a table of 5,000 rows and 20 features. Return the file's path."""
    rng, path = np.random.default_rng(device_index), directory / f"{device_index}.{data_format}"
    row_count, shape = (600, (1, 28, 28)) if data_format == "npz" else (5000, (20,))
    y = rng.integers(10, size=row_count)
    prototypes = np.random.default_rng(0).normal(128, 20, (10, *shape))
    x = (prototypes[y] + rng.normal(0, 40, (row_count, *shape))).clip(0, 255)
    if data_format == "npz":
        np.savez(path, x=x.astype("u1"), y=y)
    else:
        header = ",".join([*(f"sensor{index}" for index in range(20)), "label"])
        np.savetxt(path, np.c_[x, y], "%.5g", ",", header=header, comments="")
    return path


def measure_job(monitor, directory, name):
    """Return the seconds to the first round, and the first device's peak MiB by process."""
    job_path = directory / f"{name}.toml"
    job_path.write_text(f'name = "{name}"\nmodel = "mlp:100"\nrounds = 10\n')
    command = sys.executable, "-m", "mecfl", "submit", job_path, "--state", directory / "server"
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=ENVIRONMENT):
        monitor.wait_for_event("round committed")
        seconds = time.perf_counter() - start_time
    agent, worker_mib = monitor.devices[0], 0
    with suppress(psutil.Error, OSError, IndexError):  # until the worker exits
        while True:
            worker_mib = read_peak_mib(agent.children()[0])
            time.sleep(POLL_INTERVAL_SECONDS)
    monitor.wait_for_event("job done")
    while any(device.children() for device in monitor.devices):
        time.sleep(POLL_INTERVAL_SECONDS)
    return seconds, read_peak_mib(agent), worker_mib


def run_case(data_format, device_count, job_count):
    with tempfile.TemporaryDirectory() as root, ProcessMonitor() as monitor:
        directory = Path(root)
        client = start_server(monitor, directory / "server")
        for index in range(device_count):
            data_path = write_dataset(directory, data_format, index)
            enrol_device(client, directory / str(index), data_path)
            if data_format == "csv":
                settings = AgentSettings(str(index), str(data_path), "label")
                AgentStateDirectory(directory / str(index)).save_settings(settings)
            monitor.start_device(*AGENT_COMMAND, directory / str(index))
        monitor.wait_for_event("device attached", device_count)
        results = [measure_job(monitor, directory, f"job{index}") for index in range(job_count)]
    seconds, agent_mib, worker_mib = zip(*results, strict=True)
    print_row(
        data_format,
        device_count,
        f"{seconds[0]:.2f}",
        f"{statistics.median(seconds[1:]):.2f}" if job_count > 1 else "",
        f"{max(agent_mib) + max(worker_mib):.0f} ({max(agent_mib):.0f})",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["npz", "csv"], help="npz, csv")
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=4)
    arguments = parser.parse_args()
    require_network_namespace()
    print_header("Data", "Devices", "First job, s", "Later jobs, s", "Device MiB (agent)")
    for data_format in arguments.formats:
        run_case(data_format, arguments.devices, arguments.jobs)


if __name__ == "__main__":
    main()
