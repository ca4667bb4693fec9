"""Creating the identities in a server's state directory: root, server and host operator."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mec_core.errors import MecflError
from mec_core.pki.certificates import (
    CertificateSubject,
    compute_key_fingerprint,
    generate_private_key,
    load_private_key,
)
from mec_core.pki.identity import Endpoint, Identity
from mec_core.wire.enrolment import enrol_with_token
from mec_core.wire.tokens import EnrolmentToken
from mec_server.federation.certificate_authority import (
    NEVER_EXPIRES,
    create_member_identity,
    create_root_identity,
    generate_server_name,
)
from mec_server.federation.membership import Membership, parse_caller_certificate
from mec_server.federation.registry import format_host_operator_name
from mec_server.storage.state_directory import ServerStateDirectory


def enrol_as_peer(
    state_directory: ServerStateDirectory, token: str, addresses: Sequence[str]
) -> None:
    """Enrol in the token's federation. If already enrolled there, contact no other server."""
    decoded_token = EnrolmentToken.decode(token, "server")
    identity = state_directory.load_server_identity()
    if not (identity and identity.chain and identity.root == decoded_token.root):
        enrol_with_token(decoded_token, state_directory.identity_file, name="", addresses=addresses)


def load_or_create_identity(state_directory: ServerStateDirectory) -> Identity:
    """Return the server's identity. If there is none, create a federation with this server."""
    identity = state_directory.load_server_identity()
    if identity is None:
        subject = CertificateSubject(generate_server_name(), "server")
        root = _load_or_create_root(state_directory)
        identity = create_member_identity(root, subject, NEVER_EXPIRES)
        identity.save(state_directory.identity_file)
    if not identity.chain:
        raise MecflError(
            f"the server in {state_directory.path} has not joined yet; run it with --join TOKEN"
        )
    return identity


def _load_or_create_root(state_directory: ServerStateDirectory) -> Identity:
    root = state_directory.load_root_identity()
    if root is None:
        if state_directory.database_file.exists():
            raise MecflError(
                f"{state_directory.path} contains a database but no keys; restore it from a backup"
            )
        root = create_root_identity()
        root.save(state_directory.root_identity_file)
    return root


def refresh_host_operator(
    state_directory: ServerStateDirectory, membership: Membership, endpoint: Endpoint
) -> None:
    """Create, renew or replace the identity with which `mecfl` needs no login on this host."""
    path, name = state_directory.operator_identity_file, format_host_operator_name(endpoint.server)
    stored_identity = _load_operator_identity(path)
    identity = stored_identity
    if identity is None or _get_key_fingerprint(identity) in membership.registry.revoked_keys:
        identity = Identity(membership.identity.root, generate_private_key())
    public_key = load_private_key(identity.key).public_key()
    member = membership.registry.members.get(name)
    if member is None or member.key_fingerprint != _get_key_fingerprint(identity):
        # The key is new, or was restored from a backup.
        chain = membership.issue_certificate(CertificateSubject(name, "operator"), public_key)
        identity = replace(identity, chain=chain)
    elif renewed_chain := membership.renew_if_due(parse_caller_certificate(identity.chain)):
        identity = replace(identity, chain=renewed_chain)
    identity = identity.with_preferred_endpoints([endpoint])
    if identity != stored_identity:
        identity.save(path)


def _get_key_fingerprint(identity: Identity) -> str:
    return compute_key_fingerprint(load_private_key(identity.key).public_key())


def _load_operator_identity(path: Path) -> Identity | None:
    if not path.exists():
        return None
    try:
        identity = Identity.load(path)
        load_private_key(identity.key)
        parse_caller_certificate(identity.chain)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise MecflError(f"{path} is damaged; remove it, and the server recreates it") from None
    return identity
