"""The federation's members and jobs, computed by applying the event log in order."""

import difflib
import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TypeVar

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.pki.certificates import CertificateSubject, get_certificate_subject
from mec_core.pki.identity import Identity
from mec_server.federation.deployment_log import DeploymentLog
from mec_server.federation.token_entry import TokenEntry
from mec_server.storage.database import Database
from mec_server.storage.deployment_events import (
    DeploymentDecided,
    DeploymentRequested,
    DeploymentReverted,
    JobExtended,
    JobReplaced,
)
from mec_server.storage.events import (
    Event,
    EventRecord,
    JobRolledBack,
    JobStateChanged,
    JobSubmitted,
    MemberEnrolled,
    MemberStatus,
    MemberStatusChanged,
    ServerRevoked,
    SignedRecord,
    TokenCancelled,
    TokenIssued,
)

_T = TypeVar("_T")

_EARLIER_DEFAULTS: dict[str, object] = {"compression": "int8"}
_EARLIER_BACKBONE_DEFAULTS: dict[str, object] = {
    key: Job.model_fields[key].default for key in ("learning_rate", "server_momentum")
}
_EARLIER_WINDOW_DEFAULTS: dict[str, object] = {"server_momentum": 0.7}


@dataclass(frozen=True)
class Member:
    """An enrolled device, operator or server. Times are Unix times."""

    subject: CertificateSubject
    key_fingerprint: str
    expires_at: float
    revoked: bool = False
    quarantined: bool = False
    pardon_count: int = 0
    readmitted_at: float = 0
    enrolled_by: frozenset[str] = frozenset()  # the servers that recorded a certificate for it


class DesiredJobState(str, Enum):
    ACTIVE = "active"  # the job should run until it is done
    STOPPED = "stopped"
    FAILED = "failed"


@dataclass(frozen=True)
class JobEntry:
    """A submitted job and its desired state. `reason` is the error of a failed job."""

    job: Job
    desired_state: DesiredJobState = DesiredJobState.ACTIVE
    reason: str = ""
    rollbacks: tuple[tuple[int, int], ...] = ()  # (Lamport clock, round number), oldest first
    added_round_count: int = 0  # by extensions; `job.rounds` includes them
    is_retraining: bool = False  # whether `retrain_every` made the latest extension

    @property
    def submitted_job(self) -> Job:
        return self.job.model_copy(update={"rounds": self.job.rounds - self.added_round_count})

    def is_same_submission(self, job: Job, explicit_keys: Container[str]) -> bool:
        """Return whether submitting `job` repeats this entry's submission.

        A key that is not in `explicit_keys` also matches its default in earlier releases.
        """
        earlier_defaults = _EARLIER_DEFAULTS | (_EARLIER_BACKBONE_DEFAULTS if job.backbone else {})
        earlier_defaults |= _EARLIER_WINDOW_DEFAULTS if job.window else {}
        stored_defaults = {
            key: value
            for key, value in earlier_defaults.items()
            if key not in explicit_keys and getattr(self.job, key) == value
        }
        return job.model_copy(update=stored_defaults) == self.submitted_job

    @property
    def is_active(self) -> bool:
        return self.desired_state is DesiredJobState.ACTIVE


