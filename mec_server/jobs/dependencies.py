"""The server components that running a job requires."""

from dataclasses import dataclass

from mec_server.deployment.manager import DeploymentManager
from mec_server.deployment.presence import ClusterPresence
from mec_server.federation.registry import FederationRegistry
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.database import Database
from mec_server.storage.weight_uploads import WeightUploadStore
from mec_server.transport.connection_registry import ConnectionRegistry


@dataclass(frozen=True)
class JobDependencies:
    database: Database
    registry: FederationRegistry
    checkpoint_store: CheckpointStore
    weight_uploads: WeightUploadStore
    connections: ConnectionRegistry
    peer_directory: PeerDirectory
    deployments: DeploymentManager

    def get_presence(self, cluster: str) -> ClusterPresence:
        return ClusterPresence(cluster, self.registry, self.connections, self.peer_directory)
