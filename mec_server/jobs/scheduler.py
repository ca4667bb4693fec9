"""Reconciles the running jobs with the registry. Each cluster runs one job or study at a time."""

import threading
from collections.abc import Callable, Collection, Mapping

import structlog

from mec_core.errors import MecflError
from mec_core.reasons import Reason
from mec_server.federation.registry import JobEntry
from mec_server.jobs.dependencies import JobDependencies
from mec_server.jobs.model_runner import ModelRunner
from mec_server.jobs.runner import JobRunner
from mec_server.jobs.waiter import JobWaiter
from mec_server.replication.checkpoint_merge import merge_checkpoints
from mec_server.replication.lineage import has_unmerged_rounds
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import RoundReport
from mec_server.transport.grpc_fleet import GrpcFleet

RETRY_INTERVAL_SECONDS = 5
MAX_WORKER_IDLE_SECONDS = 60  # for a shorter pause, restarting the workers would cost more
UNPRUNED_JOB_COUNT = 10  # the most recently finished jobs, which can still be rolled back

log = structlog.get_logger()


class JobScheduler:
    """Starts and stops job runners, applies rollbacks, and receives peers' checkpoints."""

    def __init__(self, dependencies: JobDependencies) -> None:
        # By cluster. The mapping is replaced, never mutated, so readers need no lock.
        self.runners: Mapping[str, JobRunner] = {}
        self.study_by_cluster: dict[str, str] = {}  # the study that has reserved each cluster
        self.deployments = dependencies.deployments
        self._study_waiters: dict[str, JobWaiter] = {}  # same keys as `study_by_cluster`
        self._dependencies = dependencies
        self._registry, self._checkpoints = dependencies.registry, dependencies.checkpoint_store
        self._lock = threading.Lock()
        self._reconcile_requested = threading.Event()
        self._is_stopping = False
        self._clusters_with_workers: set[str] = set()  # whose devices may have a worker process
        self._thread = threading.Thread(target=self._reconcile_until_stopped, daemon=True)
        dependencies.registry.on_change.append(self._reconcile_requested.set)
        dependencies.connections.on_change.append(self._notify_runners)

    def start(self) -> None:
        self.reconcile()
        self._thread.start()

    def stop(self) -> None:
        with self._lock:
            self._is_stopping = True
            self._stop_runners(lambda runner: True)
        self._reconcile_requested.set()
        self._thread.join()

    def reconcile(self) -> None:
        """Apply the registry. On return, every stop and rollback so far has taken effect."""
        with self._lock:
            if self._is_stopping:
                return
            entries = self._registry.jobs
            self._stop_runners(
                lambda runner: runner.has_ended or runner.entry != entries[runner.job.name]
            )
            for entry in entries.values():
                self._apply_rollbacks(entry)
            self._stop_runners(self._should_preempt)
            for entry in sorted(entries.values(), key=lambda entry: entry.is_retraining):
                if self._should_start(entry):
                    runner = JobRunner(entry, self._dependencies, self._reconcile_requested.set)
                    self.runners = {**self.runners, entry.job.cluster: runner}
            for cluster in self._clusters_with_workers - self.runners.keys():
                # Otherwise the deployment needs the workers, and stops them afterwards.
                if not self.deployments.is_using_devices(cluster):
                    self._stop_workers(cluster)
                self._prune_old_jobs()
            self._clusters_with_workers = set(self.runners)
        self._notify_runners()
        self.deployments.notify()

    def stop_idle_workers(self, cluster: str) -> None:
        """Stop the worker processes of the cluster's devices, unless any may still be needed."""
        with self._lock:
            connections = self._dependencies.get_presence(cluster).get_local_connections()
            is_any_busy = any(connection.is_busy for connection in connections.values())
            is_retraining_soon = any(
                0 < entry.job.retrain_interval_seconds <= MAX_WORKER_IDLE_SECONDS
                for entry in self._registry.jobs.values()
                if entry.is_active and entry.job.cluster == cluster
            )
            is_in_use = cluster in self.runners or cluster in self.study_by_cluster
            if not (is_any_busy or is_retraining_soon or is_in_use):
                self._stop_workers(cluster)

    def reserve_cluster(self, cluster: str, study_name: str, waiter: JobWaiter) -> bool:
        """Reserve `cluster` for a study. Return False if a job or another study is using it."""
        with self._lock:
            if cluster in self.runners or cluster in self._clusters_with_workers:
                return False
            is_deploying = self.deployments.is_using_devices(cluster)
            if is_deploying and cluster not in self.study_by_cluster:
                return False
            if self.study_by_cluster.setdefault(cluster, study_name) != study_name:
                return False
            self._study_waiters[cluster] = waiter
            return True

    def release_cluster(self, cluster: str, study_name: str) -> None:
        """End the study's reservation of `cluster`, if it has one."""
        if self.study_by_cluster.get(cluster) == study_name:
            self._stop_workers(cluster)
            del self._study_waiters[cluster], self.study_by_cluster[cluster]
            self._reconcile_requested.set()

    def get_device_reasons(self) -> dict[str, Reason]:
        """Return, by device name, why a waiting job or study cannot use the device."""
        waiters = [runner.waiter for runner in self.runners.values()]
        waiters += self._study_waiters.copy().values()
        return {name: reason for each in waiters for name, reason in each.device_reasons.items()}

    def list_active_clusters(self) -> Collection[str]:
        """Return the clusters that have a job runner."""
        return self.runners.keys()

    def list_training_jobs(self) -> list[str]:
        """Return the jobs that are running rounds on this server, rather than waiting."""
        return [
            runner.job.name
            for runner in self.runners.values()
            if runner.model_runners.copy().keys() - runner.waiter.wait_reasons.copy().keys()
        ]

    def needs_checkpoint(self, model_id: str, remote_report: RoundReport) -> bool:
        """Return whether a peer's checkpoint has rounds that are neither committed nor queued."""
        local_report = self._checkpoints.get_latest_report(model_id)
        runner = self._find_model_runner(model_id)
        pending = runner.pending_checkpoint if runner else None
        known_reports = [local_report, pending.report if pending else None]
        return all(has_unmerged_rounds(remote_report, report) for report in known_reports)

    def merge_remote_checkpoint(self, model_id: str, remote: Checkpoint, epoch: int) -> None:
        """Merge a peer's checkpoint: between rounds if the model is running, and otherwise now.

        It is ignored unless `epoch` is the local rollback epoch of its job.
        """
        job = remote.plan.job
        with self._lock:
            if self._is_stopping or epoch != self._checkpoints.get_rollback_epoch(job.name):
                return
            job_report = self._checkpoints.get_latest_report(job.name)
            if job_report is not None and job_report.opened == remote.report.opened:
                if runner := self._find_model_runner(model_id):
                    runner.enqueue_remote_checkpoint(remote)
                else:
                    self._commit_remote_checkpoint(model_id, remote, discard_local=False)
            elif model_id == job.name and has_unmerged_rounds(remote.report, job_report):
                # The peer initialised the job first, which supersedes all local rounds.
                self._commit_remote_checkpoint(model_id, remote, discard_local=True)

    def _commit_remote_checkpoint(
        self, model_id: str, remote: Checkpoint, discard_local: bool
    ) -> None:
        job = remote.plan.job
        self._stop_runners(lambda runner: runner.job.name == job.name)
        try:
            if discard_local:
                self._checkpoints.delete_job(job.name)
            local = self._checkpoints.load_latest(model_id)
            merged = merge_checkpoints(local, remote) if local else remote
            self._checkpoints.commit(model_id, merged)
        finally:
            self._reconcile_requested.set()  # restarts the runner

    def _find_model_runner(self, model_id: str) -> ModelRunner | None:
        runners = (job_runner.model_runners.get(model_id) for job_runner in self.runners.values())
        return next((runner for runner in runners if runner and runner.is_running), None)

    def _reconcile_until_stopped(self) -> None:
        timeout = None
        while not self._is_stopping:
            self._reconcile_requested.wait(timeout)
            self._reconcile_requested.clear()
            try:
                self.reconcile()
                # A retraining cycle that starts to wait for devices sends no notification.
                is_retraining = any(runner.entry.is_retraining for runner in self.runners.values())
                timeout = RETRY_INTERVAL_SECONDS if is_retraining else None
            except (OSError, MecflError) as error:
                log.error("cannot schedule jobs; retrying", reason=str(error))
                timeout = RETRY_INTERVAL_SECONDS

    def _should_start(self, entry: JobEntry) -> bool:
        cluster = entry.job.cluster
        is_cluster_free = cluster not in self.runners and cluster not in self.study_by_cluster
        return entry.is_active and is_cluster_free and not self._checkpoints.is_done(entry.job)

    def _should_preempt(self, runner: JobRunner) -> bool:
        """Return whether `runner` is a retraining cycle that waits while another job is queued."""
        return bool(runner.entry.is_retraining and runner.waiter.wait_reasons) and any(
            entry.is_active and not (entry.is_retraining or self._checkpoints.is_done(entry.job))
            for entry in self._registry.jobs.values()
            if entry.job.cluster == runner.job.cluster
        )

    def _stop_runners(self, should_stop: Callable[[JobRunner], bool]) -> None:
        clusters = {cluster for cluster, runner in self.runners.items() if should_stop(runner)}
        for cluster in clusters:
            self.runners[cluster].stop()
        self.runners = {
            cluster: runner for cluster, runner in self.runners.items() if cluster not in clusters
        }

    def _stop_workers(self, cluster: str) -> None:
        GrpcFleet(self._dependencies.connections, self._registry, cluster).stop_workers()

    def _apply_rollbacks(self, entry: JobEntry) -> None:
        """Apply each rollback once, including those recorded while this server was down."""
        if not entry.rollbacks:
            return
        epoch = self._checkpoints.get_rollback_epoch(entry.job.name)
        if unapplied := [rollback for rollback in entry.rollbacks if rollback[0] > epoch]:
            clocks, round_numbers = zip(*unapplied, strict=True)
            if min(round_numbers) < 0:  # the job was replaced
                self._checkpoints.delete_job(entry.job.name)
            for model_id in self._checkpoints.list_model_ids(entry.job):
                self._checkpoints.truncate(model_id, min(round_numbers))
            self._checkpoints.set_rollback_epoch(entry.job.name, max(clocks))

    def _prune_old_jobs(self) -> None:
        jobs = [entry.job for entry in self._registry.jobs.values()]
        finished_jobs = [job for job in jobs if job.rounds and self._checkpoints.is_done(job)]
        finished_jobs.sort(key=self._checkpoints.get_commit_order)
        for job in finished_jobs[:-UNPRUNED_JOB_COUNT]:
            for model_id in self._checkpoints.list_model_ids(job):
                self._checkpoints.prune_to_latest(model_id)

    def _notify_runners(self) -> None:
        for runner in self.runners.values():
            runner.waiter.notify()
