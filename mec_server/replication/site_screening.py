"""Checks and bounds a smaller site's change before it is merged with a larger site's model.

The result depends only on the two checkpoints, so every server computes the same one.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.weights import Weights
from mec_server.replication.lineage import list_exclusive_participants, subtract_lineage
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import ParticipantSummary, RoundReport, UpdateOutcome

# A site that is ahead by up to this many rounds is weighted by its example count alone.
MAX_UNWEIGHTED_ROUND_GAP = 16
# A merge may move the larger site's model by this many of its own steps, for each of its rounds.
# Two honest sites with different data converge where the merge cancels exactly one step.
MAX_SHIFT_IN_STEPS = 2.0
# A change that would have to shrink by more than this factor is rejected, not bounded.
MAX_REDUCTION_FACTOR = 10.0


def compute_distance(first: Weights, second: Weights) -> float:
    """Return the Euclidean distance between the trainable values. It is infinite on overflow."""
    size = first.layout.trainable_size
    with np.errstate(over="ignore"):
        difference = first.vector[:size] - second.vector[:size]
        # Not BLAS, whose rounding depends on the thread count.
        return math.sqrt(np.square(difference).sum(dtype=np.float64))


def summarise_rejections(verdicts: Mapping[str, UpdateOutcome]) -> str:
    """Return the reasons with their counts if every update was rejected, and otherwise ""."""
    if any(outcome.accepted for outcome in verdicts.values()):
        return ""
    counts = Counter(outcome.code or ReasonCode.OTHER for outcome in verdicts.values())
    return "; ".join(f"{code.message or code.value} ({n})" for code, n in counts.most_common())


def is_smaller_site(report: RoundReport, other: RoundReport) -> bool:
    """Return whether a smaller site trained the exclusive rounds of `report` than of `other`.

    After a failover, about the same devices trained both, so neither is a smaller site.
    """
    site, other_site = _find_largest_site(report, other), _find_largest_site(other, report)
    if not (site and other_site and 0 < site.site_size < other_site.site_size):
        return False
    shared_names = set(site.sample) & set(other_site.sample)
    is_failover = (
        2 * len(shared_names) > len(other_site.sample) and 2 * site.site_size > other_site.site_size
    )
    return not is_failover


def is_smaller_site_ahead(first: RoundReport, second: RoundReport) -> bool:
    """Return whether a merge would let a smaller site advance a larger one's round number."""
    ahead, behind = (first, second) if first.round > second.round else (second, first)
    is_comparable = first.round != second.round and first.opened == second.opened
    return is_comparable and is_smaller_site(ahead, behind)


def screen_site(
    smaller: Checkpoint, smaller_weight: float, larger: Checkpoint, larger_weight: float
) -> tuple[float, dict[str, UpdateOutcome]]:
    """Return the merge weight that `smaller` keeps, and the outcome by its servers' names."""
    sites = {
        name: smaller.report.crews[name] for name in subtract_lineage(smaller.report, larger.report)
    }
    if all(site.has_references for site in sites.values()):
        # Give the site the influence that it would have had at the larger site's round rate.
        rate_ratio = _count_exclusive_rounds(larger, smaller) / _count_exclusive_rounds(
            smaller, larger
        )
        smaller_weight = max(smaller_weight, min(smaller_weight * rate_ratio, larger_weight))
    share = smaller_weight / (smaller_weight + larger_weight)
    shift = share * compute_distance(smaller.weights, larger.weights)
    max_shift = _compute_max_shift(smaller, larger)
    detail = f"it would move the model by {shift:.3g}, and the limit is {max_shift:.3g}"
    outcome = UpdateOutcome(True, share=share)
    if shift > MAX_REDUCTION_FACTOR * max_shift:
        outcome = _create_rejection(Reason(ReasonCode.SITE_CHANGE_TOO_LARGE, detail))
    elif shift > max_shift:
        outcome = UpdateOutcome(True, f"weight reduced: {detail}", share * max_shift / shift)
    if all(site.rejection for site in sites.values()):
        outcome = UpdateOutcome(False)

    outcomes = {}
    example_count = sum(site.examples for site in sites.values())
    for name, site in sites.items():
        site_share = outcome.share * site.examples / example_count
        outcomes[name] = replace(outcome, share=site_share, examples=site.examples)
        if site.rejection:
            reason = Reason(ReasonCode.SITE_UPDATES_REJECTED, site.rejection)
            outcomes[name] = _create_rejection(reason)
    if outcome.share == share:
        return smaller_weight, outcomes
    return larger_weight * outcome.share / (1 - outcome.share), outcomes


def _compute_max_shift(smaller: Checkpoint, larger: Checkpoint) -> float:
    """Rounds that were screened without reference updates get no allowance for a long gap."""
    site = _find_largest_site(larger.report, smaller.report)
    assert site is not None
    smaller_sites = list_exclusive_participants(smaller.report, larger.report)
    has_references = all(each.has_references for each in smaller_sites)
    max_gap = MAX_UNWEIGHTED_ROUND_GAP if has_references else 1
    gap = _count_exclusive_rounds(larger, smaller)
    round_count = min(gap, max(max_gap, larger.plan.job.merge_every))
    return MAX_SHIFT_IN_STEPS * site.step_norm * round_count


def _count_exclusive_rounds(checkpoint: Checkpoint, other: Checkpoint) -> int:
    return max(subtract_lineage(checkpoint.report, other.report).values())


def _find_largest_site(report: RoundReport, other: RoundReport) -> ParticipantSummary | None:
    sites = list_exclusive_participants(report, other)
    return max(sites, key=lambda site: site.site_size, default=None)


def _create_rejection(reason: Reason) -> UpdateOutcome:
    return UpdateOutcome(False, str(reason), code=reason.code)