@dataclass
class RegistryState:
    """The result of applying a sequence of records."""

    members: dict[str, Member] = field(default_factory=dict)
    jobs: dict[str, JobEntry] = field(default_factory=dict)  # in order of submission
    server_revocations: dict[str, bytes] = field(default_factory=dict)  # the root's signatures
    revoked_keys: frozenset[str] = frozenset()  # fingerprints
    tokens: dict[str, TokenEntry] = field(default_factory=dict)  # by ID, in order of issue
    deployments: DeploymentLog = field(default_factory=DeploymentLog)
    clock: int = 0
    digest: int = 0  # the XOR of the records' IDs, and so independent of their order

    def copy(self) -> "RegistryState":
        return replace(
            self,
            members=dict(self.members),
            jobs=dict(self.jobs),
            tokens=dict(self.tokens),
            server_revocations=dict(self.server_revocations),
        )

    def apply(self, signed_record: SignedRecord) -> None:
        record = signed_record.parse_record()
        self.clock = max(self.clock, record.clock)
        self.digest ^= int.from_bytes(signed_record.id, "big")
        match record.event:
            case MemberEnrolled() as event:
                self._apply_enrolment(event, record.server)
            case MemberStatusChanged(kind="revoked", name=name) if name in self.members:
                self._revoke_members({name})
            case MemberStatusChanged(kind=status, name=name) if name in self.members:
                self.members[name] = _apply_status(self.members[name], status, record.time)
            case ServerRevoked(server=server_name, signature=signature):
                self.server_revocations[server_name] = bytes.fromhex(signature)
                self._revoke_members({server_name, format_host_operator_name(server_name)})
            case TokenIssued() as event if event.id not in self.tokens:
                # The issuing server may not have received its creator's revocation yet.
                is_cancelled = self._is_revoked(record.actor) or self._is_revoked(record.server)
                self.tokens[event.id] = TokenEntry(
                    event, record.server, record.actor, is_cancelled=is_cancelled
                )
            case TokenCancelled(id=token_id) if token_id in self.tokens:
                self.tokens[token_id] = replace(self.tokens[token_id], is_cancelled=True)
            case JobSubmitted(job=job):
                self.jobs.setdefault(job.name, JobEntry(job))
            case JobStateChanged(kind=kind, job=name, reason=reason) if name in self.jobs:
                state = DesiredJobState.ACTIVE if kind == "resumed" else DesiredJobState(kind)
                self.jobs[name] = replace(self.jobs[name], desired_state=state, reason=reason)
            case JobRolledBack(job=name, round=round_number) if name in self.jobs:
                self.jobs[name] = _apply_rollback(self.jobs[name], record.clock, round_number)
            case JobExtended(job=name) as event if name in self.jobs:
                self.jobs[name] = _apply_extension(self.jobs[name], event)
            case JobReplaced(job=job) if job.name in self.jobs:
                # A rollback to round -1 makes every server discard the old job's checkpoints.
                rollbacks = (*self.jobs.pop(job.name).rollbacks, (record.clock, -1))
                self.jobs[job.name] = JobEntry(job, rollbacks=rollbacks)
            case DeploymentRequested() | DeploymentDecided() | DeploymentReverted() as event:
                self.deployments = self.deployments.apply(event, record.time)

    def _apply_enrolment(self, event: MemberEnrolled, server_name: str) -> None:
        subject = CertificateSubject(event.name, event.role, event.cluster)
        member = self.members.setdefault(event.name, Member(subject, event.key, 0))
        if event.name == format_host_operator_name(server_name):
            # A server generates its host operator's key, so it replaces a lost or revoked one.
            is_revoked = event.key in self.revoked_keys or self._is_revoked(server_name)
            member = replace(member, subject=subject, key_fingerprint=event.key, revoked=is_revoked)
        if (member.subject, member.key_fingerprint) == (subject, event.key):
            enrolled_by = member.enrolled_by | {server_name}
            self.members[event.name] = replace(
                member, expires_at=event.expires, readmitted_at=0, enrolled_by=enrolled_by
            )
        if token := self.tokens.get(event.token):
            self.tokens[event.token] = replace(
                token,
                redeemed_by=(*token.redeemed_by, event.name),
                is_cancelled=token.is_cancelled or member.revoked,
            )

    def _revoke_members(self, names: set[str]) -> None:
        """Revoke `names` and their keys, and cancel the tokens whose secrets they may have."""
        for name in names & self.members.keys():
            self.members[name] = _apply_status(self.members[name], "revoked", 0)
            self.revoked_keys |= {self.members[name].key_fingerprint}
        for token_id, token in self.tokens.items():
            if token.is_known_to(names):
                self.tokens[token_id] = replace(token, is_cancelled=True)

    def _is_revoked(self, name: str) -> bool:
        member = self.members.get(name)
        return name in self.server_revocations or (member is not None and member.revoked)


def format_host_operator_name(server_name: str) -> str:
    """Return the name under which `mecfl` acts on that server's own host."""
    return f"operator@{server_name}"


def _apply_status(member: Member, status: MemberStatus, timestamp: float) -> Member:
    match status:
        case "revoked":
            return replace(member, revoked=True)
        case "quarantined":
            return replace(member, quarantined=True)
        case "pardoned":
            return replace(member, quarantined=False, pardon_count=member.pardon_count + 1)
        case "readmitted":
            return replace(member, readmitted_at=timestamp)


