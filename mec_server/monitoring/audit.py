"""The audit log: a description of each signed event record. It is the same on every server."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from mec_server.federation.registry import FederationRegistry
from mec_server.storage.events import (
    AuditEvent,
    Event,
    EventRecord,
    JobRolledBack,
    JobStateChanged,
    JobSubmitted,
    MemberEnrolled,
    MemberStatusChanged,
    ServerRevoked,
    TokenCancelled,
    TokenIssued,
)
from mec_server.storage.history_queries import HistoryQueries


class AuditLog:
    """Caches the event records and their entries until the next event."""

    def __init__(self, registry: FederationRegistry, history: HistoryQueries) -> None:
        self._registry = registry
        # The registry's digest is only the cache key: it changes with every new event.
        self._load_records = lru_cache(1)(lambda digest: history.list_event_records())
        self._load_entries = lru_cache(1)(
            lambda digest: list(iter_audit_entries(self._load_records(digest)))
        )

    def list_records(self) -> list[EventRecord]:
        return self._load_records(self._registry.digest)

    def list_entries(self) -> list[dict[str, Any]]:
        return self._load_entries(self._registry.digest)


def iter_audit_entries(records: Iterable[EventRecord]) -> Iterator[dict[str, Any]]:
    """Yield an entry for each record. The actor is the server if no operator caused the event."""
    enrolled_names: set[str] = set()
    for record in records:
        action, subject, detail = _describe_event(record.event)
        if action == "enrolled":
            action = "renewed" if subject in enrolled_names else action
            enrolled_names.add(subject)
        yield {
            "time": record.time,
            "actor": record.actor or record.server,
            "action": action,
            "subject": subject,
            "detail": detail,
            "server": record.server,
        }


def _describe_event(event: Event) -> tuple[str, str, str]:
    """Return the action, its subject and a detail."""
    match event:
        case MemberEnrolled(name=name, role=role, cluster=cluster, key=key):
            cluster_suffix = f" in cluster {cluster}" if cluster else ""
            return "enrolled", name, f"{role}{cluster_suffix}, key {key[:16]}"
        case MemberStatusChanged(kind=kind, name=name):
            return kind, name, ""
        case ServerRevoked(server=server):
            return "revoked", server, "server"
        case JobSubmitted(job=job):
            return "submitted", job.name, f"{job.model}, {job.rounds} rounds, cluster {job.cluster}"
        case JobStateChanged(kind=kind, job=name, reason=reason):
            return kind, name, reason
        case JobRolledBack(job=name, round=round_number):
            return "rolled back", name, f"to round {round_number}"
        case TokenIssued(id=token_id, role=role, cluster=cluster, uses=uses):
            scope = f"for {uses} {role}{'s' if uses > 1 else ''}"
            return "issued a token", f"{scope} in {cluster}" if cluster else scope, f"ID {token_id}"
        case TokenCancelled(id=token_id):
            return "cancelled a token", token_id, ""
        case AuditEvent(action=action, subject=subject):
            return action, subject, ""
        case _:
            return *event.describe(), ""
