"""The open device connections of this server."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import grpc
import structlog

from mec_core.pki.identity import Endpoint
from mec_core.wire.endpoint_codec import encode_endpoints
from mec_core.wire.revocations import encode_revocations
from mec_core.wire.v1 import agent_pb2 as pb
from mec_server.federation.membership import (
    AccessDeniedError,
    Membership,
    parse_caller_certificate,
)
from mec_server.transport.device_connection import CloseStatus, DeviceConnection
from mec_server.transport.suspended_calls import SuspendedCalls

log = structlog.get_logger()


class ConnectionRegistry:
    """At most one connection per device. The callbacks in `on_change` run after every change."""

    def __init__(self, membership: Membership) -> None:
        self.connections: Mapping[str, DeviceConnection] = {}  # copied on write; read without lock
        self.disconnect_times: dict[str, float] = {}  # Unix time, by device name
        self.on_change: list[Callable[[], None]] = []
        # Returns the file of an uploaded backbone, which may come from a peer. The context sets it.
        self.fetch_backbone: Callable[[str], Path | None] = lambda name: None
        self._membership = membership
        self._lock = threading.Lock()
        self._suspended_calls = SuspendedCalls()
        self._welcome_frame = pb.ServerFrame(welcome=pb.Welcome())
        membership.registry.on_change.append(self.close_unauthorised)

    def add(self, connection: DeviceConnection) -> None:
        """Send `Welcome` on `connection`, and move any earlier connection's call to it."""
        with self._lock:
            call = self._suspended_calls.pop(connection.name)
            if previous := self.connections.get(connection.name):
                message = "another agent attached with this identity; give each board its own"
                previous.close(CloseStatus(grpc.StatusCode.ABORTED, message))
                call = previous.detach_call()
            connection.send_frame(self._welcome_frame)
            connection.resume_call(call)
            self.connections = {**self.connections, connection.name: connection}
        log.info("device attached", device=connection.name, cluster=connection.cluster)
        self._notify_listeners()

    def remove(self, connection: DeviceConnection) -> None:
        """Close and remove `connection`, unless it has already been removed or replaced."""
        connection.close()
        with self._lock:
            remaining = dict(self.connections)
            if remaining.pop(connection.name, None) is not connection:
                return
            self.connections = remaining
            self.disconnect_times[connection.name] = time.time()
            call, status = connection.detach_call(), connection.close_status
            if call and status:  # the server ended the stream on purpose
                call.finish(None)
            elif call:
                self._suspended_calls.add(call)
        log.info("device detached", device=connection.name, reason=status and status.message)
        self._notify_listeners()

    def update_welcome(self, server_name: str, endpoints: Iterable[Endpoint]) -> None:
        """Set the `Welcome` message, and send it to every device if it has changed."""
        welcome = pb.Welcome(
            server=server_name,
            endpoints=encode_endpoints(endpoints),
            dismissals=encode_revocations(self._membership.registry.server_revocations),
        )
        with self._lock:
            if welcome != self._welcome_frame.welcome:
                self._welcome_frame = pb.ServerFrame(welcome=welcome)
                for connection in self.connections.values():
                    connection.send_frame(self._welcome_frame)

    def get_device_states(self) -> dict[str, dict[str, object]]:
        """Return each attached device's state, server and telemetry, by device name."""
        server_name = self._membership.registry.server_name
        return {
            name: {"state": connection.state, "server": server_name, **connection.get_telemetry()}
            for name, connection in self.connections.items()
        }

    def count_by_cluster(self) -> Counter[str]:
        """Count the attached devices that are not paused."""
        connections = self.connections.values()
        return Counter(each.cluster for each in connections if not each.pause_reason)

    def close_unauthorised(self) -> None:
        """Close the streams of revoked and expired certificates: TLS checks only at handshake."""
        for connection in self.connections.values():
            try:
                self._membership.authorise_caller(connection.caller, "device")
            except AccessDeniedError as error:
                connection.close(CloseStatus(grpc.StatusCode.PERMISSION_DENIED, str(error)))
                self.remove(connection)

    def renew_certificates(self) -> None:
        for connection in self.connections.values():
            if chain := self._membership.renew_if_due(connection.caller):
                connection.caller = parse_caller_certificate(chain)
                connection.send_frame(pb.ServerFrame(renewal=pb.Renewal(chain_pem=chain)))

    def _notify_listeners(self) -> None:
        for listener in self.on_change:
            listener()
