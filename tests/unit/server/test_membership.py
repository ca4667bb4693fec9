"""Tokens and revocation between two servers that exchange records in memory."""

import time
from contextlib import ExitStack, closing

import pytest

from mec_core.errors import MecflError
from mec_core.pki.certificates import (
    CertificateSubject,
    compute_key_fingerprint,
    generate_private_key,
    get_certificate_subject,
    load_private_key,
)
from mec_core.pki.identity import Endpoint, Identity
from mec_server.federation.bootstrap import refresh_host_operator
from mec_server.federation.certificate_authority import (
    NEVER_EXPIRES,
    create_member_identity,
    create_root_identity,
)
from mec_server.federation.membership import (
    AccessDeniedError,
    Membership,
    parse_caller_certificate,
)
from mec_server.federation.registry import FederationRegistry
from mec_server.storage.database import Database, TokenGrant
from mec_server.storage.events import MemberEnrolled
from mec_server.storage.state_directory import ServerStateDirectory


@pytest.fixture
def servers(tmp_path):
    """The `Membership` of the first server, which has the root key, and of its peer."""
    root, memberships = create_root_identity(), []
    with ExitStack() as exit_stack:
        for name, root_identity in [("first", root), ("peer", None)]:
            subject = CertificateSubject(name, "server")
            identity = create_member_identity(root, subject, NEVER_EXPIRES)
            database = exit_stack.enter_context(closing(Database(tmp_path / f"{name}.db")))
            registry = FederationRegistry(database, identity)
            memberships.append(Membership(identity, root_identity, database, registry, 86_400))
            memberships[-1].register_if_unknown(parse_caller_certificate(identity.chain))
        replicate_records(*memberships)
        yield memberships


def replicate_records(first, second):
    first.registry.merge_records(second.database.list_records())
    second.registry.merge_records(first.database.list_records())


def generate_public_key():
    return load_private_key(generate_private_key()).public_key()


def enrol_member(membership, secret, name):
    return membership.enrol_key(secret, generate_public_key(), name, "")


def issue_token(membership, role="device", uses=10, actor="admin"):
    return membership.tokens.issue_token(role, "", uses, 3600, actor)


def test_revoking_a_device_cancels_its_token_on_every_server(servers):
    first, peer = servers
    used_secret, unrelated_secret = issue_token(peer), issue_token(peer)
    enrol_member(peer, used_secret, "pi")
    replicate_records(first, peer)
    assert len(first.revoke_member("pi", "admin")) == 1
    replicate_records(first, peer)
    with pytest.raises(MecflError, match="the token is cancelled"):
        enrol_member(peer, used_secret, "pi")
    assert enrol_member(peer, unrelated_secret, "other")


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_revoking_an_operator_cancels_the_tokens_that_it_created(servers, is_concurrent):
    first, peer = servers
    enrol_member(first, issue_token(first, "operator", uses=1), "laptop")
    replicate_records(first, peer)
    for _ in range(3):  # advances the peer's clock past the revocation's
        issue_token(peer)
    secret = issue_token(peer, "operator", actor="laptop")
    if not is_concurrent:
        replicate_records(first, peer)
    first.revoke_member("laptop", "admin")
    replicate_records(first, peer)
    with pytest.raises(MecflError, match="the token is cancelled"):
        enrol_member(peer, secret, "laptop")


@pytest.mark.parametrize("name", ["mec-forged", "peer"])
def test_peer_cannot_admit_a_server_with_a_record(servers, name):
    first, peer = servers
    public_key = generate_public_key()
    fingerprint = compute_key_fingerprint(public_key)
    peer.registry.append_event(
        MemberEnrolled(name=name, role="server", cluster="", key=fingerprint, expires=NEVER_EXPIRES)
    )
    replicate_records(first, peer)
    with pytest.raises(MecflError):
        first.enrol_key(b"", public_key, "", "")


def test_server_enrolment_is_idempotent(servers):
    first, _ = servers
    secret, public_key = issue_token(first, "server", uses=1), generate_public_key()
    chains = [first.enrol_key(secret, public_key, "", "") for _ in range(2)]
    assert get_certificate_subject(chains[0]) == get_certificate_subject(chains[1])


@pytest.mark.parametrize("name", ["laptop", "operator@first"])
def test_operator_that_a_peer_signed_cannot_admit_a_server(servers, name):
    first, peer = servers
    operator = create_member_identity(
        peer.identity, CertificateSubject(name, "operator"), NEVER_EXPIRES
    )
    with pytest.raises(MecflError, match="only the first server"):
        first.authorise_server_token(parse_caller_certificate(operator.chain))


def test_operator_of_a_revoked_server_needs_a_new_token(servers):
    first, peer = servers
    public_key = generate_public_key()
    peer.enrol_key(issue_token(peer, "operator"), public_key, "laptop", "")
    replicate_records(first, peer)
    first.revoke_member("peer", "admin")
    assert not first.registry.list_usable_tokens()
    with pytest.raises(MecflError, match="mecfl login"):
        first.enrol_key(b"", public_key, "", "")
    assert first.enrol_key(issue_token(first, "operator"), public_key, "", "")


def test_revoked_host_operator_gets_a_new_key_even_after_a_restore(servers, tmp_path):
    first, _ = servers
    state_directory, endpoint = ServerStateDirectory(tmp_path), Endpoint("first", "127.0.0.1", 7470)

    def refresh_identity():
        refresh_host_operator(state_directory, first, endpoint)
        identity = Identity.load(state_directory.operator_identity_file)
        first.authorise_caller(parse_caller_certificate(identity.chain), "operator")
        return identity

    revoked_identity = refresh_identity()
    first.revoke_member("operator@first", "admin")
    assert refresh_identity().key != revoked_identity.key
    revoked_identity.save(state_directory.operator_identity_file)
    assert refresh_identity().key != revoked_identity.key
    with pytest.raises(AccessDeniedError):
        first.authorise_caller(parse_caller_certificate(revoked_identity.chain), "operator")


def test_token_from_the_first_release_works_until_any_revocation(servers):
    first, _ = servers
    enrol_member(first, issue_token(first, uses=1), "pi")
    first.database.add_token(b"secret", TokenGrant("device", "", 5, time.time() + 3600))
    enrol_member(first, b"secret", "other")
    assert [each.remaining_uses for each in first.registry.list_usable_tokens().values()] == [4]
    first.revoke_member("pi", "admin")
    with pytest.raises(MecflError, match="the token is cancelled"):
        enrol_member(first, b"secret", "pi")


def test_token_that_a_restore_removed_is_not_listed(servers):
    first, peer = servers
    issue_token(first)
    issue_token(peer)
    replicate_records(first, peer)
    first.database.delete_all_tokens()
    first.tokens.reconcile()
    assert [each.server_name for each in first.registry.list_usable_tokens().values()] == ["peer"]


def test_reported_endpoints_cannot_evict_a_known_server():
    known = Endpoint("first", "192.0.2.1", 7470)
    reported = [Endpoint(name, "192.0.2.2", port) for name in ("first", "x") for port in range(99)]
    assert known in Identity("", "", endpoints=(known,)).with_reported_endpoints(reported).endpoints
