"""Starts the next cycle of a job with `retrain_every`, when devices have new data."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import xxhash

from mec_core.data.schema import DataSummary
from mec_server.federation.registry import FederationRegistry, JobEntry
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.database import Database
from mec_server.storage.deployment_events import JobExtended

MAX_ROUND_COUNT = 10_000_000  # the limit of the job key `rounds`
ROTATED_NEW_FRACTION = 0.25  # assumed to be new when a log has changed without growing


@dataclass(frozen=True)
class DataSnapshot:
    """One device's data at the start of a cycle."""

    summary_hash: str
    example_count: int
    new_example_count: int  # since the start of the previous cycle


class DataSnapshotStore:
    """Keeps each continuous job's snapshots in the database's settings."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def load_snapshots(self, job_name: str) -> dict[str, DataSnapshot]:
        stored = json.loads(self._database.get_setting(f"data of {job_name}", "{}"))
        return {device: DataSnapshot(**fields) for device, fields in stored.items()}

    def has_new_data(self, job_name: str, summaries: Mapping[str, DataSummary]) -> bool:
        hashes = {name: each.summary_hash for name, each in self.load_snapshots(job_name).items()}
        return any(hashes.get(name) != _hash_summary(each) for name, each in summaries.items())

    def save_snapshots(self, job_name: str, summaries: Mapping[str, DataSummary]) -> None:
        """Replace the snapshots of the devices in `summaries`, and keep those of the others."""
        snapshots = self.load_snapshots(job_name)
        for device, summary in summaries.items():
            new_count = _estimate_new_count(snapshots.get(device), summary)
            snapshots[device] = DataSnapshot(_hash_summary(summary), summary.examples, new_count)
        stored = {device: asdict(snapshot) for device, snapshot in snapshots.items()}
        self._database.set_setting(f"data of {job_name}", json.dumps(stored))


class RetrainingSchedule:
    """Tracks when each finished continuous job is next due to look for new data."""

    def __init__(
        self,
        registry: FederationRegistry,
        checkpoint_store: CheckpointStore,
        snapshots: DataSnapshotStore,
    ) -> None:
        self._registry, self._checkpoint_store = registry, checkpoint_store
        self._snapshots = snapshots
        self._checked_at: dict[str, float] = {}  # time.monotonic(), by job name

    def is_due(self, entry: JobEntry) -> bool:
        job = entry.job
        interval = job.retrain_interval_seconds
        if not (interval and entry.is_active and self._checkpoint_store.is_done(job)):
            return False
        checked_at = self._checked_at.get(job.name)
        if checked_at is not None and time.monotonic() - checked_at < interval:
            return False
        # A finish time in the future means that the clock was set back, and must not delay it.
        return not 0 <= time.time() - max(self._list_finish_times(entry), default=0) < interval

    def start_cycle_if_needed(self, entry: JobEntry, summaries: Mapping[str, DataSummary]) -> None:
        """Extend the job if `summaries` show new data, or if its last cycle was abandoned."""
        job = entry.job
        self._checked_at[job.name] = time.monotonic()
        was_abandoned = not all(self._list_finish_times(entry))
        total_rounds = job.rounds + entry.submitted_job.rounds
        if not summaries or total_rounds > MAX_ROUND_COUNT:
            return
        if was_abandoned or self._snapshots.has_new_data(job.name, summaries):
            with self._registry.lock:
                if self._registry.jobs[job.name] != entry:  # an operator has just changed the job
                    return
                event = JobExtended(job=job.name, rounds=total_rounds, is_retraining=True)
                self._registry.append_event(event)
            self._snapshots.save_snapshots(job.name, summaries)

    def _list_finish_times(self, entry: JobEntry) -> list[float]:
        store = self._checkpoint_store
        reports = map(store.get_latest_report, store.list_model_ids(entry.job))
        return [report.finished_at for report in reports if report]


def _estimate_new_count(previous: DataSnapshot | None, summary: DataSummary) -> int:
    if previous is None or previous.summary_hash == _hash_summary(summary):
        return 0
    if summary.examples > previous.example_count:
        return summary.examples - previous.example_count
    return round(ROTATED_NEW_FRACTION * summary.examples)


def _hash_summary(summary: DataSummary) -> str:
    return xxhash.xxh3_64_hexdigest(summary.to_json())
