"""An operator's credentials, and a channel to whichever server is reachable."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import grpc

from mec_core.errors import MecflError
from mec_core.network.addresses import format_address
from mec_core.network.endpoints import iter_candidate_endpoints
from mec_core.pki.identity import OPERATOR_IDENTITY_FILENAME, Identity
from mec_core.system.state_files import get_default_state_directory
from mec_core.wire.transport import is_connection_error, open_channel

_T = TypeVar("_T")
_Connection = TypeVar("_Connection", bound="ServerConnection")


class ServerUnreachableError(MecflError):
    """No server accepted the connection."""


class ServerConnection:
    """Finds the operator's identity in `state`, and retries a call on each known server."""

    def __init__(self, state: Path | str | None = None) -> None:
        directories = [
            get_default_state_directory("mec-server"),
            get_default_state_directory("mecfl"),
        ]
        if state := state or os.environ.get("MECFL_STATE"):
            directories = [Path(state).expanduser()]
        paths = [
            directory / OPERATOR_IDENTITY_FILENAME
            for directory in directories
            if (directory / OPERATOR_IDENTITY_FILENAME).exists()
        ]
        if not paths:
            raise MecflError(
                f"there are no credentials in {' or '.join(map(str, directories))}; use sudo on a "
                "packaged server, start `mec-server run`, set MECFL_STATE to its state "
                "directory, or use `mecfl login TOKEN`"
            )
        self._path, self._chain = paths[0], ""
        self._channel: grpc.Channel | None = None

    def __enter__(self: _Connection) -> _Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _call_any_server(self, call: Callable[[grpc.Channel], _T]) -> _T:
        for channel in self._iter_channels():
            try:
                return call(channel)
            except grpc.RpcError as error:
                if not is_connection_error(error):
                    raise MecflError(error.details()) from None
                self.close()
        raise AssertionError("_iter_channels raises after its last endpoint")

    def _iter_channels(self) -> Iterator[grpc.Channel]:
        identity, tried_addresses = Identity.load(self._path), []
        if self._channel is not None and self._chain == identity.chain:
            yield self._channel
        with closing(iter_candidate_endpoints(identity, identity.server_names)) as endpoints:
            for endpoint in endpoints:
                tried_addresses.append(format_address(endpoint.host, endpoint.port))
                self.close()
                self._channel, self._chain = open_channel(endpoint, identity), identity.chain
                yield self._channel
        raise ServerUnreachableError(
            f"no server accepts this login at {', '.join(tried_addresses)}; start "
            "`mec-server run`, or, if the login has expired, use `mecfl login` with a new token"
        )
