"""Conversion between `Endpoint` and its protobuf message."""

from collections.abc import Iterable
from dataclasses import asdict

from mec_core.pki.identity import Endpoint
from mec_core.wire.v1 import enrolment_pb2 as pb


def encode_endpoints(endpoints: Iterable[Endpoint]) -> list[pb.Endpoint]:
    return [pb.Endpoint(**asdict(endpoint)) for endpoint in endpoints]


def decode_endpoints(messages: Iterable[pb.Endpoint]) -> tuple[Endpoint, ...]:
    return tuple(Endpoint(message.server, message.host, message.port) for message in messages)
