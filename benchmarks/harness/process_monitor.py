"""Starts a system's processes and measures them externally, in the same way for every system."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import REPOSITORY_ROOT

ENVIRONMENT = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
# mecfl runs on its defaults. A baseline is faster with one thread in each of its many processes.
BASELINE_ENVIRONMENT = ENVIRONMENT | {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
}
WARM_UP_ROUNDS = 2


@dataclass
class RoundCosts:
    """Times and bytes are means per round."""

    seconds: float
    cpu_seconds: float
    server_cpu_seconds: float
    byte_count: float
    server_peak_mib: float
    device_peak_mib: float
    accuracy: float | None = None


class ProcessMonitor(ExitStack):
    """Owns one server and its devices, and kills them on exit."""

    def start_server(self, *command, environment=ENVIRONMENT):
        self.server, self.devices = self._start_process(command, subprocess.PIPE, environment), []

    def start_device(self, *command, environment=ENVIRONMENT):
        self.devices.append(self._start_process(command, subprocess.DEVNULL, environment))

    def iter_log_events(self):
        return (json.loads(line) for line in self.server.stdout if line.startswith(b"{"))

    def wait_for_event(self, name, count=1):
        """Return the last of the next `count` events called `name`."""
        events = (event for event in self.iter_log_events() if event.get("event") == name)
        event = None
        for _ in range(count):
            event = next(events)
        return event

    def measure_rounds(self, round_count):
        """The job must have more than `round_count` rounds, so that no process exits."""
        self.wait_for_event("round committed", WARM_UP_ROUNDS)
        device_trees = [[device, *device.children()] for device in self.devices]
        processes = [self.server, *(process for tree in device_trees for process in tree)]

        def read_counters():
            cpu_seconds = list(map(read_cpu_seconds, processes))
            return time.perf_counter(), sum(cpu_seconds), cpu_seconds[0], read_sent_bytes()

        self.skip_log_backlog()
        start_counters = read_counters()
        self.wait_for_event("round committed", round_count)
        counter_pairs = zip(start_counters, read_counters(), strict=True)
        return RoundCosts(
            *((end - start) / round_count for start, end in counter_pairs),
            server_peak_mib=read_peak_mib(self.server),
            device_peak_mib=max(sum(map(read_peak_mib, tree)) for tree in device_trees),
        )

    def skip_log_backlog(self):
        """Wait for a new round. Rounds already in the pipe would appear to take no time."""
        log = self.server.stdout
        os.set_blocking(log.fileno(), False)
        log.read()
        os.set_blocking(log.fileno(), True)
        self.wait_for_event("round committed")

    def _start_process(self, command, output, environment):
        arguments = list(map(str, command))
        process = psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT, env=environment)
        self.callback(kill_process_tree, process)
        return process


def require_network_namespace():
    """Exit unless loopback is the only interface, so that all its traffic is the benchmark's."""
    if any(
        addresses[0].family == socket.AF_INET
        for name, addresses in psutil.net_if_addrs().items()
        if name != "lo"
    ):
        sys.exit("this benchmark needs its own network namespace; run it through make")


def read_sent_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def read_cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


def read_peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def kill_process_tree(root_process):
    with suppress(psutil.Error):
        for process in [*root_process.children(recursive=True), root_process]:
            process.kill()
    root_process.wait()
