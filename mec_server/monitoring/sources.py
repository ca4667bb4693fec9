"""The server components that the monitoring views read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mec_server.deployment.status import DeploymentStatusReader
from mec_server.federation.registry import FederationRegistry
from mec_server.jobs.scheduler import JobScheduler
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.transport.connection_registry import ConnectionRegistry

Row = dict[str, Any]  # a JSON object
Telemetry = Mapping[str, Any]  # of one connected device


@dataclass(frozen=True)
class MonitoringSources:
    registry: FederationRegistry
    checkpoint_store: CheckpointStore
    connections: ConnectionRegistry
    peer_directory: PeerDirectory
    scheduler: JobScheduler
    list_studies: Callable[[], list[Row]]  # the status of each study on this server
    deployments: DeploymentStatusReader
