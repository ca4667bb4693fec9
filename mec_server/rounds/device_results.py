"""Each device's verdict in a round, from a report as parsed JSON, and their totals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from mec_core.reasons import ReasonCode
from mec_server.rounds.report import has_low_trust

VERDICTS = ("accepted", "reduced", "rejected", "absent")
REDUCTION_REASON = "the defence reduced its weight to less than half"


class DeviceRoundResult(NamedTuple):
    """The result of one device in one round."""

    verdict: Literal["accepted", "reduced", "rejected", "absent"]
    reason: str
    code: ReasonCode | None = None
    in_group: bool = False
    step_fraction: float = 1.0
    epsilon: float = 0.0


RoundResults = Mapping[str, DeviceRoundResult]  # by device name

# Most results are equal, so sharing one instance among them saves memory.
_intern_result = lru_cache(1024)(DeviceRoundResult)


@dataclass
class VerdictTotals:
    """The verdicts of `round_count` rounds. The field names are JSON keys in storage."""

    round_count: int = 0
    last_round: int = 0
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # by device, then by verdict
    last_rejected_rounds: dict[str, int] = field(default_factory=dict)  # by device

    def add_round(self, round_number: int, results: RoundResults) -> None:
        """Count a round. Rounds may be added in any order."""
        self.round_count += 1
        self.last_round = max(self.last_round, round_number)
        for name, result in results.items():
            if name not in self.counts:
                self.counts[name] = dict.fromkeys(VERDICTS, 0)
            self.counts[name][result.verdict] += 1
            if result.verdict == "rejected":
                previous_round = self.last_rejected_rounds.get(name, 0)
                self.last_rejected_rounds[name] = max(round_number, previous_round)


def parse_results(report: Mapping[str, Any]) -> RoundResults:
    results = {
        name: _intern_result("absent", reason, ReasonCode(report["absent_codes"].get(name)))
        for name, reason in report["absent"].items()
    }
    for name, outcome in report["verdicts"].items():
        is_reduced = outcome["accepted"] and has_low_trust(outcome["signals"])
        results[name] = _intern_result(
            "reduced" if is_reduced else "accepted" if outcome["accepted"] else "rejected",
            REDUCTION_REASON if is_reduced else outcome["reason"],
            None if outcome["accepted"] else ReasonCode(outcome["code"]),
            outcome["in_group"],
            outcome["effort"],
            outcome["epsilon"],
        )
    return results
