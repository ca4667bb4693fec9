"""Decides when a running model merges the checkpoints received from peers, or waits for one."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import structlog

from mec_core.job.config import Job
from mec_core.messages import Update
from mec_server.aggregation.base import Defence
from mec_server.replication.checkpoint_merge import merge_checkpoints
from mec_server.replication.lineage import (
    are_disjoint_sites,
    has_unmerged_rounds,
    increment_lineage,
    subtract_lineage,
)
from mec_server.replication.reference_updates import (
    ReferenceRound,
    decode_reference_updates,
    encode_reference_updates,
    remove_reference_updates,
    supports_reference_updates,
)
from mec_server.replication.site_monitor import SiteMonitor
from mec_server.replication.site_screening import (
    compute_distance,
    is_smaller_site,
    is_smaller_site_ahead,
    summarise_rejections,
)
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import ParticipantSummary

# Reference updates expire this many local rounds after the next merge was due.
REFERENCE_GRACE_ROUNDS = 2

log = structlog.get_logger()


class MergePolicy(RoundCallback):
    """Holds the peers' pending checkpoint. As a callback, it adds local rounds to the lineage."""

    def __init__(self, server_name: str, site_monitor: SiteMonitor) -> None:
        self.pending_checkpoint: Checkpoint | None = None  # the merge of all queued checkpoints
        self._server_name, self._site_monitor = server_name, site_monitor
        self._lock = threading.Lock()
        self._rounds_since_merge = 0
        self._merged_peer_round: int | None = None  # the round of the last merged checkpoint
        # By server name. The pending ones take effect when their checkpoint is merged.
        self._pending_references: dict[str, Sequence[Update]] = {}
        self._references: dict[str, Sequence[Update]] = {}
        self._round = ReferenceRound()
        self._parent: Checkpoint | None = None

    def wrap_defence(self, defence: Defence, job: Job) -> Defence:
        """Return `defence`, extended to screen local updates with a larger site's."""
        if not supports_reference_updates(job):
            return defence
        return replace(
            defence,
            screen=lambda updates: self._round.screen_updates(defence, updates),
            aggregate=lambda updates, screening: self._round.aggregate_updates(
                defence, updates, screening
            ),
        )

    def on_round_start(self, checkpoint: Checkpoint) -> None:
        self._parent = checkpoint
        if self._rounds_since_merge >= checkpoint.plan.job.merge_every + REFERENCE_GRACE_ROUNDS:
            self._references = {}
        self._round = ReferenceRound([u for each in self._references.values() for u in each])

    def on_round_end(self, checkpoint: Checkpoint) -> Checkpoint:
        assert self._parent is not None
        self._rounds_since_merge += 1
        checkpoint = increment_lineage(checkpoint, self._parent.report, self._server_name)
        state = remove_reference_updates(checkpoint.state)
        if site_size := self._site_monitor.get_local_size():
            summary = self._describe_site(checkpoint, self._parent, site_size)
            crews = {**checkpoint.report.crews, self._server_name: summary}
            checkpoint = checkpoint.replace_report(crews=crews)
            if self._site_monitor.has_smaller_site():
                updates = self._round.local_updates
                state = {**state, **encode_reference_updates(self._server_name, updates)}
        self._round, self._parent = ReferenceRound(), None  # releases their memory
        return replace(checkpoint, state=state)

    def enqueue(self, remote: Checkpoint) -> None:
        """Queue a peer's validated checkpoint. Any thread may call this."""
        local_size, crews = self._site_monitor.get_local_size(), remote.report.crews
        references = {
            name: updates
            for name, updates in decode_reference_updates(remote.state, remote.plan).items()
            if name != self._server_name and name in crews and crews[name].site_size > local_size
        }
        remote = replace(remote, state=remove_reference_updates(remote.state))
        with self._lock:
            pending = self.pending_checkpoint
            self.pending_checkpoint = merge_checkpoints(pending, remote) if pending else remote
            self._pending_references |= references

    def should_wait(self, local: Checkpoint) -> bool:
        """Return whether this site can neither train nor merge before a larger site advances.

        Otherwise a few fast devices would train most rounds, with nothing to be screened against.
        """
        if not self._is_paced(local):
            return False
        remote = self.pending_checkpoint
        if remote is None or not has_unmerged_rounds(remote.report, local.report):
            return True
        # The larger site merges first. If this site did, its change would be diluted twice.
        return bool(subtract_lineage(local.report, remote.report)) and not remote.is_final

    def merge_if_due(self, local: Checkpoint, is_idle: bool) -> Checkpoint | None:
        """Return `local` merged with the pending checkpoint, or None if nothing is to be merged.

        A merge is due after `merge_every` local rounds, or at once if the model `is_idle`. While
        it is not idle, a smaller site that is ahead is merged once the larger one has caught up.
        """
        is_due = self._rounds_since_merge >= local.plan.job.merge_every or self._is_paced(local)
        with self._lock:
            if (remote := self.pending_checkpoint) is None:
                return None
            if not is_idle and (not is_due or is_smaller_site_ahead(local.report, remote.report)):
                return None
            references, self._pending_references = self._pending_references, {}
            self.pending_checkpoint = None
        merged = merge_checkpoints(self._record_growth(local, remote), remote)
        if merged is local:
            return None
        if local.plan.data != remote.plan.data:  # a smaller site waits until the layouts agree
            self._references, self._merged_peer_round = {}, None
        else:
            if self._references and self._rounds_since_merge:
                # Only the local state has the history of the local devices.
                merged = replace(merged, state={**local.state, **merged.privacy_state})
            self._references |= references
            self._merged_peer_round = remote.round
        self._rounds_since_merge = 0
        _log_site_changes(local, merged)
        return merged

    def has_other_site_finished(self, local: Checkpoint) -> bool:
        """Return whether a site that is not smaller than this one has run the final round."""
        remote, server_name = self.pending_checkpoint, self._server_name
        if remote is None or remote.round < local.plan.job.rounds:
            return False
        if server_name not in local.report.lineage:
            return False
        # Compare as if this server had run one round that `remote` lacks.
        lineage = {server_name: remote.report.lineage.get(server_name, 0) + 1}
        report = replace(local.report, lineage=lineage)
        return are_disjoint_sites(report, remote.report) and not is_smaller_site(
            remote.report, report
        )

    def _is_paced(self, local: Checkpoint) -> bool:
        """Return whether this site has run all rounds that the larger site's progress permits."""
        if not self._site_monitor.is_larger_site_training():
            return False
        peer_round = self._merged_peer_round
        return peer_round is None or local.round >= peer_round + local.plan.job.merge_every

    def _record_growth(self, local: Checkpoint, remote: Checkpoint) -> Checkpoint:
        """If `local` has grown and is yet to train, give it a round so that a merge keeps it."""
        if (
            local.weights.layout.size <= remote.weights.layout.size
            or subtract_lineage(local.report, remote.report)
            or not subtract_lineage(remote.report, local.report)
        ):
            return local
        return increment_lineage(local, local.report, self._server_name)

    def _describe_site(
        self, checkpoint: Checkpoint, parent: Checkpoint, site_size: int
    ) -> ParticipantSummary:
        summary = checkpoint.report.crews[self._server_name]
        previous = parent.report.crews.get(self._server_name, summary)
        return replace(
            summary,
            examples=max(1, round(summary.examples * self._round.relative_weight)),
            site_size=site_size,
            step_norm=compute_distance(checkpoint.weights, parent.weights) or previous.step_norm,
            has_references=bool(self._round.references),
            rejection=summarise_rejections(checkpoint.report.verdicts),
        )


def _log_site_changes(local: Checkpoint, merged: Checkpoint) -> None:
    for name, outcome in merged.report.sites.items():
        previous = local.report.sites.get(name)
        if outcome.code and outcome.code != (previous and previous.code):
            job_name = merged.plan.job.name
            log.warning("site screened out", job=job_name, server=name, reason=outcome.reason)
