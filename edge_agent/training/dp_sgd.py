"""The clipped and noised gradients of DP-SGD (Abadi et al., 2016, Algorithm 1).

The noise uses the operating system's entropy, not a seed.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from edge_agent.errors import PrivateDataError
from edge_agent.training.base import make_dp_sgd_error
from edge_agent.training.batches import Batch
from edge_agent.training.losses import get_training_loss
from edge_agent.training.network import Network
from edge_agent.training.torch_backend import concatenate_padded, get_padded_layout
from mec_core.errors import MissingDependencyError
from mec_core.job.plan import Plan
from mec_core.optional_imports import require_dependency
from mec_core.privacy.noise import add_gaussian_noise

MAX_MICROBATCH_VALUES = 1 << 24  # limits one tensor's per-example gradients in memory


class PrivateGradient(ABC):
    """Computes DP-SGD gradients for a model whose weights are views of `flat`."""

    microbatch_size = 1  # the number of examples that `sum_clipped_gradients` takes

    def __init__(self, plan: Plan, flat: torch.Tensor) -> None:
        torch.seed()  # dropout must not be predictable either
        self._plan, self._device = plan, flat.device
        self._size = get_padded_layout(plan.layout, flat).trainable_size

    def __call__(self, microbatches: Iterator[Batch]) -> torch.Tensor:
        """Return the sum of one batch's clipped gradients, plus noise even if it is empty."""
        noise = np.zeros(self._size, np.float32)
        add_gaussian_noise(noise, self._plan.noise_multiplier * self._plan.job.clip)
        total = torch.from_numpy(noise).to(self._device)
        for inputs, targets in microbatches:
            total += self.sum_clipped_gradients(inputs, targets)
        return total

    @abstractmethod
    def sum_clipped_gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Sum the per-example gradients, each clipped to `job.clip`.

        A non-finite gradient counts as zero: it would propagate to the sum and reveal its record.
        """


class PerExampleGradient(PrivateGradient):
    """Runs `network` on one example at a time, and clips that example's whole gradient.

    The bound holds for any architecture, including shared weights and functional layers.
    """

    def __init__(self, plan: Plan, flat: torch.Tensor, network: Network) -> None:
        super().__init__(plan, flat)
        self._network = network

    def sum_clipped_gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        total, clip = inputs.new_zeros(self._size), self._plan.job.clip
        # A task may give the model several inputs for one example.
        for example_inputs, target in zip(inputs.chunk(len(targets)), targets, strict=True):
            try:
                gradient = self._network.compute_gradient(example_inputs, target[None])
            except PrivateDataError:  # a refusal would reveal the record, as a NaN would
                continue
            if math.isfinite(norm := float(gradient.norm())):
                total.add_(gradient, alpha=clip / max(norm, clip))
        return total


class GhostClippingGradient(PrivateGradient):
    """Uses Opacus, which finds a dense layer's per-example norms without storing the gradients.

    It is much faster than `PerExampleGradient`, but correct only if each parameter of `module`
    is used once, by a standard layer.
    """

    def __init__(self, plan: Plan, flat: torch.Tensor, module: nn.Module) -> None:
        super().__init__(plan, flat)
        specs = [spec for spec in plan.layout.tensors if spec.role == "trained"]
        parameters = dict(module.named_parameters())
        self._parameters = [parameters[spec.name] for spec in specs]
        self._module = import_clipping_wrapper()(
            module, loss_reduction="sum", max_grad_norm=plan.job.clip, strict=False
        )
        self._compute_losses = get_training_loss(plan)
        largest_size = max(spec.size for spec in specs if len(spec.shape) != 2)
        self.microbatch_size = max(1, MAX_MICROBATCH_VALUES // largest_size)

    def sum_clipped_gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first layer's hook has no input gradient
            self._module.enable_hooks()
            outputs = self._module(inputs)
            _, output_gradient = self._compute_losses(inputs, outputs.detach(), targets)
            torch.autograd.backward(outputs, output_gradient, retain_graph=True)
            self._module.disable_hooks()
            is_finite = self._module.get_norm_sample().isfinite()
            if not is_finite.any():
                return inputs.new_zeros(())
            if not is_finite.all():
                return self.sum_clipped_gradients(inputs[is_finite], targets[is_finite])
            output_gradient *= self._module.get_clipping_coef()[:, None]
            gradients = torch.autograd.grad(outputs, self._parameters, output_gradient)
            return concatenate_padded(gradients)


def import_clipping_wrapper() -> Any:
    try:
        with require_dependency("DP-SGD"):
            from opacus.grad_sample import GradSampleModuleFastGradientClipping
    except MissingDependencyError as error:  # a protected job would redact any other error type
        raise make_dp_sgd_error(str(error)) from None
    return GradSampleModuleFastGradientClipping
