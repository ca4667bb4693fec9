"""Merges two servers' checkpoints of one model, so that both servers get the same weights.

Each side of a merge is weighted by the training that it contains and the other lacks. A server that
only stood by has no such training, so it takes the other's model unchanged.
"""

from collections.abc import Mapping
from dataclasses import replace

from mec_server.replication.lineage import (
    are_disjoint_sites,
    has_unmerged_rounds,
    list_exclusive_participants,
    subtract_lineage,
)
from mec_server.replication.site_screening import (
    MAX_UNWEIGHTED_ROUND_GAP,
    is_smaller_site,
    screen_site,
)
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import RoundReport, UpdateOutcome
from mec_server.rounds.update_validation import compute_example_count_cap


def merge_checkpoints(local: Checkpoint, remote: Checkpoint) -> Checkpoint:
    """Return the merged checkpoint, or the argument that already contains all rounds.

    The weights do not depend on the order of the arguments. The component state is that of `local`.
    """
    if not has_unmerged_rounds(remote.report, local.report):
        return local
    if local.report.opened != remote.report.opened:
        return remote
    if not subtract_lineage(local.report, remote.report):
        return remote
    is_local_smaller = is_smaller_site(local.report, remote.report)
    is_remote_smaller = is_smaller_site(remote.report, local.report)
    if local.plan.data != remote.plan.data:
        # The sites grew the model differently, so the weights cannot be averaged or screened.
        kept = max(local, remote, key=lambda each: (each.weights.layout.size, each.plan.id))
        kept = remote if is_local_smaller else local if is_remote_smaller else kept
        return replace(kept, report=_merge_reports(local, remote, kept.weights.digest))

    local_weight = _compute_merge_weight(local.report, remote.report)
    remote_weight = _compute_merge_weight(remote.report, local.report)
    outcomes: Mapping[str, UpdateOutcome] = {}
    if is_local_smaller:
        local_weight, outcomes = screen_site(local, local_weight, remote, remote_weight)
    elif is_remote_smaller:
        remote_weight, outcomes = screen_site(remote, remote_weight, local, local_weight)
    family = local.plan.job.family
    weights = family.merge_weights(local.weights, remote.weights, local_weight, remote_weight)
    report = _merge_reports(local, remote, weights.digest)
    if outcomes:
        verdicts = report.verdicts
        if local.round == remote.round:
            local_share = local_weight / (local_weight + remote_weight)
            verdicts = _merge_verdicts(local.report, remote.report, local_share)
        report = replace(report, verdicts=verdicts, sites={**report.sites, **outcomes})
    plan = max(local.plan, remote.plan, key=lambda plan: plan.job.rounds)  # the extended one
    return Checkpoint(plan, weights, local.state, report)


def _merge_reports(local: Checkpoint, remote: Checkpoint, digest: str) -> RoundReport:
    newer = local if _get_progress(local, remote) >= _get_progress(remote, local) else remote
    lineage, crews = dict(local.report.lineage), dict(local.report.crews)
    sites = {**remote.report.sites, **local.report.sites}
    for server_name in subtract_lineage(remote.report, local.report):
        lineage[server_name] = remote.report.lineage[server_name]
        crews[server_name] = remote.report.crews[server_name]
    missing_devices = set(local.report.missing_devices) & set(remote.report.missing_devices)
    largest_size = max(summary.site_size for summary in crews.values())
    return replace(
        newer.report,
        missing_devices=tuple(sorted(missing_devices)),
        round=max(local.round, remote.round),
        digest=digest,
        epsilon=max(filter(None, [local.report.epsilon, remote.report.epsilon]), default=None),
        lineage=lineage,
        crews=crews,
        sites={name: site for name, site in sites.items() if crews[name].site_size < largest_size},
        note="merged with another server's model after this round",
    )


def _merge_verdicts(
    local: RoundReport, remote: RoundReport, local_share: float
) -> dict[str, UpdateOutcome]:
    """Return both sites' verdicts on one round, with shares of the merged model."""
    return {
        name: replace(outcome, share=outcome.share * site_share)
        for report, site_share in ((remote, 1 - local_share), (local, local_share))
        for name, outcome in report.verdicts.items()
    }


def _get_progress(checkpoint: Checkpoint, other: Checkpoint) -> tuple[float, ...]:
    """Of two reports on one round, the larger site's has the more trustworthy metrics."""
    report, round_count = checkpoint.report, checkpoint.plan.job.rounds
    is_trusted = not is_smaller_site(report, other.report)
    return round_count, checkpoint.is_final, report.round, is_trusted, report.finished_at


def _compute_merge_weight(report: RoundReport, other: RoundReport) -> float:
    """Return the capped example count of `report`'s exclusive rounds, scaled by their number.

    Between disjoint sites, a small round gap is ignored, so the faster site does not dominate.
    """
    unweighted_gap = MAX_UNWEIGHTED_ROUND_GAP if are_disjoint_sites(report, other) else 1
    participants = list_exclusive_participants(report, other)
    cap_per_device = compute_example_count_cap(
        summary.examples // summary.devices
        for summary in participants + list_exclusive_participants(other, report)
        for _ in range(summary.devices)
    )
    round_gaps = subtract_lineage(report, other).values()
    return sum(
        min(summary.examples, cap_per_device * summary.devices) * max(1, gap / unweighted_gap)
        for summary, gap in zip(participants, round_gaps, strict=True)
    )
