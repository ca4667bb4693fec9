"""The enrolment client, with which devices, operators and servers obtain certificates."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import grpc

from mec_core.errors import MecflError
from mec_core.network.addresses import format_address, parse_address
from mec_core.network.discovery import discover_endpoints
from mec_core.pki.certificates import create_signing_request, generate_private_key
from mec_core.pki.identity import Endpoint, Identity
from mec_core.wire import PROTOCOL_VERSION
from mec_core.wire.tokens import EnrolmentToken
from mec_core.wire.transport import is_connection_error, open_enrolment_channel
from mec_core.wire.v1 import enrolment_pb2 as pb
from mec_core.wire.v1.enrolment_pb2_grpc import EnrolmentStub

CALL_TIMEOUT_SECONDS = 15


class KeyRevokedError(MecflError):
    """The server refused to certify a key because its member is revoked."""


def enrol_with_token(
    token: EnrolmentToken, path: Path, name: str, cluster: str = "", addresses: Sequence[str] = ()
) -> Identity:
    """Enrol and save the identity at `path`. Idempotent, except that a revoked key is replaced.

    `addresses` are tried before mDNS and the token's endpoints.
    """
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    identity = Identity.load(path) if path.exists() else None
    if identity and identity.chain and identity.root != token.root:
        raise MecflError(
            f"{path} belongs to another federation; remove it to leave that, or use another --state"
        )
    if identity is None or identity.root != token.root:
        identity = Identity(token.root, generate_private_key())
        identity.save(path)  # before the call, so that a retry after a lost reply reuses the key
    configured = [Endpoint(token.server, *parse_address(address)) for address in addresses]
    identity = identity.with_preferred_endpoints([*configured, *token.endpoints])
    request = pb.EnrolRequest(secret=token.secret, name=name, cluster=cluster)
    try:
        identity = _redeem_token(identity, request, token.server, configured)
    except KeyRevokedError:
        identity = replace(identity, key=generate_private_key())
        identity = _redeem_token(identity, request, token.server, configured)
    identity.save(path)
    return identity


def _redeem_token(
    identity: Identity, request: pb.EnrolRequest, server_name: str, configured: Sequence[Endpoint]
) -> Identity:
    attempted: list[Endpoint] = []
    with closing(discover_endpoints(identity)) as discovered:
        for endpoint in chain(configured, discovered, identity.endpoints):
            if endpoint.server == server_name and endpoint not in attempted:
                attempted.append(endpoint)
                if enrolled := request_certificate(endpoint, identity, request):
                    return enrolled
    addresses = [format_address(endpoint.host, endpoint.enrolment_port) for endpoint in attempted]
    raise MecflError(
        f"the token's server is unreachable at {', '.join(addresses) or 'any address'}; check that "
        "it is running and that the port is open, or give its address with --server"
    )


def request_certificate(
    endpoint: Endpoint, identity: Identity, request: pb.EnrolRequest | None = None
) -> Identity | None:
    """Return `identity` with a new certificate, or None if no trusted server is at `endpoint`.

    Without `request`, which carries a token's secret, the key must already be enrolled.
    """
    signed_request = pb.EnrolRequest(request_der=create_signing_request(identity.key))
    signed_request.MergeFrom(request or pb.EnrolRequest())
    with open_enrolment_channel(endpoint, identity.root) as channel:
        stub = EnrolmentStub(channel)
        try:
            _fetch_greeting(stub, endpoint)
            reply = stub.Enrol(signed_request, timeout=CALL_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            if is_connection_error(error):
                return None
            is_revoked = error.code() is grpc.StatusCode.PERMISSION_DENIED
            raise (KeyRevokedError if is_revoked else MecflError)(error.details()) from None
    return replace(identity, chain=reply.chain_pem).with_preferred_endpoints([endpoint])


def measure_clock_offset(endpoint: Endpoint, root_certificate: str) -> float | None:
    """Return the seconds by which the local clock is ahead of the server's; None if unreachable."""
    with open_enrolment_channel(endpoint, root_certificate) as channel:
        try:
            server_time = _fetch_greeting(EnrolmentStub(channel), endpoint).time
        except grpc.RpcError:
            return None
    return time.time() - server_time


def _fetch_greeting(stub: EnrolmentStub, endpoint: Endpoint) -> pb.Greeting:
    """Call `Greet`, and check that the server uses this program's protocol version."""
    greeting = stub.Greet(pb.GreetRequest(), timeout=CALL_TIMEOUT_SECONDS)
    if greeting.protocol != PROTOCOL_VERSION:
        outdated_side = "here" if greeting.protocol > PROTOCOL_VERSION else "on that server"
        raise MecflError(
            f"the server at {endpoint.host} uses protocol {greeting.protocol}, and this program "
            f"uses protocol {PROTOCOL_VERSION}; upgrade mecfl {outdated_side}"
        )
    return greeting
