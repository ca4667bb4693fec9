"""The text format of enrolment tokens."""

import base64
import ssl
import zlib
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from mec_core.errors import ConfigError
from mec_core.pki.identity import Endpoint, Role
from mec_core.wire.endpoint_codec import decode_endpoints, encode_endpoints
from mec_core.wire.v1 import enrolment_pb2 as pb

TOKEN_PREFIX = "mecfl1-"

_CHECKSUM_BYTES = 4
_JOIN_COMMAND_BY_ROLE = {
    "device": "edge-agent join",
    "operator": "mecfl login",
    "server": "mec-server run --join",
}


@dataclass(frozen=True)
class EnrolmentToken:
    """A `secret` that enrols a member of `role` at `server`, and the `root` that verifies it."""

    root: str
    secret: bytes
    role: str
    server: str
    endpoints: tuple[Endpoint, ...]

    def encode(self) -> str:
        body = pb.Token(
            root_der=ssl.PEM_cert_to_DER_cert(self.root),
            secret=self.secret,
            role=self.role,
            server=self.server,
            endpoints=encode_endpoints(self.endpoints),
        ).SerializeToString()
        encoded = base64.urlsafe_b64encode(body + _compute_checksum(body))
        return TOKEN_PREFIX + encoded.decode().rstrip("=")

    @classmethod
    def decode(cls, text: str, role: Role) -> "EnrolmentToken":
        """Parse `text`, which must be a token for `role`."""
        text = "".join(text.split())  # terminals and mail clients wrap long lines
        try:
            decoded = base64.urlsafe_b64decode(text.removeprefix(TOKEN_PREFIX) + "==")
            body, checksum = decoded[:-_CHECKSUM_BYTES], decoded[-_CHECKSUM_BYTES:]
            if not text.startswith(TOKEN_PREFIX) or checksum != _compute_checksum(body):
                raise ValueError
            token = pb.Token.FromString(body)
            join_command = _JOIN_COMMAND_BY_ROLE[token.role]
        except (ValueError, KeyError, DecodeError):
            raise ConfigError(
                "the token is truncated or mistyped; paste the whole output of `mecfl token`"
            ) from None
        if token.role != role:
            raise ConfigError(
                f"the token has role {token.role!r} and is for `{join_command}`; create one with "
                f"`mecfl token --role {role}`"
            )
        root = ssl.DER_cert_to_PEM_cert(token.root_der)
        return cls(root, token.secret, role, token.server, decode_endpoints(token.endpoints))


def _compute_checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "big")
