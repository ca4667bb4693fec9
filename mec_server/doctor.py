"""`mec-server doctor`: live checks of what devices and peers require from this host."""

import sqlite3
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil

from mec_core.diagnostics import (
    CLOCK_REMEDY,
    MAX_CLOCK_OFFSET_SECONDS,
    CheckWarning,
    DiagnosticCheck,
    check_clock,
    check_disk,
    check_throttling,
    describe_certificate,
    load_verified_identity,
)
from mec_core.errors import MecflError
from mec_core.network.addresses import DEFAULT_PORT, is_loopback
from mec_core.network.discovery import (
    EXTENDED_BROWSE_TIMEOUT_SECONDS,
    discover_endpoints,
    list_local_addresses,
)
from mec_core.network.endpoints import iter_candidate_endpoints
from mec_core.pki.certificates import get_certificate_subject
from mec_core.pki.identity import OPERATOR_IDENTITY_FILENAME, Endpoint, Identity
from mec_core.wire.enrolment import measure_clock_offset
from mec_core.wire.transport import is_reachable
from mec_server.storage.state_directory import ServerStateDirectory


def build_checks(state_directory: ServerStateDirectory) -> dict[str, DiagnosticCheck]:
    """Return the checks by name, in order. Without valid certificates, only local checks run."""
    certificate_check = partial(_check_certificates, state_directory)
    host_checks: dict[str, DiagnosticCheck] = {
        "disk": partial(check_disk, state_directory.path),
        "throttling": check_throttling,
    }
    try:
        certificate_check()
    except (MecflError, OSError):
        return {"certificate": certificate_check, **host_checks}
    network = _NetworkChecks(state_directory)
    return {
        "ports": network.check_ports,
        "multicast": network.check_multicast,
        "peers": network.check_peers,
        "certificate": certificate_check,
        "clock": network.check_clock_offsets,
        "database": partial(_check_database, state_directory.database_file),
        **host_checks,
    }


class _NetworkChecks:
    """Checks that share state: `check_peers` measures what `check_clock_offsets` reads."""

    def __init__(self, state_directory: ServerStateDirectory) -> None:
        self._identity_file = state_directory.identity_file
        self._identity = Identity.load(self._identity_file)
        name = get_certificate_subject(self._identity.chain).name
        endpoints = Identity.load(state_directory.path / OPERATOR_IDENTITY_FILENAME).endpoints
        self._endpoint = next(
            (endpoint for endpoint in endpoints if endpoint.server == name),
            Endpoint(name, "127.0.0.1", DEFAULT_PORT),
        )
        self._bound_hosts = _list_bound_hosts(self._endpoint.port)
        is_wildcard = not self._bound_hosts.isdisjoint({"::", "0.0.0.0"})
        self._hosts = list_local_addresses() if is_wildcard else [self._endpoint.host]
        # Its endpoints restrict mDNS browsing to the interfaces on which the server announces.
        self._browsing_identity = self._identity.with_preferred_endpoints(
            Endpoint(name, host, self._endpoint.port) for host in self._hosts
        )
        self._clock_offsets: dict[str, float] = {}

    def check_ports(self) -> str:
        port = self._endpoint.port
        if (
            not is_reachable(self._endpoint, self._identity)
            or measure_clock_offset(self._endpoint, self._identity.root) is None
        ):
            if self._bound_hosts:
                raise MecflError(
                    f"port {port} is in use, but this server does not respond on it; restart the "
                    f"server, or find the other program with `ss -ltnp 'sport = {port}'`"
                )
            raise MecflError(f"nothing listens on port {port}; start the server")
        if not self._hosts:
            raise MecflError("this host has no IPv4 address; connect it to the boards' network")
        if all(map(is_loopback, self._hosts)):
            raise CheckWarning(
                "the server listens on loopback, which no board can reach; remove `listen`"
            )
        return f"ports {port} and {port + 1} respond on {', '.join(self._hosts)}"

    def check_multicast(self) -> str:
        discovery = discover_endpoints(self._browsing_identity, EXTENDED_BROWSE_TIMEOUT_SECONDS)
        with closing(discovery) as endpoints:
            if any(endpoint.server == self._endpoint.server for endpoint in endpoints):
                return "mDNS finds the server from this host; `edge-agent doctor` tests a board"
        raise CheckWarning(
            "mDNS does not find the server, so boards depend on the addresses in their tokens; "
            "if it is running, open 5353/udp, or give this host a fixed address"
        )

    def check_peers(self) -> str:
        peer_names = [name for name in self._identity.server_names if name != self._endpoint.server]
        for name in peer_names:
            if (offset := self._measure_peer_clock_offset(name)) is not None:
                self._clock_offsets[name] = offset
        if unreachable := [name for name in peer_names if name not in self._clock_offsets]:
            raise CheckWarning(
                f"no response from {', '.join(unreachable)}; start the peer and open its ports, "
                "or `mecfl revoke` it if it is permanently gone"
            )
        return f"{', '.join(peer_names)} reachable" if peer_names else "none configured"

    def check_clock_offsets(self) -> str:
        """Check this host's clock, which decides when tokens and certificates expire."""
        if time.time() < self._identity_file.stat().st_mtime - MAX_CLOCK_OFFSET_SECONDS:
            raise MecflError(
                f"the clock is earlier than the timestamp of {self._identity_file}; {CLOCK_REMEDY}"
            )
        return check_clock(self._clock_offsets)

    def _measure_peer_clock_offset(self, peer_name: str) -> float | None:
        """Return None if the peer is unreachable."""
        candidates = iter_candidate_endpoints(
            self._browsing_identity, [peer_name], include_other_servers=False
        )
        with closing(candidates):
            for endpoint in candidates:
                if is_reachable(endpoint, self._identity):
                    return measure_clock_offset(endpoint, self._identity.root)
        return None


def _list_bound_hosts(port: int) -> set[str]:
    """Return the local addresses on which any process listens on the TCP `port`."""
    return {
        connection.laddr.ip.removeprefix("::ffff:")
        for connection in psutil.net_connections("tcp")
        if connection.status == "LISTEN" and connection.laddr and connection.laddr.port == port
    }


def _check_certificates(state_directory: ServerStateDirectory) -> str:
    operator_file = state_directory.path / OPERATOR_IDENTITY_FILENAME
    if not (state_directory.identity_file.exists() and operator_file.exists()):
        raise MecflError(
            f"no server has run in {state_directory.path}; start it, or give its --state"
        )
    identity = load_verified_identity(state_directory.identity_file)
    load_verified_identity(operator_file)
    if get_certificate_subject(identity.chain).name in identity.dismissed:
        raise MecflError("this server is revoked; remove its state, and join with a new token")
    if not state_directory.root_identity_file.exists():
        return f"{describe_certificate(identity)}; the root key is on the first server"
    load_verified_identity(state_directory.root_identity_file)
    return f"{describe_certificate(identity)}; the root key is here, so keep a `mecfl backup`"


def _check_database(path: Path) -> str:
    try:
        uri = f"{path.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        result = str(error)
    if result != "ok":
        raise MecflError(f"{path} is corrupt ({result}); `mecfl restore` a backup")
    return f"{path} passes the integrity check"
