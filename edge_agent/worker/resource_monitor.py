"""Measures the CPU time, memory and inference latency of the worker process."""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from edge_agent.training.tracing import trace_model
from edge_agent.worker.request_handler import RequestHandler
from mec_core.errors import MecflError
from mec_core.job.plan import Plan
from mec_core.messages import MeasureRequest, Refusal, ResourceUsage
from mec_core.reasons import Reason
from mec_core.tensors.weights import Weights

MIN_LATENCY_RUNS = 3
MAX_LATENCY_RUNS = 50
MAX_LATENCY_SECONDS = 0.5  # of all runs together


def read_peak_memory_mib() -> float:
    """Return this process's peak resident memory. `getrusage` would include its parent's peak."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


class ResourceMonitor:
    """Accumulates the time spent on requests, and reports it in reply to a `MeasureRequest`."""

    def __init__(self, read_memory_mib: Callable[[], float] = read_peak_memory_mib) -> None:
        self._read_memory_mib = read_memory_mib
        self._cpu_seconds = self._wall_seconds = 0.0

    @contextmanager
    def measure_time(self) -> Iterator[None]:
        """Add the CPU time and the wall-clock time of the block to the totals."""
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        yield
        self._cpu_seconds += time.process_time() - cpu_start
        self._wall_seconds += time.perf_counter() - wall_start

    def subtract_time(self, cpu_seconds: float, wall_seconds: float) -> None:
        """Remove from the totals a part of the last measured block."""
        self._cpu_seconds = max(0, self._cpu_seconds - cpu_seconds)
        self._wall_seconds = max(0, self._wall_seconds - wall_seconds)

    def collect_usage(
        self, request: MeasureRequest, handler: RequestHandler
    ) -> ResourceUsage | Refusal:
        """Return and reset the totals, with the other measurements that `request` specifies."""
        cpu_seconds, wall_seconds = self._cpu_seconds, self._wall_seconds
        self._cpu_seconds = self._wall_seconds = 0.0
        try:
            # Memory is read first, because importing onnxruntime raises the peak.
            memory_mib = self._read_memory_mib() if request.memory else 0
            plan = request.latency_of
            latency_ms = _measure_latency_ms(plan, handler.get_global_weights(plan)) if plan else 0
        except MecflError as error:
            return Refusal(Reason.from_error(error))
        return ResourceUsage(
            cpu_seconds=cpu_seconds,
            seconds=wall_seconds,
            memory_mib=memory_mib,
            latency_ms=latency_ms,
        )


def _measure_latency_ms(plan: Plan, weights: Weights) -> float:
    """Return the median time to predict one example, with the session of `edge-agent predict`."""
    from edge_agent.onnx_session import create_inference_session
    from mec_core.export.onnx_export import export_onnx

    session = create_inference_session(export_onnx(plan, weights, trace_model(plan, weights)))
    inputs = {}
    for value in session.get_inputs():
        shape, is_text = (1, *value.shape[1:]), value.type == "tensor(string)"
        inputs[value.name] = np.full(shape, "", object) if is_text else np.zeros(shape, np.float32)
    durations: list[float] = []
    while len(durations) < MIN_LATENCY_RUNS or (
        len(durations) < MAX_LATENCY_RUNS and sum(durations) < MAX_LATENCY_SECONDS
    ):
        start_time = time.perf_counter()
        session.run(None, inputs)
        durations.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(durations)
