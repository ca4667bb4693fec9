"""The database schema, and the steps that upgrade a database from an earlier release."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress

from mec_server.storage.report_migration import add_reason_codes

# The schema of version 1. A new database gets this, then every migration, so never edit it.
_INITIAL_SCHEMA = (
    "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    """CREATE TABLE records (
        id BLOB PRIMARY KEY, clock INTEGER NOT NULL,
        body BLOB NOT NULL, chain TEXT NOT NULL, signature BLOB NOT NULL
    )""",
    """CREATE TABLE tokens (
        hash BLOB PRIMARY KEY, role TEXT NOT NULL, cluster TEXT NOT NULL,
        uses INTEGER NOT NULL, expires REAL NOT NULL
    )""",
    """CREATE TABLE rounds (
        track TEXT NOT NULL, round INTEGER NOT NULL, scored INTEGER NOT NULL, report BLOB NOT NULL,
        PRIMARY KEY (track, round)
    )""",
    """CREATE TABLE figures (
        track TEXT NOT NULL, round INTEGER NOT NULL, accuracy, personal_accuracy,
        loss, personal_loss, seconds, bytes, accepted, rejected, absent, epsilon,
        PRIMARY KEY (track, round)
    ) WITHOUT ROWID""",
)


def _create_initial_schema(connection: sqlite3.Connection) -> None:
    for statement in _INITIAL_SCHEMA:
        connection.execute(statement)


def _add_reason_codes_to_reports(connection: sqlite3.Connection) -> None:
    # Rows are read one at a time to bound memory. UPDATE keeps `rowid`, which is the commit order.
    for (row_id,) in connection.execute("SELECT rowid FROM rounds").fetchall():
        query = "SELECT report FROM rounds WHERE rowid = ?"
        (report_json,) = connection.execute(query, [row_id]).fetchone()
        with suppress(ValueError):  # one corrupt report must not prevent the server from starting
            migrated = add_reason_codes(report_json)
            connection.execute("UPDATE rounds SET report = ? WHERE rowid = ?", [migrated, row_id])


def _add_train_loss_column(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE figures ADD COLUMN train_loss")


def _add_verdict_totals_table(connection: sqlite3.Connection) -> None:
    connection.execute(
        """CREATE TABLE verdict_totals (
            track TEXT NOT NULL, round INTEGER NOT NULL, totals BLOB NOT NULL,
            PRIMARY KEY (track, round)
        )"""
    )


def _rename_round_metrics_table(connection: sqlite3.Connection) -> None:
    connection.execute("ALTER TABLE figures RENAME TO round_metrics")


# MIGRATIONS[n] upgrades version n to n + 1, where an empty database has version 0.
# A step must not commit, and so must not call `executescript`.
MIGRATIONS: tuple[Callable[[sqlite3.Connection], None], ...] = (
    _create_initial_schema,
    _add_reason_codes_to_reports,
    _add_train_loss_column,
    _add_verdict_totals_table,
    _rename_round_metrics_table,
)
FORMAT_VERSION = len(MIGRATIONS)


def read_format_version(connection: sqlite3.Connection) -> int:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    return int(version)


def migrate_database(connection: sqlite3.Connection) -> None:
    """Apply all outstanding migrations in one transaction, so a crash leaves the old version."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        # Read under the write lock, because another process may have just migrated the database.
        version = read_format_version(connection)
        for new_version, migrate in enumerate(MIGRATIONS[version:], version + 1):
            migrate(connection)
            connection.execute(f"PRAGMA user_version = {new_version}")
