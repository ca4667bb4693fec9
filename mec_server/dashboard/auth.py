"""Dashboard access control: each operator logs in, on loopback too."""

import base64
import hmac
import ipaddress
import re
import secrets
import time
from contextlib import suppress
from fnmatch import fnmatchcase

from mec_core.network.addresses import is_loopback
from mec_server.dashboard.tls import DashboardTls
from mec_server.federation.registry import FederationRegistry, Member
from mec_server.storage.database import Database

SECRET_SETTING = "dashboard secret"

_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


class DashboardAuthenticator:
    def __init__(
        self, registry: FederationRegistry, database: Database, tls: DashboardTls | None
    ) -> None:
        self.tls = tls
        self._registry = registry
        if not (secret := database.get_setting(SECRET_SETTING)):
            secret = secrets.token_hex(32)
            with suppress(OSError):  # on a full disk, logins last only until the next start
                database.set_setting(SECRET_SETTING, secret)
        self._secret = secret.encode()

    def is_allowed_host(self, host_header: str) -> bool:
        """Accept only names of this host, which prevents DNS rebinding attacks."""
        if not (match := _HOST_PATTERN.fullmatch(host_header.lower())):
            return False
        host = match[1] or match[2]
        if self.tls is None or is_loopback(host):
            return is_loopback(host)
        try:
            return bool(ipaddress.ip_address(host))
        except ValueError:
            return any(fnmatchcase(host, name) for name in self.tls.host_names)

    def derive_password(self, operator: Member) -> str:
        """Return the operator's password. It has 128 bits, so logins need no rate limit."""
        return hmac.new(self._secret, operator.key_fingerprint.encode(), "sha256").hexdigest()[:32]

    def is_authorised(self, authorization: str) -> bool:
        """Check an Authorization header: `Bearer PASSWORD`, or `Basic` with a user name."""
        scheme, _, credentials = authorization.partition(" ")
        if scheme.lower() == "bearer":
            members = list(self._registry.members.values())
            return any(self._is_valid_login(member, credentials) for member in members)
        try:
            name, _, password = base64.b64decode(credentials).decode().rpartition(":")
        except ValueError:
            return False
        member = self._registry.members.get(name)
        return (
            scheme.lower() == "basic"
            and member is not None
            and self._is_valid_login(member, password)
        )

    def _is_valid_login(self, member: Member, password: str) -> bool:
        return (
            member.subject.role == "operator"
            and not member.revoked
            and bool(member.enrolled_by - self._registry.server_revocations.keys())
            and member.expires_at > time.time()
            and hmac.compare_digest(password.encode(), self.derive_password(member).encode())
        )
