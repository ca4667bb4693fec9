"""Enrolment, authorisation and certificate renewal."""

import itertools
import time
from dataclasses import dataclass, replace
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from mec_core.errors import MecflError
from mec_core.pki.certificates import (
    CertificateSubject,
    build_server_revocation_message,
    compute_key_fingerprint,
    load_certificate,
    sign_message,
)
from mec_core.pki.identity import Identity, Role
from mec_core.validation import DEFAULT_CLUSTER, MAX_NAME_BYTES, require_valid_name
from mec_server.federation.certificate_authority import (
    NEVER_EXPIRES,
    generate_server_name,
    sign_certificate,
)
from mec_server.federation.registry import FederationRegistry, Member, format_host_operator_name
from mec_server.federation.token_issuer import TokenIssuer
from mec_server.storage.database import Database, TokenGrant
from mec_server.storage.events import MemberEnrolled, MemberStatusChanged, ServerRevoked

READMISSION_SECONDS = 30 * 86_400  # how long `mecfl readmit` permits a renewal

_MAX_NAME_SUFFIX_BYTES = len("-999999")


class AccessDeniedError(MecflError):
    """The caller's identity does not permit the call."""


@dataclass(frozen=True)
class Caller:
    """The contents of a client certificate whose chain TLS has already verified."""

    subject: CertificateSubject
    issuer: CertificateSubject
    public_key: EllipticCurvePublicKey
    key_fingerprint: str
    expires_at: float


@lru_cache(8192)
def parse_caller_certificate(chain: str) -> Caller:
    certificate = load_certificate(chain)
    public_key = certificate.public_key()
    if not isinstance(public_key, EllipticCurvePublicKey):
        raise AccessDeniedError("the certificate's key is not P-256; enrol again")
    return Caller(
        subject=CertificateSubject.from_x509_name(certificate.subject),
        issuer=CertificateSubject.from_x509_name(certificate.issuer),
        public_key=public_key,
        key_fingerprint=compute_key_fingerprint(public_key),
        expires_at=certificate.not_valid_after_utc.timestamp(),
    )


