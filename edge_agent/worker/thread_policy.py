"""Chooses the worker's thread count, for a board that has other work to do.

By default, OpenMP threads spin while they wait for each other, which multiplies the CPU time as
soon as another process takes a core. The agent starts the worker with threads that sleep instead,
and each request gets only the cores that were idle before it.
"""

import math
import os
from pathlib import Path
from time import monotonic, process_time

from mec_core.tensors.weights import Layout

# In a dense network with fewer weights, each operation is too short to gain from threads.
MIN_PARALLEL_WEIGHT_COUNT = 500_000
MIN_SAMPLE_SECONDS = 0.2  # /proc/stat counts in steps of 10 ms
MIN_IDLE_FRACTION = 0.75  # of a core, for it to count as available


def is_parallelisable(layout: Layout) -> bool:
    """Return whether a model has convolutions, or is large enough to gain from threads."""
    has_convolution = any(len(tensor.shape) > 2 for tensor in layout.tensors)
    return has_convolution or layout.size >= MIN_PARALLEL_WEIGHT_COUNT


class CoreMonitor:
    """Estimates how many of this process's cores other processes leave unused."""

    def __init__(self) -> None:
        self._available_count = 1
        self._sample_time, self._unused_seconds = monotonic(), _read_unused_seconds()

    def count_available_cores(self) -> int:
        """Return the mean since the previous estimate, and at least 1."""
        now = monotonic()
        if now - self._sample_time >= MIN_SAMPLE_SECONDS:
            unused_seconds = _read_unused_seconds()
            mean_count = (unused_seconds - self._unused_seconds) / (now - self._sample_time)
            self._available_count = max(1, math.floor(mean_count + 1 - MIN_IDLE_FRACTION))
            self._sample_time, self._unused_seconds = now, unused_seconds
        return self._available_count

    def choose_thread_count(self, max_threads: float) -> int:
        """Return the available cores, capped by `max_threads` and by `OMP_NUM_THREADS` if set."""
        limits = [self.count_available_cores(), len(os.sched_getaffinity(0)), max_threads]
        if (configured_count := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            limits.append(int(configured_count))
        return max(1, int(min(limits)))


def _read_unused_seconds() -> float:
    """Return the total time for which this process's cores were idle, or ran this process."""
    core_names = {f"cpu{index}" for index in os.sched_getaffinity(0)}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    idle_ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in core_names)  # + iowait
    return idle_ticks / os.sysconf("SC_CLK_TCK") + process_time()
