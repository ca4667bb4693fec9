"""Failback: returning to the preferred server after a failover, once that server is stable."""

import threading
import time
from collections.abc import Callable, Sequence

from mec_core.network.endpoints import rank_servers
from mec_core.pki.certificates import get_certificate_subject
from mec_core.pki.identity import Endpoint, Identity
from mec_core.wire.transport import is_reachable

PROBE_INTERVAL_SECONDS = 4
MAX_PROBED_ENDPOINTS_PER_SERVER = 3
# A failback requires this many consecutive successful probes. Each failback doubles the count, to
# damp flapping, and a period without one resets it.
INITIAL_REQUIRED_SUCCESS_COUNT = 3
MAX_REQUIRED_SUCCESS_COUNT = 900
BACKOFF_RESET_SECONDS = 3600


class FailbackMonitor:
    """Probes the servers that are preferred over the current one.

    `configured_addresses` are preferred over all others. Without any, `rank_servers` decides.
    """

    def __init__(
        self, get_identity: Callable[[], Identity], configured_addresses: Sequence[tuple[str, int]]
    ) -> None:
        self._get_identity, self._configured_addresses = get_identity, configured_addresses
        self._cluster = get_certificate_subject(get_identity().chain).cluster
        self._required_success_count = INITIAL_REQUIRED_SUCCESS_COUNT
        self._last_failback_at = time.monotonic()

    def rank_known_servers(self) -> list[str]:
        return rank_servers(self._get_identity().server_names, self._cluster)

    def wait_for_preferred_server(
        self, current: Endpoint, disconnected: threading.Event
    ) -> Endpoint | None:
        """Return a stable endpoint preferred over `current`, or None once `disconnected` is set."""
        success_count, candidate = 0, None
        while not disconnected.wait(PROBE_INTERVAL_SECONDS):
            probing_seconds = self._required_success_count * PROBE_INTERVAL_SECONDS
            if time.monotonic() - self._last_failback_at > BACKOFF_RESET_SECONDS + probing_seconds:
                self._required_success_count = INITIAL_REQUIRED_SUCCESS_COUNT
            reachable = self._find_reachable_endpoint(current)
            success_count = success_count + 1 if reachable == candidate else 1
            candidate = reachable
            if candidate is not None and success_count >= self._required_success_count:
                doubled_count = 2 * self._required_success_count
                self._required_success_count = min(doubled_count, MAX_REQUIRED_SUCCESS_COUNT)
                self._last_failback_at = time.monotonic()
                return candidate
        return None

    def _find_reachable_endpoint(self, current: Endpoint) -> Endpoint | None:
        for endpoint in self._list_preferred_endpoints(current):
            if is_reachable(endpoint, self._get_identity()):
                return endpoint
        return None

    def _list_preferred_endpoints(self, current: Endpoint) -> list[Endpoint]:
        ranking, addresses = self.rank_known_servers(), self._configured_addresses
        if (current.host, current.port) in addresses or current.server not in ranking:
            return []
        if addresses:
            return [Endpoint(name, *address) for address in addresses for name in ranking]
        preferred_endpoints = []
        for name in ranking[: ranking.index(current.server)]:
            endpoints = [each for each in self._get_identity().endpoints if each.server == name]
            preferred_endpoints += endpoints[:MAX_PROBED_ENDPOINTS_PER_SERVER]
        return preferred_endpoints
