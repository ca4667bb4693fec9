"""A member's stored identity: its key, certificates and known server endpoints."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

from mec_core.system.state_files import read_state_file, write_state_file

Role: TypeAlias = Literal["device", "server", "operator"]

IDENTITY_FORMAT_VERSION = 1
OPERATOR_IDENTITY_FILENAME = "operator.json"
SERVER_DOMAIN = "mecfl"
MAX_ENDPOINTS = 32


def format_server_hostname(server_name: str) -> str:
    """Return the DNS name in a server's certificate. It is never resolved."""
    return f"{server_name}.{SERVER_DOMAIN}"


@dataclass(frozen=True)
class Endpoint:
    """An address at which the server named `server` may be listening for mutual TLS."""

    server: str
    host: str
    port: int

    @property
    def enrolment_port(self) -> int:
        return self.port + 1


@dataclass(frozen=True)
class Identity:
    """The contents of an identity file. The field names are its JSON keys."""

    root: str  # the federation's root certificate, in PEM
    key: str  # the private key, in PEM
    chain: str = ""  # the certificate chain, in PEM; empty until enrolment succeeds
    endpoints: tuple[Endpoint, ...] = ()  # most recently used first
    dismissed: tuple[str, ...] = ()  # the names of revoked servers

    @classmethod
    def load(cls, path: Path) -> "Identity":
        state = read_state_file(path, IDENTITY_FORMAT_VERSION)
        endpoints = tuple(Endpoint(**endpoint) for endpoint in state.pop("endpoints"))
        revoked_servers = tuple(state.pop("dismissed"))
        return cls(**state, endpoints=endpoints, dismissed=revoked_servers)

    def save(self, path: Path) -> None:
        write_state_file(path, IDENTITY_FORMAT_VERSION, asdict(self))

    def with_preferred_endpoints(self, endpoints: Iterable[Endpoint]) -> "Identity":
        """Put `endpoints` first, and drop those of revoked servers or beyond `MAX_ENDPOINTS`."""
        merged = dict.fromkeys([*endpoints, *self.endpoints])
        trusted = tuple(endpoint for endpoint in merged if endpoint.server not in self.dismissed)
        return replace(self, endpoints=trusted[:MAX_ENDPOINTS])

    def with_reported_endpoints(self, endpoints: Iterable[Endpoint]) -> "Identity":
        """Add the unknown `endpoints`, after each known server's most recently used one.

        A server therefore cannot make a client forget another server by reporting many endpoints.
        """
        new_endpoints = [endpoint for endpoint in endpoints if endpoint not in self.endpoints]
        if not new_endpoints:
            return self
        most_recent = [
            next(endpoint for endpoint in self.endpoints if endpoint.server == name)
            for name in self.server_names
        ]
        return self.with_preferred_endpoints([*most_recent, *new_endpoints])

    def with_revoked_servers(self, server_names: Iterable[str]) -> "Identity":
        """Record `server_names` as revoked, and drop their endpoints."""
        revoked_servers = tuple(sorted({*self.dismissed, *server_names}))
        return replace(self, dismissed=revoked_servers).with_preferred_endpoints(())

    @property
    def server_names(self) -> list[str]:
        return list(dict.fromkeys(endpoint.server for endpoint in self.endpoints))

    def __repr__(self) -> str:
        return f"Identity(endpoints={self.endpoints})"  # keeps the private key out of logs
