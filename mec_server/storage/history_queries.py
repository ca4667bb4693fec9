"""Read-only SQL queries for the monitoring views.

Most queries let SQLite concatenate their results into one value. The `sqlite3` module releases
the GIL for each value that it fetches, and on a busy server reacquiring it takes milliseconds.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json

from mec_server.rounds.device_results import VerdictTotals
from mec_server.rounds.report import REPORT_ADAPTER, RoundReport
from mec_server.storage.database import Database
from mec_server.storage.events import EventRecord
from mec_server.storage.round_metrics import COLUMNS
from mec_server.storage.verdict_totals import load_pruned_totals

METRIC_ROW_COLUMNS = ("round", *COLUMNS)
REPORT_BATCH_SIZE = 5

_RECORDS_ADAPTER = TypeAdapter(list[EventRecord])


class HistoryQueries:
    """Queries on `database`, which should be a separate connection so that no commit waits."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def open_snapshot(self) -> AbstractContextManager[None]:
        """Return a context in which all queries see the same commits, and other threads wait."""
        return self._database.open_snapshot()

    def load_pruned_totals(self, model_id: str) -> VerdictTotals:
        with self._database.transaction() as connection:
            return load_pruned_totals(connection, model_id)

    def get_round_range(self, model_id: str) -> tuple[int, int]:
        """Return the first and last round after round 0 that have a report, or (0, 0)."""
        source = "FROM rounds WHERE track = ?1 AND round > 0"
        query = f"SELECT (SELECT MIN(round) {source}), (SELECT MAX(round) {source})"
        ((first_round, last_round),) = self._fetch_rows(query, model_id)
        return first_round or 0, last_round or 0

    def list_mean_metrics(
        self, model_id: str, last_round: int, rounds_per_row: int
    ) -> list[list[Any]]:
        """Return `METRIC_ROW_COLUMNS` for each group of rounds: its last round, then the means."""
        means = ", ".join(f"ROUND(AVG({column}), 5)" for column in COLUMNS)
        source = "round_metrics WHERE track = ? AND round BETWEEN 1 AND ? GROUP BY (round - 1) / ?"
        parameters = model_id, last_round, rounds_per_row
        return self._fetch_sorted_rows(f"MAX(round), {means}", source, *parameters)

    def list_metrics(self, model_id: str, after_round: int, limit: int) -> list[Sequence[Any]]:
        """Return `METRIC_ROW_COLUMNS` for at most `limit` rounds after `after_round`."""
        query = f"""SELECT {", ".join(METRIC_ROW_COLUMNS)} FROM round_metrics
            WHERE track = ? AND round > ? ORDER BY round LIMIT ?"""
        return self._fetch_rows(query, model_id, after_round, limit)

    def list_report_versions(
        self, model_id: str, first_round: int, last_round: int, limit: int
    ) -> list[Any]:
        """Return [round, version] for the last `limit` rounds in the range that have a report.

        The version changes when a round is run again, or its report is merged with a peer's.
        """
        source = """rounds JOIN round_metrics USING (track, round)
            WHERE track = ? AND round BETWEEN ? AND ? ORDER BY round DESC LIMIT ?"""
        parameters = model_id, first_round, last_round, limit
        columns = "round, seconds || ' ' || length(report)"
        return self._fetch_sorted_rows(columns, source, *parameters)

    def get_report(self, model_id: str, round_number: int) -> RoundReport | None:
        query = "SELECT report FROM rounds WHERE track = ? AND round = ?"
        rows = self._fetch_rows(query, model_id, round_number)
        return REPORT_ADAPTER.validate_json(rows[0][0]) if rows else None

    def find_last_report_with_device(self, model_id: str, device_name: str) -> RoundReport | None:
        """Return the latest report that has `device_name` as a key, including that of round 0."""
        query = """SELECT round FROM rounds WHERE track = ? AND instr(report, ?)
            ORDER BY round DESC LIMIT 1"""
        json_key = f"{json.dumps(device_name, ensure_ascii=False)}:".encode()
        rows = self._fetch_rows(query, model_id, json_key)
        return self.get_report(model_id, rows[0][0]) if rows else None

    def iter_raw_reports(
        self, model_id: str, round_numbers: Sequence[int]
    ) -> Iterator[dict[str, Any]]:
        """Yield the reports as parsed JSON. Validating them would be much slower."""
        query = """SELECT CAST(group_concat(report, char(10)) AS BLOB) FROM rounds
            WHERE track = ? AND round IN (SELECT value FROM json_each(?))"""
        for start in range(0, len(round_numbers), REPORT_BATCH_SIZE):
            batch = json.dumps(round_numbers[start : start + REPORT_BATCH_SIZE])
            ((lines,),) = self._fetch_rows(query, model_id, batch)
            yield from map(from_json, (lines or b"").splitlines())

    def list_event_records(self) -> list[EventRecord]:
        """Return all event records, in the order that is the same on every server."""
        subquery = "SELECT CAST(body AS TEXT) AS body FROM records ORDER BY clock, id"
        ((bodies,),) = self._fetch_rows(f"SELECT group_concat(body) FROM ({subquery})")
        return _RECORDS_ADAPTER.validate_json(f"[{bodies or ''}]")

    def _fetch_sorted_rows(self, columns: str, source: str, *parameters: object) -> list[Any]:
        """Return the sorted rows of `SELECT columns FROM source`, fetched as one JSON value."""
        subquery = f"SELECT json_array({columns}) AS row FROM {source}"
        ((rows,),) = self._fetch_rows(f"SELECT group_concat(row) FROM ({subquery})", *parameters)
        return sorted(from_json(f"[{rows or ''}]"))

    def _fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        with self._database.transaction() as connection:
            return connection.execute(query, parameters).fetchall()
