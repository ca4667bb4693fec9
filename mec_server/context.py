"""The composition root of a server's core components. Only `daemon` imports this module."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from mec_core.network.discovery import MdnsAdvertiser
from mec_core.pki.identity import Endpoint
from mec_server.deployment.manager import DeploymentManager
from mec_server.deployment.versions import VersionStore
from mec_server.federation.bootstrap import load_or_create_identity
from mec_server.federation.membership import Membership, parse_caller_certificate
from mec_server.federation.registry import FederationRegistry
from mec_server.jobs.dependencies import JobDependencies
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.replication.uploads import fetch_upload
from mec_server.rpc.server import GrpcServers
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.database import Database
from mec_server.storage.state_directory import ServerStateDirectory
from mec_server.storage.weight_uploads import WeightUploadStore
from mec_server.transport.connection_registry import ConnectionRegistry


@dataclass(frozen=True)
class ServerContext(JobDependencies):
    """The components that the job scheduler, the services and the dashboard are built from."""

    state_directory: ServerStateDirectory
    membership: Membership
    grpc_servers: GrpcServers
    advertiser: MdnsAdvertiser
    local_endpoint: Endpoint
    study_wait_reasons: dict[str, str] = field(default_factory=dict)  # by study name


def open_context(
    state_directory: ServerStateDirectory,
    host: str,
    port: int,
    certificate_lifetime: float,
    exit_stack: ExitStack,
) -> ServerContext:
    """Open the stored state and bind `port`, without serving yet. `exit_stack` closes the parts.

    An empty `host` means every interface.
    """
    identity = load_or_create_identity(state_directory)
    root_identity = state_directory.load_root_identity()
    database = exit_stack.enter_context(closing(Database(state_directory.database_file)))
    if root_identity is not None:
        database.get_secret_seed()  # the first server creates the seed, and its peers copy it
    registry = FederationRegistry(database, identity)
    membership = Membership(identity, root_identity, database, registry, certificate_lifetime)
    membership.register_if_unknown(parse_caller_certificate(identity.chain))

    grpc_servers = GrpcServers(membership, host or "::", port)
    advertiser = MdnsAdvertiser(identity.root, registry.server_name, host, grpc_servers.port)
    exit_stack.callback(advertiser.close)
    checkpoint_store = CheckpointStore(state_directory.checkpoint_directory, database)
    weight_uploads = WeightUploadStore(state_directory.weight_upload_directory)
    connections = ConnectionRegistry(membership)
    peer_directory = PeerDirectory(state_directory.identity_file, advertiser.list_endpoints)
    connections.fetch_backbone = partial(fetch_upload, weight_uploads, peer_directory)
    versions = VersionStore(checkpoint_store, weight_uploads, peer_directory)
    return ServerContext(
        database=database,
        registry=registry,
        checkpoint_store=checkpoint_store,
        weight_uploads=weight_uploads,
        connections=connections,
        peer_directory=peer_directory,
        deployments=DeploymentManager(database, registry, connections, versions),
        state_directory=state_directory,
        membership=membership,
        grpc_servers=grpc_servers,
        advertiser=advertiser,
        local_endpoint=Endpoint(registry.server_name, advertiser.local_host, grpc_servers.port),
    )
