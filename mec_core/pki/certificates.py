"""P-256 keys, signatures and X.509 certificate subjects. Keys and certificates are PEM strings."""

import hashlib
from dataclasses import dataclass
from typing import cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.x509.oid import NameOID

from mec_core.pki.identity import Role

# Not the common name: TLS libraries treat that as a host name, and devices choose their own names.
_NAME_OID = NameOID.USER_ID
_ROLE_OID = NameOID.ORGANIZATIONAL_UNIT_NAME
_CLUSTER_OID = NameOID.LOCALITY_NAME


@dataclass(frozen=True)
class CertificateSubject:
    """The member that a certificate identifies. Only a device has a `cluster`."""

    name: str
    role: Role
    cluster: str = ""

    @classmethod
    def from_x509_name(cls, x509_name: x509.Name) -> "CertificateSubject":
        values = {attribute.oid: str(attribute.value) for attribute in x509_name}
        role = cast(Role, values.get(_ROLE_OID))
        return cls(values.get(_NAME_OID, ""), role, values.get(_CLUSTER_OID, ""))

    def to_x509_name(self) -> x509.Name:
        values = {_ROLE_OID: self.role, _CLUSTER_OID: self.cluster, _NAME_OID: self.name}
        return x509.Name([x509.NameAttribute(oid, text) for oid, text in values.items() if text])


def generate_private_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())  # gRPC's TLS does not support Ed25519
    encoding, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, key_format, serialization.NoEncryption()).decode()


def load_private_key(pem: str) -> ec.EllipticCurvePrivateKey:
    return cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(pem.encode(), None))


def load_certificate(chain: str) -> x509.Certificate:
    """Return the leaf certificate, which is the first in `chain`."""
    return x509.load_pem_x509_certificates(chain.encode())[0]


def to_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def get_certificate_subject(chain: str) -> CertificateSubject:
    return CertificateSubject.from_x509_name(load_certificate(chain).subject)


def compute_key_fingerprint(public_key: PublicKeyTypes) -> str:
    """Return the SHA-256 of the key's DER SubjectPublicKeyInfo, in hexadecimal."""
    der = public_key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.sha256(der).hexdigest()


def create_signing_request(private_key: str) -> bytes:
    """Return a DER PKCS #10 request with an empty subject, which the server assigns."""
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    request = builder.sign(load_private_key(private_key), hashes.SHA256())
    return request.public_bytes(serialization.Encoding.DER)


def sign_message(private_key: str, message: bytes) -> bytes:
    return load_private_key(private_key).sign(message, ec.ECDSA(hashes.SHA256()))


def is_signature_valid(certificate: str, message: bytes, signature: bytes) -> bool:
    public_key = cast(ec.EllipticCurvePublicKey, load_certificate(certificate).public_key())
    try:
        public_key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True


def build_server_revocation_message(server_name: str) -> bytes:
    """Return the bytes that the root key signs to revoke a server. Stored signatures cover them."""
    return f"dismissed {server_name}".encode()
