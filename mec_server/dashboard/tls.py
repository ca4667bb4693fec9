"""The dashboard's TLS certificate.

The federation's certificate authority does not issue it: if a browser trusted that root, any
server of the federation could impersonate any website.
"""

import ipaddress
import socket
import ssl
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from mec_core.errors import ConfigError
from mec_core.network.discovery import list_local_addresses
from mec_core.pki.certificates import (
    generate_private_key,
    load_certificate,
    load_private_key,
    to_pem,
)
from mec_core.system.state_files import write_atomically

CERTIFICATE_LIFETIME = timedelta(days=800)  # Apple's browsers reject more than 825 days
MIN_REMAINING_LIFETIME = timedelta(days=200)


@dataclass(frozen=True)
class DashboardTls:
    chain_path: Path
    key_path: Path
    host_names: tuple[str, ...]  # the certificate's DNS names, which may contain wildcards
    fingerprint: str

    @classmethod
    def load(cls, chain_path: Path, key_path: Path) -> "DashboardTls":
        """Validate a PEM certificate chain and its key, which may be in the same file."""
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(chain_path, key_path, password="")
            certificate = load_certificate(chain_path.read_text(errors="replace"))
            names = _get_alternative_names(certificate)
        except (OSError, ValueError, x509.ExtensionNotFound):
            raise ConfigError(
                f"the dashboard cannot use the certificate {chain_path} with the key {key_path}; "
                "give a PEM certificate that lists its host names, and a key with no passphrase"
            ) from None
        fingerprint = certificate.fingerprint(hashes.SHA256()).hex(":").upper()
        host_names = tuple(name.lower() for name in names.get_values_for_type(x509.DNSName))
        return cls(chain_path, key_path, host_names, fingerprint)

    @classmethod
    def ensure_self_signed(cls, path: Path, host: str) -> "DashboardTls":
        """Load the certificate at `path`, after creating or renewing it if necessary.

        It is reused across restarts, so that a browser warns about it only once.
        """
        hostname = socket.gethostname()
        hosts = {host, hostname, f"{hostname}.local", "localhost", "127.0.0.1"}
        hosts.update(list_local_addresses())
        names = [_parse_general_name(name) for name in sorted(hosts - {"0.0.0.0", "::"})]
        if not _is_reusable(path, names):
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(_create_self_signed_pem(names))
        return cls.load(path, path)


def _get_alternative_names(certificate: x509.Certificate) -> x509.SubjectAlternativeName:
    return certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value


def _parse_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _is_reusable(path: Path, required_names: list[x509.GeneralName]) -> bool:
    try:
        certificate = load_certificate(path.read_text())
    except (FileNotFoundError, ValueError):
        return False
    names = _get_alternative_names(certificate)
    remaining = certificate.not_valid_after_utc - datetime.now(timezone.utc)
    return remaining > MIN_REMAINING_LIFETIME and all(name in names for name in required_names)


def _create_self_signed_pem(names: list[x509.GeneralName]) -> str:
    """Return a new certificate followed by its private key."""
    key_pem = generate_private_key()
    private_key = load_private_key(key_pem)
    subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "mecfl dashboard")])
    not_before = datetime.now(timezone.utc) - timedelta(days=1)
    builder = (
        x509.CertificateBuilder(
            issuer_name=subject,
            subject_name=subject,
            public_key=private_key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=not_before,
            not_valid_after=not_before + CERTIFICATE_LIFETIME,
        )
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return to_pem(builder.sign(private_key, hashes.SHA256())) + key_pem
