"""The order in which a client tries servers and their addresses."""

import hashlib
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

from mec_core.pki.identity import Endpoint, Identity


def rank_servers(server_names: Iterable[str], cluster: str) -> list[str]:
    """Sort by rendezvous hash, so a cluster's devices agree on a server and clusters spread out."""
    return sorted(
        server_names, key=lambda name: hashlib.sha256(f"{name} {cluster}".encode()).digest()
    )


def iter_candidate_endpoints(
    identity: Identity,
    server_names: Sequence[str],
    configured_addresses: Sequence[tuple[str, int]] = (),
    include_other_servers: bool = True,
    extend_discovery: bool = False,
) -> Generator[Endpoint, None, None]:
    """Yield each endpoint of `server_names` once, in connection order, except revoked servers'.

    The order is: `configured_addresses`, each server's most recently used endpoint, mDNS results,
    and the remaining stored endpoints. mDNS is queried only if iteration reaches it. With
    `include_other_servers`, its results may name any server of the federation. With
    `extend_discovery`, it waits long enough for a repeated query.
    """
    seen: set[Endpoint] = set()
    endpoints = _iter_all_endpoints(identity, server_names, configured_addresses, extend_discovery)
    with closing(endpoints):
        for endpoint in endpoints:
            is_included = include_other_servers or endpoint.server in server_names
            if is_included and endpoint not in seen and endpoint.server not in identity.dismissed:
                seen.add(endpoint)
                yield endpoint


def _iter_all_endpoints(
    identity: Identity,
    server_names: Sequence[str],
    configured_addresses: Sequence[tuple[str, int]],
    extend_discovery: bool,
) -> Generator[Endpoint, None, None]:
    endpoints_per_server = [
        [endpoint for endpoint in identity.endpoints if endpoint.server == name]
        for name in server_names
    ]
    yield from (
        Endpoint(name, *address) for address in configured_addresses for name in server_names
    )
    yield from (endpoints[0] for endpoints in endpoints_per_server if endpoints)
    from mec_core.network import discovery  # zeroconf is slow to import

    timeout_seconds = discovery.BROWSE_TIMEOUT_SECONDS
    if extend_discovery:
        timeout_seconds = discovery.EXTENDED_BROWSE_TIMEOUT_SECONDS
    yield from discovery.discover_endpoints(identity, timeout_seconds)
    yield from (endpoint for endpoints in endpoints_per_server for endpoint in endpoints[1:])
