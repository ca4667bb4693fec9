"""Polling the other servers for revocations, which the current server may conceal."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

import grpc

from mec_core.network.discovery import discover_endpoints
from mec_core.pki.identity import Endpoint, Identity
from mec_core.wire.revocations import verify_revocations
from mec_core.wire.transport import open_enrolment_channel
from mec_core.wire.v1 import enrolment_pb2 as pb
from mec_core.wire.v1.enrolment_pb2_grpc import EnrolmentStub

POLL_INTERVAL_SECONDS = 20
POLL_TIMEOUT_SECONDS = 10


class RevocationMonitor:
    """Polls every known server except `current_server`. With one server, it sends nothing.

    It uses the enrolment port, which also answers a device whose certificate a revoked server
    signed. Channels that answer stay open, which saves a TLS handshake in each poll.
    """

    def __init__(self, get_identity: Callable[[], Identity], current_server: str) -> None:
        self._get_identity, self._current_server = get_identity, current_server
        self._channels: dict[Endpoint, grpc.Channel] = {}

    def run(self, on_revoked: Callable[[list[str]], None], disconnected: threading.Event) -> None:
        """Pass the names of revoked servers to `on_revoked`, until `disconnected` is set."""
        try:
            while not disconnected.is_set():
                if revoked_servers := self._fetch_revoked_servers():
                    on_revoked(revoked_servers)
                disconnected.wait(POLL_INTERVAL_SECONDS)
        finally:
            for channel in self._channels.values():
                channel.close()

    def _fetch_revoked_servers(self) -> list[str]:
        identity = self._get_identity()
        other_servers = set(identity.server_names) - {self._current_server}
        revoked_servers = self._poll_endpoints(list(self._channels))
        # Both iterables are lazy, so mDNS is queried only if a server is still unreachable.
        for endpoints in (identity.endpoints, discover_endpoints(identity)):
            unreached = other_servers - {endpoint.server for endpoint in self._channels}
            if unreached and self._current_server not in revoked_servers:
                candidates = {each for each in endpoints if each.server in unreached}
                revoked_servers += self._poll_endpoints(candidates)
        return revoked_servers

    def _poll_endpoints(self, endpoints: Iterable[Endpoint]) -> list[str]:
        """Call `endpoints` concurrently, and keep one working channel for each server."""
        root_certificate, calls, revoked_servers = self._get_identity().root, [], []
        for endpoint in endpoints:
            channel = self._channels.pop(endpoint, None)
            channel = channel or open_enrolment_channel(endpoint, root_certificate)
            call = EnrolmentStub(channel).Greet.future(pb.GreetRequest(), POLL_TIMEOUT_SECONDS)
            calls.append((endpoint, channel, call))
        for endpoint, channel, call in calls:
            with suppress(grpc.RpcError):
                revoked_servers += verify_revocations(call.result().dismissals, root_certificate)
                if all(endpoint.server != other.server for other in self._channels):
                    self._channels[endpoint] = channel
            if endpoint not in self._channels:
                channel.close()
        return revoked_servers
