"""gRPC channels and options. Every channel uses TLS, and both ends share the keepalive settings."""

import socket

import grpc

from mec_core.network.addresses import format_address
from mec_core.pki.identity import Endpoint, Identity, format_server_hostname
from mec_core.wire import MAX_FRAME_BYTES

RENEWAL_TRAILER = "mecfl-chain-bin"
PROBE_TIMEOUT_SECONDS = 3

_COMMON_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    # A connection is closed after 4 + 8 seconds without any incoming data.
    ("grpc.keepalive_time_ms", 4000),
    ("grpc.keepalive_timeout_ms", 8000),
    # These acknowledgements queue behind data, so a short timeout would close a slow, live link.
    ("grpc.http2.ping_timeout_ms", 3_600_000),
    ("grpc.http2.settings_timeout", 3_600_000),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.so_reuseport", 0),  # otherwise a second server binds a busy port without an error
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_concurrent_streams", 8),
    # A fixed flow-control window bounds the unread bytes per device, which gives back-pressure.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
]
_CLIENT_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 4000),  # despite its name, the connection timeout
]


def open_channel(endpoint: Endpoint, identity: Identity) -> grpc.Channel:
    """Open a mutual-TLS channel that authenticates as `identity`."""
    pems = (identity.root, identity.key, identity.chain)
    credentials = grpc.ssl_channel_credentials(*map(str.encode, pems))
    return _open_secure_channel(endpoint, endpoint.port, credentials)


def open_enrolment_channel(endpoint: Endpoint, root_certificate: str) -> grpc.Channel:
    """Open a channel to the enrolment port, which authenticates only the server."""
    credentials = grpc.ssl_channel_credentials(root_certificate.encode())
    return _open_secure_channel(endpoint, endpoint.enrolment_port, credentials)


def _open_secure_channel(
    endpoint: Endpoint, port: int, credentials: grpc.ChannelCredentials
) -> grpc.Channel:
    # Certificates contain server names rather than addresses, so a server's address may change.
    name_option = ("grpc.ssl_target_name_override", format_server_hostname(endpoint.server))
    target = _resolve_target(endpoint.host, port)
    return grpc.secure_channel(target, credentials, [*_CLIENT_OPTIONS, name_option])


def _resolve_target(host: str, port: int) -> str:
    """Resolve `host` with the C library. gRPC's resolver bypasses NSS, and so `.local` names."""
    try:
        results = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return format_address(host, port)  # gRPC then reports the failure as UNAVAILABLE
    hosts = [str(socket_address[0]) for *_, socket_address in results]
    if not any(":" in each for each in hosts):
        return "ipv4:" + ",".join(format_address(each, port) for each in hosts)
    if ":" in host:  # a literal, which may include a zone
        return format_address(host, port)
    mapped_hosts = [each if ":" in each else f"::ffff:{each}" for each in hosts]
    return "ipv6:" + ",".join(format_address(each, port) for each in mapped_hosts)


def is_reachable(endpoint: Endpoint, identity: Identity) -> bool:
    """Call a nonexistent method: only a server that completed TLS can return UNIMPLEMENTED."""
    with open_channel(endpoint, identity) as channel:
        probe_call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        probe_call = channel.unary_unary("/mecfl.v1.Any/One")
        try:
            probe_call(b"", timeout=PROBE_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            return error.code() is grpc.StatusCode.UNIMPLEMENTED
    return False


def is_connection_error(error: grpc.RpcError) -> bool:
    """Return whether no trusted server responded, as opposed to one refusing the call."""
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
