"""The two gRPC servers: mutual TLS for members, and server-only TLS for enrolment."""

from collections.abc import Mapping
from typing import cast

import grpc

from mec_core.errors import MecflError
from mec_core.network.addresses import format_address
from mec_core.wire.transport import SERVER_OPTIONS
from mec_server.federation.membership import Membership
from mec_server.rpc.event_loop import run_on_event_loop
from mec_server.rpc.interceptors import CallInterceptor

MAX_CALLS = 5000  # each attached device uses one
MAX_ENROLMENT_CALLS = 256
MAX_ENROLMENT_MESSAGE_BYTES = 4096
MAX_PORT_SEARCH_ATTEMPTS = 20


class GrpcServers:
    """Binds `port` for mutual TLS and the next port for enrolment. Port 0 selects a free pair.

    Enrolment needs its own port, because gRPC either requires a client certificate or ignores it.
    """

    def __init__(self, membership: Membership, host: str, port: int) -> None:
        identity = membership.identity
        key_pairs = [(identity.key.encode(), identity.chain.encode())]
        server_only_tls = grpc.ssl_server_credentials(key_pairs)
        mutual_tls = grpc.ssl_server_credentials(
            key_pairs, identity.root.encode(), require_client_auth=True
        )
        enrolment_options = {"grpc.max_receive_message_length": MAX_ENROLMENT_MESSAGE_BYTES}
        for _ in range(1 if port else MAX_PORT_SEARCH_ATTEMPTS):
            server = _create_server(CallInterceptor(MAX_CALLS, membership), {})
            enrolment_server = _create_server(
                CallInterceptor(MAX_ENROLMENT_CALLS, None), enrolment_options
            )
            try:
                self.port = server.add_secure_port(format_address(host, port), mutual_tls)
                enrolment_address = format_address(host, self.port + 1)
                enrolment_server.add_secure_port(enrolment_address, server_only_tls)
            except RuntimeError:
                continue
            self._servers = server, enrolment_server
            # The generated `add_*_to_server` functions accept both kinds of server at run time.
            self.mutual_tls_server = cast(grpc.Server, server)
            self.enrolment_server = cast(grpc.Server, enrolment_server)
            return
        raise MecflError(
            f"cannot listen on {format_address(host, port)} and the next port: one is busy, or the "
            "address is not this host's; stop the other program, or choose another with --listen"
        )

    def start(self) -> None:
        for server in self._servers:
            run_on_event_loop(server.start())

    def stop(self) -> None:
        for server in self._servers:
            run_on_event_loop(server.stop(None))


def _create_server(
    interceptor: CallInterceptor, option_overrides: Mapping[str, int]
) -> grpc.aio.Server:
    async def create_on_loop() -> grpc.aio.Server:
        options = list({**dict(SERVER_OPTIONS), **option_overrides}.items())
        return grpc.aio.server(interceptors=[interceptor], options=options)

    return run_on_event_loop(create_on_loop())
