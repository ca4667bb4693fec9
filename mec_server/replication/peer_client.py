"""The gRPC client of another server's peer service."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from pydantic import TypeAdapter

from mec_core.data.schema import DataSummary
from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.pki.identity import Endpoint
from mec_core.wire.endpoint_codec import encode_endpoints
from mec_core.wire.file_transfer import write_chunks
from mec_core.wire.v1 import operator_pb2, peer_pb2
from mec_core.wire.v1.peer_pb2_grpc import PeerStub
from mec_server.replication.peer_directory import PeerClient
from mec_server.rounds.report import RoundReport
from mec_server.storage.events import SignedRecord

STATUS_TIMEOUT_SECONDS = 1  # short, because an operator's command is waiting
CALL_TIMEOUT_SECONDS = 10
DIAGNOSIS_TIMEOUT_SECONDS = 580  # below the timeout of the operator's own call
TRANSFER_TIMEOUT_SECONDS = 3600

_REPORT_LIST_ADAPTER = TypeAdapter(list[RoundReport])


class GrpcPeerClient(PeerClient):
    """Calls beyond `PeerClient` raise `grpc.RpcError`, or `ValueError` on a closed channel."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._stub = PeerStub(channel)

    def collect_summaries(self, job: Job) -> Mapping[str, DataSummary]:
        with suppress(grpc.RpcError, ValueError, MecflError):
            request = operator_pb2.SubmitRequest(job_json=job.to_wire_json())
            reply = self._stub.Survey(request, timeout=job.deadline + CALL_TIMEOUT_SECONDS)
            summaries = reply.summary_json.items()
            return {name: DataSummary.parse(text, name) for name, text in summaries}
        return {}

    def fetch_device_status(self) -> Mapping[str, Mapping[str, Any]]:
        with suppress(grpc.RpcError, ValueError):
            reply = self._stub.Presence(peer_pb2.PollRequest(), timeout=STATUS_TIMEOUT_SECONDS)
            return dict(json.loads(reply.text))
        return {}

    def download_weights(self, name: str, path: Path) -> None:
        with suppress(grpc.RpcError, ValueError):
            request = operator_pb2.Text(text=name)
            write_chunks(self._stub.DownloadStart(request, timeout=TRANSFER_TIMEOUT_SECONDS), path)

    def request_diagnosis(self, device_name: str) -> str:
        try:
            request = operator_pb2.Text(text=device_name)
            return self._stub.Diagnose(request, timeout=DIAGNOSIS_TIMEOUT_SECONDS).text
        except (grpc.RpcError, ValueError) as error:
            cause = error.details() if isinstance(error, grpc.RpcError) else "the connection closed"
            raise MecflError(f"the server of {device_name} reports: {cause}") from None

    def poll(self, local_endpoints: Sequence[Endpoint]) -> peer_pb2.News:
        """Advertise `local_endpoints`, and return the peer's status and latest rounds."""
        request = peer_pb2.PollRequest(endpoints=encode_endpoints(local_endpoints))
        return self._stub.Poll(request, timeout=CALL_TIMEOUT_SECONDS)

    def fetch_records(self, known_ids: Iterable[bytes]) -> list[SignedRecord]:
        """Return one page of the peer's records that are not in `known_ids`, unverified."""
        request = peer_pb2.RecordsRequest(held=known_ids)
        page = self._stub.Records(request, timeout=TRANSFER_TIMEOUT_SECONDS).records
        return [SignedRecord(record.body, record.chain_pem, record.signature) for record in page]

    def download_checkpoint(self, model_id: str, path: Path) -> None:
        """Write the peer's latest checkpoint of `model_id` to `path`."""
        request = operator_pb2.DownloadRequest(job=model_id)
        write_chunks(self._stub.Download(request, timeout=TRANSFER_TIMEOUT_SECONDS), path)

    def fetch_reports(self, model_id: str, after_round: int) -> list[RoundReport]:
        """Return one page of the peer's reports that follow `after_round`."""
        request = operator_pb2.HistoryRequest(job=model_id, after=after_round)
        reply = self._stub.History(request, timeout=CALL_TIMEOUT_SECONDS)
        return _REPORT_LIST_ADAPTER.validate_json(reply.text)
