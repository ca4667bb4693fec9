from dataclasses import replace

import pytest

from mec_core.errors import MecflError
from mec_core.pki.certificates import CertificateSubject
from mec_server.federation.certificate_authority import (
    NEVER_EXPIRES,
    create_member_identity,
    create_root_identity,
)
from mec_server.storage.events import EventRecord, MemberStatusChanged, ServerRevoked, SignedRecord

DEVICE_REVOCATION = MemberStatusChanged(kind="revoked", name="pi")


def create_server_identity(issuer, name):
    return create_member_identity(issuer, CertificateSubject(name, "server"), NEVER_EXPIRES)


def sign_record(signer, server_name="mec-a", event=DEVICE_REVOCATION):
    record = EventRecord(clock=1, time=0, server=server_name, actor="", event=event)
    return SignedRecord.from_record(signer, record)


def test_a_record_needs_its_servers_signature_and_a_server_revocation_needs_the_roots():
    root = create_root_identity()
    server = create_server_identity(root, "mec-a")
    valid_record = sign_record(server)
    valid_record.verify(root.root)

    unauthorised_revocation = ServerRevoked(server="mec-b", signature=valid_record.signature.hex())
    forged_records = [
        sign_record(server, server_name="mec-b"),
        sign_record(create_server_identity(create_root_identity(), "mec-a")),
        sign_record(create_server_identity(server, "mec-b"), server_name="mec-b"),
        sign_record(server, event=unauthorised_revocation),
        replace(valid_record, body=valid_record.body.replace(b'"pi"', b'"po"')),
    ]
    for record in forged_records:
        with pytest.raises(MecflError):
            record.verify(root.root)
