"""The `Studies` service, which `mecfl tune` calls."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc

from mec_core.errors import MecflError
from mec_core.wire.file_transfer import read_chunks
from mec_core.wire.v1 import study_pb2 as pb
from mec_core.wire.v1.operator_pb2 import Chunk, Text
from mec_core.wire.v1.study_pb2_grpc import StudiesServicer, add_StudiesServicer_to_server
from mec_server.federation.registry import FederationRegistry
from mec_server.monitoring.study_status import StudyStatus
from mec_server.rpc.interceptors import get_caller_name
from mec_server.storage.events import AuditEvent
from mec_server.tuning.config import StudyConfig
from mec_server.tuning.manager import StudyManager
from mec_server.tuning.study_store import StudyStore


@dataclass(frozen=True)
class StudyService(StudiesServicer):
    registry: FederationRegistry
    study_manager: StudyManager
    load_status: Callable[[StudyStore], StudyStatus]

    def add_to_server(self, server: grpc.Server) -> None:
        add_StudiesServicer_to_server(self, server)

    def Start(self, request: Text, context: grpc.ServicerContext) -> Text:
        study = StudyConfig.parse(request.text, "the study")
        message = self.study_manager.submit_study(study)
        event = AuditEvent(action="tuned", subject=study.name)
        self.registry.append_event(event, get_caller_name(context))
        return Text(text=message)

    def Stop(self, request: Text, context: grpc.ServicerContext) -> Text:
        self._require_store(request.text)
        message = self.study_manager.stop_study(request.text)
        event = AuditEvent(action="stopped the study", subject=request.text)
        self.registry.append_event(event, get_caller_name(context))
        return Text(text=message)

    def Show(self, request: Text, context: grpc.ServicerContext) -> Text:
        store = self.study_manager.get_store(request.text)
        return Text(text=json.dumps(self.load_status(store)) if store.state_path.exists() else "")

    def Download(self, request: pb.TrialRequest, context: grpc.ServicerContext) -> Iterator[Chunk]:
        model_path = self._require_store(request.study).find_model_path(request.trial)
        return read_chunks(model_path.open("rb"))

    def _require_store(self, name: str) -> StudyStore:
        store = self.study_manager.get_store(name)
        if not store.state_path.exists():
            raise MecflError(f"there is no study named {name!r:.80}; `mecfl status` lists them")
        return store
