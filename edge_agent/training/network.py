"""The base class of differentiable models whose weights are views of one flat tensor."""

import math
from abc import ABC, abstractmethod

import numpy as np

from edge_agent.training.backend import Tensor, get_namespace
from edge_agent.training.losses import get_training_loss
from mec_core.job.plan import Plan
from mec_core.tensors.weights import Array

MAX_PENDING_BATCHES = 64


class Network(ABC):
    """Reads its weights from a flat tensor, so that an optimiser updates them all at once.

    With a `seed` for dropout it is in training mode, and without one in evaluation mode.
    """

    def __init__(self, plan: Plan, seed: int | None = None) -> None:
        self._plan, self._seed = plan, seed
        self._loss_function = get_training_loss(plan)
        self.class_weights: Tensor | None = None  # a factor on the loss of each class
        self.gradient_scale = 1.0  # a factor on the result of `compute_gradient`
        self._loss_sum: Tensor = 0
        self._loss_count = 0
        self._pending_losses: list[Tensor] = []  # summed together, which costs less than per step

    @abstractmethod
    def predict_outputs(self, inputs: Array) -> Array:
        """Return the raw outputs for a batch. Both are NumPy arrays, whatever the backend."""

    @abstractmethod
    def compute_gradient(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the flat gradient of the batch's summed loss. The next call overwrites it."""

    def compute_mean_loss(self) -> float | None:
        """Return the mean unweighted loss over the calls of `compute_gradient`, if it is finite."""
        self._sum_pending_losses()
        mean = float(self._loss_sum) / self._loss_count if self._loss_count else math.nan
        return mean if math.isfinite(mean) else None

    def sync_buffers(self) -> None:  # noqa: B027 - overriding is optional
        """Copy into the flat tensor any buffer that training did not update in place."""

    def _record_losses(self, losses: Tensor) -> None:
        self._pending_losses.append(losses)
        if len(self._pending_losses) == MAX_PENDING_BATCHES:
            self._sum_pending_losses()

    def _sum_pending_losses(self) -> None:
        if pending := self._pending_losses:
            losses = get_namespace(pending[0]).concatenate(pending)
            with np.errstate(over="ignore"):
                self._loss_sum = self._loss_sum + losses.sum()
            self._loss_count += len(losses)
            pending.clear()

    def _scale_output_gradient(self, output_gradient: Tensor, targets: Tensor) -> Tensor:
        if self.class_weights is not None:
            output_gradient = output_gradient * self.class_weights[targets][:, None]
        return output_gradient * self.gradient_scale
