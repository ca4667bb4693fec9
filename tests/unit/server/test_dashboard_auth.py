"""The conditions under which an operator's dashboard login ends."""

import math
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mec_core.pki.certificates import CertificateSubject
from mec_server.dashboard.auth import DashboardAuthenticator
from mec_server.federation.registry import Member
from mec_server.storage.database import Database

SUBJECT = CertificateSubject(name="operator", role="operator")
OPERATOR = Member(SUBJECT, "fingerprint", math.inf, enrolled_by=frozenset({"trusted-server"}))


@pytest.mark.parametrize(
    "changes",
    [
        {"revoked": True},
        {"expires_at": 1.0},
        {"enrolled_by": frozenset({"revoked-server"})},
        {"subject": CertificateSubject(name="operator", role="device")},
    ],
)
def test_login_ends_with_the_operators_membership(tmp_path, changes):
    members = {"operator": OPERATOR}
    registry = SimpleNamespace(members=members, server_revocations={"revoked-server": b""})
    with closing(Database(tmp_path / "test.sqlite")) as database:
        authenticator = DashboardAuthenticator(registry, database, None)
    header = f"Bearer {authenticator.derive_password(OPERATOR)}"
    assert authenticator.is_authorised(header)
    members["operator"] = replace(OPERATOR, **changes)
    assert not authenticator.is_authorised(header)
