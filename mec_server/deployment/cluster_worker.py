"""The deployment work of one cluster: delivering, checking, and looking for new data."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import structlog

from mec_core.errors import MecflError
from mec_core.export.serialisation import CorruptModelError
from mec_core.validation import sanitise_text
from mec_server.clustering.cluster_fleet import ClusterFleet
from mec_server.deployment.checker import CandidateChecker, CheckFailedError
from mec_server.deployment.delivery import IDLE_TIMEOUT_SECONDS, ModelDelivery
from mec_server.deployment.device_gate import DeviceGate
from mec_server.deployment.device_requests import ModelAssigner
from mec_server.deployment.presence import ClusterPresence
from mec_server.deployment.quality_check import CheckResult
from mec_server.deployment.retraining import DataSnapshotStore, RetrainingSchedule
from mec_server.deployment.versions import VersionStore, find_finished_models
from mec_server.federation.registry import JobEntry
from mec_server.initialisation.initial_checkpoint import collect_summaries
from mec_server.rounds.fleet import JobCancelledError
from mec_server.storage.database import Database
from mec_server.storage.deployment_events import Candidate, DeploymentDecided
from mec_server.transport.grpc_fleet import GrpcFleet

RETRY_INTERVAL_SECONDS = 2
MAX_CHECK_ATTEMPT_COUNT = 3  # while the boards reply, and none with a score

log = structlog.get_logger()


@dataclass(frozen=True)
class PendingCheck:
    id: str
    candidate: Candidate
    trigger: Literal["automatic", "requested"]


class ClusterWorker:
    """Each method but `has_work` and `cancel` is called by one thread at a time.

    `file_lock` is held from storing a model file until the event that refers to it is recorded.
    """

    def __init__(
        self,
        presence: ClusterPresence,
        database: Database,
        versions: VersionStore,
        file_lock: threading.Lock,
        is_training: Callable[[], bool],
    ) -> None:
        self.gate = DeviceGate(presence.list_idle_devices)
        self._presence, self._registry = presence, presence.registry
        self._versions, self._file_lock, self._is_training = versions, file_lock, is_training
        self._fleet = GrpcFleet(presence.connections, presence.registry, presence.cluster)
        assigner = ModelAssigner(versions.checkpoint_store, database.get_secret_seed)
        snapshots = DataSnapshotStore(database)
        self._delivery = ModelDelivery(presence, self.gate, versions, assigner)
        self._checker = CandidateChecker(presence, self.gate, versions, assigner, snapshots)
        self._retraining = RetrainingSchedule(self._registry, versions.checkpoint_store, snapshots)
        self._check_failure_counts = Counter[str]()  # by decision ID
        self._retry_at = 0.0

    def has_work(self) -> bool:
        return time.monotonic() >= self._retry_at and bool(self._list_tasks())

    def run_tasks(self) -> None:
        """Run each task that is due, once."""
        for task in self._list_tasks():
            try:
                task()
            except JobCancelledError:
                return
            except (MecflError, OSError) as error:
                log.warning("deployment delayed", cluster=self._presence.cluster, reason=str(error))
                self._retry_at = time.monotonic() + RETRY_INTERVAL_SECONDS
        if not self._is_training():
            self._fleet.drain_traffic()  # or it would count towards the next job's first round

    def cancel(self) -> None:
        self._fleet.cancel()
        self.gate.cancel()

    def _list_tasks(self) -> list[Callable[[], None]]:
        """Return the tasks that are due. Delivery is first, so that a check compares with it."""
        presence, tasks = self._presence, list[Callable[[], None]]()
        deployment = self._registry.deployments.get_current(presence.cluster)
        if deployment and self._delivery.list_outdated_devices(deployment):
            may_probe = not self._is_training()
            tasks.append(
                partial(self._delivery.send_deployment, deployment, self._fleet, may_probe)
            )
        is_coordinator = presence.find_coordinator() == self._registry.server_name
        if not is_coordinator or presence.are_devices_arriving():
            return tasks
        entries = [
            each for each in self._registry.jobs.values() if each.job.cluster == presence.cluster
        ]
        if check := self._find_pending_check(entries):
            tasks.append(partial(self._run_check, check))
        elif not self._is_training() and (
            entry := next(filter(self._retraining.is_due, entries), None)
        ):
            tasks.append(partial(self._check_for_new_data, entry))
        return tasks

    def _find_pending_check(self, entries: list[JobEntry]) -> PendingCheck | None:
        deployments = self._registry.deployments
        for job in (entry.job for entry in entries if entry.job.deploy == "auto"):
            finished = find_finished_models(self._versions.checkpoint_store, job)
            # While another site runs its last round, the final model is not yet merged.
            if (
                finished
                and not finished.find_decision(deployments)
                and not self._presence.peer_directory.is_training(job.name)
            ):
                decision_id = finished.create_decision_id(deployments)
                return PendingCheck(decision_id, finished.candidate, "automatic")
        for request_id, candidate in deployments.requests.items():
            files = [model.file for model in candidate.models]
            if (
                candidate.cluster == self._presence.cluster
                and not self._versions.list_missing_files(files)
            ):
                return PendingCheck(request_id, candidate, "requested")
        return None

    def _run_check(self, check: PendingCheck) -> None:
        candidate = check.candidate
        deployed = self._registry.deployments.get_current(candidate.cluster)
        try:
            checkpoints = [self._versions.load_model(model) for model in candidate.models]
            result = self._checker.check_candidate(candidate, checkpoints, deployed, self._fleet)
        except (CheckFailedError, CorruptModelError, FileNotFoundError) as error:
            self._check_failure_counts[check.id] += 1
            if self._check_failure_counts[check.id] < MAX_CHECK_ATTEMPT_COUNT:
                raise
            result = CheckResult(False, sanitise_text(str(error)))
        self._check_failure_counts.pop(check.id, None)
        with self._file_lock:
            if self._registry.deployments.get_current(candidate.cluster) != deployed:
                return  # an operator deployed another model meanwhile, so compare with that one
            if result.passed and check.trigger == "automatic":
                candidate = self._versions.save_files(candidate, checkpoints)
            event = DeploymentDecided(
                id=check.id,
                candidate=candidate,
                is_deployed=result.passed,
                detail=result.detail,
                trigger=check.trigger,
            )
            self._registry.append_event(event)
        event_name = "model deployed" if result.passed else "model not deployed"
        log.info(event_name, job=candidate.job, model=str(candidate), reason=result.detail)

    def _check_for_new_data(self, entry: JobEntry) -> None:
        with self.gate.reserve(self._presence.list_idle_devices(), IDLE_TIMEOUT_SECONDS) as devices:
            summaries, _ = collect_summaries(entry.job, ClusterFleet(self._fleet, lambda: devices))
        self._retraining.start_cycle_if_needed(entry, summaries)
