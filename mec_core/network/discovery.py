"""Server discovery by mDNS. Results are unauthenticated hints: only TLS establishes trust.

zeroconf is imported on first use: an agent that knows its server's address saves 5 MiB.
"""

import queue
import re
import socket
import time
from collections.abc import Generator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import psutil
import structlog

from mec_core.network.addresses import is_loopback
from mec_core.pki.certificates import compute_key_fingerprint, load_certificate
from mec_core.pki.identity import Endpoint, Identity

if TYPE_CHECKING:
    from zeroconf import Zeroconf

MDNS_SERVICE_TYPE = "_mecfl._tcp.local."
BROWSE_TIMEOUT_SECONDS = 1.0
EXTENDED_BROWSE_TIMEOUT_SECONDS = 4.0  # covers a responder's rate limit after a recent answer
MAX_DISCOVERED_SERVERS = 16
MAX_ADDRESSES_PER_SERVER = 4

_CONTAINER_BRIDGE = re.compile(r"docker|br-[0-9a-f]{12}|virbr|cni|flannel|podman|lx[cd]br")

log = structlog.get_logger()


def list_local_addresses() -> list[str]:
    """Return this host's IPv4 addresses, except those of loopback and container bridges."""
    return sorted(
        address.address
        for interface, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family.name == "AF_INET"
        and not is_loopback(address.address)
        and not _CONTAINER_BRIDGE.match(interface)
    )


def _compute_federation_id(root_certificate: str) -> str:
    return compute_key_fingerprint(load_certificate(root_certificate).public_key())[:16]


class MdnsAdvertiser:
    """Advertises a server on the addresses that it listens on."""

    def __init__(self, root_certificate: str, server_name: str, host: str, port: int) -> None:
        self._federation_id = _compute_federation_id(root_certificate)
        self._server_name, self._port = server_name, port
        self._bound_host = None if host in ("", "0.0.0.0", "::") else host
        self._advertised_hosts: list[str] = []
        self._zeroconf: Zeroconf | None = None

    @property
    def local_host(self) -> str:
        """The address at which programs on this host reach the server."""
        return self._bound_host or "127.0.0.1"

    def list_endpoints(self) -> tuple[Endpoint, ...]:
        hosts = [self._bound_host] if self._bound_host else list_local_addresses()
        return tuple(
            Endpoint(self._server_name, host, self._port) for host in hosts or [self.local_host]
        )

    def refresh(self) -> None:
        """Register the service again if the host's IPv4 addresses have changed."""
        from zeroconf import Error as ZeroconfError
        from zeroconf import ServiceInfo, Zeroconf

        hosts = [endpoint.host for endpoint in self.list_endpoints() if ":" not in endpoint.host]
        if hosts == self._advertised_hosts:
            return
        self.close()
        self._advertised_hosts, addresses = hosts, [socket.gethostbyname(host) for host in hosts]
        service = ServiceInfo(
            MDNS_SERVICE_TYPE,
            f"{self._server_name}.{MDNS_SERVICE_TYPE}",
            port=self._port,
            properties={"federation": self._federation_id},
            server=f"{self._server_name}.local.",
            parsed_addresses=addresses,
        )
        try:
            self._zeroconf = Zeroconf(addresses)
            # The server's name is random, so skip the seconds of probing for a name conflict.
            self._zeroconf.register_service(service, cooperating_responders=True)
        except (OSError, ZeroconfError) as error:
            log.warning("mDNS is unavailable; agents will use known addresses", reason=repr(error))

    def close(self) -> None:
        if self._zeroconf is not None:
            self._zeroconf.close()
            self._zeroconf = None


def discover_endpoints(
    identity: Identity, timeout_seconds: float = BROWSE_TIMEOUT_SECONDS
) -> Generator[Endpoint, None, None]:
    """Yield the endpoints of the federation's servers as they respond.

    If all of `identity.endpoints` are loopback addresses, only loopback is queried.
    """
    from zeroconf import Error as ZeroconfError
    from zeroconf import ServiceBrowser, ServiceStateChange, Zeroconf

    hosts = [endpoint.host for endpoint in identity.endpoints]
    interfaces = ["127.0.0.1"] if hosts and all(map(is_loopback, hosts)) else list_local_addresses()
    if not interfaces:
        return
    federation_id, service_names = _compute_federation_id(identity.root), queue.SimpleQueue[str]()

    def on_service_change(name: str, state_change: ServiceStateChange, **_: object) -> None:
        if state_change is ServiceStateChange.Added:
            service_names.put(name)

    # Use a new socket each time: an existing one misses interfaces that came up after it.
    with suppress(OSError, ZeroconfError, queue.Empty), closing(Zeroconf(interfaces)) as zeroconf:
        deadline = time.monotonic() + timeout_seconds
        resolve_timeout_ms = int(1000 * timeout_seconds / 2)
        with ServiceBrowser(zeroconf, MDNS_SERVICE_TYPE, handlers=[on_service_change]):
            for _ in range(MAX_DISCOVERED_SERVERS):
                name = service_names.get(timeout=max(0, deadline - time.monotonic()))
                service = zeroconf.get_service_info(MDNS_SERVICE_TYPE, name, resolve_timeout_ms)
                if service and service.decoded_properties.get("federation") == federation_id:
                    for host in service.parsed_addresses()[:MAX_ADDRESSES_PER_SERVER]:
                        if is_loopback(host) == is_loopback(interfaces[0]):
                            yield Endpoint(name.partition(".")[0], host, service.port or 0)
