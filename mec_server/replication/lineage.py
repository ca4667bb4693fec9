"""A checkpoint's *lineage* is a version vector: the number of rounds that each server added to it.

Of two checkpoints, each one's *exclusive* rounds are those that the other lacks.
"""

from collections.abc import Mapping

from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import ParticipantSummary, RoundReport

SAMPLED_NAME_COUNT = 8


def increment_lineage(checkpoint: Checkpoint, parent: RoundReport, server_name: str) -> Checkpoint:
    """Return `checkpoint` with the lineage of `parent`, plus one round of `server_name`."""
    verdicts = checkpoint.report.verdicts
    example_counts = [outcome.examples for outcome in verdicts.values() if outcome.accepted] or [1]
    participants = ParticipantSummary(
        examples=max(1, sum(example_counts)),
        sample=tuple(sorted(verdicts)[:SAMPLED_NAME_COUNT]),
        devices=len(example_counts),
    )
    return checkpoint.replace_report(
        opened=parent.opened,
        lineage={**parent.lineage, server_name: parent.lineage.get(server_name, 0) + 1},
        crews={**parent.crews, server_name: participants},
        sites=parent.sites,
    )


def subtract_lineage(report: RoundReport, other: RoundReport) -> Mapping[str, int]:
    """Return, by server name, the number of rounds that `report` contains and `other` lacks."""
    gaps = {name: count - other.lineage.get(name, 0) for name, count in report.lineage.items()}
    return {name: gap for name, gap in sorted(gaps.items()) if gap > 0}


def are_disjoint_sites(first: RoundReport, second: RoundReport) -> bool:
    """Return whether both have exclusive rounds, and different devices trained them.

    This is false after a failover, where the same devices trained on both servers in turn.
    """
    first_names, second_names = (
        {name for summary in list_exclusive_participants(*pair) for name in summary.sample}
        for pair in ((first, second), (second, first))
    )
    return bool(first_names and second_names) and first_names.isdisjoint(second_names)


def has_unmerged_rounds(remote: RoundReport, local: RoundReport | None) -> bool:
    """Return whether merging the `remote` checkpoint would change the `local` one."""
    if local is None:
        return True
    if remote.opened != local.opened:
        # Two initialisations may have different schemas, so the earlier replaces the later.
        return remote.opened < local.opened
    if remote.lineage == local.lineage:
        # The same rounds, merged in a different order. Every server breaks the tie alike.
        return (remote.round, remote.digest) > (local.round, local.digest)
    return bool(subtract_lineage(remote, local))


def list_exclusive_participants(
    report: RoundReport, other: RoundReport
) -> list[ParticipantSummary]:
    return [report.crews[server_name] for server_name in subtract_lineage(report, other)]
