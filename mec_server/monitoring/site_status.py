"""The result of screening each smaller site, at its latest merge into a model."""

from collections.abc import Iterable

from mec_server.monitoring.sources import Row
from mec_server.monitoring.verdicts import explain_reason
from mec_server.rounds.report import RoundReport, UpdateOutcome


def list_site_rows(report: RoundReport) -> list[Row]:
    """Return a row for each site, by its server's name. `share` is its weight in the merge."""
    return [
        {"name": name, "verdict": _get_verdict(outcome), "reason": outcome.reason}
        | {"code": outcome.code, "meaning": explain_reason(outcome.code)}
        | {"share": outcome.share, "examples": outcome.examples}
        for name, outcome in sorted(report.sites.items())
    ]


def format_site_warning(site_rows: Iterable[Row]) -> str:
    """Name the sites that were rejected or had their weight reduced, with the reasons."""
    return "; ".join(
        f"site {row['name']} {'rejected: ' if row['verdict'] == 'rejected' else ''}{row['reason']}"
        for row in site_rows
        if row["verdict"] != "accepted"
    )


def _get_verdict(outcome: UpdateOutcome) -> str:
    if not outcome.accepted:
        return "rejected"
    return "reduced" if outcome.reason else "accepted"
