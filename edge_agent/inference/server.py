"""The listening socket and the uvicorn server of `edge-agent serve`."""

import socket
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

import uvicorn

from edge_agent.data.selection import ColumnSelection
from edge_agent.inference.app import create_app
from edge_agent.inference.predictor import Predictor
from mec_core.errors import ConfigError
from mec_core.network.addresses import format_address

DEFAULT_PORT = 7490
MAX_CONNECTIONS = 512  # further requests get status 503
KEEP_ALIVE_TIMEOUT_SECONDS = 60
SHUTDOWN_TIMEOUT_SECONDS = 2


class PredictionServer:
    """Serves in a background thread while it is used as a context manager.

    `get_predictor` returns the model for one request. `listen` is HOST[:PORT]. `selection`
    has the owner's options for reading a table.
    """

    def __init__(
        self,
        get_predictor: Callable[[], Predictor],
        listen: str,
        selection: ColumnSelection | None = None,
    ) -> None:
        host, port = _parse_listen_address(listen)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family)
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(f"cannot listen on {listen} ({error}); change --listen") from None
        # Accepted sockets inherit this. Without it, each response waits 40 ms for a delayed ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{format_address(*self._socket.getsockname()[:2])}"
        config = uvicorn.Config(
            create_app(get_predictor, host, selection or ColumnSelection()),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # it would wear out an SD card
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)

    def __enter__(self) -> "PredictionServer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()


def _parse_listen_address(listen: str) -> tuple[str, int]:
    try:
        address = urlsplit(f"//{listen}")
        return (
            address.hostname or "127.0.0.1",
            DEFAULT_PORT if address.port is None else address.port,
        )
    except ValueError:
        raise ConfigError(f"--listen {listen!r} is not an address; use HOST:PORT") from None
