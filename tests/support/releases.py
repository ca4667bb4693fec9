"""The code of an earlier release, from the repository's history."""

import io
import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from support.testbed import DaemonProcess, run_command

FORMAT_1_COMMIT = "d971ce2"  # released version 1 of every stored format
PROTOCOL_2_COMMIT = "6ea4b23"  # released database 3, ledger 2 and deployments


class Release:
    """Runs the programs of `commit` with today's interpreter and libraries."""

    def __init__(self, commit, directory):
        repository = Path(__file__).parents[2]
        if subprocess.run(["git", "-C", repository, "cat-file", "-e", commit]).returncode:
            pytest.skip(f"commit {commit} is not in this checkout; run `git fetch --unshallow`")
        archive = subprocess.check_output(["git", "-C", repository, "archive", commit])
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(directory, filter="data")
        self.directory = directory
        # `python -m` searches the working directory before PYTHONPATH, so both must be set.
        self._prefix = ["env", f"--chdir={directory}", f"PYTHONPATH={directory}"]

    def run(self, *command):
        return run_command(*command, prefix=self._prefix).stdout

    def run_json(self, *command):
        return json.loads(self.run(*command, "--json"))

    def create_daemon(self, state, *command):
        return DaemonProcess(state, list(command), self._prefix)
