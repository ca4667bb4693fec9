"""The agent's `Attach` stream, which is reopened with exponential backoff until the agent stops."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import grpc
import structlog

from edge_agent.rpc.call_router import CallRouter, WorkerProxyFactory
from edge_agent.rpc.diagnosis import DiagnosisRunner
from edge_agent.rpc.failback import FailbackMonitor
from edge_agent.rpc.revocation_monitor import RevocationMonitor
from edge_agent.state_directory import AgentStateDirectory
from mec_core.errors import MecflError
from mec_core.network.addresses import format_address, parse_address
from mec_core.network.endpoints import iter_candidate_endpoints
from mec_core.pki.identity import Endpoint, Identity
from mec_core.wire.endpoint_codec import decode_endpoints
from mec_core.wire.enrolment import request_certificate
from mec_core.wire.revocations import verify_revocations
from mec_core.wire.transport import is_connection_error, open_channel
from mec_core.wire.v1 import agent_pb2 as pb

# The stream carries serialised frames, so that they pass to and from the worker without
# re-encoding. A generated stub would parse and serialise each one.
ATTACH_METHOD_PATH = "/mecfl.v1.Agents/Attach"
INITIAL_BACKOFF_SECONDS = 0.2
MAX_BACKOFF_SECONDS = 10.0
BACKOFF_MULTIPLIER = 1.5
STALL_TIMEOUT_SECONDS = 600  # longer than a busy server's back-pressure blocks an upload
MAX_RENEWAL_ENDPOINTS = 3
EXTENDED_DISCOVERY_INTERVAL = 3  # in failed attempts
NO_SERVER_MESSAGE = "no server is reachable; check that one is running and that its port is open"

log = structlog.get_logger()


class AgentSession:
    """Keeps the agent attached to a server, and forwards requests to the worker.

    `create_worker_proxy` receives the function that sends a frame to the server. `addresses` are
    tried before any other.
    """

    def __init__(
        self,
        state_directory: AgentStateDirectory,
        create_worker_proxy: WorkerProxyFactory,
        addresses: Sequence[str] = (),
    ) -> None:
        self._state_directory = state_directory
        self._identity = Identity.load(state_directory.identity_path)
        self._identity_lock = threading.Lock()
        self._configured_addresses = [parse_address(address) for address in addresses]
        self._router = CallRouter(state_directory, create_worker_proxy)
        self._diagnosis = DiagnosisRunner(
            state_directory.path, addresses, lambda frame: self._router.send_frames([frame])
        )
        self._stop_event = threading.Event()
        self._cancel_stream: Callable[[], object] = lambda: None
        self._failback = FailbackMonitor(lambda: self._identity, self._configured_addresses)
        self._last_error = self._last_server = ""
        self._is_failback_pending = self._is_attached = False
        self._failed_attempt_count = 0

    @property
    def status(self) -> str:
        """One line for `systemctl status`."""
        if not self._is_attached:
            return f"not attached: {self._last_error or 'searching for a server'}"
        if pause_reason := self._router.heartbeat.pause_reason:
            return f"paused: {pause_reason}"
        return f"attached to {self._last_server}"

    @property
    def is_stalled(self) -> bool:
        """Whether `STALL_TIMEOUT_SECONDS` passed without a connection attempt or a sent frame."""
        return time.monotonic() - self._router.last_activity_at > STALL_TIMEOUT_SECONDS

    def run(self) -> None:
        """Attach and reattach until `stop` is called."""
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        while not self._stop_event.is_set():
            started_at = self._router.last_activity_at = time.monotonic()
            try:
                was_attached = self._attach_to_any_server()
                if was_attached and time.monotonic() - started_at > 2 * backoff_seconds:
                    backoff_seconds = INITIAL_BACKOFF_SECONDS
            except Exception:  # the board is unattended, so no error may end the loop
                log.exception("unexpected error; reconnecting")
            self._router.stop_idle_worker()
            self._stop_event.wait(random.uniform(backoff_seconds / 2, backoff_seconds))
            backoff_seconds = min(BACKOFF_MULTIPLIER * backoff_seconds, MAX_BACKOFF_SECONDS)

    def stop(self) -> None:
        self._stop_event.set()
        self._cancel_stream()
        self._router.stop()

    def _attach_to_any_server(self) -> bool:
        """Run a stream to the first server that accepts one. Return whether any did."""
        stream_error, attempted = "", []
        # The server of the previous stream has failed or was left on purpose, so it is tried last.
        ranking = self._failback.rank_known_servers()
        ranking.sort(key=lambda name: name == self._last_server)
        # A short mDNS query can miss a server that is rate-limiting its answers to other agents.
        extend_discovery = (self._failed_attempt_count + 1) % EXTENDED_DISCOVERY_INTERVAL == 0
        endpoints = iter_candidate_endpoints(
            self._identity, ranking, self._configured_addresses, extend_discovery=extend_discovery
        )
        with closing(endpoints):
            for endpoint in endpoints:
                if self._stop_event.is_set():
                    return False
                attempted.append(endpoint)
                try:
                    if self._run_stream(endpoint, stop_discovery=endpoints.close):
                        return True
                except MecflError as error:
                    stream_error = str(error)
                    attempted.insert(0, endpoint)  # it is reachable, so renew there first
        self._failed_attempt_count += 1
        message = self._try_renewal(attempted) or stream_error or NO_SERVER_MESSAGE
        if message != self._last_error:
            log.warning("not attached; retrying", reason=message)
        self._last_error = message
        return False

    def _run_stream(self, endpoint: Endpoint, stop_discovery: Callable[[], None]) -> bool:
        """Process one stream until it ends, and return whether the server accepted it."""
        was_attached, disconnected = False, threading.Event()
        with open_channel(endpoint, self._identity) as channel:
            attach: grpc.StreamStreamMultiCallable[bytes, bytes]
            attach = channel.stream_stream(ATTACH_METHOD_PATH)
            stream = attach(self._router.open_stream())
            self._cancel_stream, self._is_failback_pending = stream.cancel, False
            try:
                for serialised_frame in stream:
                    self._handle_frame(serialised_frame, endpoint)
                    if not was_attached:
                        was_attached = True
                        self._handle_attached(endpoint, disconnected)
                        stop_discovery()
            except grpc.RpcError as error:
                if self._stop_event.is_set():
                    return was_attached
                if was_attached:
                    log.warning("detached", reason=error.details())
                elif not is_connection_error(error):
                    raise MecflError(error.details()) from None
            finally:
                disconnected.set()
                self._is_attached = False
                self._router.close_stream()
        return was_attached

    def _handle_attached(self, endpoint: Endpoint, disconnected: threading.Event) -> None:
        self._is_attached, self._last_error, self._last_server = True, "", endpoint.server
        self._failed_attempt_count = 0
        address = format_address(endpoint.host, endpoint.port)
        log.info("attached", server=endpoint.server, at=address)
        arguments = [endpoint, disconnected]
        for target in (self._run_failback, self._run_revocation_monitor):
            threading.Thread(target=target, args=arguments, daemon=True).start()

    def _run_revocation_monitor(self, current: Endpoint, disconnected: threading.Event) -> None:
        RevocationMonitor(lambda: self._identity, current.server).run(
            self._apply_revocations, disconnected
        )

    def _apply_revocations(self, server_names: Sequence[str]) -> None:
        self._update_identity(lambda identity: identity.with_revoked_servers(server_names))
        if self._is_attached and self._last_server in server_names:
            log.warning("leaving a revoked server", server=self._last_server)
            self._cancel_stream()

    def _run_failback(self, current: Endpoint, disconnected: threading.Event) -> None:
        preferred = self._failback.wait_for_preferred_server(current, disconnected)
        if preferred and not disconnected.is_set():
            log.info("moving to the preferred server", server=preferred.server)
            self._update_identity(lambda identity: identity.with_preferred_endpoints([preferred]))
            # A busy agent disconnects at the next request, so that its current update is delivered.
            self._is_failback_pending = True
            if self._router.worker.is_idle:
                self._cancel_stream()

    def _try_renewal(self, endpoints: Sequence[Endpoint]) -> str:
        """Request a new certificate, and return the server's error message, if any.

        A TLS handshake rejects a certificate without a reason. The enrolment port gives the reason,
        or issues a valid certificate.
        """
        try:
            for endpoint in endpoints[:MAX_RENEWAL_ENDPOINTS]:
                if self._stop_event.is_set():
                    break
                if renewed := request_certificate(endpoint, self._identity):
                    self._store_chain(renewed.chain)
                    break
        except MecflError as error:
            return str(error)
        return ""

    def _handle_frame(self, serialised_frame: bytes, endpoint: Endpoint) -> None:
        frame = pb.ServerFrame.FromString(serialised_frame)
        if self._is_failback_pending and frame.call and frame.WhichOneof("body"):
            self._cancel_stream()
        elif frame.HasField("renewal"):
            self._store_chain(frame.renewal.chain_pem)
            log.info("certificate renewed")
        elif frame.HasField("diagnose"):
            self._diagnosis.start()
        elif frame.HasField("welcome"):
            self._handle_welcome(frame.welcome, endpoint)
        else:
            self._router.handle_server_frame(frame, serialised_frame)

    def _handle_welcome(self, welcome: pb.Welcome, endpoint: Endpoint) -> None:
        reported = decode_endpoints(welcome.endpoints)
        self._update_identity(
            lambda identity: identity.with_reported_endpoints(reported).with_preferred_endpoints(
                [endpoint]
            )
        )
        self._apply_revocations(verify_revocations(welcome.dismissals, self._identity.root))

    def _store_chain(self, chain: str) -> None:
        self._update_identity(lambda identity: replace(identity, chain=chain))

    def _update_identity(self, update: Callable[[Identity], Identity]) -> None:
        with self._identity_lock:
            if (identity := update(self._identity)) == self._identity:
                return
            self._identity = identity
            try:
                identity.save(self._state_directory.identity_path)
            except OSError as error:
                log.error("cannot save the identity; free some disk space", reason=str(error))
