"""The entry point for tracing a model to ONNX, for programs that may not have torch."""

from edge_agent.data.dataset import Dataset
from mec_core.job.plan import Plan
from mec_core.tensors.weights import Weights


def trace_model(plan: Plan, weights: Weights, dataset: Dataset | None = None) -> bytes:
    """Return the `traced` argument of `export_onnx`. Imports torch only if the family needs it.

    The graph is verified against torch on random inputs, and on some examples of `dataset`.
    """
    if not plan.family.requires_tracing:
        return b""
    from edge_agent.training.batches import sample_inputs
    from edge_agent.training.registry import get_trainer
    from mec_core.tensors.graph_weights import strip_weights

    graph = get_trainer(plan.job).trace_model(plan, weights, sample_inputs(plan, dataset))
    return strip_weights(graph, weights)
