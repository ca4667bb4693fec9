"""Creates and commits round 0 of a job, in coordination with the other servers."""

import itertools
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog

from mec_core.data.schema import DataSummary
from mec_core.job.config import Job
from mec_core.tensors.state import export_state
from mec_server.clustering.assignment import create_clusters
from mec_server.defence.registry import create_defence
from mec_server.deployment.retraining import DataSnapshotStore
from mec_server.initialisation.initial_checkpoint import (
    collect_summaries,
    create_initial_checkpoint,
)
from mec_server.jobs.dependencies import JobDependencies
from mec_server.jobs.summary_buffer import SummaryBuffer
from mec_server.jobs.waiter import JobWaiter
from mec_server.replication.uploads import fetch_upload
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet, TooFewDevicesError
from mec_server.storage.weight_uploads import is_upload_name

PEER_INIT_TIMEOUT_SECONDS = 120  # for a peer with more devices to initialise the job
MAX_LOGGED_DEVICE_COUNT = 20

log = structlog.get_logger()


class JobInitialiser:
    def __init__(
        self, job: Job, fleet: Fleet, dependencies: JobDependencies, waiter: JobWaiter
    ) -> None:
        self._job, self._dependencies, self._waiter = job, dependencies, waiter
        self._fleet, self._presence = fleet, dependencies.get_presence(job.cluster)
        self._minority_since: float | None = None  # time.monotonic()
        self._summary_buffer = SummaryBuffer(job, fleet)
        self._peer_deadline = time.monotonic() + PEER_INIT_TIMEOUT_SECONDS

    def load_or_initialise(self) -> Checkpoint:
        """Return the latest checkpoint under the job's name. If there is none, commit round 0."""
        name, checkpoint_store = self._job.name, self._dependencies.checkpoint_store
        if (checkpoint := checkpoint_store.load_latest(name)) is None:
            self._waiter.wait_for_connections()
            self._require_most_devices()
            self._require_enrolled_devices()
            checkpoint = self._create_checkpoint()
            checkpoint_store.commit(name, checkpoint)
            report = checkpoint.report
            excluded = dict(itertools.islice(report.absent.items(), MAX_LOGGED_DEVICE_COUNT))
            log.info("job initialised", job=name, note=report.note, excluded=excluded)
        self._waiter.clear_wait_reason(name)
        return checkpoint

    def _create_checkpoint(self) -> Checkpoint:
        job = self._job
        checkpoint = create_initial_checkpoint(
            job, self._fleet, self._collect_remote_summaries, self._find_initial_weights()
        ).replace_report(
            opened=time.time(), missing_devices=tuple(self._presence.list_enrolled_devices())
        )
        if job.retrain_every:
            summaries, _ = collect_summaries(job, self._fleet)
            DataSnapshotStore(self._dependencies.database).save_snapshots(job.name, summaries)
        if not job.auto_cluster:
            return checkpoint
        secret_seed = self._dependencies.database.get_secret_seed()
        assignment = create_clusters(checkpoint, self._fleet, create_defence(job), secret_seed)
        return replace(checkpoint, state=export_state(assignment))

    def _require_most_devices(self) -> None:
        """Leave the initialisation to the server with the most devices, until a timeout.

        If two servers initialise a job, the rounds of the later one are discarded.
        """
        server_name = self._presence.find_coordinator()
        is_peer = server_name not in (None, self._dependencies.registry.server_name)
        if is_peer and time.monotonic() < self._peer_deadline:
            raise TooFewDevicesError(
                f"{server_name} has the most devices, and is initialising the job"
            )

    def _require_enrolled_devices(self) -> None:
        """Wait for offline devices, so that the first to connect do not decide the schema alone.

        With under half of the devices online, wait up to the job's `deadline`, unless the job says
        in `min_devices` how many suffice.
        """
        job, presence = self._job, self._presence
        if job.schedule == "async" and not job.is_protected:  # they need not be online together
            server_count = 1 + len(self._dependencies.peer_directory.get_live_peers())
            self._summary_buffer.require_full_buffer(presence.list_enrolled_devices(), server_count)
            return
        online_count = presence.count_connected_devices()
        enrolled_count = len(presence.list_enrolled_devices())
        if online_count < job.min_devices:  # `create_initial_checkpoint` reports this
            self._minority_since = None
            return
        is_minority = 2 * online_count < enrolled_count and job.min_devices == 1
        self._minority_since = (self._minority_since or time.monotonic()) if is_minority else None
        status = f"{online_count} of {enrolled_count} enrolled boards are online"
        if self._minority_since and time.monotonic() < self._minority_since + job.deadline:
            raise TooFewDevicesError(
                f"{status}; waiting up to {job.deadline:g} s for more. Start them, or exclude them "
                "with `mecfl quarantine` or `mecfl revoke`"
            )
        if presence.are_devices_arriving():
            raise TooFewDevicesError(f"{status}; waiting briefly for the others")

    def _collect_remote_summaries(self) -> Mapping[str, DataSummary]:
        summaries = dict(self._summary_buffer.summaries)  # of devices that were online earlier
        for peer in self._dependencies.peer_directory.get_live_peers().values():
            if peer.device_counts.get(self._job.cluster):
                collect = partial(peer.client.collect_summaries, self._job)
                summaries.update(self._waiter.call_cancellable(collect))
        return summaries

    def _find_initial_weights(self) -> Path | None:
        """Return the file that the job's `start_from` refers to: an upload or a checkpoint."""
        start_from, checkpoint_store = self._job.start_from, self._dependencies.checkpoint_store
        if not start_from:
            return None
        if is_upload_name(start_from):
            return self._fetch_upload(start_from)
        if report := checkpoint_store.get_latest_report(start_from):
            return checkpoint_store.get_path(start_from, report.round)
        raise TooFewDevicesError(f"start_from = {start_from!r} has no model yet")

    def _fetch_upload(self, name: str) -> Path:
        uploads, peers = self._dependencies.weight_uploads, self._dependencies.peer_directory
        path = self._waiter.call_cancellable(partial(fetch_upload, uploads, peers, name))
        if path is None:
            raise TooFewDevicesError(
                "the server that stores the `start_from` weights is offline; start it"
            )
        return path
