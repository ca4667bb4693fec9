"""Optimisers for one flat tensor, of NumPy or of torch.

They work in place, with the gradient as their only temporary. Their state is reset in each round,
because each round starts from a new global model.
"""

import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

from edge_agent.training.backend import Tensor, get_namespace
from mec_core.job.config import Job

ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-8

OptimiserStep: TypeAlias = Callable[[Tensor], None]


def get_gradient_scale(job: Job, batch_size: int, round_number: int) -> float:
    """Return the factor on the gradient of a batch's summed loss that the optimiser expects.

    A network applies it to the gradient of its outputs, which saves a pass over its weights.
    `batch_size` is the nominal one, so a short last batch has a proportionally small gradient.
    """
    return (1 if job.optimiser == "adam" else job.get_learning_rate(round_number)) / batch_size


def create_optimiser(job: Job, parameters: Tensor, round_number: int) -> OptimiserStep:
    """Return a function that updates `parameters` in place from a gradient, which it may overwrite.

    The gradient must have been multiplied by the result of `get_gradient_scale`.
    """
    xp, learning_rate = get_namespace(parameters), job.get_learning_rate(round_number)

    def apply_sgd_step(gradient: Tensor) -> None:
        xp.subtract(parameters, gradient, out=parameters)

    if job.optimiser == "sgd":
        return apply_sgd_step
    velocity = xp.zeros_like(parameters)

    def apply_momentum_step(gradient: Tensor) -> None:
        _accumulate_with_decay(velocity, gradient, job.momentum)
        xp.subtract(parameters, velocity, out=parameters)

    if job.optimiser == "momentum":
        return apply_momentum_step
    square_sum, step_numbers = xp.zeros_like(parameters), itertools.count(1)

    def apply_adam_step(gradient: Tensor) -> None:
        """Kingma and Ba (2015), Algorithm 1, with the scalar factors moved out of the moments."""
        step_number = next(step_numbers)
        first_scale = (1 - job.momentum) / (1 - job.momentum**step_number)
        second_scale = math.sqrt((1 - ADAM_BETA2) / (1 - ADAM_BETA2**step_number))
        _accumulate_with_decay(velocity, gradient, job.momentum)
        gradient *= gradient
        _accumulate_with_decay(square_sum, gradient, ADAM_BETA2)
        xp.sqrt(square_sum, out=gradient)
        gradient += ADAM_EPSILON / second_scale
        xp.divide(velocity, gradient, out=gradient)
        gradient *= learning_rate * first_scale / second_scale
        xp.subtract(parameters, gradient, out=parameters)

    return apply_adam_step


def apply_interpolation(values: Tensor, target: Tensor, fraction: float) -> None:
    """Move `values` by `fraction` of the way to `target`. Equal values stay exactly equal."""
    values -= target
    values *= 1 - fraction
    values += target


def _accumulate_with_decay(total: Tensor, values: Tensor, decay: float) -> None:
    total *= decay
    total += values
