"""The base class of the networks that torch differentiates."""

from abc import abstractmethod

import torch

from edge_agent.training.network import Network
from edge_agent.training.torch_backend import (
    concatenate_padded,
    get_padded_layout,
    get_tensor_views,
)
from mec_core.job.plan import Plan
from mec_core.tensors.weights import Array


class AutogradNetwork(Network):
    def __init__(self, plan: Plan, flat: torch.Tensor, seed: int | None = None) -> None:
        super().__init__(plan, seed)
        self._tensors = get_tensor_views(plan.layout, flat)
        self._parameters = [
            self._tensors[tensor.name] for tensor in plan.layout.tensors if tensor.role == "trained"
        ]
        self._gradient = flat.new_empty(get_padded_layout(plan.layout, flat).trainable_size)

    @abstractmethod
    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the raw outputs for a batch."""

    def predict_outputs(self, inputs: Array) -> Array:
        with torch.no_grad():
            return self(torch.from_numpy(inputs).to(self._gradient.device)).detach().cpu().numpy()

    def compute_gradient(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        parameters = [tensor.requires_grad_() for tensor in self._parameters]
        with torch.enable_grad():
            outputs, output_gradient = self._run_forward_pass(inputs, targets)
            gradients = torch.autograd.grad(
                outputs,
                parameters,
                self._scale_output_gradient(output_gradient, targets),
                allow_unused=True,
                materialize_grads=True,
            )
        with torch.no_grad():
            return concatenate_padded(gradients, out=self._gradient)

    def _run_forward_pass(
        self, inputs: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Record the losses. Return the tensor to backpropagate from, and the loss's gradient."""
        outputs = self(inputs)
        losses, output_gradient = self._loss_function(inputs, outputs.detach(), targets)
        self._record_losses(losses)
        return outputs, output_gradient
