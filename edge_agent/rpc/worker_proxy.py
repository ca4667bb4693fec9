"""Forwarding frames to and from the worker subprocess, which runs only while there is work.

NumPy and torch cannot be unloaded, so only a subprocess imports them. That keeps an idle agent
small, lets heartbeats continue during training, and limits a crash or an out-of-memory kill to one
round.
"""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import structlog

from edge_agent.rpc.worker_launcher import OUT_OF_MEMORY_EXIT_STATUS
from mec_core.reasons import ReasonCode
from mec_core.wire.v1 import agent_pb2 as pb

WORKER_COMMAND = (sys.executable, "-m", "edge_agent.rpc.worker_launcher")
WORKER_IDLE_TIMEOUT_SECONDS = 900  # in case the server's `Rest` frame never arrives
WORKER_EXIT_TIMEOUT_SECONDS = 3
SOCKET_BUFFER_BYTES = 1 << 20
LOW_MEMORY_MIB = 512  # torch alone needs about half of this
WORKER_ENVIRONMENT_DEFAULTS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # torch's waiting threads must sleep, not spin, on a busy host
    "PYDANTIC_DISABLE_PLUGINS": "1",  # finding them reads every installed package's metadata
}
# Threads in NumPy's BLAS would bypass the thread policy, and could change the digest.
WORKER_ENVIRONMENT_OVERRIDES = {"OPENBLAS_NUM_THREADS": "1"}
# In its own process group the worker gets no Ctrl-C, and the agent stops it. A new session would
# also be a new scheduler autogroup, in which the agent's niceness has no effect.
_PROCESS_GROUP_OPTIONS: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)

log = structlog.get_logger()


class WorkerProxy:
    """Runs `command` as the worker, and passes each frame that it produces to `send_frame`."""

    def __init__(self, command: Sequence[str], send_frame: Callable[[bytes], None]) -> None:
        self._command, self._send_frame = command, send_frame
        self._lock = threading.Lock()
        self._worker: _WorkerProcess | None = None
        self._call_id = 0
        self._idle_since: float | None = None

    @property
    def pid(self) -> int | None:
        return worker.process.pid if (worker := self._worker) else None

    @property
    def is_idle(self) -> bool:
        return self._worker is None or self._idle_since is not None

    def submit_frame(self, call_id: int, frame: bytes) -> None:
        """Forward a request frame, starting the worker if necessary."""
        with self._lock:
            self._call_id, self._idle_since = call_id, None
            if self._worker is None:
                self._worker = worker = _WorkerProcess(self._command)
                threading.Thread(target=self._forward_replies, args=[worker], daemon=True).start()
            pipe = self._worker.pipe
        with suppress(OSError):  # `_forward_replies` reports a worker that has died
            pipe.send_bytes(frame)

    def mark_idle(self) -> None:
        """Start the idle timer, because no server is waiting for a reply."""
        self._idle_since = self._idle_since or time.monotonic()

    def stop_worker(self, min_idle_seconds: float = 0) -> None:
        """Stop the worker if it has been idle for `min_idle_seconds`; 0 also stops a busy one."""
        with self._lock:
            now = time.monotonic()
            if min_idle_seconds and now - (self._idle_since or now) < min_idle_seconds:
                return
            worker, call_id, self._worker = self._worker, self._call_id, None
        if worker is not None:
            worker.stop()
            if self._idle_since is None:  # the server treats the device as busy until it replies
                self._send_refusal(call_id, "it was stopped before it replied")

    def _forward_replies(self, worker: "_WorkerProcess") -> None:
        with suppress(EOFError, OSError):
            while True:
                self._send_frame(worker.pipe.recv_bytes())
                self._idle_since = time.monotonic()
        exit_status = worker.process.wait()
        with self._lock:
            if self._worker is not worker:  # `stop_worker` stopped it
                return
            self._worker, call_id = None, self._call_id
        detail = _describe_exit_status(exit_status)
        log.error("worker died", reason=detail)
        self._send_refusal(call_id, detail)

    def _send_refusal(self, call_id: int, detail: str) -> None:
        refusal = pb.Refusal(code=ReasonCode.WORKER_FAILED.value, detail=detail)
        self._send_frame(pb.AgentFrame(call=call_id, refusal=refusal).SerializeToString())


def _describe_exit_status(exit_status: int) -> str:
    remedy = "try a smaller model or batch"
    if exit_status == OUT_OF_MEMORY_EXIT_STATUS:
        return f"it ran out of memory; {remedy}"
    if exit_status == -signal.SIGKILL:
        return f"it was killed, probably for lack of memory; {remedy}"
    crash = f"it crashed with exit status {exit_status}"
    # Native libraries often crash on a failed allocation, without raising MemoryError.
    if (usable_mib := _get_usable_memory_bytes() >> 20) < LOW_MEMORY_MIB:
        return f"{crash}, probably out of memory, with only {usable_mib} MiB usable; {remedy}"
    return f"{crash}; see the agent's log"


def _get_usable_memory_bytes() -> int:
    """Return the least of the host's available memory and the limits that a worker inherits."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(each for each in [psutil.virtual_memory().available, *limits] if each >= 0)


class _WorkerProcess:
    """A subprocess that receives its end of `pipe` as a file descriptor, in its last argument."""

    def __init__(self, command: Sequence[str]) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            for pipe_socket in (parent_socket, child_socket):
                pipe_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
            self.process = subprocess.Popen(
                [*command, str(child_socket.fileno())],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                env=WORKER_ENVIRONMENT_DEFAULTS | dict(os.environ) | WORKER_ENVIRONMENT_OVERRIDES,
                cwd="/",  # `python -m` would import from the working directory
                **_PROCESS_GROUP_OPTIONS,
            )
        self.pipe = Connection(parent_socket.detach())

    def stop(self) -> None:
        """Send end-of-file, so that the worker exits cleanly. Kill it on timeout."""
        with suppress(OSError), socket.fromfd(self.pipe.fileno(), socket.AF_UNIX, 0) as duplicate:
            duplicate.shutdown(socket.SHUT_WR)
        try:
            self.process.wait(WORKER_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
