"""The trainer of plug-ins: any `torch.nn.Module` as the model."""

from dataclasses import replace

import numpy as np
import torch

from edge_agent.errors import PrivateDataError
from edge_agent.training.autograd_network import AutogradNetwork
from edge_agent.training.backend import Backend
from edge_agent.training.base import make_dp_sgd_error
from edge_agent.training.dp_sgd import PerExampleGradient, PrivateGradient
from edge_agent.training.network import Network
from edge_agent.training.plugin_module import PluginModule, wrap_plugin_errors
from edge_agent.training.torch_backend import TORCH_BACKEND, apply_thread_count
from edge_agent.training.trainer import SgdTrainer
from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_core.job.plan import Plan, TensorSpecs
from mec_core.reasons import ReasonCode, ReasonError
from mec_core.tensors.weights import Array, Weights


class PluginTrainer(SgdTrainer):
    def __init__(self) -> None:
        # Exporting takes seconds, and simulated devices all build the same model.
        self._initial_export: tuple[object, bytes, str] = (None, b"", "")  # key, graph, error

    def get_backend(self, plan: Plan) -> Backend:
        return TORCH_BACKEND

    def create_network(self, plan: Plan, flat: torch.Tensor, seed: int | None = None) -> Network:
        return PluginNetwork(plan, flat, seed)

    def create_private_gradient(self, plan: Plan, flat: torch.Tensor) -> PrivateGradient:
        return PerExampleGradient(plan, flat, PluginNetwork(plan, flat, seed=0))

    def validate_private_model(self, plan: Plan) -> None:
        try:
            _validate_example_independence(plan, PluginModule(plan))
        except PrivateDataError as error:  # it saw only random inputs
            raise make_dp_sgd_error(f"{error}; it must accept a batch of one example") from None

    def get_evaluation_batch_size(self, job: Job) -> int:
        """The size of the activations is unknown, but a training batch is known to fit."""
        return 1 if job.privacy == "record" else job.batch_size

    def build_model(self, plan: Plan, sample_inputs: Array) -> tuple[TensorSpecs, Weights]:
        """Build the module, and check its outputs, its tensors and its ONNX graph."""
        apply_thread_count()
        module = PluginModule(plan)
        specs = module.get_tensor_specs()
        state = {name: tensor.detach().numpy() for name, tensor in module.get_state().items()}
        layout = plan.replace(tensor_specs=specs).layout
        zeros = layout.split(np.zeros(layout.size, np.float32))  # for the task's own tensors
        weights = Weights.from_tensors(layout, zeros | state)
        for name, tensor in weights.to_tensors().items():
            if not (np.array_equal(tensor, state.get(name, tensor)) and np.isfinite(tensor).all()):
                raise ConfigError(
                    f"{plan.job.model}: {name!r} is not representable as finite float32; "
                    "register it with persistent=False"
                )
        if plan.job.privacy == "record":
            self.validate_private_model(plan)
        if plan.tensor_specs is None and (
            cause := self._find_export_error(plan, module, weights, torch.from_numpy(sample_inputs))
        ):
            warning = f"{plan.job.model} cannot be exported to ONNX or served: {cause}"
            specs = specs.model_copy(update={"warning": warning})
        return specs, weights

    def trace_model(self, plan: Plan, weights: Weights, sample_inputs: Array) -> bytes:
        """Running the resulting graph requires neither torch nor the plug-in."""
        from edge_agent.training.plugin_export import ExportError, export_module

        module = PluginNetwork(plan, torch.tensor(weights.clamp_variances().vector)).module
        try:
            with wrap_plugin_errors(plan.job):
                return export_module(module, plan.input_shape, torch.from_numpy(sample_inputs))
        except ExportError as error:
            raise ConfigError(f"{plan.job.model} cannot be exported to ONNX: {error}") from None

    def _find_export_error(
        self, plan: Plan, module: PluginModule, weights: Weights, sample_inputs: torch.Tensor
    ) -> str:
        from edge_agent.training.plugin_export import ExportError, export_module, find_graph_error

        key = module.factory, plan.data, plan.input_shape, weights.digest
        with wrap_plugin_errors(plan.job):
            if self._initial_export[0] != key:
                try:
                    graph = export_module(module, plan.input_shape, sample_inputs[:0])
                    self._initial_export = key, graph, ""
                except ExportError as error:
                    self._initial_export = key, b"", str(error)
            _, graph, cause = self._initial_export
            return cause or find_graph_error(graph, module, plan.input_shape, sample_inputs)


