"""The interface between the round logic and the devices, real or simulated."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mec_core.errors import MecflError
from mec_core.messages import Reply, Request
from mec_core.reasons import Reason


class TooFewDevicesError(MecflError):
    """The job cannot continue now. A retry may succeed when more devices are available."""

    def __init__(self, message: str, device_reasons: Mapping[str, Reason] | None = None) -> None:
        super().__init__(message)
        self.device_reasons = device_reasons or {}  # why each device could not take part


class QuorumNotReachedError(TooFewDevicesError):
    """Enough devices received a request, but too few sent a usable reply."""


class JobCancelledError(Exception):
    """The job or the study was stopped while it was waiting."""


@dataclass
class TrafficStats:
    """Network measurements. Both mappings are keyed by device name."""

    byte_count: int = 0  # sent and received
    discarded: dict[str, str] = field(default_factory=dict)  # why a reply was not delivered
    training_seconds: dict[str, float] = field(default_factory=dict)  # from request to update


class Fleet(Protocol):
    """A set of devices that answer requests.

    One thread uses a fleet at a time, and each device has at most one pending request.
    """

    def list_ready_devices(self) -> Sequence[str]:
        """Return the sorted names of the devices that can accept a request now."""

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        """Send each named device its request, without waiting for the replies.

        Offline and busy devices are skipped. Requests from earlier calls stay pending.
        """

    def iter_replies(self, timeout: float) -> Iterator[tuple[str, Reply]]:
        """Yield `(device_name, reply)` once for each reply, in order of arrival.

        The iteration ends when no request is pending, or when `timeout` seconds have elapsed and
        every reply received so far has been yielded. Unanswered requests stay pending, unless the
        device has disconnected. Raises `JobCancelledError` if the job is stopped meanwhile.
        """

    def cancel_requests(self) -> None:
        """Drop all pending requests and unread replies. Later replies to them are discarded."""

    def drain_traffic(self) -> TrafficStats:
        """Return the measurements since the previous call."""


class FleetDecorator(Fleet):
    """Forwards every call to another fleet. Subclasses override the calls that they change."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def list_ready_devices(self) -> Sequence[str]:
        return self._fleet.list_ready_devices()

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        self._fleet.send_requests(requests)

    def iter_replies(self, timeout: float) -> Iterator[tuple[str, Reply]]:
        return self._fleet.iter_replies(timeout)

    def cancel_requests(self) -> None:
        self._fleet.cancel_requests()

    def drain_traffic(self) -> TrafficStats:
        return self._fleet.drain_traffic()


def stream_replies(
    fleet: Fleet, requests: Mapping[str, Request], timeout: float
) -> Iterator[tuple[str, Reply]]:
    """Send `requests`, yield the replies for `timeout` seconds, then cancel the other requests."""
    try:
        fleet.send_requests(requests)
        yield from fleet.iter_replies(timeout)
    finally:
        fleet.cancel_requests()


def collect_replies(
    fleet: Fleet, requests: Mapping[str, Request], timeout: float
) -> dict[str, Reply]:
    """Send `requests`, and return by device name the replies received within `timeout` seconds."""
    return dict(stream_replies(fleet, requests, timeout))
