"""Comparison of a candidate model with a stored one, on one device's held-out examples."""

import math
from typing import Protocol

from edge_agent.deployment.store import ServedModel
from edge_agent.training.personalisation import AdaptableLearner
from mec_core.errors import MecflError
from mec_core.job.plan import Plan
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.weights import Weights

TOLERATED_STANDARD_ERRORS = 1
_SPLIT_KEYS = "holdout", "split", "privacy"  # the job keys that decide which rows are held out


class DeploymentLearner(AdaptableLearner, Protocol):
    """The part of a `Learner` that deployment uses."""

    def evaluate_all_labels(
        self, plan: Plan, weights: Weights, newest_count: int = 0, /
    ) -> MetricCounts: ...

    def calibrate_model(self, plan: Plan, weights: Weights, /) -> Weights: ...


def evaluate_stored_model(
    learner: DeploymentLearner, model: ServedModel, weights: Weights, candidate_plan: Plan
) -> MetricCounts | None:
    """Evaluate `weights` of `model` on the candidate's held-out rows.

    Returns None if it solves another task, or cannot read the device's current data.
    """
    job = candidate_plan.job
    if not candidate_plan.task.is_comparable(job, model.plan.job):
        return None
    split_keys = job.model_dump(include=set(_SPLIT_KEYS))
    stored_job = model.plan.job.model_copy(update=split_keys)
    # Not validated: the keys need not be consistent with the stored job's other privacy keys.
    plan = model.plan.model_copy(
        update={"job": stored_job, "holdout_range": candidate_plan.holdout_range}
    )
    try:
        return learner.evaluate_all_labels(plan, weights)
    except MecflError:
        return None


def is_clearly_worse(plan: Plan, candidate: MetricCounts, reference: MetricCounts) -> bool:
    """Return whether `candidate` scores below `reference` by more than sampling error explains."""
    metric = plan.task.get_deployment_metric(plan.job)
    score, reference_score = (
        plan.task.pool_metrics([counts]).get(metric) for counts in (candidate, reference)
    )
    if score is None or reference_score is None:
        return False
    # The standard error of a proportion, smoothed so that it is positive at a perfect score.
    example_count = reference.examples
    proportion = (min(1, max(0, reference_score)) * example_count + 1) / (example_count + 2)
    standard_error = math.sqrt(proportion * (1 - proportion) / example_count)
    return score < reference_score - TOLERATED_STANDARD_ERRORS * standard_error


def is_acceptable(
    plan: Plan, candidate: MetricCounts, deployed: MetricCounts | None
) -> bool | None:
    """Return the device's own verdict, or None if its held-out examples cannot tell.

    The candidate must beat a constant predictor, unless the deployed model does not either on this
    device, and must not be clearly worse than the deployed model.
    """
    beats_constant = plan.task.beats_constant(plan.job, [candidate])
    if deployed is None:
        return beats_constant
    if beats_constant is False and plan.task.beats_constant(plan.job, [deployed]):
        return False
    return not is_clearly_worse(plan, candidate, deployed)
