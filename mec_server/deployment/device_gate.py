"""Lets deployments use a cluster's devices between the requests of a running job."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from mec_core.messages import Request
from mec_server.rounds.fleet import Fleet, FleetDecorator, JobCancelledError

_POLL_INTERVAL_SECONDS = 0.02  # a device becoming idle sends no notification


class DeviceGate:
    """A lock on one cluster's devices, with priority for the deployment thread.

    A device accepts one request at a time, and a job sends its next request as soon as the previous
    one is answered. So a job must pause at the gate for a deployment to reach the device.
    """

    def __init__(self, list_idle_devices: Callable[[], Collection[str]]) -> None:
        self._list_idle_devices = list_idle_devices
        self._condition = threading.Condition()
        self._requested_devices: frozenset[str] = frozenset()
        self._is_reserved = self._is_cancelled = False

    @contextmanager
    def lock_for_job(self, is_cancelled: Callable[[], bool]) -> Iterator[None]:
        """Wait while a deployment uses the devices, or is about to. The body must not block."""
        with self._condition:
            while self._is_reserved or self._list_available_devices():
                if is_cancelled():
                    raise JobCancelledError
                self._condition.wait(_POLL_INTERVAL_SECONDS)
            yield

    @contextmanager
    def reserve(self, devices: Collection[str], timeout: float) -> Iterator[list[str]]:
        """Wait up to `timeout` seconds for all `devices` to be idle, and yield those that are."""
        deadline = time.monotonic() + timeout
        with self._condition:
            self._requested_devices = frozenset(devices)
            while len(idle_devices := self._list_available_devices()) < len(devices):
                if self._is_cancelled or time.monotonic() > deadline:
                    break
                self._condition.wait(_POLL_INTERVAL_SECONDS)
            self._requested_devices, self._is_reserved = frozenset(), True
        try:
            yield idle_devices
        finally:
            with self._condition:
                self._is_reserved = False
                self._condition.notify_all()

    def cancel(self) -> None:
        """Make `reserve` stop waiting, now and in future."""
        self._is_cancelled = True

    def _list_available_devices(self) -> list[str]:
        if not self._requested_devices:
            return []
        return sorted(self._requested_devices.intersection(self._list_idle_devices()))


class GatedFleet(FleetDecorator):
    """A job's fleet, which pauses while a deployment has reserved the devices."""

    def __init__(self, fleet: Fleet, gate: DeviceGate, is_cancelled: Callable[[], bool]) -> None:
        super().__init__(fleet)
        self._gate, self._is_cancelled = gate, is_cancelled

    def list_ready_devices(self) -> Sequence[str]:
        with self._gate.lock_for_job(self._is_cancelled):
            return super().list_ready_devices()

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        with self._gate.lock_for_job(self._is_cancelled):
            super().send_requests(requests)
