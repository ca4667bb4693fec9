"""The `Operator` service, which `mecfl` and `mecfl.Client` call."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast, get_args

import grpc

from mec_core.errors import ConfigError, MecflError, ProtocolError
from mec_core.job.config import Job
from mec_core.pki.identity import Role
from mec_core.validation import require_valid_name
from mec_core.wire.file_transfer import read_chunks, write_chunks
from mec_core.wire.tokens import EnrolmentToken
from mec_core.wire.v1 import operator_pb2 as pb
from mec_core.wire.v1.operator_pb2_grpc import OperatorServicer, add_OperatorServicer_to_server
from mec_server.api.checkpoint_reader import CheckpointReader
from mec_server.api.diagnosis import request_diagnosis
from mec_server.api.job_commands import JobCommands
from mec_server.dashboard.http_server import DashboardServer
from mec_server.federation.membership import Membership
from mec_server.federation.registry import FederationRegistry, format_host_operator_name
from mec_server.initialisation.backbone import check_job_backbone
from mec_server.jobs.scheduler import JobScheduler
from mec_server.monitoring.views import MonitoringViews
from mec_server.privacy.composition import check_rollback, check_start_job
from mec_server.privacy.guarantees import describe_guarantees
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.rpc.interceptors import get_caller, get_caller_name
from mec_server.storage.checkpoint_store import CheckpointStore, get_job_name
from mec_server.storage.deployment_events import JobExtended
from mec_server.storage.events import (
    AuditEvent,
    JobRolledBack,
    JobStateChanged,
    JobSubmitted,
    MemberStatus,
    MemberStatusChanged,
)
from mec_server.storage.weight_uploads import WeightUploadStore, is_upload_name
from mec_server.transport.connection_registry import ConnectionRegistry

MAX_TOKEN_HOURS = 1_000_000

_STATUS_BY_ACTION: dict[pb.DeviceCommand.Action, MemberStatus] = {
    pb.DeviceCommand.REVOKE: "revoked",
    pb.DeviceCommand.QUARANTINE: "quarantined",
    pb.DeviceCommand.PARDON: "pardoned",
    pb.DeviceCommand.READMIT: "readmitted",
}


@dataclass(frozen=True, kw_only=True)
class OperatorService(OperatorServicer):
    membership: Membership
    checkpoint_store: CheckpointStore
    weight_uploads: WeightUploadStore
    connections: ConnectionRegistry
    peer_directory: PeerDirectory
    scheduler: JobScheduler
    views: MonitoringViews
    dashboard: DashboardServer | None

    @property
    def _registry(self) -> FederationRegistry:
        return self.membership.registry

    @property
    def _checkpoint_reader(self) -> CheckpointReader:
        return CheckpointReader(self._registry, self.checkpoint_store)

    @property
    def _job_commands(self) -> JobCommands:
        return JobCommands(self._registry, self.checkpoint_store, self.scheduler.deployments)

    def add_to_server(self, server: grpc.Server) -> None:
        add_OperatorServicer_to_server(self, server)

    def IssueToken(self, request: pb.TokenRequest, context: grpc.ServicerContext) -> pb.Text:
        _validate_token_request(request)
        role, cluster = cast(Role, request.role), request.cluster
        if role == "server":
            self.membership.authorise_server_token(get_caller(context))
        secret = self.membership.tokens.issue_token(
            role, cluster, request.uses, request.seconds, get_caller_name(context)
        )
        token = EnrolmentToken(
            root=self.membership.identity.root,
            secret=secret,
            role=role,
            server=self._registry.server_name,
            endpoints=self.peer_directory.list_endpoints(),
        )
        return pb.Text(text=token.encode())

    def ListTokens(self, request: pb.Text, context: grpc.ServicerContext) -> pb.Text:
        rows = [
            {
                "id": token_id,
                "role": token.issued.role,
                "cluster": token.issued.cluster,
                "remaining_uses": token.remaining_uses,
                "expires": token.issued.expires,
                "server": token.server_name,
                "created_by": token.created_by,
                "redeemed_by": token.redeemed_by,
            }
            for token_id, token in self._registry.list_usable_tokens().items()
        ]
        return pb.Text(text=json.dumps(rows))

    def CancelToken(self, request: pb.Text, context: grpc.ServicerContext) -> pb.Text:
        self.membership.tokens.cancel_token(request.text, get_caller_name(context))
        return pb.Text(text=f"Cancelled the token {request.text}.")

    def Submit(self, request: pb.SubmitRequest, context: grpc.ServicerContext) -> pb.Text:
        job, actor = Job.parse(request.job_json, "the job"), get_caller_name(context)
        check_job_backbone(job, self.weight_uploads.get_path)
        self._validate_start_from(job)
        guarantees = describe_guarantees(job, self._count_enrolled_devices(job.cluster))
        with self._registry.lock:
            existing = self._registry.jobs.get(job.name)
            if existing and existing.is_same_submission(job, json.loads(request.job_json)):
                job = existing.submitted_job
            if existing is None:
                self._registry.append_event(JobSubmitted(job=job), actor)
            elif existing.submitted_job != job:
                event = self._job_commands.build_replacement_event(existing, job)
                self._registry.append_event(event, actor)
            elif not existing.is_active:
                self._registry.append_event(JobStateChanged(kind="resumed", job=job.name), actor)
        self.scheduler.reconcile()
        if existing is None or existing.submitted_job != job:
            return pb.Text(text=f"Submitted {job.name}. {guarantees}".strip())
        return pb.Text(text=f"{job.name} was submitted before, and keeps its completed rounds.")

    def SteerJob(self, request: pb.JobCommand, context: grpc.ServicerContext) -> pb.Text:
        job = self._registry.get_job_entry(request.job).job
        event: JobStateChanged | JobRolledBack | JobExtended
        match request.action:
            case pb.JobCommand.STOP:
                event = JobStateChanged(kind="stopped", job=job.name)
                message = f"Stopped {job.name}; `mecfl resume` continues from its last round."
            case pb.JobCommand.RESUME:
                event, message = self._job_commands.build_resume_event(job.name, request.round)
            case pb.JobCommand.ROLLBACK:
                self._require_checkpoint(job, request.round)
                if job.epsilon and (latest := self.checkpoint_store.load_latest(job.name)):
                    check_rollback(latest.plan, latest.report, request.round)
                event = JobRolledBack(job=job.name, round=request.round)
                message = f"Rolled {job.name} back to round {request.round}."
            case _:
                raise ProtocolError(f"unknown job action {request.action}; upgrade the server")
        self._registry.append_event(event, get_caller_name(context))
        self.scheduler.reconcile()
        return pb.Text(text=message)

    def Deploy(self, request: pb.DeployCommand, context: grpc.ServicerContext) -> pb.Text:
        return self._job_commands.deploy_model(request, get_caller_name(context))

    def SteerDevice(self, request: pb.DeviceCommand, context: grpc.ServicerContext) -> pb.Text:
        member, actor = self._registry.get_member(request.name), get_caller_name(context)
        name, role = member.subject.name, member.subject.role
        if (status := _STATUS_BY_ACTION.get(request.action)) is None:
            raise ProtocolError(f"unknown device action {request.action}; upgrade the server")
        if member.revoked and status != "revoked":
            raise MecflError(f"{name} is permanently revoked; enrol it again with a new token")
        if status == "revoked":
            return pb.Text(text=self._revoke_member(name, actor))
        if role != "device" and status != "readmitted":
            raise MecflError(f"{name} is not a device; `mecfl devices` lists the devices")
        self._registry.append_event(MemberStatusChanged(kind=status, name=name), actor)
        return pb.Text(text=f"{name} is {status}.")

    def View(self, request: pb.ViewRequest, context: grpc.ServicerContext) -> pb.Text:
        view_json = self.views.render_view(request.kind, request.name, request.round)
        return pb.Text(text=view_json.decode())

    def Dashboard(self, request: pb.Text, context: grpc.ServicerContext) -> pb.Text:
        if self.dashboard is None:
            raise MecflError("this server's dashboard is off; start it without `--dashboard off`")
        access = self.dashboard.describe_access(self._registry.get_member(get_caller_name(context)))
        with suppress(OSError):  # the dashboard must be reachable even when the disk is full
            self._record_audit(context, "fetched a dashboard login")
        return pb.Text(text=json.dumps(access))

    def Diagnose(self, request: pb.Text, context: grpc.ServicerContext) -> pb.Text:
        results_json = request_diagnosis(
            request.text, self._registry, self.connections, self.peer_directory, context.is_active
        )
        return pb.Text(text=results_json)

    def History(self, request: pb.HistoryRequest, context: grpc.ServicerContext) -> pb.Text:
        return self._checkpoint_reader.read_history_page(request)

    def Download(
        self, request: pb.DownloadRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.Chunk]:
        if is_upload_name(request.job):
            if (path := self.connections.fetch_backbone(request.job)) is None:
                raise MecflError("no online server has the job's backbone; start the others")
            return read_chunks(path.open("rb"))
        if request.HasField("round"):
            chunks = self._job_commands.stream_round(request.job, request.round)
        else:
            reader = self._checkpoint_reader
            chunks = reader.stream_latest_checkpoint(request.job, is_for_peer=False)
        with suppress(OSError):  # the model must be downloadable even when the disk is full
            self._record_audit(context, "downloaded", request.job)
        return chunks

    def Upload(
        self, request_iterator: Iterator[pb.Chunk], context: grpc.ServicerContext
    ) -> pb.Text:
        name = self.weight_uploads.add(partial(write_chunks, request_iterator))
        self._record_audit(context, "uploaded", name)
        return pb.Text(text=name)

    def _revoke_member(self, name: str, actor: str) -> str:
        """Revoke `name`, and return a description of the effects."""
        servers = self._registry.members.keys() - self._registry.server_revocations.keys()
        is_host_operator = name in map(format_host_operator_name, servers)
        if name == actor and not is_host_operator:
            raise MecflError(f"{name} is your own identity; revoke it as another operator")
        token_ids = self.membership.revoke_member(name, actor)
        sentences = [f"{name} is revoked."]
        if is_host_operator:
            sentences.append("Its server replaces operator.json with a new key.")
        if token_ids:
            sentences.append(
                f"Cancelled the tokens that it created or used: {', '.join(token_ids)}."
            )
        return " ".join(sentences)

    def _validate_start_from(self, job: Job) -> None:
        """Require `start_from` to be an upload, JOB, or JOB/N for a job with automatic clusters."""
        if not job.start_from or is_upload_name(job.start_from):
            return
        source = self._registry.get_job_entry(get_job_name(job.start_from)).job
        check_start_job(job, source)
        has_cluster_suffix = job.start_from != source.name
        if has_cluster_suffix != source.auto_cluster:
            example = f"{source.name}/1" if source.auto_cluster else source.name
            raise ConfigError(
                f"start_from must name one model, such as {example!r}; got {job.start_from!r}"
            )

    def _count_enrolled_devices(self, cluster: str) -> int:
        return sum(
            (member.subject.role, member.subject.cluster) == ("device", cluster)
            for member in self._registry.members.values()
            if not member.revoked
        )

    def _require_checkpoint(self, job: Job, round_number: int) -> None:
        """Require every model of `job` to have a checkpoint of `round_number`."""
        store = self.checkpoint_store
        rounds_per_model = [set(store.list_rounds(each)) for each in store.list_model_ids(job)]
        stored_rounds = sorted(set.intersection(*rounds_per_model)) if rounds_per_model else []
        if round_number not in stored_rounds:
            choices = ", ".join(map(str, stored_rounds))
            remedy = f"choose one of {choices}" if choices else "it has not started"
            raise MecflError(f"{job.name} has no checkpoint of round {round_number}; {remedy}")

    def _record_audit(self, context: grpc.ServicerContext, action: str, subject: str = "") -> None:
        event = AuditEvent(action=action, subject=subject)
        self._registry.append_event(event, get_caller_name(context))


def _validate_token_request(request: pb.TokenRequest) -> None:
    if request.role not in get_args(Role):
        raise ConfigError(f"--role must be device, server or operator, got {request.role!r:.80}")
    if request.uses < 1:
        raise ConfigError(f"--uses must be at least 1, got {request.uses}")
    if not 0 < (hours := request.seconds / 3600) <= MAX_TOKEN_HOURS:
        raise ConfigError(f"--hours must be above 0 and at most {MAX_TOKEN_HOURS:,}, got {hours:g}")
    if request.cluster:
        if request.role != "device":
            raise ConfigError(f"--cluster requires --role device, got {request.role}; omit it")
        require_valid_name(request.cluster)
