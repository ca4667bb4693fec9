"""The server process: starts its services, runs periodic housekeeping, and shuts down in order."""

import resource
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog
from threadpoolctl import threadpool_limits

from mec_core.errors import MecflError
from mec_core.network.addresses import format_address, parse_address
from mec_core.system.sd_notify import notify_ready
from mec_core.system.state_files import lock_state_directory
from mec_server.api.agent_service import AgentService
from mec_server.api.enrolment_service import EnrolmentService
from mec_server.api.health_service import HealthService
from mec_server.api.operator_service import OperatorService
from mec_server.api.peer_service import PeerService
from mec_server.api.study_service import StudyService
from mec_server.context import open_context
from mec_server.dashboard.auth import DashboardAuthenticator
from mec_server.dashboard.http_server import DashboardServer, load_tls_config, open_socket
from mec_server.deployment.status import DeploymentStatusReader
from mec_server.federation.bootstrap import enrol_as_peer, refresh_host_operator
from mec_server.jobs.scheduler import JobScheduler
from mec_server.monitoring.liveness import LivenessMonitor
from mec_server.monitoring.sources import MonitoringSources
from mec_server.monitoring.study_status import list_study_statuses, load_study_status
from mec_server.monitoring.views import MonitoringViews
from mec_server.replication.peer_replicator import PeerReplicator
from mec_server.storage.backup import apply_pending_restore, is_restore_pending
from mec_server.storage.database import Database
from mec_server.storage.events import AuditEvent
from mec_server.storage.state_directory import ServerStateDirectory
from mec_server.transport.receive_buffers import ReceiveBufferAllocator
from mec_server.tuning.manager import StudyManager

HOUSEKEEPING_INTERVAL_SECONDS = 1

log = structlog.get_logger()


@dataclass(frozen=True)
class ServerOptions:
    listen: str  # [HOST][:PORT]
    certificate_lifetime: float  # in seconds, of the certificates that this server signs
    token: str | None  # to join an existing federation
    peers: Sequence[str]  # each HOST[:PORT]
    dashboard: str = ""  # [HOST][:PORT], or "off"
    dashboard_certificate: Path | None = None
    dashboard_key: Path | None = None


def run_server(
    state_directory: ServerStateDirectory, options: ServerOptions, stop_event: threading.Event
) -> None:
    """Serve until `stop_event` is set. When a backup is restored, restart all components on it."""
    _, max_file_count = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_file_count, max_file_count))  # device sockets
    # One BLAS thread, because a model's digest must not depend on the number of cores.
    with lock_state_directory(state_directory.path), threadpool_limits(1):
        while not stop_event.is_set():
            is_restoring = is_restore_pending(state_directory)
            apply_pending_restore(state_directory)
            if options.token:
                enrol_as_peer(state_directory, options.token, options.peers)
            with ExitStack() as exit_stack:
                server = Server(state_directory, options, exit_stack)
                if is_restoring:
                    server.record_audit_event("restored a backup")
                while not (stop_event.is_set() or is_restore_pending(state_directory)):
                    try:
                        server.run_housekeeping()
                    except (OSError, MecflError) as error:
                        log.error("housekeeping failed; trying again", reason=str(error))
                    notify_ready(server.status_line)
                    stop_event.wait(HOUSEKEEPING_INTERVAL_SECONDS)


