"""The operator's commands that extend or replace a job, or deploy its models."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from mec_core.errors import ConfigError, MecflError
from mec_core.job.config import Job
from mec_core.wire.file_transfer import read_chunks
from mec_core.wire.v1 import operator_pb2 as pb
from mec_server.deployment.manager import DeploymentManager
from mec_server.deployment.retraining import MAX_ROUND_COUNT
from mec_server.federation.registry import DesiredJobState, FederationRegistry, JobEntry
from mec_server.storage.checkpoint_store import CheckpointStore, get_job_name
from mec_server.storage.deployment_events import JobExtended, JobReplaced
from mec_server.storage.events import JobStateChanged


@dataclass(frozen=True)
class JobCommands:
    registry: FederationRegistry
    checkpoint_store: CheckpointStore
    deployments: DeploymentManager

    def build_resume_event(
        self, job_name: str, round_count: int
    ) -> tuple[JobStateChanged | JobExtended, str]:
        """Return the event and the message of `mecfl resume`. `round_count` is 0 if not given."""
        entry = self.registry.get_job_entry(job_name)
        job = entry.job
        if round_count:
            total = self._get_extended_round_count(job, round_count)
            message = f"{job.name} continues to round {total}."
            return JobExtended(job=job.name, rounds=total), message
        if self.checkpoint_store.is_done(job) and not job.retrain_every:
            raise MecflError(
                f"{job.name} has finished; `mecfl resume {job.name} --rounds N` trains it further"
            )
        return JobStateChanged(kind="resumed", job=job.name), f"Resumed {job.name}."

    def build_replacement_event(self, existing: JobEntry, job: Job) -> JobReplaced:
        """Return the event that gives `job` the name of `existing`, which must have failed."""
        has_spent_budget = existing.job.epsilon is not None and self._get_latest_round(existing.job)
        if existing.desired_state is not DesiredJobState.FAILED or has_spent_budget:
            raise ConfigError(f"a different job is already named {job.name!r}; choose a new name")
        if existing.added_round_count or get_job_name(job.start_from) == job.name:
            raise ConfigError(
                f"replacing {job.name!r} would discard its trained model; choose a new name"
            )
        return JobReplaced(job=job)

    def deploy_model(self, request: pb.DeployCommand, actor: str) -> pb.Text:
        if request.previous:
            cluster, request_id = self.deployments.restore_previous(request.cluster, actor)
            message = f"Restoring the previous model of cluster {cluster}."
        else:
            job = self.registry.get_job_entry(request.job).job
            round_number = request.round if request.HasField("round") else None
            checkpoints = self.deployments.load_job_checkpoints(job, round_number)
            cluster, action = job.cluster, "Deploying" if request.force else "Checking"
            request_id = self.deployments.request_deployment(
                job.name, cluster, checkpoints, actor, request.force
            )
            message = f"{action} {job.name} round {checkpoints[0].round}."
        reply = {"cluster": cluster, "request_id": request_id, "message": message}
        return pb.Text(text=json.dumps(reply))

    def stream_round(self, model_id: str, round_number: int) -> Iterator[pb.Chunk]:
        """Stream the model of one round: its checkpoint, or the copy that was deployed."""
        job = self.registry.get_job_entry(get_job_name(model_id)).job
        if model_id not in (model_ids := self.checkpoint_store.list_model_ids(job)):
            remedy = f"name one of {', '.join(model_ids)}" if model_ids else "wait until it starts"
            raise MecflError(f"{model_id} has no model; {remedy}")
        versions = self.deployments.versions
        path = versions.find_model_file(self.registry.deployments, model_id, round_number)
        return read_chunks(path.open("rb"))

    def _get_extended_round_count(self, job: Job, round_count: int) -> int:
        if job.epsilon is not None:
            raise ConfigError(
                f"{job.name} has one privacy budget, epsilon = {job.epsilon:g}, for its "
                f'{job.rounds} rounds; submit a new job with start_from = "{job.name}"'
            )
        if job.rounds + round_count > MAX_ROUND_COUNT:
            raise ConfigError(
                f"--rounds {round_count} would take {job.name} beyond {MAX_ROUND_COUNT:,} rounds"
            )
        return job.rounds + round_count

    def _get_latest_round(self, job: Job) -> int:
        store = self.checkpoint_store
        reports = map(store.get_latest_report, store.list_model_ids(job))
        return max((report.round for report in reports if report), default=0)
