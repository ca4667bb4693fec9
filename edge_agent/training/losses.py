"""The loss functions that tasks and model families select by name, for NumPy and for torch."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from edge_agent.training.backend import Tensor, copy_tensor, get_namespace, get_row_indices
from mec_core.job.config import Job
from mec_core.job.plan import Plan

# One loss per example, and the gradient of their sum with respect to the model's outputs.
LossResult: TypeAlias = tuple[Tensor, Tensor]
# Takes the job and a batch's inputs, outputs and targets, and modifies none of them.
LossFunction: TypeAlias = Callable[[Job, Tensor, Tensor, Tensor], LossResult]


def _compute_cross_entropy(
    job: Job, inputs: Tensor, outputs: Tensor, targets: Tensor
) -> LossResult:
    xp, true_classes = get_namespace(outputs), (get_row_indices(outputs), targets)
    logits = outputs - xp.amax(outputs, axis=1, keepdims=True)
    gradient = xp.exp(logits)
    sums = gradient.sum(1)
    gradient /= sums[:, None]
    gradient[true_classes] -= 1
    return xp.log(sums) - logits[true_classes], gradient


def _compute_huber_loss(job: Job, inputs: Tensor, outputs: Tensor, targets: Tensor) -> LossResult:
    """Its gradient is bounded, which limits the influence of an outlying label."""
    losses, gradient = _apply_huber_function(outputs - targets[:, None])
    return losses[:, 0], gradient


def _compute_masked_huber_loss(
    job: Job, inputs: Tensor, outputs: Tensor, targets: Tensor
) -> LossResult:
    """The mean over an example's outputs. It ignores targets that are NaN or have no output."""
    xp, predictions = get_namespace(outputs), outputs.reshape(len(targets), -1)
    output_count = predictions.shape[1]
    targets = targets.reshape(len(targets), -1)[:, :output_count]
    errors = predictions - xp.where(xp.isnan(targets), predictions, targets)
    losses, gradient = _apply_huber_function(errors)
    return losses.sum(1) / output_count, gradient.reshape(outputs.shape) / output_count


def _apply_huber_function(errors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Huber function of each error, with δ = 1, and its derivative."""
    derivatives = errors.clip(-1, 1)
    return derivatives * (errors - derivatives / 2), derivatives


def _compute_perceptron_loss(
    job: Job, inputs: Tensor, outputs: Tensor, targets: Tensor
) -> LossResult:
    negative_margins, gradient = _compute_negative_margins(outputs, targets)
    is_error = negative_margins >= 0
    return negative_margins * is_error, gradient * is_error[:, None]


def _compute_passive_aggressive_loss(
    job: Job, inputs: Tensor, outputs: Tensor, targets: Tensor
) -> LossResult:
    """The hinge loss, scaled so that an SGD step is the PA-I step (Crammer et al., 2006).

    That is the smallest step that reaches a margin of 1, limited by C = `job.learning_rate`. The
    scale counts as a constant in the gradient.
    """
    negative_margins, gradient = _compute_negative_margins(outputs, targets)
    hinge_losses = (1 + negative_margins).clip(min=0)
    squared_norms = (inputs.reshape(len(inputs), -1) ** 2).sum(1)
    scales = (hinge_losses / (2 * (1 + squared_norms)) / job.learning_rate).clip(max=1)
    return hinge_losses * scales, gradient * scales[:, None]


def _compute_negative_margins(outputs: Tensor, targets: Tensor) -> LossResult:
    """Return the highest output of a wrong class minus that of the true class, and its gradient."""
    rows, wrong_outputs = get_row_indices(outputs), copy_tensor(outputs)
    wrong_outputs[rows, targets] = -math.inf
    wrong_classes = wrong_outputs.argmax(1)
    gradient = get_namespace(outputs).zeros_like(outputs)
    gradient[rows, wrong_classes] = 1
    gradient[rows, targets] = -1
    return outputs[rows, wrong_classes] - outputs[rows, targets], gradient


LOSSES: dict[str, LossFunction] = {
    "cross_entropy": _compute_cross_entropy,
    "huber": _compute_huber_loss,
    "masked_huber": _compute_masked_huber_loss,
    "perceptron": _compute_perceptron_loss,
    "passive-aggressive": _compute_passive_aggressive_loss,
}


def get_training_loss(plan: Plan) -> Callable[[Tensor, Tensor, Tensor], LossResult]:
    """Return the plan's `LossFunction`, bound to its job."""
    return partial(LOSSES[plan.family.get_loss_name(plan.task)], plan.job)
