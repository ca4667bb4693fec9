"""Issuing, redeeming and cancelling enrolment tokens.

The issuing server's database has the hash of each secret, so only that server can redeem the token.
The event log has everything else, so any server can list and cancel it.
"""

import hashlib
import secrets
import time
from dataclasses import dataclass

from mec_core.errors import MecflError
from mec_core.pki.identity import Role
from mec_server.federation.registry import FederationRegistry
from mec_server.storage.database import Database, TokenGrant
from mec_server.storage.events import TokenCancelled, TokenIssued

TOKEN_SECRET_BYTES = 16
TOKEN_ID_BYTES = 6


def compute_token_id(secret: bytes) -> str:
    return _format_token_id(hashlib.sha256(secret).digest())


def _format_token_id(secret_hash: bytes) -> str:
    return secret_hash[:TOKEN_ID_BYTES].hex()


@dataclass(frozen=True)
class TokenIssuer:
    database: Database
    registry: FederationRegistry

    def issue_token(
        self, role: Role, cluster: str, uses: int, lifetime_seconds: float, actor: str
    ) -> bytes:
        """Store and record a new token, and return its secret."""
        secret = secrets.token_bytes(TOKEN_SECRET_BYTES)
        grant = TokenGrant(role, cluster, uses, time.time() + lifetime_seconds)
        with self.registry.lock:
            # The event comes first: a grant without one would not be tied to `actor`.
            self._record_issue(compute_token_id(secret), grant, actor)
            self.database.add_token(secret, grant)
        return secret

    def require_valid_grant(self, secret: bytes) -> TokenGrant:
        """Return what the token authorises, or raise `MecflError` if it cannot be redeemed."""
        grant = self.database.get_token_grant(secret)
        entry = self.registry.tokens.get(compute_token_id(secret))
        if grant is None:
            cause = "both the token and the key are unknown to this server"
        elif grant.remaining_uses < 1:
            cause = "the token has no uses left"
        elif grant.expires_at < time.time():
            cause = "the token has expired"
        elif entry and entry.is_cancelled:
            cause = "the token is cancelled"
        else:
            return grant
        raise MecflError(f"{cause}; create a new one with `mecfl token`")

    def redeem_token(self, secret: bytes) -> str:
        """Consume one use of a valid token, and return its ID. Hold the registry's lock."""
        self.require_valid_grant(secret)
        if (token_id := compute_token_id(secret)) not in self.registry.tokens:
            self.reconcile()
        self.database.redeem_token(secret)
        return token_id

    def cancel_token(self, token_id: str, actor: str) -> None:
        with self.registry.lock:
            if (entry := self.registry.tokens.get(token_id)) is None:
                raise MecflError(
                    f"there is no token with the ID {token_id!r:.80}; `mecfl tokens` lists them"
                )
            if not entry.is_cancelled:
                self.registry.append_event(TokenCancelled(id=token_id), actor)

    def reconcile(self) -> None:
        """Make the event log agree with the database.

        A token from the first release has no event. A restored backup has events without tokens.
        """
        with self.registry.lock:
            stored_grants = self.database.list_token_grants()
            grant_by_id = {_format_token_id(key): grant for key, grant in stored_grants.items()}
            for token_id, grant in grant_by_id.items():
                is_usable = grant.remaining_uses > 0 and grant.expires_at >= time.time()
                if is_usable and token_id not in self.registry.tokens:
                    self._record_issue(token_id, grant, actor="")
            for token_id, entry in self.registry.list_usable_tokens().items():
                if entry.server_name == self.registry.server_name and token_id not in grant_by_id:
                    self.registry.append_event(TokenCancelled(id=token_id))

    def _record_issue(self, token_id: str, grant: TokenGrant, actor: str) -> None:
        event = TokenIssued(
            id=token_id,
            role=grant.role,
            cluster=grant.cluster,
            uses=grant.remaining_uses,
            expires=grant.expires_at,
        )
        self.registry.append_event(event, actor)
