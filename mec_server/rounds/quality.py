"""A round's metrics, and what is needed to judge them: the example count, a baseline, details."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mec_core.job.plan import Plan
from mec_core.tasks.influence import limit_influence
from mec_core.tasks.metric_counts import MetricCounts
from mec_server.rounds.update_validation import compute_example_count_cap

# Metrics whose value for the baseline does not depend on the data.
_FIXED_BASELINES = {"r2": 0.0, "roc_auc": 0.5, "skill": 0.0}


@dataclass(frozen=True)
class EvaluationResult:
    """The fields of `RoundReport` that an evaluation sets."""

    meta: Mapping[str, float] = field(default_factory=dict)
    personal: Mapping[str, float] = field(default_factory=dict)
    quality: Mapping[str, Any] = field(default_factory=dict)


def pool_evaluation(
    plan: Plan, meta_counts: Sequence[MetricCounts], personal_counts: Sequence[MetricCounts] = ()
) -> EvaluationResult:
    """Pool the untrusted counts of devices or groups. The result is empty if they have no examples.

    In `quality`, `baseline` has the metrics of the task's naive predictor.
    """
    task = plan.task
    cap = compute_example_count_cap(counts.examples for counts in meta_counts)
    meta_counts = limit_influence(task, plan.data, meta_counts)
    metrics = task.pool_metrics(meta_counts, cap)
    personal_metrics = task.pool_metrics(limit_influence(task, plan.data, personal_counts), cap)
    if quality := task.describe_quality(plan.data, meta_counts, cap):
        baseline = _FIXED_BASELINES | quality.get("baseline", {})
        baseline |= {name: metrics[k] for name in metrics if (k := f"baseline_{name}") in metrics}
        quality["baseline"] = {name: baseline[name] for name in metrics if name in baseline}
        quality["beats_baseline"] = task.beats_baseline(plan.job, meta_counts, cap)
    return EvaluationResult(metrics, personal_metrics, quality)
