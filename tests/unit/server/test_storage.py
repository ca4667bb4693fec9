"""Database migrations and checkpoint retention."""

import json
import sqlite3
from contextlib import closing

import pytest

from mec_core.errors import MecflError
from mec_core.reasons import ReasonCode
from mec_server.storage import migrations
from mec_server.storage.checkpoint_store import CheckpointStore, is_retained
from mec_server.storage.database import Database

VERSION_1_REPORT = {
    "round": 2,
    "digest": "0" * 32,
    "verdicts": {"d0": {"accepted": False, "reason": "its group: changes nothing"}},
    "absent": {"d1": "went offline or missed the deadline"},
}


@pytest.fixture
def version_1_path(tmp_path):
    """A version 1 database, with a corrupt report for round 1 and a valid one for round 2."""
    path = tmp_path / "mecfl.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        migrations.MIGRATIONS[0](connection)
        rows = [(1, b"{corrupt"), (2, json.dumps(VERSION_1_REPORT).encode())]
        connection.executemany("INSERT INTO rounds VALUES ('j', ?, 0, ?)", rows)
        connection.execute("PRAGMA user_version = 1")
    return path


def read_version_and_reports(path):
    with closing(sqlite3.connect(path)) as connection:
        rows = connection.execute("SELECT rowid, report FROM rounds ORDER BY rowid").fetchall()
        return migrations.read_format_version(connection), rows


def test_opening_a_version_1_database_adds_reason_codes_once(version_1_path, tmp_path):
    with closing(Database(version_1_path)) as database:
        report = CheckpointStore(tmp_path, database).get_latest_report("j")
    outcome = report.verdicts["d0"]
    assert (outcome.code, outcome.in_group) == (ReasonCode.ZERO_UPDATE, True)
    assert report.absent_codes == {"d1": ReasonCode.NO_REPLY}

    version, rows = read_version_and_reports(version_1_path)
    assert version == migrations.FORMAT_VERSION
    assert rows[0] == (1, b"{corrupt")
    Database(version_1_path).close()
    assert read_version_and_reports(version_1_path) == (version, rows)


def test_a_failed_migration_leaves_the_database_unchanged(version_1_path, monkeypatch):
    def fail_migration(connection):
        raise sqlite3.OperationalError("database or disk is full")

    original = read_version_and_reports(version_1_path)
    monkeypatch.setattr(migrations, "MIGRATIONS", (*migrations.MIGRATIONS, fail_migration))
    with pytest.raises(OSError, match="disk is full"):
        Database(version_1_path)
    assert read_version_and_reports(version_1_path) == original


def test_opening_without_migration_leaves_the_database_unchanged(version_1_path):
    original = read_version_and_reports(version_1_path)
    Database(version_1_path, migrate=False).close()
    assert read_version_and_reports(version_1_path) == original


def test_a_database_from_a_newer_release_is_refused(version_1_path):
    with closing(sqlite3.connect(version_1_path)) as connection:
        connection.execute(f"PRAGMA user_version = {migrations.FORMAT_VERSION + 1}")
    with pytest.raises(MecflError, match="newer mecfl"):
        Database(version_1_path)


def test_the_retained_checkpoint_count_is_logarithmic_in_the_round_count():
    retained = {number for number in range(5433) if is_retained(number, latest_round=5432)}
    assert len(retained) < 40
    assert {0, 1000, 4500, 5340, 5423, 5432} <= retained
