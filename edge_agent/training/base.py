"""The `LocalTrainer` interface: the device side of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.errors import PolicyRefusalError
from edge_agent.training.local_update import LocalUpdate
from mec_core.errors import ProtocolError
from mec_core.job.config import Job
from mec_core.job.plan import Plan, TensorSpecs
from mec_core.reasons import ReasonCode
from mec_core.tensors.weights import Array, Weights

DEFAULT_EVALUATION_BATCH_SIZE = 256


@dataclass(frozen=True)
class TrainingRound:
    """The inputs of one round of training on one device."""

    plan: Plan
    dataset: Dataset
    rows: Array  # the training examples, as `select_examples` returns them
    round_number: int
    device_seed: int
    step_fraction: float = 1  # the fraction of the job's local steps to run

    def create_rng(self) -> np.random.Generator:
        """Return a generator that the job's seed, the round and the device determine."""
        return np.random.default_rng([self.plan.job.seed, self.round_number, self.device_seed])


class LocalTrainer(ABC):
    """Trains and runs the models of one `ModelFamily`. A trainer is stateless."""

    def import_dependencies(self, job: Job) -> None:  # noqa: B027 - overriding is optional
        """Import the large or optional packages that `job` requires.

        It is called before round 1, so that a missing one fails the job early, and so that the
        import does not count as training time.
        """

    def validate_plan(self, plan: Plan) -> None:  # noqa: B027 - overriding is optional
        """Raise `PolicyRefusalError` if training would void the job's privacy guarantee.

        It is called before the privacy ledger is charged, and reads no data.
        """

    @abstractmethod
    def train_local_model(self, training: TrainingRound, global_weights: Weights) -> Weights:
        """Return the personalised model. `global_weights` must not be modified."""

    def compute_update(self, training: TrainingRound, global_weights: Weights) -> LocalUpdate:
        """Return the update to send, in the family's `update_format`."""
        personal = self.train_local_model(training, global_weights)
        return LocalUpdate.from_weights(personal, global_weights, len(training.rows))

    @abstractmethod
    def create_forward_function(self, plan: Plan, weights: Weights) -> Callable[[Array], Array]:
        """Return a function from a batch of preprocessed inputs to the model's raw outputs."""

    def get_evaluation_batch_size(self, job: Job) -> int:
        return DEFAULT_EVALUATION_BATCH_SIZE

    def build_model(self, plan: Plan, sample_inputs: Array) -> tuple[TensorSpecs, Weights]:
        """Return the tensors and initial weights, for a family that uses its `ModelProvider`.

        `sample_inputs` is a batch of the device's examples to check the model on. It may be empty.
        """
        raise ProtocolError(f'model = "{plan.job.model}" is built by the server, not by devices')

    def trace_model(self, plan: Plan, weights: Weights, sample_inputs: Array) -> bytes:
        """Return the model as a serialised ONNX graph, if its family has `requires_tracing`."""
        return b""


def make_dp_sgd_error(detail: str) -> PolicyRefusalError:
    """`detail` is sent to the server, so it must not depend on the data."""
    return PolicyRefusalError(ReasonCode.PRIVACY_REQUIREMENT_UNMET, detail)
