"""Downloads from one peer the checkpoints and round reports that this server lacks."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

import numpy as np
import structlog

from mec_core.errors import MecflError, ProtocolError
from mec_core.job.config import Job
from mec_core.wire.v1 import peer_pb2
from mec_server.replication.peer_client import GrpcPeerClient
from mec_server.replication.reference_updates import decode_reference_updates
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import RoundReport
from mec_server.storage.checkpoint_store import CheckpointStore, read_checkpoint

log = structlog.get_logger()


class CheckpointReceiver(Protocol):
    """The part of the job scheduler that replication uses."""

    def list_active_clusters(self) -> Collection[str]: ...

    def needs_checkpoint(self, model_id: str, remote_report: RoundReport) -> bool: ...

    def merge_remote_checkpoint(self, model_id: str, remote: Checkpoint, epoch: int) -> None: ...


class CheckpointReplicator:
    def __init__(
        self,
        peer_name: str,
        checkpoint_store: CheckpointStore,
        receiver: CheckpointReceiver,
        temporary_directory: Path,
    ) -> None:
        self._peer_name, self._checkpoint_store = peer_name, checkpoint_store
        self._receiver, self._temporary_directory = receiver, temporary_directory
        self._rejected_digests: dict[str, str] = {}  # by model ID, to avoid repeated downloads
        # By model ID and rollback epoch: the round up to which no report remains to be fetched.
        self._backfilled_rounds: dict[tuple[str, int], int] = {}

    def sync_model(self, client: GrpcPeerClient, head: peer_pb2.Head, job: Job) -> None:
        """Catch up with `head`, the peer's latest round of one of `job`'s models."""
        if head.epoch == self._checkpoint_store.get_rollback_epoch(job.name):
            self._sync_checkpoint(client, head, job)
            self._backfill_reports(client, head)

    def _sync_checkpoint(self, client: GrpcPeerClient, head: peer_pb2.Head, job: Job) -> None:
        model_id = head.track
        if self._rejected_digests.get(model_id) == head.digest:
            return
        report = RoundReport(
            head.round, head.digest, opened=head.opened, lineage=dict(head.lineage)
        )
        if not self._receiver.needs_checkpoint(model_id, report):
            return
        try:
            checkpoint = self._download_checkpoint(client, model_id)
            if checkpoint.plan.job.rounds > job.rounds:
                return  # the record that extended the job arrives with the next poll
            validate_remote_checkpoint(checkpoint, job)
        except MecflError as error:
            self._rejected_digests[model_id] = head.digest
            log.error(
                "peer checkpoint rejected", server=self._peer_name, job=model_id, reason=str(error)
            )
        else:
            self._receiver.merge_remote_checkpoint(model_id, checkpoint, head.epoch)

    def _download_checkpoint(self, client: GrpcPeerClient, model_id: str) -> Checkpoint:
        # The file is unlinked, so a crash leaves nothing on disk.
        with tempfile.TemporaryFile(dir=self._temporary_directory) as file:
            path = Path(f"/dev/fd/{file.fileno()}")
            client.download_checkpoint(model_id, path)
            return read_checkpoint(path)

    def _backfill_reports(self, client: GrpcPeerClient, head: peer_pb2.Head) -> None:
        """Fetch one page of the reports that precede the latest local checkpoint."""
        model_id, store = head.track, self._checkpoint_store
        local = store.get_latest_report(model_id)
        if local is None or local.opened != head.opened:
            return
        backfilled_round = self._backfilled_rounds.get((model_id, head.epoch), 0)
        if backfilled_round >= min(local.round, head.round):
            return
        backfilled_round = store.find_last_contiguous_round(model_id, backfilled_round)
        if backfilled_round < local.round and (
            reports := client.fetch_reports(model_id, backfilled_round)
        ):
            store.backfill_reports(model_id, reports)
            backfilled_round = min(local.round, reports[-1].round)
        self._backfilled_rounds[model_id, head.epoch] = backfilled_round


def validate_remote_checkpoint(checkpoint: Checkpoint, job: Job) -> None:
    """Raise `ProtocolError` unless `checkpoint` is a consistent, finite model of `job`."""
    report = checkpoint.report
    if checkpoint.plan.job.model_copy(update={"rounds": job.rounds}) != job:
        raise ProtocolError(f"its job settings differ from those submitted for {job.name!r}")
    if not 0 <= report.round <= job.rounds:
        raise ProtocolError(f"its round is {report.round}, expected 0 to {job.rounds}")
    if report.digest != checkpoint.weights.digest:
        raise ProtocolError("the digest in its report does not match its weights")
    has_empty_summary = any(min(s.examples, s.devices) < 1 for s in report.crews.values())
    if has_empty_summary or not report.lineage.keys() == report.crews.keys() >= report.sites.keys():
        raise ProtocolError("its lineage does not match its participant summaries")
    if not np.isfinite(checkpoint.weights.vector).all():
        raise ProtocolError("its weights contain values that are not finite")
    decode_reference_updates(checkpoint.state, checkpoint.plan)
