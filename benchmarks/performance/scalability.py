"""One server's round time, CPU time and memory with many devices or with large updates."""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.federation import enrol_device, start_no_op_pools, start_server
from benchmarks.harness.markdown import print_header, print_row
from benchmarks.harness.process_monitor import (
    ProcessMonitor,
    read_cpu_seconds,
    read_peak_mib,
    require_network_namespace,
)
from benchmarks.harness.workload import HIDDEN_WIDTHS

IDLE_SECONDS = 5  # one interval between heartbeats
CASES = {  # the arguments of `run_case`
    "100": (100, "small", 20, "int4"),
    "300": (300, "small", 20, "int4"),
    "1000": (1000, "small", 10, "int4"),
    "large": (100, "large", 2, "int4"),
    "large-exact": (100, "large", 2, "float32"),
}


def run_case(device_count, model_size, round_count, compression):
    with tempfile.TemporaryDirectory() as state_root, ProcessMonitor() as monitor:
        client = start_server(monitor, Path(state_root, "server"))
        directories = [Path(state_root, str(index)) for index in range(device_count)]
        for directory in directories:
            enrol_device(client, directory)
            monitor.wait_for_event("enrolled")
        start_no_op_pools(monitor, directories)
        start_cpu_seconds = read_cpu_seconds(monitor.server)
        time.sleep(IDLE_SECONDS)
        idle_load = (read_cpu_seconds(monitor.server) - start_cpu_seconds) / IDLE_SECONDS
        client.submit(
            name="bench",
            model=f"mlp:{HIDDEN_WIDTHS[model_size]}",
            rounds=1000,
            compression=compression,
            adapt_to_speed=False,
        )
        monitor.wait_for_event("round committed")
        start_cpu_seconds = read_cpu_seconds(monitor.server)
        monitor.wait_for_event("round committed", round_count)
        cpu_seconds = read_cpu_seconds(monitor.server) - start_cpu_seconds
        peak_mib = read_peak_mib(monitor.server)
        reports = list(client.history("bench"))[1 : round_count + 1]
        seconds = sum(report["seconds"] for report in reports)
        update_count = round_count * device_count
        print_row(
            device_count,
            f"{model_size}, {compression}",
            min(sum(v["accepted"] for v in report["verdicts"].values()) for report in reports),
            f"{seconds / round_count:.2f}",
            f"{1000 * cpu_seconds / update_count:.2f}",
            f"{1000 * (cpu_seconds - idle_load * seconds) / update_count:.2f}",
            f"{peak_mib:.0f}",
        )


def main():
    require_network_namespace()
    cost_columns = "Seconds per round", "Server CPU ms per update", "Less idle load", "Server MiB"
    print_header("Devices", "Model", "Minimum accepted", *cost_columns)
    for name in sys.argv[1:] or CASES:
        run_case(*CASES[name])


if __name__ == "__main__":
    main()
