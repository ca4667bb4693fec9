"""The host metrics that an agent reports, and the conditions under which it pauses training."""

from contextlib import suppress
from dataclasses import dataclass

import psutil

from edge_agent.policy import OwnerPolicy
from edge_agent.sensors import read_battery_percent, read_temperature

RESUME_MARGIN = 5  # hysteresis, in °C and in percentage points of battery charge


@dataclass(frozen=True)
class HostTelemetry:
    """The field names are those of the Heartbeat message."""

    cpu_percent: float
    memory_bytes: int
    free_memory_bytes: int
    celsius: float | None
    battery_percent: float | None


def measure_telemetry(worker_pid: int | None) -> HostTelemetry:
    """`memory_bytes` is the resident memory of this process and of the worker, if one runs."""
    resident_bytes = psutil.Process().memory_info().rss
    if worker_pid is not None:
        with suppress(psutil.Error):
            resident_bytes += psutil.Process(worker_pid).memory_info().rss
    return HostTelemetry(
        cpu_percent=psutil.cpu_percent(),
        memory_bytes=resident_bytes,
        free_memory_bytes=psutil.virtual_memory().available,
        celsius=read_temperature(),
        battery_percent=read_battery_percent(),
    )


def get_pause_reason(telemetry: HostTelemetry, policy: OwnerPolicy, is_paused: bool) -> str:
    """Return which limit of `policy` is exceeded, or an empty string."""
    margin = RESUME_MARGIN if is_paused else 0
    celsius, battery_percent = telemetry.celsius, telemetry.battery_percent
    if celsius is not None and celsius > policy.max_celsius - margin:
        return f"too hot: {celsius:.0f} °C, and max_celsius is {policy.max_celsius:g}"
    if battery_percent is not None and battery_percent < policy.min_battery_percent + margin:
        return (
            f"low on battery: {battery_percent:.0f}%, "
            f"and min_battery_percent is {policy.min_battery_percent:g}"
        )
    if (free_mib := telemetry.free_memory_bytes / 2**20) < policy.min_free_memory_mib:
        return (
            f"short of memory: {free_mib:.0f} MiB free, "
            f"and min_free_memory_mib is {policy.min_free_memory_mib:.0f}"
        )
    return ""
