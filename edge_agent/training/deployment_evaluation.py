"""Evaluation that can compare models with different classes."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.training.batches import count_unknown_examples
from edge_agent.training.evaluation import evaluate_model
from mec_core.job.plan import Plan
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.weights import Array, Weights


def evaluate_all_labels(
    plan: Plan, weights: Weights, dataset: Dataset, rows: Array, newest_count: int = 0
) -> MetricCounts:
    """Evaluate `rows`, counting each example whose label the model lacks as an error.

    If `newest_count` is not 0, only rows among the data set's newest `newest_count` are used.
    """
    if newest_count:
        rows = np.intersect1d(rows, _find_newest_rows(dataset, newest_count))
    # In a protected job, evaluation skips unknown labels where it would otherwise refuse the data.
    protected_job = plan.job.model_copy(update={"protection": "sealed"})
    counts = evaluate_model(plan.model_copy(update={"job": protected_job}), weights, dataset, rows)
    return _add_errors(counts, count_unknown_examples(plan, dataset, rows), plan.output_count)


def _find_newest_rows(dataset: Dataset, count: int) -> Array:
    """Tables and arrays grow at the end. Images are ordered by class, so file times decide."""
    if dataset.image_paths is None:
        return np.arange(len(dataset))[-count:]
    modification_times = np.zeros(len(dataset))
    for row, path in enumerate(dataset.image_paths):
        with suppress(OSError):  # deleted since it was read
            modification_times[row] = Path(path).stat().st_mtime
    return np.argsort(modification_times, kind="stable")[-count:]


def _add_errors(counts: MetricCounts, error_count: int, class_count: int) -> MetricCounts:
    """Add misclassified examples of the largest class, so that the counts keep their shape."""
    if not error_count:
        return counts
    classes = np.array(counts.classes or [(0, 0, 0)] * class_count)
    actual_index = int(classes[:, 0].argmax())
    classes[actual_index, 0] += error_count
    classes[(actual_index + 1) % class_count, 1] += error_count
    roc = np.array(counts.roc)
    if counts.roc:  # negatives get the highest score, and positives the lowest
        roc[actual_index - 1, actual_index] += error_count
    return MetricCounts.from_fields(
        examples=counts.examples + error_count,
        correct=counts.correct,
        loss=counts.loss + error_count * float(np.log(class_count)),
        classes=classes.tolist(),
        roc=roc.tolist(),
    )
