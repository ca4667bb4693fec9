"""Checkpoint files and their reports. A round is committed once its row is in the database.

The file is made durable before the row is written, so a crash at any moment leaves either the
previous round or the new one.

A *model ID* identifies one meta-model's sequence of rounds; the SQL column is `track`. It is the
job's name, or NAME/1, NAME/2, ... for the automatic clusters of the job NAME.
"""

import hashlib
import itertools
import math
import os
import sqlite3
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import structlog

from mec_core.export.serialisation import CorruptModelError, load_model, save_model
from mec_core.job.config import Job
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import REPORT_ADAPTER, RoundReport
from mec_server.storage.database import Database
from mec_server.storage.report_migration import add_reason_codes
from mec_server.storage.round_metrics import delete_round_metrics_after, insert_round_metrics
from mec_server.storage.verdict_totals import delete_totals_after, prune_reports

RETAINED_PER_DECADE = 10
# A model keeps as many reports as fit in MAX_HISTORY_BYTES, within these two counts.
MIN_REPORT_COUNT, MAX_REPORT_COUNT = 100, 10_000
MAX_HISTORY_BYTES = 64 << 20
PAGE_BYTES = 4 << 20

_FILE_SUFFIX = ".safetensors"

log = structlog.get_logger()


def get_job_name(model_id: str) -> str:
    return model_id.partition("/")[0]


def format_cluster_model_id(job_name: str, cluster_index: int) -> str:
    """Return the model ID of an automatic cluster. `cluster_index` starts at 0, and IDs at 1."""
    return f"{job_name}/{cluster_index + 1}"


def is_retained(round_number: int, latest_round: int) -> bool:
    """Return whether the checkpoint file of `round_number` is retained.

    Those retained are round 0, the last 10 rounds, the last 10 multiples of 10, the last 10
    multiples of 100, and so on.
    """
    if round_number == 0:
        return True
    spacing = 1
    while round_number % (spacing * RETAINED_PER_DECADE) == 0:
        spacing *= RETAINED_PER_DECADE
    return latest_round - round_number < RETAINED_PER_DECADE * spacing


