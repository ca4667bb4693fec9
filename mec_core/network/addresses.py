"""Parsing and formatting of network addresses."""

import ipaddress

from mec_core.errors import ConfigError

DEFAULT_PORT = 7470
MAX_PORT = 65534  # enrolment uses the next port


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_address(address: str) -> tuple[str, int]:
    """Split HOST, HOST:PORT, [IPv6]:PORT or :PORT into host and port."""
    host, colon, port = address.rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):
        host, port = address, str(DEFAULT_PORT)
    if not (port.isdecimal() and int(port) <= MAX_PORT):
        raise ConfigError(
            f"{address!r} is not an address; write HOST or HOST:PORT, with PORT up to {MAX_PORT}"
        )
    return host.strip("[]"), int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
