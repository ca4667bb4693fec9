"""Cancellable waits and retries, for a job or a study that lacks devices or disk space."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import structlog

from mec_core.reasons import Reason
from mec_server.federation.registry import FederationRegistry
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.rounds.fleet import Fleet, JobCancelledError, TooFewDevicesError
from mec_server.transport.connection_registry import ConnectionRegistry
from mec_server.transport.grpc_fleet import GrpcFleet

CONNECTION_QUIET_SECONDS = 1.5  # after this long without a new connection, no more are expected
DEVICE_WAIT_TIMEOUT_SECONDS = 15.0
LATE_REPLY_GRACE_SECONDS = 2.0
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.25, 10.0

_CALL_POLL_INTERVAL_SECONDS = 0.02
_CONNECTION_POLL_INTERVAL_SECONDS = 0.1

_T = TypeVar("_T")

log = structlog.get_logger()


class JobWaiter:
    """The waits of one job or study. After `cancel`, each of them raises `JobCancelledError`.

    `wait_reasons` maps a model ID or a study name to the reason that `mecfl status` shows.
    """

    def __init__(
        self,
        cluster: str,
        registry: FederationRegistry,
        connections: ConnectionRegistry,
        peer_directory: PeerDirectory,
        wait_reasons: dict[str, str] | None = None,
    ) -> None:
        self.wait_reasons = {} if wait_reasons is None else wait_reasons
        self.device_reasons: Mapping[str, Reason] = {}  # from the error that is being retried
        self.is_cancelled = False
        self._cluster, self._registry = cluster, registry
        self._connections, self._peer_directory = connections, peer_directory
        self._condition, self._notification_count = threading.Condition(), 0
        self._fleets: list[GrpcFleet] = []
        self._cluster_fleet = self.create_fleet()

    def create_fleet(self) -> GrpcFleet:
        """Return a new fleet of the cluster's devices, which `cancel` also cancels."""
        fleet = GrpcFleet(self._connections, self._registry, self._cluster)
        self._fleets.append(fleet)
        if self.is_cancelled:
            fleet.cancel()
        return fleet

    def notify(self) -> None:
        """End the current sleeps early, because what they wait for may have changed."""
        with self._condition:
            self._notification_count += 1
            self._condition.notify_all()

    def cancel(self) -> None:
        self.is_cancelled = True
        for fleet in self._fleets:
            fleet.cancel()
        self.notify()

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until `notify` is called."""
        self._wait_for_notification(self._notification_count, seconds)

    def sleep_until(self, deadline: float) -> None:
        """Sleep until `time.monotonic()` reaches `deadline`, whatever the notifications."""
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            self.sleep(remaining_seconds)

    def call_cancellable(self, function: Callable[[], _T]) -> _T:
        """Run the uninterruptible `function` in a thread, which is abandoned on cancellation."""
        executor = ThreadPoolExecutor(1)
        future = executor.submit(function)
        executor.shutdown(wait=False)
        while not future.done():
            self.sleep(_CALL_POLL_INTERVAL_SECONDS)
        return future.result()

    def retry(self, name: str, function: Callable[[], _T]) -> _T:
        """Call `function` with exponential backoff while it lacks devices or disk space.

        Meanwhile, the error is the wait reason of `name`.
        """
        backoff_seconds = MIN_BACKOFF_SECONDS
        while not self.is_cancelled:
            # Read before the call, so that a notification during it is not lost.
            notification_count = self._notification_count
            try:
                result = function()
            except TooFewDevicesError as error:
                self.device_reasons = error.device_reasons
                self.set_wait_reason(name, str(error))
            except OSError as error:
                self.set_wait_reason(name, f"{error}; free some disk space on the server")
            else:
                self.device_reasons = {}
                return result
            self._wait_for_notification(notification_count, backoff_seconds)
            self.wait_for_connections()
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
        raise JobCancelledError

    def set_wait_reason(self, name: str, reason: str) -> None:
        if self.wait_reasons.get(name) != reason:
            log.warning("job waits", job=name, reason=reason)
        self.wait_reasons[name] = reason

    def clear_wait_reason(self, name: str) -> None:
        self.wait_reasons.pop(name, None)

    def wait_for_majority(self, name: str, fleet: Fleet, expected_count: int) -> None:
        """Wait, up to a timeout, until half of `expected_count` devices are here or on peers.

        After an outage, this prevents the first few devices from training many rounds alone.
        """
        deadline = time.monotonic() + DEVICE_WAIT_TIMEOUT_SECONDS
        while time.monotonic() < deadline and (ready_count := len(fleet.list_ready_devices())):
            remote_count = sum(self._peer_directory.count_devices_by_peer(self._cluster).values())
            if 2 * (ready_count + remote_count) >= expected_count:
                break
            reason = f"only {ready_count} of {expected_count} devices are ready; waiting for more"
            self.set_wait_reason(name, reason)
            self.sleep(MIN_BACKOFF_SECONDS)
        self.wait_for_connections()

    def wait_for_late_replies(self, timeout: float) -> None:
        """Wait up to `timeout` seconds while devices are busy with a request that timed out.

        Otherwise the retry of a round would run on the first of them to reply.
        """
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            connections = self._connections.connections.values()
            states = [each.state for each in connections if each.cluster == self._cluster]
            if not (busy_count := states.count("working")):
                return
            if states.count("idle") >= busy_count:  # the rest may never reply
                deadline = min(deadline, time.monotonic() + LATE_REPLY_GRACE_SECONDS)
            self.sleep(_CONNECTION_POLL_INTERVAL_SECONDS)

    def wait_for_connections(self) -> None:
        """Wait, up to a timeout, while the cluster's devices are still connecting one by one."""
        deadline = time.monotonic() + DEVICE_WAIT_TIMEOUT_SECONDS
        while (
            self._cluster_fleet.get_seconds_since_last_connection() < CONNECTION_QUIET_SECONDS
            and time.monotonic() < deadline
            and not self._are_all_members_connected()
        ):
            self.sleep(_CONNECTION_POLL_INTERVAL_SECONDS)

    def _are_all_members_connected(self) -> bool:
        connections = self._connections.connections
        return all(
            name in connections
            for name, member in self._registry.members.items()
            if member.subject.cluster == self._cluster and not member.revoked
        )

    def _wait_for_notification(self, last_seen_count: int, timeout: float) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: self.is_cancelled or self._notification_count != last_seen_count, timeout
            )
        if self.is_cancelled:
            raise JobCancelledError