def read_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint file. Files are immutable, so an old report is migrated in memory."""
    model = load_model(path)
    report = REPORT_ADAPTER.validate_json(add_reason_codes(model.note))
    return Checkpoint(model.plan, model.weights, model.arrays, report)


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> bytes:
    """Write a checkpoint file atomically, and return its report as JSON."""
    report_json = REPORT_ADAPTER.dump_json(checkpoint.report)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    save_model(path, checkpoint.plan, checkpoint.weights, checkpoint.state, report_json.decode())
    return report_json


class CheckpointStore:
    """Commits, loads, prunes and truncates the checkpoints of every model on this server."""

    def __init__(self, directory: Path, database: Database) -> None:
        self._directory, self._database = directory, database
        # By model ID. Cached, because peers and status views read it many times a second.
        self._latest_reports: dict[str, RoundReport] = {}

    @property
    def studies_directory(self) -> Path:
        """Inside the checkpoint directory, so that backups include studies."""
        return self._directory / "studies"

    def get_path(self, model_id: str, round_number: int) -> Path:
        return self._get_model_directory(model_id) / f"{round_number}{_FILE_SUFFIX}"

    def get_buffer_directory(self, model_id: str) -> Path:
        """Return the directory for the buffered updates of an asynchronous job."""
        return self._directory / "buffers" / self._get_model_directory(model_id).name

    def commit(
        self, model_id: str, checkpoint: Checkpoint, earlier_reports: Sequence[RoundReport] = ()
    ) -> None:
        """Store `checkpoint` durably, then delete the files and reports that have expired.

        `earlier_reports` are of rounds that led to it and get no checkpoint file of their own.
        """
        report = checkpoint.report
        report_json = write_checkpoint(self.get_path(model_id, report.round), checkpoint)
        report_limit = max(MIN_REPORT_COUNT, MAX_HISTORY_BYTES // len(report_json))
        last_expired_round = report.round - min(MAX_REPORT_COUNT, report_limit)
        should_retain = partial(is_retained, latest_round=report.round)
        with self._database.transaction() as connection:
            for each in (*earlier_reports, report):
                each_json = report_json if each is report else REPORT_ADAPTER.dump_json(each)
                row = _build_row(model_id, each, each_json)
                connection.execute("REPLACE INTO rounds VALUES (?, ?, ?, ?)", row)
                insert_round_metrics(connection, model_id, each)
            prune_reports(connection, model_id, last_expired_round, should_retain)
            connection.commit()  # before the cache changes, and under the same lock
            self._latest_reports[model_id] = report
        self._prune_files(model_id, should_retain)

    def backfill_reports(self, model_id: str, reports: Sequence[RoundReport]) -> None:
        """Add a peer's reports of the rounds that precede the latest local checkpoint."""
        with self._database.transaction() as connection:
            if (latest := self.get_latest_report(model_id)) is None:
                return
            for report in reports:
                if report.opened == latest.opened and report.round < latest.round:
                    row = _build_row(model_id, report, REPORT_ADAPTER.dump_json(report))
                    connection.execute("INSERT OR IGNORE INTO rounds VALUES (?, ?, ?, ?)", row)
                    insert_round_metrics(connection, model_id, report, replace=False)

    def load_latest(self, model_id: str) -> Checkpoint | None:
        """Return the latest intact checkpoint. Later, corrupt checkpoints are deleted."""
        while report := self.get_latest_report(model_id):
            try:
                return read_checkpoint(self.get_path(model_id, report.round))
            except (CorruptModelError, FileNotFoundError) as error:
                log.error("falling back to an earlier round", job=model_id, reason=str(error))
                self.truncate(model_id, report.round - 1)
        return None

    def truncate(self, model_id: str, round_number: int) -> None:
        """Delete every round after the last checkpoint file at or before `round_number`."""
        with self._database.transaction() as connection:
            rounds = (n for n in reversed(self.list_rounds(model_id)) if n <= round_number)
            restore_report = partial(self._restore_report, connection, model_id)
            last_round = next(filter(restore_report, rounds), -1)
            statement = "DELETE FROM rounds WHERE track = ? AND round > ?"
            connection.execute(statement, [model_id, last_round])
            delete_round_metrics_after(connection, model_id, last_round)
            delete_totals_after(connection, model_id, last_round)
            self._latest_reports.pop(model_id, None)
        self._prune_files(model_id, lambda stored_round: stored_round <= last_round)

    def delete_job(self, job_name: str) -> None:
        """Delete every round of a job, and of its automatic clusters."""
        cluster_ids = (format_cluster_model_id(job_name, index) for index in itertools.count())
        for model_id in reversed(
            [job_name, *itertools.takewhile(self.get_latest_report, cluster_ids)]
        ):
            self.truncate(model_id, -1)

    def truncate_all_to_files(self) -> None:
        """Delete, for every model, the reports that are newer than its newest checkpoint file."""
        query = "SELECT track, MAX(round) FROM rounds GROUP BY track"
        with self._database.transaction() as connection:
            latest_rounds = connection.execute(query).fetchall()
        for model_id, latest_round in latest_rounds:
            self.truncate(model_id, latest_round)

    def prune_to_latest(self, model_id: str) -> None:
        """Delete all checkpoint files but the latest. The reports stay."""
        if latest := self.get_latest_report(model_id):
            self._prune_files(model_id, lambda round_number: round_number == latest.round)

    def get_rollback_epoch(self, job_name: str) -> int:
        """Return the Lamport clock of the job's last rollback that was applied here, or 0."""
        return int(self._database.get_setting(f"epoch of {job_name}", "0"))

    def set_rollback_epoch(self, job_name: str, epoch: int) -> None:
        self._database.set_setting(f"epoch of {job_name}", str(epoch))

    def list_rounds(self, model_id: str) -> Sequence[int]:
        """Return the rounds that have a checkpoint file, in ascending order."""
        rounds = map(_parse_round_number, _list_file_names(self._get_model_directory(model_id)))
        return sorted(round_number for round_number in rounds if round_number is not None)

    def list_model_ids(self, job: Job) -> Sequence[str]:
        """Return the IDs of the job's trainable models that have a checkpoint."""
        cluster_ids = (format_cluster_model_id(job.name, index) for index in itertools.count())
        model_ids = cluster_ids if job.auto_cluster else [job.name]
        return list(itertools.takewhile(self.get_latest_report, model_ids))

    def list_all_model_ids(self, job: Job) -> Sequence[str]:
        """Return `list_model_ids`, after the job's name, which stores any cluster assignment."""
        return list(dict.fromkeys([job.name, *self.list_model_ids(job)]))

    def is_done(self, job: Job) -> bool:
        """Return whether every model of `job` has committed its final round."""
        reports = [self.get_latest_report(model_id) for model_id in self.list_model_ids(job)]
        return bool(reports) and all(report and report.is_final_for(job) for report in reports)

    def get_commit_order(self, job: Job) -> int:
        """Return a sort key that is greater for the job that committed a round here later."""
        query = "SELECT rowid FROM rounds WHERE track = ? ORDER BY round DESC LIMIT 1"
        with self._database.transaction() as connection:
            row_ids = [
                row_id
                for model_id in self.list_model_ids(job)
                for (row_id,) in connection.execute(query, [model_id])
            ]
        return max(row_ids, default=0)

    def get_latest_report(self, model_id: str) -> RoundReport | None:
        if (report := self._latest_reports.get(model_id)) is None:
            with self._database.transaction():  # so that no commit comes between read and caching
                if report := self._query_latest_report(model_id, evaluated_only=False):
                    self._latest_reports[model_id] = report
        return report

    def get_latest_evaluated_report(self, model_id: str, last_round: int) -> RoundReport | None:
        return self._query_latest_report(model_id, evaluated_only=True, last_round=last_round)

    def read_report_page(self, model_id: str, after_round: int) -> list[bytes]:
        """Return about `PAGE_BYTES` of the reports that follow `after_round`, each as JSON."""
        query = "SELECT report FROM rounds WHERE track = ? AND round > ? ORDER BY round"
        page, byte_count = [], 0
        with self._database.transaction() as connection:
            for (report_json,) in connection.execute(query, [model_id, after_round]):
                page.append(report_json)
                byte_count += len(report_json)
                if byte_count > PAGE_BYTES:
                    break
        return page

    def find_last_contiguous_round(self, model_id: str, after_round: int) -> int:
        """Return the highest round such that every report from `after_round` + 1 to it exists."""
        query = "SELECT round FROM rounds WHERE track = ? AND round > ? ORDER BY round"
        with self._database.transaction() as connection:
            rounds = [number for (number,) in connection.execute(query, [model_id, after_round])]
        matches = (number == expected for expected, number in enumerate(rounds, after_round + 1))
        return after_round + sum(matches)

    def _restore_report(
        self, connection: sqlite3.Connection, model_id: str, round_number: int
    ) -> bool:
        """Copy a pruned report from its checkpoint file. Return whether the round has a report."""
        query = "SELECT MIN(round) FROM rounds WHERE track = ? AND round >= ?"
        (next_round,) = connection.execute(query, [model_id, round_number]).fetchone()
        if next_round in (round_number, None):  # with None, the file was never committed
            return next_round is not None
        try:
            report = read_checkpoint(self.get_path(model_id, round_number)).report
        except (CorruptModelError, FileNotFoundError):
            return False
        row = _build_row(model_id, report, REPORT_ADAPTER.dump_json(report))
        connection.execute("INSERT INTO rounds VALUES (?, ?, ?, ?)", row)
        insert_round_metrics(connection, model_id, report, replace=False)
        return True

    def _query_latest_report(
        self, model_id: str, evaluated_only: bool, last_round: float = math.inf
    ) -> RoundReport | None:
        query = """SELECT report FROM rounds WHERE track = ? AND scored >= ? AND round <= ?
            ORDER BY round DESC LIMIT 1"""
        with self._database.transaction() as connection:
            row = connection.execute(query, [model_id, evaluated_only, last_round]).fetchone()
        return REPORT_ADAPTER.validate_json(row[0]) if row else None

    def _get_model_directory(self, model_id: str) -> Path:
        # Hashed, because a job name may contain characters that are invalid in a path.
        return self._directory / hashlib.sha256(model_id.encode()).hexdigest()[:16]

    def _prune_files(self, model_id: str, should_retain: Callable[[int], bool]) -> None:
        """Delete the files of unretained rounds, and any temporary files left by a crash."""
        directory = self._get_model_directory(model_id)
        for name in _list_file_names(directory):
            round_number = _parse_round_number(name)
            if round_number is None or not should_retain(round_number):
                (directory / name).unlink(missing_ok=True)


def _build_row(model_id: str, report: RoundReport, report_json: bytes) -> list[object]:
    return [model_id, report.round, bool(report.meta), report_json]


def _list_file_names(directory: Path) -> list[str]:
    # This runs in every round, and `Path.iterdir` is slower because it builds a path for each file.
    return os.listdir(directory) if directory.exists() else []  # noqa: PTH208


def _parse_round_number(file_name: str) -> int | None:
    stem = file_name.removesuffix(_FILE_SUFFIX)
    return int(stem) if stem.isdecimal() else None