@dataclass(frozen=True)
class Membership:
    """Issues certificates, revokes members, and checks callers against the registry."""

    identity: Identity
    root: Identity | None  # only the first server has the root key
    database: Database
    registry: FederationRegistry
    certificate_lifetime_seconds: float

    @property
    def tokens(self) -> TokenIssuer:
        return TokenIssuer(self.database, self.registry)

    def authorise_caller(self, caller: Caller, role: Role) -> None:
        """Raise `AccessDeniedError` unless `caller` has `role` and is not revoked or expired."""
        name, revoked_servers = caller.subject.name, self.registry.server_revocations
        # The root, whose subject has no role, issues to servers. Servers issue to everyone else.
        has_valid_issuer = (role == "server") != (caller.issuer.role == "server")
        if caller.subject.role != role or not has_valid_issuer:
            raise AccessDeniedError(
                f"{name} has the role {caller.subject.role}, and this call requires {role}"
            )
        if name in revoked_servers or caller.issuer.name in revoked_servers:
            raise AccessDeniedError(
                f"{name}, or the server that signed its certificate, is revoked"
            )
        if role != "server" and (member := self.registry.members.get(name)):
            _require_not_revoked(member)
            if member.key_fingerprint != caller.key_fingerprint:
                raise AccessDeniedError(
                    f"another key is enrolled as {name}; join again with a new token"
                )
        if caller.expires_at < time.time():
            raise AccessDeniedError(_format_expiry_message(name))

    def authorise_server_token(self, caller: Caller) -> None:
        """Admit only the first server's host operator, since any peer can sign other operators."""
        server_name = self.registry.server_name
        expected_names = format_host_operator_name(server_name), server_name
        if self.root is None or (caller.subject.name, caller.issuer.name) != expected_names:
            raise MecflError(
                "only the first server can enrol servers; create the token on its own host"
            )

    def register_if_unknown(self, caller: Caller) -> None:
        """Record a member whose issuing server failed before it replicated the enrolment."""
        if caller.subject.name not in self.registry.members:
            self._record_enrolment(caller.subject, caller.key_fingerprint, caller.expires_at)

    def revoke_member(self, name: str, actor: str) -> list[str]:
        """Revoke a member of any role, and return the IDs of the tokens that this cancels."""
        with self.registry.lock:
            token_ids = list(self.registry.list_usable_tokens())
            if self.registry.get_member(name).subject.role == "server":
                self._revoke_server(name, actor)
            else:
                self.registry.append_event(MemberStatusChanged(kind="revoked", name=name), actor)
            return [each for each in token_ids if self.registry.tokens[each].is_cancelled]

    def _revoke_server(self, server_name: str, actor: str) -> None:
        if self.root is None:
            raise MecflError("only the first server can revoke servers; run the command there")
        if server_name == self.registry.server_name:
            raise MecflError("the first server has the root key, and cannot be revoked")
        signature = sign_message(self.root.key, build_server_revocation_message(server_name))
        event = ServerRevoked(server=server_name, signature=signature.hex())
        self.registry.append_event(event, actor)

    def renew_if_due(self, caller: Caller) -> str | None:
        """Return a new chain if the caller's certificate is due for renewal.

        A member that missed its last renewal gets the same expiry time again, without a new event.
        """
        if not self._is_renewal_due(caller.expires_at):
            return None
        with self.registry.lock:
            member = self.registry.members.get(caller.subject.name)
            if member and not self._is_renewal_due(member.expires_at):
                return self._sign_chain(caller.subject, caller.public_key, member.expires_at)
            return self.issue_certificate(caller.subject, caller.public_key)

    def enrol_key(
        self, secret: bytes, public_key: EllipticCurvePublicKey, name: str, cluster: str
    ) -> str:
        """Return a chain for `public_key`. A new key consumes one use of the token's `secret`."""
        with self.registry.lock:
            fingerprint = compute_key_fingerprint(public_key)
            if fingerprint in self.registry.revoked_keys:
                raise AccessDeniedError("this key is revoked; join again with a new token")
            for member in self.registry.members.values():
                if member.key_fingerprint == fingerprint:
                    return self._enrol_known_key(member, public_key, secret, cluster)
            subject = self._create_subject(self.tokens.require_valid_grant(secret), name, cluster)
            return self.issue_certificate(subject, public_key, self.tokens.redeem_token(secret))

    def issue_certificate(
        self, subject: CertificateSubject, public_key: EllipticCurvePublicKey, token_id: str = ""
    ) -> str:
        """Record and return a chain with a full lifetime."""
        expires_at: float = int(time.time() + self.certificate_lifetime_seconds)
        if subject.role == "server":
            expires_at = NEVER_EXPIRES
        self._record_enrolment(subject, compute_key_fingerprint(public_key), expires_at, token_id)
        return self._sign_chain(subject, public_key, expires_at)

    def _is_renewal_due(self, expires_at: float) -> bool:
        return expires_at - time.time() < self.certificate_lifetime_seconds / 3

    def _record_enrolment(
        self,
        subject: CertificateSubject,
        key_fingerprint: str,
        expires_at: float,
        token_id: str = "",
    ) -> None:
        event = MemberEnrolled(
            name=subject.name,
            role=subject.role,
            cluster=subject.cluster,
            key=key_fingerprint,
            expires=expires_at,
            token=token_id,
        )
        self.registry.append_event(event)

    def _sign_chain(
        self, subject: CertificateSubject, public_key: EllipticCurvePublicKey, expires_at: float
    ) -> str:
        issuer = self.root if subject.role == "server" else self.identity
        if issuer is None:
            raise MecflError("only the first server can enrol servers; join through that server")
        return sign_certificate(issuer, subject, public_key, expires_at)

    def _enrol_known_key(
        self, member: Member, public_key: EllipticCurvePublicKey, secret: bytes, cluster: str
    ) -> str:
        """Reissue a member's certificate. An expired one requires a token or `mecfl readmit`."""
        _require_not_revoked(member)
        subject, grant, now = member.subject, self.database.get_token_grant(secret), time.time()
        requested_cluster = cluster or (grant and grant.cluster) or subject.cluster
        if requested_cluster != subject.cluster and subject.role == "device":
            raise MecflError(
                f"{subject.name} is enrolled in cluster {subject.cluster!r}; to move it, run "
                "`mecfl revoke` on it, and join again"
            )
        if subject.role == "server" and self.registry.server_name not in member.enrolled_by:
            # Any peer can write a record, so only this server's own proves an admission.
            raise AccessDeniedError(f"{subject.name} was not admitted here; join with a new token")
        valid_issuers = member.enrolled_by - self.registry.server_revocations.keys()
        if subject.role == "operator" and not valid_issuers:
            error_message = f"a revoked server enrolled {subject.name}; use `mecfl login` again"
        elif member.expires_at > now:
            return self._sign_chain(subject, public_key, member.expires_at)
        elif now - member.readmitted_at <= READMISSION_SECONDS:
            return self.issue_certificate(subject, public_key)
        else:
            error_message = _format_expiry_message(subject.name)
        if grant is None or grant.role != subject.role:
            raise MecflError(error_message)
        return self.issue_certificate(subject, public_key, self.tokens.redeem_token(secret))

    def _create_subject(self, grant: TokenGrant, name: str, cluster: str) -> CertificateSubject:
        if grant.role == "server":
            return CertificateSubject(generate_server_name(), "server")
        if name.startswith(format_host_operator_name("mec-")):
            raise MecflError(f"the name {name!r:.80} is reserved for a server's host operator")
        if grant.cluster and cluster not in ("", grant.cluster):
            raise MecflError(f"the token is bound to cluster {grant.cluster!r}; omit --cluster")
        subject = CertificateSubject(self._find_unused_name(require_valid_name(name)), grant.role)
        if grant.role == "device":
            cluster = require_valid_name(grant.cluster or cluster or DEFAULT_CLUSTER)
            return replace(subject, cluster=cluster)
        return subject

    def _find_unused_name(self, name: str) -> str:
        """Append a number if `name` is in use, since boards often have the same host name."""
        stem = name.encode()[: MAX_NAME_BYTES - _MAX_NAME_SUFFIX_BYTES].decode(errors="ignore")
        names = itertools.chain([name], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(candidate for candidate in names if candidate not in self.registry.members)


def _require_not_revoked(member: Member) -> None:
    if member.revoked:
        raise AccessDeniedError(f"{member.subject.name} is revoked; join again with a new token")


def _format_expiry_message(name: str) -> str:
    return f"the certificate of {name} has expired; an operator can `mecfl readmit` it"
