"""The dashboard's socket and thread. The HTTP server is imported on the first connection."""

import selectors
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from mec_core.errors import ConfigError
from mec_core.network.addresses import DEFAULT_PORT, format_address, is_loopback, parse_address
from mec_core.network.discovery import list_local_addresses
from mec_core.pki.identity import Endpoint
from mec_server.dashboard.auth import DashboardAuthenticator
from mec_server.dashboard.tls import DashboardTls
from mec_server.federation.registry import Member
from mec_server.monitoring.liveness import LivenessMonitor
from mec_server.monitoring.views import MonitoringViews
from mec_server.storage.database import Database

if TYPE_CHECKING:
    from uvicorn import Server

DEFAULT_DASHBOARD_PORT = 7480
PRELOAD_MEMBER_COUNT = 100
MAX_CONNECTIONS = 200
CERTIFICATE_FILE = "dashboard.pem"
PORT_SETTING = "dashboard port"

log = structlog.get_logger()


def open_socket(address: str, server: Endpoint, database: Database) -> socket.socket:
    """Listen on `address`, which is [HOST][:PORT]. The default host is loopback.

    The default port is 7480 if `server` is on port 7470. Any other server takes a free port, so
    that several can share a host, and stores it in `database` for its next start.
    """
    address = f":{address}" if address.isdecimal() else address
    host, port = parse_address(address)
    host = host or (server.host if is_loopback(server.host) else "127.0.0.1")
    if address.endswith(f":{port}"):
        return _bind_socket(host, port)
    uses_default_port = server.port == DEFAULT_PORT
    port = (
        DEFAULT_DASHBOARD_PORT
        if uses_default_port
        else int(database.get_setting(PORT_SETTING, "0"))
    )
    try:
        listener = _bind_socket(host, port)
    except ConfigError:
        listener = _bind_socket(host, 0)
        log.warning("dashboard port is in use; using a free port", port=port)
    bound_port = listener.getsockname()[1]
    if not uses_default_port and bound_port != port:
        with suppress(OSError):  # a full disk must not prevent the start
            database.set_setting(PORT_SETTING, str(bound_port))
    return listener


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, TypeError, ValueError):
        raise ConfigError(
            f"the dashboard cannot listen on {format_address(host, port)}: the port is in use, or "
            "the address is not this host's; choose another with --dashboard, or set it to off"
        ) from None


def load_tls_config(
    listener: socket.socket,
    address: str,
    chain_path: Path | None,
    key_path: Path | None,
    state_directory: Path,
) -> DashboardTls | None:
    """Return the given certificate. Without one, return a self-signed one, or None on loopback."""
    if chain_path:
        return DashboardTls.load(chain_path, key_path or chain_path)
    if key_path:
        raise ConfigError("--dashboard-key requires a certificate; add --dashboard-certificate")
    if is_loopback(listener.getsockname()[0]):
        return None
    host, _ = parse_address(address)
    return DashboardTls.ensure_self_signed(state_directory / CERTIFICATE_FILE, host)


class DashboardServer:
    """Serves HTTP on `listener` in a background thread, from construction until `stop`."""

    def __init__(
        self,
        listener: socket.socket,
        authenticator: DashboardAuthenticator,
        views: MonitoringViews,
        liveness: LivenessMonitor,
        state_directory: Path,
    ) -> None:
        self.authenticator = authenticator
        self._listener = listener
        self._views = views
        self._liveness = liveness
        self._state_directory = state_directory
        self._server: Server | None = None
        self._is_stopping = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def url(self) -> str:
        host, port, *_ = self._listener.getsockname()
        if host in ("0.0.0.0", "::"):
            host, *_ = [*list_local_addresses(), "127.0.0.1"]
        return f"{'https' if self.authenticator.tls else 'http'}://{format_address(host, port)}/"

    def describe_access(self, operator: Member) -> dict[str, str]:
        """Return the URL, a link that logs `operator` in, and the same login as a password."""
        password = self.authenticator.derive_password(operator)
        access = {
            "url": self.url,
            "login_url": f"{self.url}?token={password}",
            "user": operator.subject.name,
            "password": password,
        }
        if tls := self.authenticator.tls:
            access["fingerprint"] = tls.fingerprint
        return access

    def stop(self) -> None:
        self._is_stopping = True
        if self._server is None:
            self._listener.shutdown(socket.SHUT_RDWR)  # ends the wait for the first connection
        else:
            self._server.should_exit = True
        self._thread.join()

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            # Importing uvicorn takes seconds during a large fleet's rounds, so preload it there.
            while not (selector.select(1) or self._views.member_count > PRELOAD_MEMBER_COUNT):
                pass
        if not self._is_stopping:
            self._server = self._create_server()
        if self._server and not self._is_stopping:
            self._server.run([self._listener])

    def _create_server(self) -> "Server":
        import uvicorn

        from mec_server.dashboard.app import create_app

        tls = self.authenticator.tls
        config = uvicorn.Config(
            create_app(self._views, self._liveness, self.authenticator, self._state_directory),
            ssl_certfile=tls.chain_path if tls else None,
            ssl_keyfile=tls.key_path if tls else None,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=1,
        )
        return uvicorn.Server(config)
