"""The `ModelFamily` interface: everything that depends on the kind of model, except training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from mec_core.models.growth import grow_network
from mec_core.reasons import Reason
from mec_core.tensors.compression import EncodedVector
from mec_core.tensors.weights import Array, Floats, Layout, Weights, create_random_weights

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.job.plan import Plan, TensorSpecs
    from mec_core.tasks.base import Task
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

DELTA_FORMAT = "delta"  # an update is the local weights minus the global weights


class ModelProvider(Protocol):
    """The devices of a job that is being initialised, for models that the server cannot build."""

    @property
    def device_count(self) -> int: ...

    def fetch_tensor_specs(self, plan: Plan) -> TensorSpecs:
        """Return the tensors that the majority of the devices report for the model."""

    def fetch_initial_weights(self, plan: Plan) -> Weights:
        """Return a robust aggregate of the initial weights that the devices build."""


class ModelFamily(ABC):
    """Defines a model's layout, how updates are validated and applied, and its ONNX graph.

    An instance stands for one value of the job key `model`, and imports no torch. The default
    methods are those of a model that is trained by gradient descent and whose updates are deltas.

    To add a family, subclass this class and add it to `mec_core.models.registry.FAMILIES`, and add
    its `LocalTrainer` to `edge_agent.training.registry.TRAINERS`.
    """

    name: ClassVar[str]  # the key in both registries
    syntax: ClassVar[str]  # the accepted values of `model`, for error messages
    update_format: ClassVar[str] = DELTA_FORMAT  # determines which defences apply
    default_keys: ClassVar[Mapping[str, Any]] = {}  # overrides the defaults of job keys
    ignored_keys: ClassVar[frozenset[str]] = frozenset({"leaf_size", "feature_share"})
    # The job keys that determine a device's peak memory.
    memory_keys: ClassVar[tuple[str, ...]] = ("model", "batch_size", "optimiser", "compression")
    has_fixed_latency: ClassVar[bool] = True  # whether inference time is independent of training
    requires_tracing: ClassVar[bool] = False  # whether only its trainer can build the ONNX body

    def __init__(self, model: str) -> None:
        self.model = model  # in canonical form

    @classmethod
    @abstractmethod
    def parse(cls, model: str) -> ModelFamily | None:
        """Return the instance for `model`, or None if `model` belongs to another family.

        Raises `ValueError` if it belongs to this family and is invalid.
        """

    def validate_job(self, job: Job) -> None:  # noqa: B027 - overriding is optional
        """Raise `ValueError` if `job` has keys that this family does not support."""

    def get_loss_name(self, task: Task) -> str:
        """Return the name of the training loss. Evaluation always uses the task's loss."""
        return task.loss_name

    def complete_plan(self, plan: Plan, devices: ModelProvider) -> Plan:
        """Return `plan` with the family's fields that depend on the fleet."""
        return plan

    @abstractmethod
    def get_layout(self, plan: Plan) -> Layout:
        """Return the model's tensors. Callers use `plan.layout`, which caches the result."""

    def create_initial_weights(self, plan: Plan, devices: ModelProvider) -> Weights:
        """Return the weights of round 0, for a completed plan without `start_from`."""
        return create_random_weights(plan.layout, plan.job.seed)

    def get_update_size(self, plan: Plan) -> int:
        """Return the number of values in one device's update."""
        return plan.update_layout.size

    def find_update_error(self, plan: Plan, update: EncodedVector) -> Reason | None:
        """Check the structure of an untrusted update that has the right size and finite values."""
        return None

    def apply_update(
        self,
        plan: Plan,
        weights: Weights,
        aggregate: Floats,
        add_delta: Callable[[Weights, Floats], Weights],
    ) -> Weights:
        """Return the global model after a round whose aggregated update is `aggregate`.

        `add_delta` is the server's step for a delta. It applies the server learning rate and
        compression, and lets the server send devices the delta in place of the full model.
        """
        return add_delta(weights, aggregate)

    def merge_weights(
        self, local: Weights, remote: Weights, local_share: float, remote_share: float
    ) -> Weights:
        """Merge two servers' models, given their relative weights. It must be commutative."""
        total_share = local_share + remote_share
        vector = local.vector * np.float32(local_share / total_share)
        vector += remote.vector * np.float32(remote_share / total_share)
        # Rounding must not change values that are equal in both, such as frozen tensors.
        np.copyto(vector, local.vector, where=local.vector == remote.vector)
        return Weights(local.layout, vector)

    def grow_weights(self, weights: Weights, layout: Layout, input_indices: Array) -> Weights:
        """Return `weights` in the `layout` of a schema with appended classes and categories.

        `input_indices` gives the new index of each old input. Predictions must not change.
        """
        return grow_network(weights, layout, input_indices)

    def extrapolate_weights(self, weights: Weights, update: Floats) -> Weights:
        """Given one `update`, return weights that cost as much to run as the trained model."""
        return weights

    def estimate_relative_cost(self, plan: Plan) -> float:
        """Estimate a round's computation per example. Only ratios within a family are defined."""
        return 1.0

    def estimate_min_size(self, plan: Plan) -> int:
        """Return a lower bound on `layout.size`, for a plan that is not completed yet."""
        return plan.layout.size

    @abstractmethod
    def add_onnx_body(
        self, graph: OnnxGraphBuilder, plan: Plan, weights: Weights, traced: bytes
    ) -> str:
        """Add the nodes that follow `graph.MODEL_INPUTS`, and return the name of their output.

        `traced` is the result of `LocalTrainer.trace_model`, if `requires_tracing` is true.
        """
