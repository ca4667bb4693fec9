"""Adaptation of a deployed meta-model to one device, without losing the classes that it lacks.

Local training moves the meta-model w by a step Δ. On a device that lacks some classes, w + Δ soon
stops predicting them. The device therefore uses w + αΔ, a weight interpolation as in WiSE-FT
(Wortsman et al., 2022). It has no examples of the missing classes with which to choose α, but Δ
shifts decision boundaries towards those classes just as −Δ shifts them towards its own. So the
accuracy of w − αΔ on its own examples estimates the recall that w + αΔ keeps on the missing ones.
The estimate is conservative, because Δ changes outputs most on the examples that it was trained on.
"""

import math
from typing import Protocol

import numpy as np

from mec_core.errors import MecflError
from mec_core.job.plan import Plan
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.weights import Floats, Weights

MIN_REVERSE_ACCURACY_RATIO = 0.85  # of w − αΔ to w, on the device's own examples
STEP_SCALES = tuple(2.0**-exponent for exponent in range(8))  # the candidates for α, descending
# A class counts as missing if it has less than this fraction of an equal share of the examples.
MIN_CLASS_SHARE = 0.05


class AdaptableLearner(Protocol):
    """The part of a `Learner` that personalisation uses."""

    def train_local_model(
        self, plan: Plan, weights: Weights, round_number: int, /
    ) -> tuple[Weights, int]: ...

    def evaluate_model(self, plan: Plan, weights: Weights, /) -> MetricCounts: ...


def personalise_model(
    learner: AdaptableLearner, plan: Plan, global_weights: Weights, round_number: int
) -> Weights:
    """Return the personalised model for the meta-model of round `round_number`.

    Returns `global_weights` itself if adaptation diverges, or is worse on the held-out examples.
    """
    # Calibration adapts such a model. Errors on rows that it was just fitted to would be too low.
    if plan.task.get_calibration_specs(plan.data):
        return global_weights
    trained, _ = learner.train_local_model(plan, global_weights, round_number + 1)
    step = trained.vector - global_weights.vector
    if not (np.isfinite(step).all() and step.any()):
        return global_weights
    scale = _choose_step_scale(learner, plan, global_weights, step)
    if not scale:
        return global_weights
    personal_weights = _add_step(global_weights, step, scale)
    global_score, personal_score = (
        _compute_held_out_score(learner, plan, weights)
        for weights in (global_weights, personal_weights)
    )
    return personal_weights if personal_score >= global_score else global_weights


def _choose_step_scale(
    learner: AdaptableLearner, plan: Plan, global_weights: Weights, step: Floats
) -> float:
    """Return the largest α that keeps the missing classes: 1 if there are none, 0 if no α does."""
    # Holding everything out makes the learner evaluate all of the device's examples.
    full_plan = plan.replace(job=plan.job.model_copy(update={"holdout": 1}), holdout_range=(0, 1))
    global_counts = learner.evaluate_model(full_plan, global_weights)
    if not _has_missing_classes(global_counts):
        return 1
    min_correct = MIN_REVERSE_ACCURACY_RATIO * global_counts.correct
    for scale in STEP_SCALES:
        counts = _try_evaluate(learner, full_plan, _add_step(global_weights, step, -scale))
        if counts and counts.correct >= min_correct:
            return scale
    return 0


def _has_missing_classes(counts: MetricCounts) -> bool:
    return any(
        example_count < MIN_CLASS_SHARE * counts.examples / len(counts.classes)
        for example_count, _, _ in counts.classes
    )


def _compute_held_out_score(learner: AdaptableLearner, plan: Plan, weights: Weights) -> float:
    """Return a score of which higher is better. It is 0 if no example is held out."""
    if (counts := _try_evaluate(learner, plan, weights)) is None:
        return -math.inf
    metrics = plan.task.pool_metrics([counts])
    return metrics.get(plan.task.primary_metric, -metrics.get("loss", 0))


def _try_evaluate(learner: AdaptableLearner, plan: Plan, weights: Weights) -> MetricCounts | None:
    """Return None if the model's outputs overflow."""
    try:
        return learner.evaluate_model(plan, weights)
    except MecflError:
        return None


def _add_step(weights: Weights, step: Floats, scale: float) -> Weights:
    return Weights(weights.layout, weights.vector + np.float32(scale) * step).clamp_variances()
