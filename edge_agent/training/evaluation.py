"""Evaluation of a model on a device's examples."""

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.training.batches import iter_batches, select_examples
from edge_agent.training.losses import LOSSES
from edge_agent.training.registry import get_trainer
from mec_core.job.plan import Plan
from mec_core.tasks.metric_counts import MetricCounts, sum_metric_counts
from mec_core.tensors.weights import Array, Weights

MAX_PRIVATE_OUTPUT = 1e9
MAX_BUFFERED_BATCHES = 100  # whose counts are kept before they are summed


def evaluate_model(
    plan: Plan, weights: Weights, dataset: Dataset, rows: Array | None = None
) -> MetricCounts:
    """Return the metric counts of `weights` on `rows`, by default on the whole data set."""
    examples = select_examples(plan, dataset, np.arange(len(dataset)) if rows is None else rows)
    job, task, trainer = (
        plan.job,
        plan.task.with_calibration(plan.data, weights),
        get_trainer(plan.job),
    )
    forward = trainer.create_forward_function(plan, weights)
    batch_counts = []
    for inputs, targets in iter_batches(
        plan, dataset, examples, trainer.get_evaluation_batch_size(job), weights
    ):
        outputs = forward(inputs)
        # A server could craft a model that overflows on one record, and detect the refusal.
        if job.privacy_unit:
            outputs = np.nan_to_num(outputs).clip(-MAX_PRIVATE_OUTPUT, MAX_PRIVATE_OUTPUT)
        with np.errstate(all="ignore"):  # `count_metrics` refuses a loss that is not finite
            loss = float(LOSSES[task.loss_name](job, inputs, outputs, targets)[0].sum())
        batch_counts.append(task.count_metrics(plan.data, outputs, targets, loss))
        if len(batch_counts) == MAX_BUFFERED_BATCHES:
            batch_counts = [sum_metric_counts(batch_counts)]
    return sum_metric_counts(batch_counts)
