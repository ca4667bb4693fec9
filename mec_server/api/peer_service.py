"""The `Peer` service, which other servers poll to replicate records and checkpoints."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import grpc

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.wire.endpoint_codec import decode_endpoints, encode_endpoints
from mec_core.wire.file_transfer import read_chunks
from mec_core.wire.v1 import peer_pb2 as pb
from mec_core.wire.v1.operator_pb2 import (
    Chunk,
    DownloadRequest,
    HistoryRequest,
    SubmitRequest,
    Text,
)
from mec_core.wire.v1.peer_pb2_grpc import PeerServicer, add_PeerServicer_to_server
from mec_server.api.checkpoint_reader import CheckpointReader
from mec_server.api.diagnosis import request_local_diagnosis
from mec_server.federation.registry import FederationRegistry
from mec_server.initialisation.initial_checkpoint import collect_summaries
from mec_server.jobs.scheduler import JobScheduler
from mec_server.monitoring.device_status import collect_local_telemetry
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.database import SECRET_SEED_KEY, Database
from mec_server.storage.weight_uploads import WeightUploadStore
from mec_server.transport.connection_registry import ConnectionRegistry
from mec_server.transport.grpc_fleet import GrpcFleet

RECORD_PAGE_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class PeerService(PeerServicer):
    database: Database
    registry: FederationRegistry
    checkpoint_store: CheckpointStore
    weight_uploads: WeightUploadStore
    connections: ConnectionRegistry
    peer_directory: PeerDirectory
    scheduler: JobScheduler

    @property
    def _checkpoint_reader(self) -> CheckpointReader:
        return CheckpointReader(self.registry, self.checkpoint_store)

    def add_to_server(self, server: grpc.Server) -> None:
        add_PeerServicer_to_server(self, server)

    def Poll(self, request: pb.PollRequest, context: grpc.ServicerContext) -> pb.News:
        self.peer_directory.update_identity(advertised=decode_endpoints(request.endpoints))
        return pb.News(
            records_digest=self.registry.digest,
            devices=self.connections.count_by_cluster(),
            training=self.scheduler.list_training_jobs(),
            endpoints=encode_endpoints(self.peer_directory.list_endpoints()),
            secret=int(self.database.get_setting(SECRET_SEED_KEY, "0")),
            heads=list(self._iter_heads()),
        )

    def Records(self, request: pb.RecordsRequest, context: grpc.ServicerContext) -> pb.RecordList:
        remote_ids, page, page_bytes = set(request.held), pb.RecordList(), 0
        for record in self.database.list_records():
            if record.id not in remote_ids and page_bytes < RECORD_PAGE_BYTES:
                message = page.records.add(
                    body=record.body, chain_pem=record.chain, signature=record.signature
                )
                page_bytes += message.ByteSize()
        return page

    def History(self, request: HistoryRequest, context: grpc.ServicerContext) -> Text:
        return self._checkpoint_reader.read_history_page(request)

    def Download(self, request: DownloadRequest, context: grpc.ServicerContext) -> Iterator[Chunk]:
        return self._checkpoint_reader.stream_latest_checkpoint(request.job, is_for_peer=True)

    def DownloadStart(self, request: Text, context: grpc.ServicerContext) -> Iterator[Chunk]:
        path = self.weight_uploads.get_path(request.text)
        if not path.exists():
            raise MecflError(f"this server has no uploaded weights named {request.text!r:.80}")
        return read_chunks(path.open("rb"))

    def Survey(self, request: SubmitRequest, context: grpc.ServicerContext) -> pb.Summaries:
        job = Job.parse(request.job_json, "the job")
        fleet = GrpcFleet(self.connections, self.registry, job.cluster)
        summaries, _ = collect_summaries(job, fleet)
        return pb.Summaries(
            summary_json={name: summary.to_wire_json() for name, summary in summaries.items()}
        )

    def Presence(self, request: pb.PollRequest, context: grpc.ServicerContext) -> Text:
        return Text(text=json.dumps(collect_local_telemetry(self.connections, self.scheduler)))

    def Diagnose(self, request: Text, context: grpc.ServicerContext) -> Text:
        return Text(text=request_local_diagnosis(request.text, self.connections, context.is_active))

    def _iter_heads(self) -> Iterator[pb.Head]:
        for job_name, entry in self.registry.jobs.items():
            # Read the epoch first, so that a concurrent rollback cannot give a discarded checkpoint
            # the new epoch.
            epoch = self.checkpoint_store.get_rollback_epoch(job_name)
            for model_id in self.checkpoint_store.list_all_model_ids(entry.job):
                if report := self.checkpoint_store.get_latest_report(model_id):
                    yield pb.Head(
                        track=model_id,
                        epoch=epoch,
                        round=report.round,
                        digest=report.digest,
                        opened=report.opened,
                        lineage=report.lineage,
                    )
