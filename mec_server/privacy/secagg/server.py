"""The server's side of SecAgg+ (Bell et al., 2020), for many cohorts concurrently.

Devices may drop out at any step. A sum that cannot be unmasked is aborted, and its masked inputs
reveal nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from mec_core.errors import ConfigError, MecflError
from mec_core.job.privacy_rules import MIN_MEMBER_COUNT
from mec_core.messages import Refusal, Reply
from mec_core.privacy.secagg.messages import (
    AdvertiseKeysRequest,
    EncryptedShares,
    PublicKeys,
    RevealedShares,
    ShareKeysRequest,
    UnmaskRequest,
)
from mec_core.privacy.secagg.neighbour_graph import MAX_MEMBER_COUNT
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.compression import EncodedVector
from mec_server.privacy.secagg.session import CohortSum, SecAggSession
from mec_server.rounds.fleet import Fleet, collect_replies
from mec_server.rounds.update_validation import get_absence_reason

MaskedInputCollector: TypeAlias = Callable[
    [Mapping[str, EncryptedShares]], Mapping[str, EncodedVector | Reason]
]
"""Sends each device a request with its shares. Returns its masked words, or why there are none."""

_Cohort: TypeAlias = tuple[str, ...]


class SecAggServer:
    """Computes masked sums on `fleet`.

    A cohort that is unchanged since the previous call exchanges the shares for its next sum while
    it unmasks the current one, which saves a round trip.
    """

    def __init__(self, fleet: Fleet) -> None:
        self.absent: dict[str, Reason] = {}  # the devices in no sum of the last `compute_sums`
        self._fleet = fleet
        self._timeout = 0.0
        self._unused_keys: dict[str, PublicKeys] = {}
        self._prepared_sessions: dict[_Cohort, SecAggSession] = {}
        self._previous_cohorts: set[_Cohort] = set()

    def compute_sums(
        self,
        cohorts: Sequence[Sequence[str]],
        collect_inputs: MaskedInputCollector,
        word_dtype: str,
        timeout: float,
    ) -> list[CohortSum]:
        """Return a sum for each cohort with enough survivors. `timeout` applies to each step."""
        self._timeout, self.absent = timeout, {}
        prepared, self._prepared_sessions = self._prepared_sessions, {}
        cohort_keys = [tuple(cohort) for cohort in cohorts]
        prepared_cohorts = [cohort for cohort in cohort_keys if cohort in prepared]
        sessions = [prepared[cohort] for cohort in prepared_cohorts]
        sessions += self._start_sessions([c for c in cohort_keys if c not in prepared])
        sums = self._finish_sessions(sessions, collect_inputs, word_dtype)
        if stale_cohorts := list(filter(self._has_failed_with_stale_keys, prepared_cohorts)):
            sessions = self._start_sessions(stale_cohorts)
            sums += self._finish_sessions(sessions, collect_inputs, word_dtype)
        self._previous_cohorts = set(cohort_keys)
        return sums

    def _has_failed_with_stale_keys(self, cohort: _Cohort) -> bool:
        """Prepared keys become stale when a worker process restarts or serves another job."""
        return all(name in self.absent for name in cohort) and any(
            self.absent[name].code is ReasonCode.SECAGG_KEYS_STALE for name in cohort
        )

    def _start_sessions(
        self, cohorts: Sequence[_Cohort], retry_stale_keys: bool = True
    ) -> list[SecAggSession]:
        """Run the first two steps: collect public keys, and then encrypted shares."""
        for name in (name for cohort in cohorts for name in cohort):
            self.absent.pop(name, None)
        public_keys, absent = self._collect_public_keys(cohorts)
        sessions = [SecAggSession(cohort, public_keys) for cohort in cohorts]
        valid_sessions = [
            session
            for session in sessions
            if MIN_MEMBER_COUNT <= len(session.survivors) <= MAX_MEMBER_COUNT
        ]
        requests = _merge_share_requests(valid_sessions, is_new_cohort=True)
        replies = collect_replies(self._fleet, requests, self._timeout)
        if retry_stale_keys and any(
            isinstance(reply, Refusal) and reply.is_retryable for reply in replies.values()
        ):
            return self._start_sessions(cohorts, retry_stale_keys=False)
        self.absent |= absent
        for session in valid_sessions:
            for name in session.survivors:
                if not session.accept_shares(name, replies.get(name)):
                    self.absent[name] = get_absence_reason(replies.get(name))
        return sessions

    def _collect_public_keys(
        self, cohorts: Sequence[_Cohort]
    ) -> tuple[dict[str, PublicKeys], dict[str, Reason]]:
        """Return unused public keys by device, and the reason for each device without any."""
        names = [name for cohort in cohorts for name in cohort]
        keys = {name: self._unused_keys.pop(name) for name in names if name in self._unused_keys}
        requests = dict.fromkeys((n for n in names if n not in keys), AdvertiseKeysRequest())
        replies = collect_replies(self._fleet, requests, self._timeout)
        keys |= {name: reply for name, reply in replies.items() if isinstance(reply, PublicKeys)}
        return keys, {n: get_absence_reason(replies.get(n)) for n in names if n not in keys}

    def _finish_sessions(
        self,
        sessions: Sequence[SecAggSession],
        collect_inputs: MaskedInputCollector,
        word_dtype: str,
    ) -> list[CohortSum]:
        """Run the last two steps: collect masked inputs, and then the shares that unmask them."""
        sessions = self._remove_dropouts(sessions)
        inputs = collect_inputs(
            {name: s.get_shares_for(name) for s in sessions for name in s.survivors}
        )
        self.absent |= {name: item for name, item in inputs.items() if isinstance(item, Reason)}
        vectors = {name: item for name, item in inputs.items() if isinstance(item, EncodedVector)}
        sessions = self._remove_dropouts(sessions)
        replies = self._request_unmasking(sessions)
        shares = {name: r for name, r in replies.items() if isinstance(r, RevealedShares)}
        sums = []
        for session in sessions:
            try:
                sums.append(session.unmask_sum(vectors, shares, word_dtype))
            except MecflError as error:
                for name in session.survivors:
                    if name not in shares:
                        self.absent[name] = get_absence_reason(replies.get(name))
                self._abort_session(session, str(error))
        return sums

    def _request_unmasking(self, sessions: Sequence[SecAggSession]) -> Mapping[str, Reply]:
        """Return the replies to the unmask requests, which also prepare the next sessions."""
        next_sessions = self._create_next_sessions(sessions)
        share_requests = _merge_share_requests(next_sessions, is_new_cohort=False)
        requests = {
            name: UnmaskRequest(
                survivors=tuple(session.survivors), next_share_request=share_requests.get(name)
            )
            for session in sessions
            for name in session.survivors
        }
        replies = collect_replies(self._fleet, requests, self._timeout)
        shares = {name: r for name, r in replies.items() if isinstance(r, RevealedShares)}
        self._unused_keys |= {name: reply.next_public_keys for name, reply in shares.items()}
        for session in next_sessions:
            if all(
                name in shares and session.accept_shares(name, shares[name].next_encrypted_shares)
                for name in session.survivors
            ):
                self._prepared_sessions[session.graph.members] = session
        return replies

    def _create_next_sessions(self, sessions: Sequence[SecAggSession]) -> list[SecAggSession]:
        """Return a new session for each cohort that is unchanged and has had no dropout."""
        stable_cohorts = [
            cohort
            for session in sessions
            if (cohort := session.graph.members) in self._previous_cohorts
            and len(session.survivors) == len(cohort)
        ]
        keys, _ = self._collect_public_keys(stable_cohorts)
        return [SecAggSession(c, keys) for c in stable_cohorts if keys.keys() >= set(c)]

    def _remove_dropouts(self, sessions: Sequence[SecAggSession]) -> list[SecAggSession]:
        """Update the survivors, and return the sessions that can continue. Abort the others."""
        remaining_sessions = []
        for session in sessions:
            graph = session.graph
            session.survivors = [name for name in session.survivors if name not in self.absent]
            if len(graph.members) > MAX_MEMBER_COUNT:
                raise ConfigError(
                    f"a sum has {len(graph.members):,} devices, and the limit is "
                    f"{MAX_MEMBER_COUNT:,}; lower participation"
                )
            if graph.can_unmask(session.survivors):
                remaining_sessions.append(session)
            else:
                cause = f"{len(session.survivors)} devices remained, of {graph.quorum} required"
                self._abort_session(session, cause)
        return remaining_sessions

    def _abort_session(self, session: SecAggSession, cause: str) -> None:
        """Mark the survivors as absent, with `cause` and the reason of one dropout."""
        if dropouts := [name for name in session.graph.members if name in self.absent]:
            cause += f"; {min(dropouts)}: {self.absent[min(dropouts)]}"
        for name in session.survivors:
            self.absent.setdefault(name, Reason(ReasonCode.SECAGG_ABORTED, cause))


def _merge_share_requests(
    sessions: Sequence[SecAggSession], *, is_new_cohort: bool
) -> dict[str, ShareKeysRequest]:
    return {
        name: request
        for session in sessions
        for name, request in session.create_share_requests(is_new_cohort=is_new_cohort).items()
    }
