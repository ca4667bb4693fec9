"""Whole-job verdict totals, across pruning, restarts, rollbacks and a migration."""

import sqlite3
from contextlib import closing

import pytest
from support.datasets import make_blobs
from support.factories import make_fleet, make_job

from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.monitoring.history import HistoryReader
from mec_server.monitoring.totals import VerdictTotalsReader
from mec_server.monitoring.verdicts import build_verdict_map
from mec_server.rounds.report import REPORT_ADAPTER, RoundReport, UpdateOutcome
from mec_server.storage import checkpoint_store, migrations
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.database import Database

REPORT_LIMIT = 15


def make_report(round_number, accepted):
    return RoundReport(round_number, "", verdicts={"pi": UpdateOutcome(accepted)})


class StoredJob:
    """The model `j` of a server's store, and a reader on a connection of its own."""

    def __init__(self, directory):
        self.database = Database(directory / "mecfl.db")
        self.store = CheckpointStore(directory, self.database)
        self.history = HistoryReader(Database(directory / "mecfl.db"))
        self.reader = VerdictTotalsReader(self.history)
        job, fleet = make_job(model="logistic"), make_fleet(make_blobs(0), make_blobs(1))
        self.initial = create_initial_checkpoint(job, fleet)

    def commit_rounds(self, first_round, last_round, accepted):
        *earlier, last = (make_report(n, accepted) for n in range(first_round, last_round + 1))
        checkpoint = self.initial.replace_report(round=last_round, verdicts=last.verdicts)
        self.store.commit("j", checkpoint, earlier)

    def read_totals(self):
        """Return the totals, which must be the same with the cache and after a restart."""
        totals = self.reader.count_verdicts("j")
        assert totals == VerdictTotalsReader(self.history).count_verdicts("j")
        verdict_map = build_verdict_map({}, None, totals)
        (row,) = verdict_map["devices"]
        counts = row["totals"]["accepted"], row["totals"]["rejected"]
        return *counts, row["last_rejected"], verdict_map["totals_scope"]


@pytest.fixture(autouse=True)
def limit_reports(monkeypatch):
    monkeypatch.setattr(checkpoint_store, "MAX_REPORT_COUNT", REPORT_LIMIT)


def test_pruned_rounds_count_once_in_bounded_space(tmp_path):
    job = StoredJob(tmp_path)
    job.commit_rounds(1, 3, accepted=False)
    for round_number in range(4, 31):
        job.commit_rounds(round_number, round_number, accepted=True)
        assert job.read_totals() == (round_number - 3, 3, 3, "whole job")
    job.commit_rounds(31, 3000, accepted=True)  # no view reads these before they are pruned
    assert job.history.get_round_range("j") == (3001 - REPORT_LIMIT, 3000)
    assert job.read_totals() == (2997, 3, 3, "whole job")

    opened = job.initial.report.opened
    job.store.backfill_reports("j", [RoundReport(2, "", opened=opened, absent={"pi": "offline"})])
    assert job.read_totals() == (2997, 3, 3, "whole job")
    job.commit_rounds(3001, 3001, accepted=True)
    assert job.read_totals() == (2998, 3, 3, "whole job")
    with job.database.transaction() as connection:
        assert connection.execute("SELECT COUNT(*) FROM verdict_totals").fetchone()[0] < 40


def test_rollback_to_a_round_whose_report_was_pruned(tmp_path):
    job = StoredJob(tmp_path)
    job.store.commit("j", job.initial)
    job.commit_rounds(1, 5, accepted=False)
    job.commit_rounds(6, 100, accepted=True)
    job.commit_rounds(101, 200, accepted=False)
    assert job.read_totals() == (95, 105, 200, "whole job")

    job.store.truncate("j", 100)
    assert job.store.load_latest("j").round == 100
    assert job.read_totals() == (95, 5, 5, "whole job")
    job.commit_rounds(101, 200, accepted=True)
    assert job.read_totals() == (195, 5, 5, "whole job")

    job.store.delete_job("j")
    assert job.reader.count_verdicts("j").counts == {}


def test_migrated_database_states_how_many_rounds_it_has(tmp_path):
    """Rounds 1 to 10 were pruned before the migration, and the report of round 11 is corrupt."""
    with closing(sqlite3.connect(tmp_path / "mecfl.db")) as connection, connection:
        for migrate in migrations.MIGRATIONS[:3]:
            migrate(connection)
        connection.execute("PRAGMA user_version = 3")
        for number in range(11, 21):
            report = REPORT_ADAPTER.dump_json(make_report(number, False)) if number > 11 else b"{"
            connection.execute("INSERT INTO rounds VALUES ('j', ?, 0, ?)", [number, report])
            statement = "INSERT INTO figures (track, round, seconds) VALUES ('j', ?, 1)"
            connection.execute(statement, [number])
    job = StoredJob(tmp_path)
    job.commit_rounds(21, 30, accepted=True)
    assert job.read_totals() == (10, 9, 20, "19 of 30 rounds")
    assert job.history.get_curve("j")["round"] == list(range(11, 31))


def test_snapshot_does_not_see_a_concurrent_commit(tmp_path):
    job = StoredJob(tmp_path)
    job.commit_rounds(1, 10, accepted=True)
    with job.history.open_snapshot():
        assert job.history.get_round_range("j") == (1, 10)
        job.commit_rounds(11, 50, accepted=True)
        assert job.history.load_pruned_totals("j").round_count == 0
    assert job.history.load_pruned_totals("j").round_count == 50 - REPORT_LIMIT
