"""Decides from the devices' held-out scores whether a model may be deployed."""

from collections.abc import Sequence
from dataclasses import dataclass

from mec_core.deployment import ModelCheckReply
from mec_core.job.plan import Plan
from mec_core.tasks.influence import limit_influence
from mec_core.tasks.metric_counts import MetricCounts
from mec_server.rounds.update_validation import compute_example_count_cap

MIN_RECENT_EXAMPLE_COUNT = 50  # fewer new held-out examples cannot show that the new data is bad


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    detail: str


def evaluate_replies(
    plan: Plan, replies: Sequence[ModelCheckReply], must_improve: bool = False
) -> CheckResult:
    """Return whether the candidate beats a constant predictor, and is no worse than the deployed.

    If `must_improve`, an equal score is not enough.
    """
    if plan.job.is_masked:
        return _count_votes(replies)
    counts = [reply.candidate for reply in replies if reply.candidate]
    metric = plan.task.get_deployment_metric(plan.job)
    beats_constant = _compare_with_constant(plan, counts)
    if beats_constant is None:
        return CheckResult(
            False, "the held-out data is empty or has only one value, so it cannot be checked"
        )
    detail = plan.task.describe_check(plan.job, _pool_metrics(plan, counts), beats_constant)
    if not beats_constant:
        return CheckResult(False, detail)
    recent_counts = [reply.recent for reply in replies if reply.recent]
    is_sample_large = sum(each.examples for each in recent_counts) >= MIN_RECENT_EXAMPLE_COUNT
    if is_sample_large and _compare_with_constant(plan, recent_counts) is False:
        detail = plan.task.describe_check(plan.job, _pool_metrics(plan, recent_counts), False)
        return CheckResult(False, f"{detail} on the new data, which may be corrupt")
    comparison = _compare_with_deployed(plan, replies, metric, must_improve)
    return comparison or CheckResult(True, detail)


def _compare_with_deployed(
    plan: Plan, replies: Sequence[ModelCheckReply], metric: str, must_improve: bool
) -> CheckResult | None:
    """Compare on the devices that scored both models. Return None if there are none."""
    pairs = [
        (each.candidate, each.deployed) for each in replies if each.candidate and each.deployed
    ]
    score = _pool_metrics(plan, [candidate for candidate, _ in pairs]).get(metric)
    deployed_score = _pool_metrics(plan, [deployed for _, deployed in pairs]).get(metric)
    if score is None or deployed_score is None:
        return None
    passed = score > deployed_score if must_improve else score >= deployed_score
    relation = "no worse than" if passed else "no better than" if must_improve else "worse than"
    comparison = f"{relation} the deployed model's {deployed_score:.4f}"
    return CheckResult(passed, f"its {metric} of {score:.4f} is {comparison}")


def _count_votes(replies: Sequence[ModelCheckReply]) -> CheckResult:
    """Under secure aggregation, each device judges for itself and reveals only its verdict."""
    votes = [reply.passed for reply in replies if reply.passed is not None]
    detail = f"it passed the check on {sum(votes)} of {len(votes)} boards"
    return CheckResult(2 * sum(votes) > len(votes), detail)


def _compare_with_constant(plan: Plan, counts: Sequence[MetricCounts]) -> bool | None:
    cap = compute_example_count_cap(each.examples for each in counts)
    return plan.task.beats_constant(plan.job, limit_influence(plan.task, plan.data, counts), cap)


def _pool_metrics(plan: Plan, counts: Sequence[MetricCounts]) -> dict[str, float]:
    cap = compute_example_count_cap(each.examples for each in counts)
    return plan.task.pool_metrics(limit_influence(plan.task, plan.data, counts), cap)
