"""Past rounds, reduced to what the views display: learning curves and per-device results."""

import math
from typing import Any

from mec_server.rounds.device_results import RoundResults, parse_results
from mec_server.storage.database import Database
from mec_server.storage.history_queries import METRIC_ROW_COLUMNS, HistoryQueries
from mec_server.storage.round_metrics import MAX_ROW_COUNT

MAX_CURVE_POINTS = 200
MAX_ROUND_NUMBER = 2**62
METRICS_PAGE_SIZE = 20_000
CACHED_ROUND_COUNT = 400

_CacheKey = tuple[str, int, str]  # model ID, round number and the report's version


class HistoryReader(HistoryQueries):
    """Adds downsampling and a cache of parsed reports to the database queries."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        # In least-recently-used order. Replaced rather than mutated, so threads need no lock.
        self._cache: dict[_CacheKey, RoundResults] = {}

    def get_curve(self, model_id: str, last_round: int = MAX_ROUND_NUMBER) -> dict[str, Any]:
        """Return each metric's points up to `last_round`. A point is the mean of `step` rounds."""
        last_round = min(last_round, self.get_round_range(model_id)[1])
        step = math.ceil(min(last_round, MAX_ROW_COUNT) / MAX_CURVE_POINTS) or 1
        rows = self.list_mean_metrics(model_id, last_round, step)
        columns = enumerate(METRIC_ROW_COLUMNS)
        return {"step": step} | {name: [row[index] for row in rows] for index, name in columns}

    def list_round_metrics(self, model_id: str, after_round: int) -> list[dict[str, Any]]:
        """Return one page of per-round metrics."""
        rows = self.list_metrics(model_id, after_round, METRICS_PAGE_SIZE)
        return [dict(zip(METRIC_ROW_COLUMNS, row, strict=True)) for row in rows]

    def get_round_results(
        self, model_id: str, limit: int, first_round: int = 1, last_round: int = MAX_ROUND_NUMBER
    ) -> dict[int, RoundResults]:
        """Return the last `limit` rounds in the range that have a report, oldest first."""
        cache = self._cache
        versions = self.list_report_versions(model_id, first_round, last_round, limit)
        keys = {number: (model_id, number, version) for number, version in versions}
        uncached_rounds = [number for number, key in keys.items() if key not in cache]
        loaded = {
            report["round"]: parse_results(report)
            for report in self.iter_raw_reports(model_id, uncached_rounds)
        }
        results = {number: cache.get(key) or loaded.get(number, {}) for number, key in keys.items()}
        used = {key: results[number] for number, key in keys.items()}
        unused = [item for item in cache.items() if item[0] not in used]
        self._cache = dict(unused[-CACHED_ROUND_COUNT:]) | used
        return results
