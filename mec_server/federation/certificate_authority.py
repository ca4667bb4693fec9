"""The certificate authority: the root signs servers, and each server signs devices and operators.

A server's certificate is both its TLS identity and an intermediate CA certificate. Its name
constraint prevents it from signing a certificate for any server's host name.
"""

import secrets
from datetime import datetime, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from mec_core.pki.certificates import (
    CertificateSubject,
    generate_private_key,
    load_certificate,
    load_private_key,
    to_pem,
)
from mec_core.pki.identity import SERVER_DOMAIN, Identity, format_server_hostname

NEVER_EXPIRES = datetime(9999, 1, 1, tzinfo=timezone.utc).timestamp()

# A board without a real-time clock boots in 1970, and must still accept its server's certificate.
_NOT_VALID_BEFORE = datetime(1970, 1, 1, tzinfo=timezone.utc)


def create_root_identity() -> Identity:
    """Return the self-signed root of a new federation."""
    key_pem = generate_private_key()
    private_key = load_private_key(key_pem)
    organisation = f"mecfl {secrets.token_hex(4)}"
    name = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, organisation)])
    builder = _create_builder(name, name, private_key.public_key(), NEVER_EXPIRES, path_length=1)
    certificate = to_pem(builder.sign(private_key, hashes.SHA256()))
    return Identity(root=certificate, key=key_pem, chain=certificate)


def generate_server_name() -> str:
    return f"mec-{secrets.token_hex(4)}"


def sign_certificate(
    issuer: Identity,
    subject: CertificateSubject,
    public_key: EllipticCurvePublicKey,
    expires_at: float,
) -> str:
    """Return the PEM chain for `subject`, without the root certificate."""
    is_server = subject.role == "server"
    issuer_name, path_length = load_certificate(issuer.chain).subject, 0 if is_server else None
    builder = _create_builder(
        subject.to_x509_name(), issuer_name, public_key, expires_at, path_length
    )
    key_usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
    if is_server:
        key_usages.append(ExtendedKeyUsageOID.SERVER_AUTH)
        hostname = x509.DNSName(format_server_hostname(subject.name))
        builder = builder.add_extension(x509.SubjectAlternativeName([hostname]), critical=False)
        constraints = x509.NameConstraints(None, excluded_subtrees=[x509.DNSName(SERVER_DOMAIN)])
        builder = builder.add_extension(constraints, critical=True)
    builder = builder.add_extension(x509.ExtendedKeyUsage(key_usages), critical=False)
    certificate = to_pem(builder.sign(load_private_key(issuer.key), hashes.SHA256()))
    return certificate if is_server else certificate + issuer.chain


def create_member_identity(
    issuer: Identity, subject: CertificateSubject, expires_at: float
) -> Identity:
    """Generate a key for `subject`, and certify it."""
    key_pem = generate_private_key()
    public_key = load_private_key(key_pem).public_key()
    return Identity(issuer.root, key_pem, sign_certificate(issuer, subject, public_key, expires_at))


def _create_builder(
    subject_name: x509.Name,
    issuer_name: x509.Name,
    public_key: EllipticCurvePublicKey,
    expires_at: float,
    path_length: int | None,
) -> x509.CertificateBuilder:
    """Start a CA certificate, or an end-entity certificate if `path_length` is None."""
    builder = x509.CertificateBuilder(
        issuer_name=issuer_name,
        subject_name=subject_name,
        public_key=public_key,
        serial_number=x509.random_serial_number(),
        not_valid_before=_NOT_VALID_BEFORE,
        not_valid_after=datetime.fromtimestamp(expires_at, timezone.utc),
    )
    constraints = x509.BasicConstraints(ca=path_length is not None, path_length=path_length)
    return builder.add_extension(constraints, critical=True)
