"""The family of plug-ins: `torch.nn.Module` factories that are installed only on the devices."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from mec_core.errors import MecflError, ProtocolError
from mec_core.models.base import ModelFamily, ModelProvider
from mec_core.tensors.weights import Layout, Weights

if TYPE_CHECKING:
    from mec_core.job.plan import Plan
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

PLUGIN_PREFIX = "plugin:"


class PluginFamily(ModelFamily):
    name = "plugin"
    syntax = "plugin:NAME"
    requires_tracing = True

    @classmethod
    def parse(cls, model: str) -> PluginFamily | None:
        if not model.startswith(PLUGIN_PREFIX):  # entry point names are case-sensitive
            model = model.lower()
        return cls(model) if re.fullmatch(rf"{PLUGIN_PREFIX}[\w.-]{{1,64}}", model, re.A) else None

    def complete_plan(self, plan: Plan, devices: ModelProvider) -> Plan:
        return plan.replace(tensor_specs=devices.fetch_tensor_specs(plan))

    def get_layout(self, plan: Plan) -> Layout:
        if plan.tensor_specs is None:
            raise ProtocolError(f"the plan for {self.model} lists no tensors")
        return Layout.from_specs(plan.tensor_specs.tensors)

    def create_initial_weights(self, plan: Plan, devices: ModelProvider) -> Weights:
        return devices.fetch_initial_weights(plan)

    def estimate_min_size(self, plan: Plan) -> int:
        return 0

    def add_onnx_body(
        self, graph: OnnxGraphBuilder, plan: Plan, weights: Weights, traced: bytes
    ) -> str:
        if not traced:
            raise MecflError(f"{self.model} cannot be exported to ONNX; see the agent's log")
        from mec_core.tensors.graph_weights import restore_weights  # imports `onnx`

        return graph.add_traced_model(restore_weights(traced, weights))
