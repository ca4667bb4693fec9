"""Conversion between server revocations and their protobuf messages."""

from collections.abc import Iterable, Mapping

from mec_core.pki.certificates import build_server_revocation_message, is_signature_valid
from mec_core.wire.v1 import enrolment_pb2 as pb


def encode_revocations(signature_by_server: Mapping[str, bytes]) -> list[pb.Dismissal]:
    return [
        pb.Dismissal(server=name, signature=signature)
        for name, signature in signature_by_server.items()
    ]


def verify_revocations(messages: Iterable[pb.Dismissal], root_certificate: str) -> list[str]:
    """Return the names of the servers whose revocation the root key has signed."""
    return [
        message.server
        for message in messages
        if is_signature_valid(
            root_certificate, build_server_revocation_message(message.server), message.signature
        )
    ]
