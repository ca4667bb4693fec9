"""A learner that reads its data set from files, again whenever the files or the job change."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_agent.data.dataset import Dataset
from edge_agent.data.device_data import DeviceData, FeatureReader
from edge_agent.data.selection import ColumnSelection
from edge_agent.errors import PrivateDataError
from edge_agent.lazy_logger import get_logger
from edge_agent.state_directory import AgentStateDirectory
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.local_update import LocalUpdate
from edge_agent.training.registry import get_trainer
from mec_core.data.schema import DataSummary, Schema
from mec_core.errors import DataError
from mec_core.job.config import Job
from mec_core.job.plan import Plan, TensorSpecs
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.weights import Weights


class FileBackedLearner:
    """A `Learner` that caches an `InMemoryLearner`, and keeps data values out of its errors."""

    def __init__(
        self,
        device_name: str,
        path: Path,
        selection: ColumnSelection,
        secret_seed: int | None = None,
        state_directory: AgentStateDirectory | None = None,
        read_features: FeatureReader | None = None,
    ) -> None:
        self._device_name, self._secret_seed = device_name, secret_seed
        self.data = DeviceData(path, selection, state_directory, read_features)
        self._learner: InMemoryLearner | None = None

    def describe_data(self, job: Job) -> DataSummary:
        with _redact_private_errors():
            return self._load_learner(job, None).describe_data(job)

    def load_dataset(self, job: Job, schema: Schema | None) -> Dataset:
        with _redact_private_errors():
            return self._load_learner(job, schema).load_dataset(job, schema)

    def build_plugin(self, job: Job, schema: Schema) -> tuple[TensorSpecs, Weights]:
        with _redact_private_errors():
            return self._load_learner(job, schema).build_plugin(job, schema)

    def validate_plan(self, plan: Plan) -> None:
        get_trainer(plan.job).validate_plan(plan)

    def train_local_model(
        self, plan: Plan, global_weights: Weights, round_number: int, step_fraction: float = 1
    ) -> tuple[Weights, int]:
        with _redact_private_errors():
            learner = self._load_learner(plan.job, plan.data)
            return learner.train_local_model(plan, global_weights, round_number, step_fraction)

    def compute_update(
        self, plan: Plan, global_weights: Weights, round_number: int, step_fraction: float = 1
    ) -> LocalUpdate:
        with _redact_private_errors():
            learner = self._load_learner(plan.job, plan.data)
            return learner.compute_update(plan, global_weights, round_number, step_fraction)

    def evaluate_model(self, plan: Plan, weights: Weights) -> MetricCounts:
        with _redact_private_errors():
            return self._load_learner(plan.job, plan.data).evaluate_model(plan, weights)

    def evaluate_all_labels(
        self, plan: Plan, weights: Weights, newest_count: int = 0
    ) -> MetricCounts:
        with _redact_private_errors():
            learner = self._load_learner(plan.job, plan.data)
            return learner.evaluate_all_labels(plan, weights, newest_count)

    def calibrate_model(self, plan: Plan, weights: Weights) -> Weights:
        with _redact_private_errors():
            return self._load_learner(plan.job, plan.data).calibrate_model(plan, weights)

    def count_unknown_labels(self, plan: Plan) -> int:
        with _redact_private_errors():
            return self._load_learner(plan.job, plan.data).count_unknown_labels(plan)

    def _load_learner(self, job: Job, schema: Schema | None) -> InMemoryLearner:
        dataset = self.data.load(job, schema)  # the same object if nothing has changed
        if self._learner is None or self._learner.dataset is not dataset:
            self._learner = InMemoryLearner(
                self._device_name, dataset, self._secret_seed, self.data.score_store
            )
        return self._learner


@contextmanager
def _redact_private_errors() -> Iterator[None]:
    """Log the full message on the device, and raise the redacted one, which the server receives."""
    try:
        yield
    except PrivateDataError as error:
        get_logger().error("request refused", reason=str(error))
        raise DataError(error.redacted_message) from None
