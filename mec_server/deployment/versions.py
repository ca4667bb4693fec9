"""Builds deployment candidates from checkpoints, and keeps their files apart from training."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import xxhash

from mec_core.deployment import ModelVersion
from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_server.federation.deployment_log import Decision, DeploymentLog
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import RoundReport
from mec_server.storage.checkpoint_store import CheckpointStore, read_checkpoint, write_checkpoint
from mec_server.storage.deployment_events import Candidate, CandidateModel
from mec_server.storage.weight_uploads import DEPLOYED_PREFIX, WeightUploadStore


@dataclass(frozen=True)
class FinishedJob:
    """The final models of a job. `id` identifies the automatic decision on them."""

    id: str
    candidate: Candidate
    finished_at: float  # Unix time

    def find_decision(self, log: DeploymentLog) -> Decision | None:
        """Return the job's latest automatic decision, if it is on these models."""
        latest = log.automatic_decisions.get(self.candidate.job)
        return latest if latest and latest.id.partition(".")[0] == self.id else None

    def create_decision_id(self, log: DeploymentLog) -> str:
        """Return an ID that `log` lacks, since it ignores a repeated one.

        Models are decided on again if, in a network partition, another server decided on its own.
        """
        latest = log.automatic_decisions.get(self.candidate.job)
        if latest is None or log.find_decision(self.id) is None:
            return self.id
        return f"{self.id}.{xxhash.xxh3_64_hexdigest(latest.id.encode())}"


def find_finished_models(checkpoint_store: CheckpointStore, job: Job) -> FinishedJob | None:
    """Return None unless `job` has trained all its rounds, under a release that has deployments."""
    if not (job.rounds and checkpoint_store.is_done(job)):
        return None
    reports = {
        model_id: report
        for model_id in checkpoint_store.list_model_ids(job)
        if (report := checkpoint_store.get_latest_report(model_id))
    }
    finish_times = [report.finished_at for report in reports.values()]
    if not (finish_times and all(finish_times)):
        return None
    candidate = build_candidate(job.name, job.cluster, reports)
    key = repr([(model_id, r.round, r.digest, r.finished_at) for model_id, r in reports.items()])
    return FinishedJob(xxhash.xxh3_64_hexdigest(key.encode()), candidate, max(finish_times))


def build_candidate(name: str, cluster: str, reports: Mapping[str, RoundReport]) -> Candidate:
    """Return a candidate without files, from the report of each model ID."""
    models = [
        CandidateModel(
            version=ModelVersion(model_id=model_id, round=report.round, digest=report.digest),
            metrics={key: value for key, value in report.meta.items() if math.isfinite(value)},
        )
        for model_id, report in reports.items()
    ]
    return Candidate(job=name, cluster=cluster, models=tuple(models))


@dataclass(frozen=True)
class VersionStore:
    """The files of deployed models. Pruning and rollbacks do not affect them."""

    checkpoint_store: CheckpointStore
    weight_uploads: WeightUploadStore
    peer_directory: PeerDirectory

    def save_files(self, candidate: Candidate, checkpoints: Sequence[Checkpoint]) -> Candidate:
        """Store the checkpoint of each model, and return `candidate` with the file names."""
        models = []
        for model, checkpoint in zip(candidate.models, checkpoints, strict=True):
            write_file = partial(write_checkpoint, checkpoint=replace(checkpoint, state={}))
            name = self.weight_uploads.add(write_file, DEPLOYED_PREFIX)
            models.append(model.model_copy(update={"file": name}))
        return candidate.model_copy(update={"models": tuple(models)})

    def load_model(self, model: CandidateModel) -> Checkpoint:
        """Load `model` from its own file if it has one, and otherwise from its job's checkpoint."""
        version = model.version
        path = self.checkpoint_store.get_path(version.model_id, version.round)
        if model.file:
            path = self.weight_uploads.get_path(model.file)
        checkpoint = read_checkpoint(path)
        if checkpoint.weights.digest != version.digest:
            raise MecflError(f"the checkpoint of {version} was replaced by a rollback or a merge")
        return checkpoint

    def find_model_file(self, log: DeploymentLog, model_id: str, round_number: int | None) -> Path:
        """Return the file of a round, or of the latest one: its checkpoint, or a deployed copy."""
        stored_rounds = self.checkpoint_store.list_rounds(model_id)
        if round_number is None and (report := self.checkpoint_store.get_latest_report(model_id)):
            round_number = report.round
        if round_number is not None and round_number in stored_rounds:
            return self.checkpoint_store.get_path(model_id, round_number)
        deployed_files = {
            model.version.round: self.weight_uploads.get_path(model.file)
            for decisions in log.deployments.values()
            for decision in decisions
            for model in decision.candidate.models
            if model.version.model_id == model_id
        }
        if (
            round_number is not None
            and (path := deployed_files.get(round_number))
            and path.exists()
        ):
            return path
        choices = ", ".join(map(str, sorted({*stored_rounds, *deployed_files})))
        raise MecflError(
            f"{model_id} has no checkpoint of round {round_number}; choose one of {choices}"
        )

    def list_missing_files(self, names: Collection[str]) -> list[str]:
        return [name for name in names if not self.weight_uploads.get_path(name).exists()]

    def download_file(self, name: str) -> None:
        """Copy a model file from the first live peer that has it."""
        for peer in self.peer_directory.get_live_peers().values():
            with suppress(MecflError):  # this peer does not have the file
                download = partial(peer.client.download_weights, name)
                if self.weight_uploads.add(download, DEPLOYED_PREFIX) == name:
                    return
