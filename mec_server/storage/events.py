"""The append-only event log of membership and job changes, which all servers replicate.

Records are signed as JSON, so field names and `kind` values are part of the stored format.
"""

import hashlib
from dataclasses import dataclass
from typing import Literal, TypeAlias

from cryptography.exceptions import InvalidSignature
from pydantic import Field

from mec_core.base_model import FrozenModel
from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.pki.certificates import (
    CertificateSubject,
    build_server_revocation_message,
    is_signature_valid,
    load_certificate,
    sign_message,
)
from mec_core.pki.identity import Identity, Role
from mec_server.storage.deployment_events import (
    DeploymentDecided,
    DeploymentRequested,
    DeploymentReverted,
    JobExtended,
    JobReplaced,
)

MemberStatus: TypeAlias = Literal["revoked", "quarantined", "pardoned", "readmitted"]


class MemberEnrolled(FrozenModel):
    """A certificate was issued: a member's first, or a renewal."""

    kind: Literal["enrolled"] = "enrolled"
    name: str
    role: Role
    cluster: str
    key: str  # the public key's fingerprint
    expires: float  # Unix time
    token: str = ""  # the ID of the token that was redeemed, if any


class MemberStatusChanged(FrozenModel):
    kind: MemberStatus
    name: str


class ServerRevoked(FrozenModel):
    """A server was revoked. `signature` is the root key's, so no other server can forge this."""

    kind: Literal["dismissed"] = "dismissed"
    server: str
    signature: str = Field(pattern="^([0-9a-f]{2})+$")


class TokenIssued(FrozenModel):
    """An enrolment token was created. Only the issuing server stores the hash of its secret."""

    kind: Literal["token-issued"] = "token-issued"
    id: str
    role: Role
    cluster: str
    uses: int
    expires: float  # Unix time


class TokenCancelled(FrozenModel):
    kind: Literal["token-cancelled"] = "token-cancelled"
    id: str


class JobSubmitted(FrozenModel):
    kind: Literal["submitted"] = "submitted"
    job: Job


class JobStateChanged(FrozenModel):
    kind: Literal["stopped", "resumed", "failed"]
    job: str
    reason: str = ""


class JobRolledBack(FrozenModel):
    kind: Literal["rolled-back"] = "rolled-back"
    job: str
    round: int


class AuditEvent(FrozenModel):
    """An operator's action that changes no state, recorded only for the audit log."""

    kind: Literal["noted"] = "noted"
    action: str
    subject: str = ""


Event: TypeAlias = (
    MemberEnrolled
    | MemberStatusChanged
    | ServerRevoked
    | TokenIssued
    | TokenCancelled
    | JobSubmitted
    | JobStateChanged
    | JobRolledBack
    | JobExtended
    | JobReplaced
    | DeploymentRequested
    | DeploymentDecided
    | DeploymentReverted
    | AuditEvent
)


class EventRecord(FrozenModel):
    """An event, the `server` that recorded it and the `actor` that caused it."""

    clock: int = Field(ge=1, lt=2**62)  # a Lamport clock, so ordering needs no wall clock
    time: float
    server: str
    actor: str
    event: Event = Field(alias="fact", discriminator="kind")


@dataclass(frozen=True)
class SignedRecord:
    """A serialised `EventRecord` with its server's signature, so that any server can relay it."""

    body: bytes
    chain: str
    signature: bytes

    @classmethod
    def from_record(cls, server_identity: Identity, record: EventRecord) -> "SignedRecord":
        body = record.to_json()
        return cls(body, server_identity.chain, sign_message(server_identity.key, body))

    @property
    def id(self) -> bytes:
        return hashlib.sha256(self.body).digest()

    def parse_record(self) -> EventRecord:
        return EventRecord.parse(self.body, "an event record")

    def verify(self, root_certificate: str) -> None:
        """Raise `MecflError` unless the server that the record names has signed it."""
        record = self.parse_record()
        try:
            certificate = load_certificate(self.chain)
            certificate.verify_directly_issued_by(load_certificate(root_certificate))
        except (ValueError, TypeError, InvalidSignature):
            raise MecflError("a record is not signed by a server of this federation") from None
        signer = CertificateSubject.from_x509_name(certificate.subject)
        is_valid = signer == CertificateSubject(record.server, "server")
        if isinstance(event := record.event, ServerRevoked):
            message = build_server_revocation_message(event.server)
            root_signature = bytes.fromhex(event.signature)
            is_valid &= is_signature_valid(root_certificate, message, root_signature)
        if not (is_valid and is_signature_valid(self.chain, self.body, self.signature)):
            raise MecflError(f"a record of server {record.server!r:.80} has an invalid signature")