class PluginNetwork(AutogradNetwork):
    """The plug-in's module, with its parameters and buffers rebound to views of `flat`."""

    def __init__(self, plan: Plan, flat: torch.Tensor, seed: int | None = None) -> None:
        super().__init__(plan, flat, seed)
        self.module = PluginModule(plan).to(flat.device)
        if not _matches_specs(self.module.get_tensor_specs(), plan.tensor_specs):
            raise ReasonError(ReasonCode.PLUGIN_MISMATCH)
        state, specs = self.module.get_state(), plan.layout.tensors
        for spec in specs:
            if (tensor := state.get(spec.name)) is not None:
                tensor.data = self._tensors[spec.name].to(tensor.dtype, copy=spec.role == "frozen")
        self._parameters = [state[spec.name] for spec in specs if spec.role == "trained"]
        self.module.train(seed is not None)
        torch.manual_seed(seed or 0)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        with wrap_plugin_errors(self._plan.job):
            outputs: torch.Tensor = self.module(inputs)
        return outputs

    def compute_gradient(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with wrap_plugin_errors(self._plan.job):  # the backward pass can raise too
            return super().compute_gradient(inputs, targets)

    def _run_forward_pass(
        self, inputs: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The plug-in's `compute_loss` may return one loss per example, or their mean."""
        if (compute_loss := getattr(self.module.inner, "compute_loss", None)) is None:
            return super()._run_forward_pass(inputs, targets)
        losses: torch.Tensor = compute_loss(self.module.run_inner(inputs), targets)
        if losses.ndim == 0 and self.class_weights is None:
            losses = losses.expand(len(targets))
        if losses.shape != targets.shape[:1]:
            raise ConfigError(
                f"{self._plan.job.model}: compute_loss returned shape {tuple(losses.shape)}; "
                "return one loss per example or, without class_weight, their mean"
            )
        self._record_losses(losses.detach())
        return losses[:, None], losses.new_ones(len(losses), 1)

    def sync_buffers(self) -> None:
        state = self.module.get_state()
        for spec in self._plan.layout.tensors:
            if spec.role == "buffer":
                self._tensors[spec.name].copy_(state[spec.name].detach())


def _matches_specs(local: TensorSpecs, planned: TensorSpecs | None) -> bool:
    """A stored plan may list the statistics of a frozen layer as buffers, which then stay equal."""
    if planned is None or len(local.tensors) != len(planned.tensors):
        return False
    return all(
        planned_spec == spec
        or (spec.role == "frozen" and planned_spec == replace(spec, role="buffer"))
        for spec, planned_spec in zip(local.tensors, planned.tensors, strict=True)
    )


@torch.no_grad()
def _validate_example_independence(plan: Plan, module: PluginModule) -> None:
    """Refuse a module whose output for one example depends on other examples.

    `PerExampleGradient` passes one example at a time, so such a module would either compute
    something else than it does when it is served, or carry one record into the next one's gradient.
    """
    model, generator = plan.job.model, torch.Generator().manual_seed(0)
    inputs = torch.rand(4, *plan.input_shape, generator=generator) - 0.5

    def run_module(batch: torch.Tensor) -> torch.Tensor:
        torch.manual_seed(0)  # the same dropout in each call
        with wrap_plugin_errors(plan.job):
            outputs: torch.Tensor = module(batch.clone())
        return outputs

    for is_training in (False, True):
        module.train(is_training)
        state = {name: tensor.clone() for name, tensor in module.get_state().items()}
        first = run_module(inputs[:1])
        in_batches = [run_module(inputs[[0, 1]])[0], run_module(inputs[[0, 2]])[0]]
        run_module(inputs[3:])
        changed_names = [
            n for n, tensor in module.get_state().items() if not tensor.equal(state[n])
        ]
        if changed_names or not torch.allclose(first, run_module(inputs[:1]), 0, 1e-5, True):
            where = f" in {changed_names[0]!r}" if changed_names else ""
            raise make_dp_sgd_error(
                f"{model} keeps state between examples{where}, which voids DP-SGD; remove it"
            )
        if not (
            first.isfinite().all() and torch.allclose(in_batches[0], in_batches[1], 1e-4, 1e-5)
        ):
            raise make_dp_sgd_error(
                f"{model} mixes the examples of a batch in forward, which voids DP-SGD; "
                "normalise each example by itself, as LayerNorm does"
            )
