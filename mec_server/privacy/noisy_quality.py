"""A classifier's accuracy, baseline and recall by class, estimated from counts with noise."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mec_core.job.plan import Plan
from mec_core.tasks.class_quality import select_lowest_recalls
from mec_core.tensors.weights import Array

_NORMAL_QUANTILE = 1.96  # of a two-sided 95% interval


class NoisyCounts(NamedTuple):
    """The pooled responses to a `CorrectCountQuery`: one count, or one for each class."""

    correct: Array
    incorrect: Array
    noise_stddev: float  # of each count


def estimate_proportion_interval(
    correct_count: float, incorrect_count: float, noise_stddev: float
) -> tuple[float, float]:
    """Return a 95% interval for the accuracy, from two counts that each have Gaussian noise.

    It is the set of proportions p at which (1 − p) · correct − p · incorrect is consistent with 0
    (Fieller, 1954), given the noise and the binomial sampling of the held-out examples.
    """
    proportions = np.linspace(0, 1, 1001)
    residuals = (1 - proportions) * correct_count - proportions * incorrect_count
    variances = noise_stddev**2 * (proportions**2 + (1 - proportions) ** 2)
    variances += max(0, correct_count + incorrect_count) * proportions * (1 - proportions)
    accepted = proportions[residuals**2 <= _NORMAL_QUANTILE**2 * variances]
    return (float(accepted[0]), float(accepted[-1])) if accepted.size else (0.0, 1.0)


def estimate_proportion(name: str, counts: NoisyCounts, index: int = 0) -> dict[str, float]:
    """Return the metric `name` with `name_low` and `name_high`, or {} if no count is positive."""
    correct, incorrect = float(counts.correct[index]), float(counts.incorrect[index])
    if not (example_count := max(0, correct) + max(0, incorrect)):
        return {}
    value = max(0, correct) / example_count
    low, high = estimate_proportion_interval(correct, incorrect, counts.noise_stddev)
    return {name: value, f"{name}_low": min(low, value), f"{name}_high": max(high, value)}


def summarise_noisy_quality(
    plan: Plan, total: NoisyCounts, by_class: NoisyCounts | None
) -> dict[str, Any]:
    """Return `RoundReport.quality`. `total` must give an accuracy.

    The model beats the baseline only if the noise cannot explain the difference.
    """
    example_count = float(total.correct.clip(0).sum() + total.incorrect.clip(0).sum())
    quality = {"examples": round(example_count), "is_noisy": True}
    if by_class is None:
        return quality
    class_sizes = by_class.correct + by_class.incorrect
    rows: list[dict[str, Any]] = [
        {"name": name, "examples": max(0, round(class_sizes[index])), "recall": None}
        | estimate_proportion("recall", by_class, index)
        for index, name in enumerate(plan.data.classes)
    ]
    # `by_class` omits the examples whose label the model lacks, and `total` does not.
    example_count = max(example_count, float(class_sizes.sum()))
    baseline = float(np.clip(class_sizes.max() / example_count, 1 / len(rows), 1))
    margin = _NORMAL_QUANTILE * math.sqrt(2) * by_class.noise_stddev / example_count
    accuracy = estimate_proportion("accuracy", total)
    is_accuracy_acceptable = bool(plan.job.class_weight) or accuracy["accuracy_high"] >= baseline
    beats_baseline = accuracy["accuracy_low"] > baseline + margin or (
        is_accuracy_acceptable and _is_recall_above_chance(rows)
    )
    return quality | {
        "beats_baseline": beats_baseline,
        "baseline": {"accuracy": baseline},
        "classes": select_lowest_recalls(rows),
    }


def _is_recall_above_chance(class_rows: Sequence[dict[str, Any]]) -> bool:
    """The recalls of a predictor that ignores its input add up to 1."""
    return bool(sum(row.get("recall_low", 0) for row in class_rows) > 1)
