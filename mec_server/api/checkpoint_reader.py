"""The `History` and `Download` methods, which the operator and peer services share."""

from collections.abc import Iterator
from dataclasses import dataclass

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.wire.file_transfer import read_chunks
from mec_core.wire.v1 import operator_pb2 as pb
from mec_server.federation.registry import FederationRegistry
from mec_server.storage.checkpoint_store import CheckpointStore, get_job_name


@dataclass(frozen=True)
class CheckpointReader:
    registry: FederationRegistry
    checkpoint_store: CheckpointStore

    def read_history_page(self, request: pb.HistoryRequest) -> pb.Text:
        self._get_job(request.job)  # raises if the job does not exist
        reports = self.checkpoint_store.read_report_page(request.job, request.after)
        return pb.Text(text=f"[{b','.join(reports).decode()}]")

    def stream_latest_checkpoint(self, model_id: str, is_for_peer: bool) -> Iterator[pb.Chunk]:
        """Only a peer may fetch the checkpoint that stores the assignment to automatic clusters."""
        job, store = self._get_job(model_id), self.checkpoint_store
        model_ids = store.list_all_model_ids(job) if is_for_peer else store.list_model_ids(job)
        report = store.get_latest_report(model_id) if model_id in model_ids else None
        if report is None:
            remedy = f"name one of {', '.join(model_ids)}" if model_ids else "wait until it starts"
            raise MecflError(f"{model_id} has no model; {remedy}")
        return read_chunks(store.get_path(model_id, report.round).open("rb"))

    def _get_job(self, model_id: str) -> Job:
        return self.registry.get_job_entry(get_job_name(model_id)).job
