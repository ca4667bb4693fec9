"""Runs each cluster's deployment work in the background, and records operators' requests."""

import secrets
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Protocol

import structlog

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_server.deployment.cluster_worker import ClusterWorker
from mec_server.deployment.device_gate import DeviceGate
from mec_server.deployment.presence import ClusterPresence
from mec_server.deployment.versions import VersionStore, build_candidate
from mec_server.federation.registry import FederationRegistry
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.storage.checkpoint_store import format_cluster_model_id, read_checkpoint
from mec_server.storage.database import Database
from mec_server.storage.deployment_events import (
    DeploymentDecided,
    DeploymentRequested,
    DeploymentReverted,
)
from mec_server.transport.connection_registry import ConnectionRegistry

POLL_INTERVAL_SECONDS = 0.5  # heartbeats and timers send no notification
ERROR_DELAY_SECONDS = 10

log = structlog.get_logger()


class ClusterUsage(Protocol):
    """The part of the job scheduler that deployment uses."""

    @property
    def study_by_cluster(self) -> Collection[str]: ...

    def list_active_clusters(self) -> Collection[str]: ...

    def stop_idle_workers(self, cluster: str) -> None: ...


class DeploymentManager:
    def __init__(
        self,
        database: Database,
        registry: FederationRegistry,
        connections: ConnectionRegistry,
        versions: VersionStore,
    ) -> None:
        self.versions = versions
        self._database, self._registry, self._connections = database, registry, connections
        self._usage: ClusterUsage | None = None
        self._workers: dict[str, ClusterWorker] = {}  # by cluster
        self._threads: dict[str, threading.Thread] = {}  # by cluster, or "" for file replication
        self._worker_lock, self._file_lock = threading.Lock(), threading.Lock()
        self._work_requested, self._stop_requested = threading.Event(), threading.Event()
        self._dispatcher = threading.Thread(target=self._dispatch_until_stopped, daemon=True)
        registry.on_change.append(self.notify)
        connections.on_change.append(self.notify)

    def start(self, usage: ClusterUsage) -> None:
        self._usage = usage
        self._dispatcher.start()

    def stop(self) -> None:
        self._stop_requested.set()
        self.notify()
        self._dispatcher.join()
        for cluster, worker in self._workers.copy().items():
            worker.cancel()
            if thread := self._threads.get(cluster):
                thread.join()

    def notify(self) -> None:
        """Look for work now, for example because a job has finished."""
        self._work_requested.set()

    def get_gate(self, cluster: str) -> DeviceGate:
        return self._get_worker(cluster).gate

    def is_using_devices(self, cluster: str) -> bool:
        thread = self._threads.get(cluster)
        return bool(thread and thread.is_alive()) or self._get_worker(cluster).has_work()

    def request_deployment(
        self,
        name: str,
        cluster: str,
        checkpoints: Sequence[Checkpoint],
        actor: str = "",
        force: bool = False,
    ) -> str:
        """Queue the check of the job or study `name`, or deploy it at once if `force`.

        `checkpoints` has one entry, or one for each automatic cluster. Return the request's ID.
        """
        model_ids = [format_cluster_model_id(name, index) for index in range(len(checkpoints))]
        if not checkpoints[0].plan.job.auto_cluster:
            model_ids = [name]
        reports = {key: each.report for key, each in zip(model_ids, checkpoints, strict=True)}
        request_id = secrets.token_hex(8)
        with self._file_lock:
            candidate = self.versions.save_files(
                build_candidate(name, cluster, reports), checkpoints
            )
            event: DeploymentRequested | DeploymentDecided
            event = DeploymentRequested(id=request_id, candidate=candidate)
            if force:
                event = DeploymentDecided(
                    id=request_id,
                    candidate=candidate,
                    is_deployed=True,
                    detail="it was deployed with --force, without a check",
                    trigger="forced",
                )
            self._registry.append_event(event, actor)
        return request_id

    def load_job_checkpoints(self, job: Job, round_number: int | None) -> list[Checkpoint]:
        """Return the checkpoint of each model of `job`, at `round_number` or else the latest."""
        store, checkpoints = self.versions.checkpoint_store, []
        for model_id in store.list_model_ids(job):
            path = self.versions.find_model_file(self._registry.deployments, model_id, round_number)
            checkpoints.append(read_checkpoint(path))
        if not checkpoints:
            raise MecflError(f"{job.name} has no model; wait until it starts")
        return checkpoints

    def restore_previous(self, cluster: str, actor: str) -> tuple[str, str]:
        """Restore the deployment before the current one. Return the cluster and the request's ID.

        `cluster` may be empty if only one cluster has deployments.
        """
        with self._file_lock:
            deployments = self._registry.deployments.deployments
            if not cluster and len(deployments) > 1:
                names = ", ".join(sorted(deployments))
                raise MecflError(f"several clusters have models; give --cluster, one of {names}")
            cluster = cluster or next(iter(deployments), "")
            if len(stack := deployments.get(cluster, ())) < 2:
                subject = f"cluster {cluster!r:.80}" if cluster else "the federation"
                raise MecflError(
                    f"{subject} has no previous deployment; choose a version from `mecfl models`"
                )
            request_id = secrets.token_hex(8)
            event = DeploymentReverted(id=request_id, cluster=cluster, withdrawn_id=stack[-1].id)
            self._registry.append_event(event, actor)
        return cluster, request_id

    def _get_worker(self, cluster: str) -> ClusterWorker:
        def is_training() -> bool:
            return self._usage is not None and cluster in self._usage.list_active_clusters()

        with self._worker_lock:
            if cluster not in self._workers:
                presence = ClusterPresence(
                    cluster, self._registry, self._connections, self.versions.peer_directory
                )
                self._workers[cluster] = ClusterWorker(
                    presence, self._database, self.versions, self._file_lock, is_training
                )
            return self._workers[cluster]

    def _dispatch_until_stopped(self) -> None:
        pruned_files: set[str] | None = None
        while not self._stop_requested.is_set():
            self._work_requested.clear()
            try:
                self._start_due_threads()
                with self._file_lock:
                    if (files := self._registry.deployments.list_files()) != pruned_files:
                        self.versions.weight_uploads.prune_deployed_files(files)
                        pruned_files = files
            except (MecflError, OSError) as error:
                log.error("cannot manage deployments; retrying", reason=str(error))
                self._stop_requested.wait(ERROR_DELAY_SECONDS)
            self._work_requested.wait(POLL_INTERVAL_SECONDS)

    def _start_due_threads(self) -> None:
        assert self._usage is not None
        if self.versions.list_missing_files(self._registry.deployments.list_files()):
            self._start_thread("", self._download_missing_files)
        for cluster in self._connections.count_by_cluster():
            # A study measures the devices' costs, which a deployment would distort.
            if cluster not in self._usage.study_by_cluster and self._get_worker(cluster).has_work():
                self._start_thread(cluster, partial(self._run_worker, cluster))

    def _start_thread(self, key: str, function: Callable[[], None]) -> None:
        def run_function() -> None:
            try:
                function()
            except Exception:
                log.exception("deployment failed; retrying")
                self._stop_requested.wait(ERROR_DELAY_SECONDS)

        if not ((thread := self._threads.get(key)) and thread.is_alive()):
            thread = threading.Thread(target=run_function, daemon=True)
            thread.start()
            self._threads[key] = thread

    def _run_worker(self, cluster: str) -> None:
        assert self._usage is not None
        worker = self._get_worker(cluster)
        while not self._stop_requested.is_set() and worker.has_work():
            worker.run_tasks()
            self._stop_requested.wait(0.02)
        self._usage.stop_idle_workers(cluster)

    def _download_missing_files(self) -> None:
        for name in self.versions.list_missing_files(self._registry.deployments.list_files()):
            self.versions.download_file(name)
        self._stop_requested.wait(1)
