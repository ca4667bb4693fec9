"""Servers and agents as child processes on loopback, in a temporary directory."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mec_core.errors import MecflError

START_TIMEOUT_SECONDS = 120


class DemoTestbed:
    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="mecfl-demo-"))
        self.server_state = self.directory / "server"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "DemoTestbed":
        self._previous_sigterm_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is KeyboardInterrupt:  # an interrupted gRPC call raises in `__del__`
            sys.unraisablehook = lambda _: None
        previous_sigint_handler = signal.signal(
            signal.SIGINT, signal.SIG_IGN
        )  # finish the clean-up
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
        shutil.rmtree(self.directory, ignore_errors=True)
        signal.signal(signal.SIGINT, previous_sigint_handler)
        signal.signal(signal.SIGTERM, self._previous_sigterm_handler)

    def start_process(self, name: str, module: str, *arguments: str | Path) -> None:
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("MECFL_", "EDGE_AGENT_"))
        }
        # Each agent's CUDA context would take hundreds of MiB of one GPU, whatever the model.
        inherited.setdefault("CUDA_VISIBLE_DEVICES", "")
        with (self.directory / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=inherited,
                start_new_session=True,
            )

    def check_processes(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                *_, last_line = ["", *(self.directory / f"{name}.log").read_text().splitlines()]
                raise MecflError(
                    f"the demo's {name} ended with status {process.returncode}: {last_line}"
                )

    def wait_for_interrupt(self) -> None:
        """Block until Ctrl-C or the server's exit. The user may kill agents meanwhile."""
        with suppress(KeyboardInterrupt):
            self._processes["server"].wait()

    def wait_until(self, condition: Callable[[], object], activity: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS + len(self._processes)
        while not condition():
            self.check_processes()
            if time.monotonic() > deadline:
                raise MecflError(f"{activity} timed out; try fewer --devices")
            time.sleep(0.05)
