"""The plan: a job, plus everything determined from the fleet that is needed to build its model."""

import math
from functools import cached_property
from typing import Any

import xxhash
from pydantic import Field, model_validator

from mec_core.base_model import FrozenModel
from mec_core.data.schema import Schema
from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_core.job.provenance import TrainingRecord
from mec_core.models.base import ModelFamily
from mec_core.tasks.base import Task
from mec_core.tasks.registry import get_task
from mec_core.tensors.weights import DTYPES, Layout, TensorSpec

MAX_PARAMETERS = 500_000_000
MAX_TENSOR_NAME_LENGTH = 500
MAX_TENSOR_DIMENSIONS = 8


class TensorSpecs(FrozenModel):
    """The tensors of a model whose code only the devices have, as a device reports them."""

    tensors: tuple[TensorSpec, ...] = Field(min_length=1, max_length=10_000)
    # For the operator. It is untrusted text.
    warning: str = Field(default="", max_length=400, exclude_if=lambda warning: not warning)

    @model_validator(mode="after")
    def _validate_tensors(self) -> "TensorSpecs":
        if len({tensor.name for tensor in self.tensors}) < len(self.tensors):
            raise ValueError("tensor names must be unique")
        if not any(tensor.role == "trained" for tensor in self.tensors):
            raise ValueError("the model has no trainable parameter; leave one unfrozen")
        for tensor in self.tensors:
            if len(tensor.name) > MAX_TENSOR_NAME_LENGTH:
                raise ValueError(f"a tensor name is over {MAX_TENSOR_NAME_LENGTH} characters")
            if len(tensor.shape) > MAX_TENSOR_DIMENSIONS or min(tensor.shape, default=0) < 0:
                raise ValueError(
                    f"tensor {tensor.name!r} must have at most {MAX_TENSOR_DIMENSIONS} "
                    "dimensions, each of a non-negative size"
                )
            if tensor.dtype not in (DTYPES if tensor.role == "frozen" else ["float32"]):
                raise ValueError(f"{tensor.name!r} has dtype {tensor.dtype[:20]}; use float32")
        return self


class Plan(FrozenModel):
    job: Job
    data: Schema
    tensor_specs: TensorSpecs | None = Field(default=None, alias="blueprint")
    # Training examples per device. A protected job uses it in place of a device's own count,
    # which the batch schedule would otherwise reveal.
    mean_example_count: int = Field(default=0, ge=0, lt=2**63, alias="examples")
    # The noise's standard deviation divided by the sensitivity.
    noise_multiplier: float = Field(default=0, ge=0, le=1e6, alias="noise")
    trees_per_update: int = Field(default=0, ge=0, le=10_000, alias="trees_each")
    trial: bool = False  # whether this is a study's trial, whose model devices do not save
    # The interval of the held-out examples to evaluate on, as fractions of them.
    holdout_range: tuple[float, float] = Field(default=(0, 1), alias="scored")
    # The earlier jobs of the model of `start_from`, oldest first.
    provenance: tuple[TrainingRecord, ...] = Field(
        default=(), max_length=1000, exclude_if=lambda records: not records
    )

    def replace(self, **changes: Any) -> "Plan":
        """Return a validated copy. `model_copy` would also copy the cached `id` and `layout`."""
        return Plan(**{name: getattr(self, name) for name in Plan.model_fields} | changes)

    @cached_property
    def id(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.to_json())

    @cached_property
    def task(self) -> Task:
        return get_task(self.job.task).with_job(self.job)

    @cached_property
    def family(self) -> ModelFamily:
        return self.job.family

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input of the model."""
        return self.task.get_input_shape(self.data)

    @property
    def output_count(self) -> int:
        """The number of values that the model outputs for one example."""
        return self.task.get_output_count(self.data)

    @cached_property
    def layout(self) -> Layout:
        model_tensors = self.family.get_layout(self).tensors
        layout = Layout((*model_tensors, *self.task.get_calibration_specs(self.data)))
        if layout.size > MAX_PARAMETERS:
            raise ConfigError(
                f"the model has {layout.size:,} parameters and the limit is {MAX_PARAMETERS:,}; "
                "use narrower layers or smaller inputs"
            )
        return layout

    @cached_property
    def update_layout(self) -> Layout:
        """The leading tensors of `layout`, which are those that a round can change."""
        return self.layout.without_frozen

    @cached_property
    def update_size(self) -> int:
        """The number of values in one device's update."""
        return self.family.get_update_size(self)

    @property
    def sample_rate(self) -> float:
        """The probability that an example is in a DP-SGD batch."""
        return min(1.0, self.job.batch_size / max(1, self.mean_example_count))

    @property
    def step_count(self) -> int:
        """The number of DP-SGD steps in one round."""
        return math.ceil(self.job.epochs / self.sample_rate)
