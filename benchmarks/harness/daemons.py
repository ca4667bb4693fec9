"""Servers and no-op agents that can be killed and restarted, with their logs in files."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil

from benchmarks.harness.federation import NO_OP_AGENT_COMMAND, enrol_device
from benchmarks.harness.process_monitor import ENVIRONMENT, kill_process_tree
from mec_core.errors import MecflError
from mecfl.client import Client

ENDLESS_JOB = {"name": "j", "model": "mlp:20", "rounds": 10**7, "evaluate_every": 0}


class RestartableDaemon:
    def __init__(self, state_directory, *command):
        self.state_directory = state_directory
        self.log_path = state_directory.with_suffix(".log")
        self._command = list(map(str, command))
        self.start()

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = psutil.Popen(
                self._command, stdout=log, stderr=subprocess.STDOUT, env=ENVIRONMENT
            )

    def kill(self):
        kill_process_tree(self.process)

    def read_log_events(self, name):
        lines = (line for line in self.log_path.read_text().splitlines() if line.endswith("}"))
        return [event for event in map(json.loads, lines) if event["event"] == name]


class DaemonGroup(ExitStack):
    """Starts daemons with their state under `directory`, and kills them on exit."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory

    def start_server(self, name, port, *options):
        """Return the daemon and an operator's client."""
        state_directory = self._directory / name
        options = "--state", state_directory, "--listen", f"127.0.0.1:{port}", *options
        daemon = self._start(state_directory, sys.executable, "-m", "mec_server", "run", *options)
        return daemon, wait_for_result(lambda: Client(state_directory))

    def start_agents(self, client, count):
        directories = [self._directory / str(index) for index in range(count)]
        for directory in directories:
            enrol_device(client, directory)
        return [self._start(path, *NO_OP_AGENT_COMMAND, path) for path in directories]

    def _start(self, state_directory, *command):
        daemon = RestartableDaemon(state_directory, *command)
        self.callback(daemon.kill)
        return daemon


def get_current_round(client):
    return client.status(ENDLESS_JOB["name"])["jobs"][0]["round"]


def wait_for_result(operation):
    """Return the first true result of `operation`, retrying through errors for a minute or more."""
    for _ in range(1200):
        with suppress(MecflError):
            if result := operation():
                return result
        time.sleep(0.05)
    raise TimeoutError
