"""Measurement of a trial's costs on the server and on the devices."""

import math
import statistics
import time
import tracemalloc
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from mec_core.errors import MecflError
from mec_core.job.plan import Plan
from mec_core.messages import MeasureRequest, Reply, Request, ResourceUsage, Update
from mec_server.rounds.fleet import Fleet, FleetDecorator, TooFewDevicesError, collect_replies
from mec_server.rounds.update_validation import get_absence_reason
from mec_server.tuning.config import CUMULATIVE_COSTS

MIB = 1 << 20
# The usable fraction of a limit, for costs that vary between runs.
LIMIT_MARGINS = {"memory_mib": 0.95, "latency_ms": 0.9}
CUMULATIVE_LIMIT_MARGIN = 0.9  # used when planning rounds


class CostTracker(FleetDecorator):
    """Accumulates a trial's costs.

    CPU time and memory used inside the wrapped fleet are excluded from the server's costs:
    they belong to the network or, in a simulation, to the devices.
    """

    def __init__(
        self, fleet: Fleet, costs: Mapping[str, float], tracked_costs: Collection[str]
    ) -> None:
        super().__init__(fleet)
        self.costs = dict.fromkeys(CUMULATIVE_COSTS, 0.0) | dict(costs)
        self.max_cost_devices: dict[str, str] = {}  # cost -> the device with the highest value
        self._tracked_costs = tracked_costs
        self._excluded_cpu_seconds = 0.0
        self._excluded_bytes = 0

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        with self._exclude_from_server_costs():
            self._fleet.send_requests(requests)

    def iter_replies(self, timeout: float) -> Iterator[tuple[str, Reply]]:
        replies = self._fleet.iter_replies(timeout)
        # tracemalloc cannot tell threads apart, so while it traces, all replies are received
        # before the server's work resumes.
        batch_size = None if tracemalloc.is_tracing() else 1
        while True:
            with self._exclude_from_server_costs():
                batch = list(islice(replies, batch_size))
            if not batch:
                return
            # Received updates count as the server's memory.
            self._excluded_bytes -= sum(
                reply.delta.data.nbytes for _, reply in batch if isinstance(reply, Update)
            )
            yield from batch

    @contextmanager
    def measure_server_costs(self) -> Iterator[None]:
        """Record the block's CPU time and peak allocation. Earlier allocations do not count."""
        traces_memory = "server_memory_mib" in self._tracked_costs
        if traces_memory:
            tracemalloc.start()
        self._excluded_cpu_seconds, self._excluded_bytes = 0, 0
        start_time = time.thread_time()
        try:
            yield
        finally:
            cpu_seconds = time.thread_time() - start_time - self._excluded_cpu_seconds
            self.record_cost("server_cpu_seconds", cpu_seconds)
            self._record_server_memory()
            if traces_memory:
                tracemalloc.stop()

    def collect_device_costs(self, plan: Plan) -> None:
        """Record the resources that the devices have used since the last measurement."""
        tracks_memory = "memory_mib" in self._tracked_costs
        usages = collect_resource_usage(self._fleet, MeasureRequest(memory=tracks_memory), plan)
        self.record_cost("cpu_seconds", statistics.fmean(u.cpu_seconds for u in usages.values()))
        self._record_maximum("device_seconds", {name: u.seconds for name, u in usages.items()})
        if tracks_memory:
            self._record_maximum("memory_mib", {name: u.memory_mib for name, u in usages.items()})

    def collect_latency(self, plan: Plan) -> None:
        """Record the slowest device's inference latency for `plan`'s model."""
        usages = collect_resource_usage(self._fleet, MeasureRequest(latency_of=plan), plan)
        self._record_maximum("latency_ms", {name: u.latency_ms for name, u in usages.items()})

    def record_cost(self, cost: str, value: float) -> None:
        """Add `value` to a cumulative cost, or raise a peak cost to it."""
        previous = self.costs.get(cost, 0)
        self.costs[cost] = previous + value if cost in CUMULATIVE_COSTS else max(previous, value)

    def describe_limit_violation(self, limits: Mapping[str, float]) -> str | None:
        """Describe the first exceeded limit, if there is one."""
        if (cost := find_exceeded_limit(limits, self.costs)) is None:
            return None
        value, limit = self.costs[cost], limits[cost]
        location = f" on {self.max_cost_devices[cost]}" if cost in self.max_cost_devices else ""
        relation = "over" if value > limit else "within the safety margin of"
        return f"{cost} is {value:.4g}{location}, {relation} the limit of {limit:g}"

    @contextmanager
    def _exclude_from_server_costs(self) -> Iterator[None]:
        start_time, start_bytes = time.thread_time(), tracemalloc.get_traced_memory()[0]
        self._record_server_memory()
        yield
        if tracemalloc.is_tracing():
            self._excluded_bytes += tracemalloc.get_traced_memory()[0] - start_bytes
            tracemalloc.reset_peak()
        self._excluded_cpu_seconds += time.thread_time() - start_time

    def _record_maximum(self, cost: str, value_by_device: Mapping[str, float]) -> None:
        device = max(value_by_device, key=value_by_device.__getitem__)
        self.max_cost_devices[cost] = device
        self.record_cost(cost, value_by_device[device])

    def _record_server_memory(self) -> None:
        if "server_memory_mib" in self._tracked_costs and tracemalloc.is_tracing():
            peak_bytes = tracemalloc.get_traced_memory()[1]
            self.record_cost("server_memory_mib", (peak_bytes - self._excluded_bytes) / MIB)


def collect_resource_usage(
    fleet: Fleet, request: MeasureRequest, plan: Plan
) -> dict[str, ResourceUsage]:
    """Send `request` to all ready devices. Raises if none returns a measurement."""
    requests = dict.fromkeys(fleet.list_ready_devices(), request)
    replies = collect_replies(fleet, requests, plan.job.deadline)
    usages = {name: reply for name, reply in replies.items() if isinstance(reply, ResourceUsage)}
    if not usages:
        error_type = MecflError if replies else TooFewDevicesError
        raise error_type(f"no device measured its costs ({describe_first_failure(replies)})")
    return usages


def describe_first_failure(replies: Mapping[str, Reply]) -> str:
    """Give the first device's reason, for a request that no device answered as expected."""
    name, reply = min(replies.items(), default=("all devices", None))
    return f"{name}: {get_absence_reason(reply)}"


def find_exceeded_limit(limits: Mapping[str, float], costs: Mapping[str, float]) -> str | None:
    """Return the name of the first cost above its limit, after `LIMIT_MARGINS`."""
    for cost, limit in limits.items():
        if costs.get(cost, 0) > limit * LIMIT_MARGINS.get(cost, 1):
            return cost
    return None


def estimate_rounds_within_limits(
    limits: Mapping[str, float], costs: Mapping[str, float], completed_rounds: int
) -> float:
    """Estimate how many more rounds the cumulative limits allow, at the mean cost so far."""
    used_fractions = [
        costs[cost] / limit
        for cost, limit in limits.items()
        if cost in CUMULATIVE_COSTS and costs.get(cost)
    ]
    if not used_fractions:
        return math.inf
    return completed_rounds * (CUMULATIVE_LIMIT_MARGIN / max(used_fractions) - 1)
