"""The `round_metrics` table: one row of metrics for each round.

These rows are retained for much longer than full reports, which are large in a large fleet.
"""

import sqlite3

from mec_core.tasks.registry import get_primary_metric
from mec_server.rounds.report import RoundReport

MAX_ROW_COUNT = 100_000  # for each model

# The two accuracy columns hold the task's primary metric.
COLUMNS = (
    "accuracy",
    "personal_accuracy",
    "loss",
    "personal_loss",
    "seconds",
    "bytes",
    "accepted",
    "rejected",
    "absent",
    "epsilon",
    "train_loss",
)


def insert_round_metrics(
    connection: sqlite3.Connection, model_id: str, report: RoundReport, replace: bool = True
) -> None:
    """Insert the row for `report`, and delete expired rows. `replace` permits overwriting."""
    accepted_count = sum(outcome.accepted for outcome in report.verdicts.values())
    row = [
        model_id,
        report.round,
        get_primary_metric(report.meta),
        get_primary_metric(report.personal),
        report.meta.get("loss"),
        report.personal.get("loss"),
        report.seconds,
        report.bytes,
        accepted_count,
        len(report.verdicts) - accepted_count,
        len(report.absent),
        report.epsilon,
        report.train_loss,
    ]
    on_conflict, placeholders = "REPLACE" if replace else "IGNORE", ", ".join("?" * len(row))
    statement = f"INSERT OR {on_conflict} INTO round_metrics VALUES ({placeholders})"
    connection.execute(statement, row)
    last_expired_round = report.round - MAX_ROW_COUNT
    statement = "DELETE FROM round_metrics WHERE track = ? AND round <= ?"
    connection.execute(statement, [model_id, last_expired_round])


def delete_round_metrics_after(
    connection: sqlite3.Connection, model_id: str, round_number: int
) -> None:
    statement = "DELETE FROM round_metrics WHERE track = ? AND round > ?"
    connection.execute(statement, [model_id, round_number])
