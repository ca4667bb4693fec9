"""Fills in a task's calibration tensors from one device's training rows.

They are frozen tensors, so they never leave the device.
"""

import math
from collections.abc import Mapping

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.data.windows import get_row_sequence
from edge_agent.training.batches import iter_batches, preprocess_rows, select_examples
from edge_agent.training.registry import get_trainer
from mec_core.job.plan import Plan
from mec_core.tensors.weights import Array, Weights

MAX_ROW_COUNT = 100_000
MAX_WINDOW_COUNT = 10_000


def compute_input_calibration(plan: Plan, dataset: Dataset, rows: Array) -> dict[str, Array]:
    """Under DP-SGD this is skipped: one record would change the inputs of all the others."""
    if not plan.task.get_calibration_specs(plan.data) or plan.job.privacy == "record":
        return {}
    if dataset.find_input_mismatch(plan.data) or not len(rows):
        return {}
    # Consecutive rows, in which the task can measure drift.
    sequence = get_row_sequence(dataset)
    ordered_rows = sequence.order[np.sort(sequence.positions[rows])]
    features = preprocess_rows(plan, dataset, ordered_rows[-MAX_ROW_COUNT:])
    return plan.task.calibrate_inputs(plan.data, features)


def calibrate_outputs(plan: Plan, weights: Weights, dataset: Dataset, rows: Array) -> Weights:
    if not plan.task.get_calibration_specs(plan.data):
        return weights
    if not len(examples := _sample_evenly(select_examples(plan, dataset, rows))):
        return weights
    trainer = get_trainer(plan.job)
    forward = trainer.create_forward_function(plan, weights)
    batches = iter_batches(
        plan, dataset, examples, trainer.get_evaluation_batch_size(plan.job), weights
    )
    results = [(forward(inputs), targets) for inputs, targets in batches]
    outputs, targets = (np.concatenate(parts) for parts in zip(*results, strict=True))
    if not np.isfinite(outputs).all():  # training diverged, which the caller reports
        return weights
    tensors = plan.task.with_calibration(plan.data, weights).calibrate_outputs(
        plan.data, outputs, targets, len(rows)
    )
    return replace_tensors(weights, tensors)


def _sample_evenly(indices: Array) -> Array:
    return indices[:: max(1, math.ceil(len(indices) / MAX_WINDOW_COUNT))]


def replace_tensors(weights: Weights, tensors: Mapping[str, Array]) -> Weights:
    if not tensors:
        return weights
    vector = weights.vector.copy()
    for name, tensor in tensors.items():
        vector[weights.layout.spans[name]] = tensor
    return Weights(weights.layout, vector)
