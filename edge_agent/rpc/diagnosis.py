"""Runs the board's checks on the server's request, independently of the worker."""

import json
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import structlog

from mec_core.wire.v1 import agent_pb2 as pb

TIMEOUT_SECONDS = 540

log = structlog.get_logger()


class DiagnosisRunner:
    """Runs `edge_agent.remote_doctor` in a subprocess, so that the idle agent stays small."""

    def __init__(
        self, state_path: Path, addresses: Sequence[str], send_frame: Callable[[bytes], None]
    ) -> None:
        module = "edge_agent.remote_doctor"
        self._command = [sys.executable, "-m", module, str(state_path.absolute()), *addresses]
        self._send_frame = send_frame
        self._is_running = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start the checks in the background. Requests during a run share its result."""
        with self._lock:
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        log.info("running checks for the server")
        findings_json = self._run_subprocess()
        with self._lock:
            self._is_running = False
            self._send_frame(pb.AgentFrame(diagnosis_json=findings_json).SerializeToString())

    def _run_subprocess(self) -> bytes:
        try:
            result = subprocess.run(
                self._command, stdout=subprocess.PIPE, cwd="/", timeout=TIMEOUT_SECONDS, check=True
            )
            return result.stdout.strip().rpartition(b"\n")[2]
        except subprocess.TimeoutExpired:
            cause = f"did not finish in {TIMEOUT_SECONDS} s"
        except subprocess.CalledProcessError as error:
            cause = f"exited with status {error.returncode}"
        except OSError as error:
            cause = f"could not start ({error.strerror})"
        detail = f"the checks {cause}; run `edge-agent doctor` on the board"
        return json.dumps([{"check": "doctor", "result": "failed", "detail": detail}]).encode()
