"""Polls one peer in a background thread, and pulls its new records and checkpoints."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import grpc
import structlog

from mec_core.errors import MecflError
from mec_core.network.endpoints import iter_candidate_endpoints
from mec_core.pki.identity import Endpoint
from mec_core.wire.endpoint_codec import decode_endpoints
from mec_core.wire.transport import is_connection_error, open_channel
from mec_core.wire.v1 import peer_pb2
from mec_server.federation.registry import FederationRegistry
from mec_server.replication.checkpoint_replicator import CheckpointReceiver, CheckpointReplicator
from mec_server.replication.peer_client import CALL_TIMEOUT_SECONDS, GrpcPeerClient
from mec_server.replication.peer_directory import PeerDirectory, PeerStatus
from mec_server.storage.checkpoint_store import CheckpointStore, get_job_name
from mec_server.storage.database import SECRET_SEED_KEY, Database
from mec_server.transport.connection_registry import ConnectionRegistry

POLL_INTERVAL_SECONDS = 0.4
# While both servers train one job, their models diverge between merges.
SHARED_JOB_POLL_INTERVAL_SECONDS = 0.03
BACKOFF_FACTOR, MAX_BACKOFF_SECONDS = 1.5, 5.0

log = structlog.get_logger()


class PeerReplicator:
    """Starts on construction, and reconnects with backoff until `stop` is called.

    `configured_addresses` are the `(host, port)` pairs of the `--peer` options.
    """

    def __init__(
        self,
        peer_name: str,
        configured_addresses: Sequence[tuple[str, int]],
        *,
        database: Database,
        registry: FederationRegistry,
        checkpoint_store: CheckpointStore,
        connections: ConnectionRegistry,
        peer_directory: PeerDirectory,
        receiver: CheckpointReceiver,
        temporary_directory: Path,
    ) -> None:
        self._peer_name, self._configured_addresses = peer_name, configured_addresses
        self._database, self._registry, self._connections = database, registry, connections
        self._peer_directory, self._receiver = peer_directory, receiver
        self._checkpoint_replicator = CheckpointReplicator(
            peer_name, checkpoint_store, receiver, temporary_directory
        )
        self._channel: grpc.Channel | None = None
        self._pulled_records_digest = ""
        self._last_logged_error = ""
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop_requested.set()
        if channel := self._channel:
            channel.close()  # interrupts a call in progress
        self._thread.join(CALL_TIMEOUT_SECONDS)

    def _run(self) -> None:
        backoff_seconds = POLL_INTERVAL_SECONDS
        while not self._stop_requested.is_set():
            endpoints = iter_candidate_endpoints(
                self._peer_directory.identity,
                [self._peer_name],
                self._configured_addresses,
                include_other_servers=False,
            )
            with closing(endpoints):
                for endpoint in endpoints:
                    if self._stop_requested.is_set() or self._replicate(endpoint, endpoints.close):
                        backoff_seconds = POLL_INTERVAL_SECONDS
                        break
            self._stop_requested.wait(backoff_seconds)
            backoff_seconds = min(BACKOFF_FACTOR * backoff_seconds, MAX_BACKOFF_SECONDS)

    def _replicate(self, endpoint: Endpoint, on_connected: Callable[[], None]) -> bool:
        """Poll `endpoint` until a call fails, and return whether it ever answered."""
        directory, has_answered = self._peer_directory, False
        with open_channel(endpoint, directory.identity) as channel:
            self._channel = channel
            try:
                client = GrpcPeerClient(channel)
                while not self._stop_requested.is_set():
                    reply = client.poll(directory.get_local_endpoints())
                    if not has_answered:
                        has_answered = True
                        on_connected()
                        directory.update_identity(reachable=[endpoint])
                        log.info("peer reached", server=self._peer_name)
                    self._process_poll_reply(client, reply)
                    self._stop_requested.wait(self._choose_poll_interval(reply))
            except grpc.RpcError as error:
                if has_answered or not is_connection_error(error):
                    self._log_error_once("peer lost", error.details() or "")
            except (MecflError, OSError, ValueError) as error:
                self._log_error_once("cannot replicate from a peer", str(error))
        if has_answered:
            directory.statuses.pop(self._peer_name, None)
        return has_answered

    def _process_poll_reply(self, client: GrpcPeerClient, reply: peer_pb2.News) -> None:
        self._peer_directory.statuses[self._peer_name] = PeerStatus(
            client, dict(reply.devices), list(reply.training), time.monotonic()
        )
        self._peer_directory.update_identity(advertised=decode_endpoints(reply.endpoints))
        if reply.secret and not self._database.get_setting(SECRET_SEED_KEY):
            self._database.set_setting(SECRET_SEED_KEY, str(reply.secret))
        if reply.records_digest not in (self._registry.digest, self._pulled_records_digest):
            self._sync_records(client)
            self._pulled_records_digest = reply.records_digest
        for head in reply.heads:
            if entry := self._registry.jobs.get(get_job_name(head.track)):
                self._checkpoint_replicator.sync_model(client, head, entry.job)

    def _sync_records(self, client: GrpcPeerClient) -> None:
        while True:
            known_ids = {record.id for record in self._database.list_records()}
            records = client.fetch_records(known_ids)
            if all(record.id in known_ids for record in records):
                return
            self._registry.merge_records(records)

    def _choose_poll_interval(self, reply: peer_pb2.News) -> float:
        local_counts = self._connections.count_by_cluster()
        is_job_shared = any(
            local_counts[cluster] and reply.devices.get(cluster)
            for cluster in self._receiver.list_active_clusters()
        )
        return SHARED_JOB_POLL_INTERVAL_SECONDS if is_job_shared else POLL_INTERVAL_SECONDS

    def _log_error_once(self, event: str, reason: str) -> None:
        if reason != self._last_logged_error and not self._stop_requested.is_set():
            log.warning(event, server=self._peer_name, reason=reason)
        self._last_logged_error = reason