def _apply_rollback(entry: JobEntry, clock: int, round_number: int) -> JobEntry:
    if entry.desired_state is DesiredJobState.FAILED:
        entry = replace(entry, desired_state=DesiredJobState.ACTIVE, reason="")
    return replace(entry, rollbacks=(*entry.rollbacks, (clock, round_number)), is_retraining=False)


def _apply_extension(entry: JobEntry, event: JobExtended) -> JobEntry:
    if event.rounds <= entry.job.rounds:  # two servers extended the job concurrently
        return entry
    if not event.is_retraining:
        entry = replace(entry, desired_state=DesiredJobState.ACTIVE, reason="")
    return replace(
        entry,
        job=entry.job.model_copy(update={"rounds": event.rounds}),
        added_round_count=entry.added_round_count + event.rounds - entry.job.rounds,
        is_retraining=event.is_retraining,
    )


class FederationRegistry:
    """The current `RegistryState`, and the methods that extend the event log.

    The state is copied on write, so readers need no lock. Hold `lock` to make a check and
    `append_event` atomic. The callbacks in `on_change` run after every change.
    """

    def __init__(self, database: Database, identity: Identity) -> None:
        self.lock = threading.RLock()
        self.on_change: list[Callable[[], None]] = []
        self.server_name = get_certificate_subject(identity.chain).name
        self._database, self._identity = database, identity
        self._state = self._replay_log()

    @property
    def digest(self) -> str:
        return f"{self._state.digest:x}"

    @property
    def server_revocations(self) -> Mapping[str, bytes]:
        """The root key's signature of each revocation, by server name."""
        return self._state.server_revocations

    @property
    def members(self) -> Mapping[str, Member]:
        return self._state.members

    @property
    def jobs(self) -> Mapping[str, JobEntry]:
        return self._state.jobs

    @property
    def revoked_keys(self) -> frozenset[str]:
        """The fingerprints of all keys that were ever revoked."""
        return self._state.revoked_keys

    @property
    def tokens(self) -> Mapping[str, TokenEntry]:
        return self._state.tokens

    def list_usable_tokens(self) -> dict[str, TokenEntry]:
        return {token_id: token for token_id, token in self.tokens.items() if token.is_usable}

    @property
    def deployments(self) -> DeploymentLog:
        return self._state.deployments

    def get_member(self, name: str) -> Member:
        return _get_by_name(self.members, name, "device", "mecfl devices")

    def get_job_entry(self, name: str) -> JobEntry:
        return _get_by_name(self.jobs, name, "job", "mecfl status")

    def append_event(self, event: Event, actor: str = "") -> None:
        """Sign, store and apply `event`. `actor` is the operator who caused it, if any."""
        with self.lock:
            state = self._state.copy()
            record = EventRecord(
                clock=state.clock + 1,
                time=time.time(),
                server=self.server_name,
                actor=actor,
                fact=event,  # the stored name of `event`
            )
            signed_record = SignedRecord.from_record(self._identity, record)
            self._database.add_records([signed_record])
            state.apply(signed_record)
            self._state = state
        self._notify_listeners()

    def merge_records(self, records: Sequence[SignedRecord]) -> None:
        """Verify and store a peer's records. They may precede local ones, so replay the log."""
        for signed_record in records:
            signed_record.verify(self._identity.root)
        with self.lock:
            self._database.add_records(records)
            self._state = self._replay_log()
        self._notify_listeners()

    def _replay_log(self) -> RegistryState:
        state = RegistryState()
        for signed_record in self._database.list_records():
            state.apply(signed_record)
        return state

    def _notify_listeners(self) -> None:
        for listener in self.on_change:
            listener()


def _get_by_name(entries: Mapping[str, _T], name: str, noun: str, list_command: str) -> _T:
    if name not in entries:
        matches = difflib.get_close_matches(name, entries, n=1)
        remedy = f"did you mean {matches[0]!r}?" if matches else f"`{list_command}` lists them"
        raise MecflError(f"there is no {noun} named {name!r}; {remedy}")
    return entries[name]