class Server:
    """A running server. Construction starts it, and closing `exit_stack` stops it."""

    def __init__(
        self, state_directory: ServerStateDirectory, options: ServerOptions, exit_stack: ExitStack
    ) -> None:
        self._peer_addresses = [parse_address(peer) for peer in options.peers]
        host, port = parse_address(options.listen)
        self.context = context = open_context(
            state_directory, host, port, options.certificate_lifetime, exit_stack
        )
        self._scheduler = JobScheduler(context)
        self._study_manager = StudyManager(
            database=context.database,
            registry=context.registry,
            checkpoint_store=context.checkpoint_store,
            connections=context.connections,
            peer_directory=context.peer_directory,
            scheduler=self._scheduler,
            wait_reasons=context.study_wait_reasons,
            deployments=context.deployments,
        )
        self._replicators: dict[str, PeerReplicator] = {}  # by server name
        self._liveness = LivenessMonitor()
        self._views = self._create_views(exit_stack)
        self._add_grpc_services(self._start_dashboard(options, exit_stack))

        context.grpc_servers.start()
        exit_stack.callback(context.grpc_servers.stop)
        self._study_manager.start()  # before the scheduler, so a running study keeps its cluster
        self._scheduler.start()
        exit_stack.callback(self._scheduler.stop)
        context.deployments.start(self._scheduler)
        exit_stack.callback(context.deployments.stop)
        exit_stack.callback(self._study_manager.stop)
        exit_stack.callback(self._reconcile_replicators, set())
        log.info(
            "serving",
            server=context.registry.server_name,
            at=format_address(host or "*", context.grpc_servers.port),
            dashboard=self._views.dashboard_url,
            state=str(state_directory.path),
        )

    @property
    def status_line(self) -> str:
        """The text that `systemctl status` shows."""
        connection_count = len(self.context.connections.connections)
        return f"{self.context.registry.server_name}, with {connection_count} attached"

    def record_audit_event(self, action: str) -> None:
        self.context.registry.append_event(AuditEvent(action=action))

    def run_housekeeping(self) -> None:
        """Apply revocations, track the set of peers, and renew certificates and advertisements."""
        context = self.context
        registry, connections = context.registry, context.connections
        connections.close_unauthorised()
        self._reconcile_replicators(self._list_peer_names())
        context.peer_directory.update_identity(revoked=registry.server_revocations)
        connections.update_welcome(registry.server_name, context.peer_directory.list_endpoints())
        connections.renew_certificates()
        context.advertiser.refresh()
        self._liveness.record_success()
        context.membership.tokens.reconcile()
        # Last, because a failure to write this file does not affect the devices.
        refresh_host_operator(context.state_directory, context.membership, context.local_endpoint)

    def _create_views(self, exit_stack: ExitStack) -> MonitoringViews:
        context = self.context
        sources = MonitoringSources(
            context.registry,
            context.checkpoint_store,
            context.connections,
            context.peer_directory,
            self._scheduler,
            list_studies=partial(
                list_study_statuses,
                context.checkpoint_store.studies_directory,
                context.study_wait_reasons,
            ),
            deployments=DeploymentStatusReader(context.registry, context.checkpoint_store),
        )
        # A second connection, so that no commit waits for a history query.
        history_database = Database(context.state_directory.database_file)
        return MonitoringViews(sources, exit_stack.enter_context(closing(history_database)))

    def _start_dashboard(
        self, options: ServerOptions, exit_stack: ExitStack
    ) -> DashboardServer | None:
        context, address = self.context, options.dashboard
        if address == "off":
            return None
        state_path = context.state_directory.path
        socket = open_socket(address, context.local_endpoint, context.database)
        exit_stack.enter_context(socket)
        tls = load_tls_config(
            socket, address, options.dashboard_certificate, options.dashboard_key, state_path
        )
        authenticator = DashboardAuthenticator(context.registry, context.database, tls)
        dashboard = DashboardServer(socket, authenticator, self._views, self._liveness, state_path)
        exit_stack.callback(dashboard.stop)
        self._views.dashboard_url = dashboard.url
        return dashboard

    def _add_grpc_services(self, dashboard: DashboardServer | None) -> None:
        context = self.context
        enrolment_server = context.grpc_servers.enrolment_server
        EnrolmentService(context.membership).add_to_server(enrolment_server)
        HealthService(self._liveness).add_to_server(enrolment_server)

        server = context.grpc_servers.mutual_tls_server
        HealthService(self._liveness).add_to_server(server)
        buffer_allocator = ReceiveBufferAllocator(context.state_directory.path)
        AgentService(context.connections, buffer_allocator).add_to_server(server)
        OperatorService(
            membership=context.membership,
            checkpoint_store=context.checkpoint_store,
            weight_uploads=context.weight_uploads,
            peer_directory=context.peer_directory,
            scheduler=self._scheduler,
            connections=context.connections,
            views=self._views,
            dashboard=dashboard,
        ).add_to_server(server)
        PeerService(
            database=context.database,
            registry=context.registry,
            checkpoint_store=context.checkpoint_store,
            weight_uploads=context.weight_uploads,
            connections=context.connections,
            peer_directory=context.peer_directory,
            scheduler=self._scheduler,
        ).add_to_server(server)
        StudyService(
            context.registry,
            self._study_manager,
            lambda store: load_study_status(store, context.study_wait_reasons),
        ).add_to_server(server)

    def _list_peer_names(self) -> set[str]:
        """Return the unrevoked servers that the registry or the identity file names."""
        registry = self.context.registry
        members = registry.members.items()
        names = {name for name, member in members if member.subject.role == "server"}
        names.update(self.context.peer_directory.identity.server_names)
        return names - {registry.server_name, *registry.server_revocations}

    def _reconcile_replicators(self, peer_names: set[str]) -> None:
        """Stop and start replicators, so that there is one for each of `peer_names`."""
        context = self.context
        for name in self._replicators.keys() - peer_names:
            self._replicators.pop(name).stop()
        for name in peer_names - self._replicators.keys():
            self._replicators[name] = PeerReplicator(
                name,
                self._peer_addresses,
                database=context.database,
                registry=context.registry,
                checkpoint_store=context.checkpoint_store,
                connections=context.connections,
                peer_directory=context.peer_directory,
                receiver=self._scheduler,
                temporary_directory=context.state_directory.path,
            )
