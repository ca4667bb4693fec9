"""The `verdict_totals` table: the verdict counts of the reports that have been pruned.

A row is cumulative: it covers rounds 1 to `round`. Besides the latest, a model keeps the row of
each round that has a checkpoint, since a rollback can return there.
"""

import sqlite3
from collections.abc import Callable

from pydantic import TypeAdapter
from pydantic_core import from_json

from mec_server.rounds.device_results import VerdictTotals, parse_results

_TOTALS_ADAPTER = TypeAdapter(VerdictTotals)


def load_pruned_totals(connection: sqlite3.Connection, model_id: str) -> VerdictTotals:
    """Return the stored totals. The reports after their `last_round` have yet to be added."""
    query = "SELECT totals FROM verdict_totals WHERE track = ? ORDER BY round DESC LIMIT 1"
    row = connection.execute(query, [model_id]).fetchone()
    return _TOTALS_ADAPTER.validate_json(row[0]) if row else VerdictTotals()


def prune_reports(
    connection: sqlite3.Connection,
    model_id: str,
    last_round: int,
    has_checkpoint: Callable[[int], bool],
) -> None:
    """Add the reports of rounds 1 to `last_round` to the stored totals, and delete them."""
    if last_round < 1:
        return
    totals = load_pruned_totals(connection, model_id)
    stored_round = totals.last_round  # a peer's backfill can restore a report that was counted
    query = """SELECT round, report FROM rounds WHERE track = ? AND round > ? AND round <= ?
        ORDER BY round"""
    for round_number, report in connection.execute(query, [model_id, stored_round, last_round]):
        try:
            results = parse_results(from_json(report))
        except (ValueError, KeyError, TypeError):
            continue  # one corrupt report must not prevent every later commit
        totals.add_round(round_number, results)
        if has_checkpoint(round_number):
            _insert_totals(connection, model_id, totals)
    if totals.last_round > stored_round:
        _insert_totals(connection, model_id, totals)
        query = "SELECT round FROM verdict_totals WHERE track = ? AND round < ?"
        rows = connection.execute(query, [model_id, totals.last_round]).fetchall()
        connection.executemany(
            "DELETE FROM verdict_totals WHERE track = ? AND round = ?",
            [(model_id, number) for (number,) in rows if not has_checkpoint(number)],
        )
    statement = "DELETE FROM rounds WHERE track = ? AND round BETWEEN 1 AND ?"
    connection.execute(statement, [model_id, last_round])


def delete_totals_after(connection: sqlite3.Connection, model_id: str, round_number: int) -> None:
    statement = "DELETE FROM verdict_totals WHERE track = ? AND round > ?"
    connection.execute(statement, [model_id, round_number])


def _insert_totals(connection: sqlite3.Connection, model_id: str, totals: VerdictTotals) -> None:
    row = [model_id, totals.last_round, _TOTALS_ADAPTER.dump_json(totals)]
    connection.execute("REPLACE INTO verdict_totals VALUES (?, ?, ?)", row)
