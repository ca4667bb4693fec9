"""Each device's verdict counts over a whole job: the stored totals plus the retained reports."""

from collections.abc import Mapping
from copy import deepcopy
from typing import NamedTuple

from mec_server.monitoring.history import MAX_ROUND_NUMBER, HistoryReader
from mec_server.rounds.device_results import VerdictTotals, parse_results
from mec_server.storage.checkpoint_store import MAX_REPORT_COUNT

MAX_CACHED_MODELS = 16
# A merge with a peer replaces a recent report. These rounds are therefore counted for each view,
# since a change to any other one requires a recount of all retained reports.
VOLATILE_ROUND_COUNT = 8


class _CacheEntry(NamedTuple):
    totals: VerdictTotals
    version_by_round: Mapping[int, str]  # of the counted reports; see `list_report_versions`

    def is_valid(self, pruned: VerdictTotals, version_by_round: Mapping[int, str]) -> bool:
        """Return False if a counted round has changed, or an uncounted one was pruned."""
        retained = [item for item in self.version_by_round.items() if item[0] > pruned.last_round]
        return (
            bool(retained)
            and self.totals.round_count == pruned.round_count + len(retained)
            and all(version_by_round.get(number) == version for number, version in retained)
        )


class VerdictTotalsReader:
    """Caches each model's totals, so that a view parses only the new reports."""

    def __init__(self, history: HistoryReader) -> None:
        self._history = history
        self._cache: dict[str, _CacheEntry] = {}  # by model ID, in least-recently-used order

    def count_verdicts(self, model_id: str, last_round: int = MAX_ROUND_NUMBER) -> VerdictTotals:
        """Return the totals of rounds 1 to `last_round`, which must not have been pruned."""
        history = self._history
        with history.open_snapshot():  # its lock also guards the cache
            pruned = history.load_pruned_totals(model_id)
            recent_results = history.get_round_results(
                model_id, VOLATILE_ROUND_COUNT, pruned.last_round + 1, last_round
            )
            last_stable_round = min(recent_results, default=0) - 1
            totals = deepcopy(self._update_cache(model_id, pruned, last_stable_round))
        for round_number, results in recent_results.items():
            totals.add_round(round_number, results)
        return totals

    def _update_cache(self, model_id: str, pruned: VerdictTotals, last_round: int) -> VerdictTotals:
        """Return the cached totals of the rounds up to `last_round`, with any new ones added."""
        history, first_round = self._history, pruned.last_round + 1
        rows = history.list_report_versions(model_id, first_round, last_round, MAX_REPORT_COUNT)
        entry, versions = self._cache.pop(model_id, None), dict(rows)
        if entry is None or not entry.is_valid(pruned, versions):
            entry = _CacheEntry(pruned, {})
        new_rounds = [number for number in versions if number not in entry.version_by_round]
        for report in history.iter_raw_reports(model_id, new_rounds):
            entry.totals.add_round(report["round"], parse_results(report))
        others = list(self._cache.items())[1 - MAX_CACHED_MODELS :]
        self._cache = dict(others) | {model_id: _CacheEntry(entry.totals, versions)}
        return entry.totals
