"""Signs SecAgg+ public keys with the device's identity, and verifies those of other devices."""

from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256

from mec_core.pki.certificates import CertificateSubject, load_certificate, load_private_key
from mec_core.pki.identity import Identity

_ECDSA = ec.ECDSA(SHA256())
_DOMAIN_SEPARATOR = b"mecfl v1 offer"  # makes the signature invalid for any other purpose


class IdentityKeySigner:
    """A `KeySigner` that trusts the devices certified under the root of `identity`."""

    def __init__(self, identity: Identity) -> None:
        self.chain = identity.chain
        self._root_pem = identity.root
        self._private_key = load_private_key(identity.key)

    def sign(self, message: bytes) -> bytes:
        return self._private_key.sign(_DOMAIN_SEPARATOR + message, _ECDSA)

    def verify_signature(self, name: str, chain: str, message: bytes, signature: bytes) -> bool:
        try:
            public_key = _load_verified_public_key(self._root_pem, name, chain)
            public_key.verify(signature, _DOMAIN_SEPARATOR + message, _ECDSA)
        except (InvalidSignature, ValueError, TypeError):
            return False
        return True


@lru_cache(4096)
def _load_verified_public_key(root_pem: str, name: str, chain: str) -> ec.EllipticCurvePublicKey:
    """Verify `chain` except for expiry, which servers check: a board's clock can be years off."""
    device_certificate, server_certificate = x509.load_pem_x509_certificates(chain.encode())
    server_certificate.verify_directly_issued_by(load_certificate(root_pem))
    device_certificate.verify_directly_issued_by(server_certificate)
    subject = CertificateSubject.from_x509_name(device_certificate.subject)
    issuer = CertificateSubject.from_x509_name(server_certificate.subject)
    if (subject.name, subject.role, issuer.role) != (name, "device", "server"):
        raise ValueError(f"the certificate was not issued by a server to the device {name!r}")
    public_key = device_certificate.public_key()
    if not isinstance(public_key, ec.EllipticCurvePublicKey):
        raise TypeError(f"expected an elliptic-curve key, got {type(public_key).__name__}")
    return public_key
