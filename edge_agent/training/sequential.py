"""The trainer of the sequential family. It imports torch only for the models that require it."""

from typing import TYPE_CHECKING

import numpy as np

from edge_agent.training.backend import NUMPY_BACKEND, Backend, Tensor
from edge_agent.training.dense_network import DENSE_NETWORK_LAYERS, DenseNetwork
from edge_agent.training.network import Network
from edge_agent.training.trainer import SgdTrainer
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.models.layers import Layer
from mec_core.models.sequential import SequentialFamily

if TYPE_CHECKING:
    from edge_agent.training.dp_sgd import PrivateGradient


class SequentialTrainer(SgdTrainer):
    def import_dependencies(self, job: Job) -> None:
        _load_backend(job)

    def get_backend(self, plan: Plan) -> Backend:
        return _load_backend(plan.job)

    def create_network(self, plan: Plan, flat: Tensor, seed: int | None = None) -> Network:
        if isinstance(flat, np.ndarray):
            return DenseNetwork(plan, _get_layers(plan), flat, seed)
        from edge_agent.training.sequential_network import SequentialNetwork

        return SequentialNetwork(plan, _get_layers(plan), flat, seed)

    def create_private_gradient(self, plan: Plan, flat: Tensor) -> "PrivateGradient":
        from edge_agent.training.sequential_network import create_private_gradient

        return create_private_gradient(plan, _get_layers(plan), flat)

    def validate_private_model(self, plan: Plan) -> None:
        from edge_agent.training.dp_sgd import import_clipping_wrapper

        import_clipping_wrapper()


def _load_backend(job: Job) -> Backend:
    family = job.family
    assert isinstance(family, SequentialFamily)
    is_dense = all(isinstance(layer, DENSE_NETWORK_LAYERS) for layer in family.hidden_layers)
    if is_dense and job.privacy != "record":
        return NUMPY_BACKEND
    from edge_agent.training.torch_backend import TORCH_BACKEND

    return TORCH_BACKEND


def _get_layers(plan: Plan) -> tuple[Layer, ...]:
    assert isinstance(plan.family, SequentialFamily)
    return plan.family.get_layers(plan)
