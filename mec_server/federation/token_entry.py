"""The state of an enrolment token, as the event log determines it."""

import time
from collections.abc import Set
from dataclasses import dataclass

from mec_server.storage.events import TokenIssued


@dataclass(frozen=True)
class TokenEntry:
    issued: TokenIssued
    server_name: str  # the only server that can redeem it
    created_by: str  # an operator's name; empty for a token from the first release
    redeemed_by: tuple[str, ...] = ()
    is_cancelled: bool = False

    @property
    def remaining_uses(self) -> int:
        return self.issued.uses - len(self.redeemed_by)

    @property
    def is_usable(self) -> bool:
        is_expired = self.issued.expires < time.time()
        return self.remaining_uses > 0 and not (self.is_cancelled or is_expired)

    def is_known_to(self, member_names: Set[str]) -> bool:
        """Return whether any of `member_names` may have the token's secret."""
        if not self.created_by:  # its earlier history was not recorded
            return True
        return not member_names.isdisjoint([self.server_name, self.created_by, *self.redeemed_by])
