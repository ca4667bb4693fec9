"""The map of the defence's verdicts, by device and round."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from mec_core.reasons import ReasonCode
from mec_server.federation.registry import JobEntry
from mec_server.monitoring.sources import Row
from mec_server.rounds.device_results import DeviceRoundResult, RoundResults, VerdictTotals

MAP_ROUND_COUNT = 60

_LETTER_BY_VERDICT = {"accepted": "a", "reduced": "w", "rejected": "r", "absent": "m"}
_GROUP_EXPLANATION = " The server saw only the group's sum, so any member may be the cause."


def explain_reason(code: ReasonCode | None, in_group: bool = False) -> str:
    """Return the explanation of `code`, or "" if it needs none.

    `in_group` says that the verdict was on a secure aggregation of several devices' updates.
    """
    if code is None or not code.explanation:
        return ""
    return code.explanation + (_GROUP_EXPLANATION if in_group else "")


def build_verdict_map(
    results_by_round: Mapping[int, RoundResults],
    device_names: Iterable[str] | None = None,
    totals: VerdictTotals | None = None,
    rollback_rounds: Sequence[int] = (),
) -> Row:
    """Return a row for each of `device_names` (default: all), the most often rejected first.

    A row's `marks` has a character for each round: "a" (accepted), "w" (accepted with a reduced
    weight), "r" (rejected), "m" (absent) or "." (not selected).
    Its `why` maps a column index to an index into `reasons`. Its
    `totals` is the device's verdict counts over the whole job, or None, and `last_rejected` is the
    number of its last rejected round. `totals_scope` is "whole job", unless the server lacks the
    verdicts of some rounds.
    """
    totals = totals or VerdictTotals()
    if device_names is None:
        device_names = set(totals.counts).union(*results_by_round.values())
    letters = {name: ["."] * len(results_by_round) for name in sorted(device_names)}
    reason_indices: dict[str, dict[int, int]] = {name: {} for name in letters}
    index_by_reason: dict[DeviceRoundResult, int] = {}
    for column, results in enumerate(results_by_round.values()):
        for name in results.keys() & letters.keys():
            result = results[name]
            letters[name][column] = _LETTER_BY_VERDICT[result.verdict]
            if result.verdict != "accepted":
                key = DeviceRoundResult(result.verdict, result.reason, result.code, result.in_group)
                reason_indices[name][column] = index_by_reason.setdefault(key, len(index_by_reason))
    rows: list[Row] = [
        {
            "name": name,
            "marks": "".join(letters[name]),
            "why": reason_indices[name],
            "totals": totals.counts.get(name),
            "last_rejected": totals.last_rejected_rounds.get(name),
        }
        for name in letters
    ]
    rows.sort(key=_count_failures, reverse=True)
    counts = Counter(index for row in rows for index in row["why"].values())
    reasons = [
        {
            "verdict": key.verdict,
            "reason": key.reason,
            "code": key.code,
            "meaning": explain_reason(key.code, key.in_group),
            "count": counts[index],
        }
        for key, index in index_by_reason.items()
    ]
    return {
        "rounds": list(results_by_round),
        "devices": rows,
        "reasons": reasons,
        "rollbacks": rollback_rounds,
        "totals_scope": _describe_scope(totals),
    }


def list_rollback_rounds(entry: JobEntry) -> list[int]:
    """Return the rounds that a job was rolled back to, unless a later rollback discarded them."""
    rounds: list[int] = []
    for _, round_number in entry.rollbacks:
        rounds = [*(each for each in rounds if each < round_number), round_number]
    return [each for each in rounds if each >= 0]  # -1 stands for a replaced job


def _describe_scope(totals: VerdictTotals) -> str:
    if totals.round_count >= totals.last_round:
        return "whole job"
    return f"{totals.round_count:,} of {totals.last_round:,} rounds"


def _count_failures(row: Row) -> tuple[int, ...]:
    if totals := row["totals"]:
        return totals["rejected"], totals["reduced"], totals["absent"]
    return tuple(map(row["marks"].count, "rwm"))
