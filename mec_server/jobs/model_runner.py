"""Trains one meta-model on this server: resumes it, merges peers' checkpoints, and commits."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import structlog

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_server.aggregation.base import MIN_UPDATES_TO_SCREEN
from mec_server.defence.registry import create_defence
from mec_server.federation.registry import JobEntry
from mec_server.jobs.async_dependencies import create_async_dependencies
from mec_server.jobs.callbacks import PlanChangeCallback, ProgressCallback
from mec_server.jobs.committer import CheckpointCommitter
from mec_server.jobs.dependencies import JobDependencies
from mec_server.jobs.extension import extend_checkpoint, restore_deployed_model
from mec_server.jobs.initialiser import MAX_LOGGED_DEVICE_COUNT
from mec_server.jobs.loop_factory import create_outer_loop
from mec_server.jobs.waiter import JobWaiter
from mec_server.replication.lineage import increment_lineage
from mec_server.replication.merge_policy import MergePolicy
from mec_server.replication.site_monitor import SiteMonitor
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import require_min_devices
from mec_server.rounds.fleet import Fleet, QuorumNotReachedError, TooFewDevicesError
from mec_server.rounds.loop import OuterLoop
from mec_server.rounds.report import RoundReport
from mec_server.rounds.synchronous import TrainingDivergedError

MAX_QUORUM_FAILURE_COUNT = 3  # consecutive, after which a continuous job abandons its cycle
LARGER_SITE_POLL_SECONDS = 0.1

log = structlog.get_logger()


class ModelRunner:
    def __init__(
        self,
        model_id: str,
        entry: JobEntry,
        fleet: Fleet,
        dependencies: JobDependencies,
        waiter: JobWaiter,
    ) -> None:
        self.model_id, self.is_running = model_id, True
        self._fleet, self._dependencies, self._waiter = fleet, dependencies, waiter
        self._entry = entry
        site_monitor = SiteMonitor(entry.job, dependencies.connections, dependencies.peer_directory)
        self._merge_policy = MergePolicy(dependencies.registry.server_name, site_monitor)
        self._applied_pardons = self._list_pardons()
        self._expected_device_count = 0  # the number that were ready for the previous round
        self._quorum_failure_count = 0  # consecutive
        self._trained_rounds: set[tuple[int, str]] = set()  # uncommitted, and not from a merge
        self._last_round_at = -math.inf  # time.monotonic()

    @property
    def pending_checkpoint(self) -> Checkpoint | None:
        """The peers' training that has been received and is not yet merged."""
        return self._merge_policy.pending_checkpoint

    def enqueue_remote_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Queue a peer's checkpoint, to be merged between two rounds."""
        self._merge_policy.enqueue(checkpoint)
        self._waiter.notify()

    def run(self) -> None:
        """Train until the final round is committed."""
        try:
            # A failed commit raises OSError. The retry then resumes from the last committed round,
            # so that no round builds on one that was lost.
            while not self._waiter.retry(self.model_id, self._train_from_last_commit):
                pass
        finally:
            self.is_running = False
            self._waiter.clear_wait_reason(self.model_id)

    def _train_from_last_commit(self) -> bool:
        """Return True after the final round, or False if a merge has changed the plan."""
        self._waiter.wait_for_connections()
        loop = self._resume_loop()

        def execute(run_round: Callable[[], Checkpoint]) -> Checkpoint:
            return self._waiter.retry(self.model_id, partial(self._merge_or_train, loop, run_round))

        # Sites that train together exchange only committed rounds, so they commit every one.
        peers, job_name = self._dependencies.peer_directory, self._entry.job.name
        with CheckpointCommitter(
            self._commit, lambda: not peers.is_training(job_name)
        ) as committer:
            for checkpoint in loop.iter_rounds(execute):
                committer.submit(checkpoint)
        return loop.checkpoint.report.is_final_for(self._entry.job)

    def _resume_loop(self) -> OuterLoop:
        dependencies = self._dependencies
        checkpoint = dependencies.checkpoint_store.load_latest(self.model_id)
        if checkpoint is None:
            raise MecflError("every checkpoint is damaged; `mecfl resume` restarts from round 0")
        self._expected_device_count = _estimate_ready_count(checkpoint)
        if checkpoint.round:  # so that a restart does not shorten `min_round_interval`
            path = dependencies.checkpoint_store.get_path(self.model_id, checkpoint.round)
            self._last_round_at = time.monotonic() - max(0, time.time() - path.stat().st_mtime)
        if checkpoint.plan.job != self._entry.job:
            checkpoint = self._extend_checkpoint(checkpoint)
        job = checkpoint.plan.job
        return create_outer_loop(
            checkpoint,
            self._fleet,
            dependencies.database.get_secret_seed(),
            defence=self._merge_policy.wrap_defence(create_defence(job), job),
            callbacks=[self._merge_policy, ProgressCallback(), PlanChangeCallback(checkpoint.plan)],
            is_training_elsewhere=partial(dependencies.peer_directory.is_training, job.name),
            async_dependencies=create_async_dependencies(self.model_id, checkpoint, dependencies),
        )

    def _extend_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        entry, dependencies = self._entry, self._dependencies
        presence = dependencies.get_presence(entry.job.cluster)
        if not presence.count_connected_devices() or presence.are_devices_arriving():
            raise TooFewDevicesError("waiting for the boards, whose data may have new classes")
        if entry.is_retraining and entry.job.deploy == "auto" and checkpoint.is_final:
            checkpoint = restore_deployed_model(
                checkpoint,
                self.model_id,
                dependencies.registry.deployments,
                dependencies.deployments.versions,
            )
        return extend_checkpoint(checkpoint, entry, self._fleet)

    def _merge_or_train(self, loop: OuterLoop, run_round: Callable[[], Checkpoint]) -> Checkpoint:
        """Return the next checkpoint: a merge with the peers' if one is due, or else a round."""
        while self._merge_policy.should_wait(loop.checkpoint):
            self._waiter.sleep(LARGER_SITE_POLL_SECONDS)
        is_idle = self.model_id in self._waiter.wait_reasons
        if not is_idle and self._merge_policy.has_other_site_finished(loop.checkpoint):
            # Run one last round first. Merging now would bias the final model to the other site.
            final_round = loop.checkpoint.plan.job.rounds
            loop.checkpoint = loop.checkpoint.replace_report(round=final_round - 1)
        elif merged := self._merge_policy.merge_if_due(loop.checkpoint, is_idle):
            return merged

        job = loop.checkpoint.plan.job
        self._waiter.sleep_until(self._last_round_at + job.min_round_interval_seconds)
        ready_count = self._require_devices(job)
        pardons = self._list_pardons()
        loop.pardoned_devices = frozenset(name for name, _ in pardons - self._applied_pardons)
        try:
            checkpoint = run_round()
        except TrainingDivergedError as error:
            self._require_no_larger_peer(job, str(error))
            if not self._entry.is_retraining:
                raise
            return self._abort_cycle(loop.checkpoint, str(error))
        except QuorumNotReachedError as error:
            self._quorum_failure_count += 1
            if not job.retrain_every or self._quorum_failure_count < MAX_QUORUM_FAILURE_COUNT:
                raise
            self._require_no_larger_peer(job, str(error))
            return self._abort_cycle(loop.checkpoint, str(error))
        self._quorum_failure_count = 0
        self._applied_pardons, self._expected_device_count = pardons, ready_count
        self._trained_rounds.add((checkpoint.round, checkpoint.report.digest))
        self._last_round_at = time.monotonic()
        return checkpoint

    def _abort_cycle(self, previous: Checkpoint, reason: str) -> Checkpoint:
        """End a continuous job's cycle without a model to deploy. The next cycle retries."""
        log.warning("retraining cycle abandoned", job=self.model_id, reason=reason)
        digest = previous.weights.digest
        report = RoundReport(
            previous.plan.job.rounds,
            digest,
            digest,
            note=f"cycle abandoned: {reason}",
            missing_devices=previous.report.missing_devices,
        )
        server_name = self._dependencies.registry.server_name
        return increment_lineage(replace(previous, report=report), previous.report, server_name)

    def _require_devices(self, job: Job) -> int:
        """Return the number of ready devices, or raise `TooFewDevicesError`."""
        if job.schedule == "async":  # its devices need not be online together
            self._waiter.clear_wait_reason(self.model_id)
            return 0
        if self._quorum_failure_count:
            self._waiter.wait_for_late_replies(job.deadline)
        if 2 * len(self._fleet.list_ready_devices()) < self._expected_device_count:
            self._waiter.wait_for_majority(self.model_id, self._fleet, self._expected_device_count)
        ready_devices = self._fleet.list_ready_devices()
        if len(ready_devices) < MIN_UPDATES_TO_SCREEN:
            self._require_no_larger_peer(
                job,
                f"{len(ready_devices)} are ready here, and screening needs {MIN_UPDATES_TO_SCREEN}",
            )
        require_min_devices(job, ready_devices)
        self._waiter.clear_wait_reason(self.model_id)
        return len(ready_devices)

    def _require_no_larger_peer(self, job: Job, reason: str) -> None:
        """Stand by if a peer has more of the cluster's devices than this server.

        Devices choose their server. Without this check, a few of them could evade screening, or
        fail the job, by connecting to a server of their own.
        """
        local_count = self._dependencies.connections.count_by_cluster()[job.cluster]
        peer_counts = self._dependencies.peer_directory.count_devices_by_peer(job.cluster)
        for peer_name, count in peer_counts.items():
            if count > local_count:
                raise TooFewDevicesError(
                    f"standing by for {peer_name}, which has more devices: {reason}"
                )

    def _list_pardons(self) -> set[tuple[str, int]]:
        """Return `(device_name, pardon_count)` pairs, so that a repeated pardon is a new pair."""
        members = self._dependencies.registry.members.items()
        return {(name, member.pardon_count) for name, member in members if member.pardon_count}

    def _commit(self, checkpoint: Checkpoint, earlier_reports: Sequence[RoundReport]) -> None:
        self._dependencies.checkpoint_store.commit(self.model_id, checkpoint, earlier_reports)
        for report in (*earlier_reports, checkpoint.report):
            if (report.round, report.digest) in self._trained_rounds:
                self._trained_rounds.discard((report.round, report.digest))
                _log_round(self.model_id, report)


def _log_round(model_id: str, report: RoundReport) -> None:
    rejected = [name for name, outcome in report.verdicts.items() if not outcome.accepted]
    log.info(
        "round committed",
        job=model_id,
        round=report.round,
        updates=len(report.verdicts),
        rejected=rejected[:MAX_LOGGED_DEVICE_COUNT],
        **{name: round(value, 4) for name, value in report.meta.items()},
    )


def _estimate_ready_count(checkpoint: Checkpoint) -> int:
    """Estimate from its report how many devices were ready for the checkpoint's round."""
    selected_count = len(checkpoint.report.verdicts) + len(checkpoint.report.absent)
    return round(selected_count / checkpoint.plan.job.participation) if checkpoint.round else 0
