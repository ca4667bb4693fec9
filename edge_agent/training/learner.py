"""Training and evaluation on one data set, for any task and model family."""

import zlib

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.data.holdout import HoldoutSplit
from edge_agent.data.score_store import SplitScoreStore
from edge_agent.data.windows import get_sample_period
from edge_agent.training.base import TrainingRound
from edge_agent.training.batches import (
    count_unknown_examples,
    find_examples,
    sample_inputs,
    select_examples,
)
from edge_agent.training.calibration import (
    calibrate_outputs,
    compute_input_calibration,
    replace_tensors,
)
from edge_agent.training.deployment_evaluation import evaluate_all_labels
from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.local_update import LocalUpdate
from edge_agent.training.plan_cache import PlanCache
from edge_agent.training.registry import get_trainer
from mec_core.data.schema import DataSummary, Schema
from mec_core.job.config import Job
from mec_core.job.plan import Plan, TensorSpecs
from mec_core.reasons import ReasonCode, ReasonError
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.weights import Array, Weights


class InMemoryLearner:
    """A `Learner` that splits `dataset` and delegates to the job's `LocalTrainer`.

    `device_name` seeds the split and the shuffling. `secret_seed` seeds the split under DP-SGD,
    and is random if it is None.
    """

    def __init__(
        self,
        device_name: str,
        dataset: Dataset,
        secret_seed: int | None = None,
        score_store: SplitScoreStore | None = None,
    ) -> None:
        self.dataset = dataset
        self._device_seed = zlib.crc32(device_name.encode())
        self._split = HoldoutSplit(dataset, self._device_seed, secret_seed, score_store)
        self._examples = PlanCache[Array]()
        self._input_calibration = PlanCache[dict[str, Array]]()

    def describe_data(self, job: Job) -> DataSummary:
        get_trainer(job).import_dependencies(job)
        summary = self.dataset.summarise(job.task)
        if job.window and not job.privacy_unit:
            return summary.model_copy(update={"sample_period": get_sample_period(self.dataset)})
        return summary

    def load_dataset(self, job: Job, schema: Schema | None) -> Dataset:
        """Return the rows for statistics: under DP-SGD, only one for each record."""
        if job.window and job.privacy == "record":
            return self.dataset[find_examples(job, self.dataset, np.arange(len(self.dataset)))]
        return self.dataset

    def build_plugin(self, job: Job, schema: Schema) -> tuple[TensorSpecs, Weights]:
        plan = Plan(job=job, data=schema)
        # The result is not noised or masked, so in a protected job it must not depend on the data.
        inputs = sample_inputs(plan, None if job.is_protected else self.dataset)
        return get_trainer(job).build_model(plan, inputs)

    def validate_plan(self, plan: Plan) -> None:
        get_trainer(plan.job).validate_plan(plan)

    def train_local_model(
        self, plan: Plan, global_weights: Weights, round_number: int, step_fraction: float = 1
    ) -> tuple[Weights, int]:
        training = self._prepare_round(plan, round_number, step_fraction)
        weights = self._calibrate_inputs(plan, global_weights)
        personal = get_trainer(plan.job).train_local_model(training, weights)
        rows = self._split.get_training_rows(plan)
        return calibrate_outputs(plan, personal, self.dataset, rows), len(training.rows)

    def compute_update(
        self, plan: Plan, global_weights: Weights, round_number: int, step_fraction: float = 1
    ) -> LocalUpdate:
        training = self._prepare_round(plan, round_number, step_fraction)
        weights = self._calibrate_inputs(plan, global_weights)
        return get_trainer(plan.job).compute_update(training, weights)

    def evaluate_model(self, plan: Plan, weights: Weights) -> MetricCounts:
        rows = self._split.get_evaluation_rows(plan)
        return evaluate_model(plan, self.calibrate_model(plan, weights), self.dataset, rows)

    def evaluate_all_labels(
        self, plan: Plan, weights: Weights, newest_count: int = 0
    ) -> MetricCounts:
        rows, calibrated = (
            self._split.get_evaluation_rows(plan),
            self.calibrate_model(plan, weights),
        )
        return evaluate_all_labels(plan, calibrated, self.dataset, rows, newest_count)

    def calibrate_model(self, plan: Plan, weights: Weights) -> Weights:
        """Return `weights` with the task's calibration tensors, if it has any, for this device."""
        rows = self._split.get_training_rows(plan)
        return calibrate_outputs(plan, self._calibrate_inputs(plan, weights), self.dataset, rows)

    def count_unknown_labels(self, plan: Plan) -> int:
        return count_unknown_examples(plan, self.dataset, self._split.get_evaluation_rows(plan))

    def _calibrate_inputs(self, plan: Plan, weights: Weights) -> Weights:
        def compute_tensors() -> dict[str, Array]:
            return compute_input_calibration(
                plan, self.dataset, self._split.get_training_rows(plan)
            )

        return replace_tensors(weights, self._input_calibration.get_value(plan, compute_tensors))

    def _prepare_round(self, plan: Plan, round_number: int, step_fraction: float) -> TrainingRound:
        examples = self._examples.get_value(
            plan, lambda: select_examples(plan, self.dataset, self._split.get_training_rows(plan))
        )
        if plan.job.window and not len(examples) and plan.job.privacy != "record":
            raise ReasonError(
                ReasonCode.TOO_FEW_EXAMPLES,
                f"the training rows have no {plan.task.count_window_rows(plan.job)} consecutive "
                "rows in ascending time without a gap; add data, or lower `window`",
            )
        return TrainingRound(
            plan, self.dataset, examples, round_number, self._device_seed, step_fraction
        )
