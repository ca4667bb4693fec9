"""Which of a cluster's enrolled devices are connected, to this server or to a peer."""

import time
from dataclasses import dataclass

from mec_server.federation.registry import FederationRegistry
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.transport.connection_registry import ConnectionRegistry
from mec_server.transport.device_connection import DeviceConnection

# For this long after a device has connected, the cluster's other devices are expected to follow.
ARRIVAL_TIMEOUT_SECONDS = 20
MAX_ARRIVAL_PERIOD_SECONDS = 120  # so that a device that keeps reconnecting delays nothing


@dataclass(frozen=True)
class ClusterPresence:
    cluster: str
    registry: FederationRegistry
    connections: ConnectionRegistry
    peer_directory: PeerDirectory

    def list_enrolled_devices(self) -> list[str]:
        """Return the sorted names of the devices that are neither revoked nor quarantined."""
        return sorted(
            name
            for name, member in self.registry.members.items()
            if (member.subject.role, member.subject.cluster) == ("device", self.cluster)
            and not (member.revoked or member.quarantined)
        )

    def get_local_connections(self) -> dict[str, DeviceConnection]:
        connections = self.connections.connections
        enrolled_devices = self.list_enrolled_devices()
        return {name: connections[name] for name in enrolled_devices if name in connections}

    def list_idle_devices(self) -> list[str]:
        connections = self.get_local_connections()
        return [name for name, connection in connections.items() if connection.state == "idle"]

    def count_connected_devices(self) -> int:
        remote_counts = self.peer_directory.count_devices_by_peer(self.cluster)
        return len(self.get_local_connections()) + sum(remote_counts.values())

    def are_devices_arriving(self) -> bool:
        """Return whether some devices are offline, and another has connected only recently."""
        now = time.monotonic()
        ages = [now - each.connected_at for each in self.get_local_connections().values()]
        if (
            not ages
            or min(ages) > ARRIVAL_TIMEOUT_SECONDS
            or max(ages) > MAX_ARRIVAL_PERIOD_SECONDS
        ):
            return False
        return self.count_connected_devices() < len(self.list_enrolled_devices())

    def find_coordinator(self) -> str | None:
        """Return the live server with the most of the cluster's devices, if any has one."""
        device_counts = self.peer_directory.count_devices_by_peer(self.cluster)
        device_counts[self.registry.server_name] = self.connections.count_by_cluster()[self.cluster]
        max_count, server_name = max((count, name) for name, count in device_counts.items())
        return server_name if max_count else None
