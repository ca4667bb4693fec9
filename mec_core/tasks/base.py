"""The `Task` interface: everything that depends on what a model predicts."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from mec_core.data.schema import DataSummary, Schema
from mec_core.errors import ConfigError, MecflError
from mec_core.tasks.metric_counts import (
    BASIC_COUNT_FIELDS,
    MetricCounts,
    PooledCounts,
    pool_counts,
)
from mec_core.tensors.weights import Array, TensorSpec, Weights

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

MAX_BATCH_LOSS = 1e20
TASK_SPECIFIC_KEYS = ("horizon", "targets", "false_alarm_rate")
_CLASS_AVERAGED_METRICS = "balanced_accuracy", "f1", "precision", "recall", "roc_auc"


class LabelledData(Protocol):
    """The part of a device's data set that a task reads."""

    def __len__(self) -> int: ...

    @property
    def y(self) -> Array:
        """The raw labels. A missing one is NaN or empty."""

    @property
    def encoded_labels(self) -> tuple[list[str], Array]:
        """The distinct labels, and each example's index into them."""

    @property
    def shareable_labels(self) -> list[str]:
        """The distinct labels that may leave the device."""

    @property
    def regression_targets(self) -> Array:
        """Each example's label as a number."""


@dataclass(frozen=True)
class WindowBatch:
    """Windows of `Task.count_window_rows` rows, as arrays of shape (windows, channels, time)."""

    features: Array
    row_targets: Array  # the result of `encode_targets` for each window's last row


class Task(ABC):
    """Defines the targets, the holdout split, the outputs, the loss and the metrics.

    A task is immutable and imports no torch. To add one, subclass this class and add an instance
    to `mec_core.tasks.registry.TASKS`. Methods that depend on job keys but take no job require the
    result of `with_job`, which `Plan.task` is.
    """

    name: ClassVar[str]  # the value of the job key `task`
    loss_name: ClassVar[str]  # a key of `edge_agent.training.losses.LOSSES`
    metric_names: ClassVar[tuple[str, ...]]  # every key that `pool_metrics` can return
    # The metrics that can be computed from noisy counts of correct predictions.
    noisy_metric_names: ClassVar[tuple[str, ...]] = ()
    primary_metric: ClassVar[str]  # shown where there is room for one metric; higher is better
    primary_metric_label: ClassVar[str]
    baseline_description: ClassVar[str] = "is a naive predictor"  # follows "The baseline"
    min_class_count: ClassVar[int] = 0  # 0 if the labels are not classes
    requires_labels: ClassVar[bool] = True
    # If true, its windows are scaled by the schema but neither clipped nor imputed: they have NaN.
    handles_missing_values: ClassVar[bool] = False
    own_keys: ClassVar[frozenset[str]] = frozenset()  # the `TASK_SPECIFIC_KEYS` that it accepts

    _job: Job
    _calibration: Mapping[str, Array]

    def with_job(self, job: Job) -> Task:
        task = copy.copy(self)
        task._job = job
        return task

    def with_calibration(self, schema: Schema, weights: Weights | None) -> Task:
        """Return a copy that uses the calibration tensors of `weights`, or else zeros."""
        task, tensors = copy.copy(self), weights.layout.split(weights.vector) if weights else {}
        task._calibration = {
            spec.name: tensors.get(spec.name, np.zeros(spec.shape, np.float32))
            for spec in self.get_calibration_specs(schema)
        }
        return task

    def get_default_keys(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults of job keys for this task. `keys` is not validated yet."""
        if not keys.get("window"):
            return {}
        # A log has few windows, so each round has few steps, which must be larger. More
        # momentum diverges on a single long log, whose rounds differ mostly by Adam's noise.
        defaults = {"model": "cnn", "optimiser": "adam", "epochs": 2, "server_momentum": 0.5}
        is_adam = keys.get("optimiser", "adam") == "adam"
        return defaults | ({"learning_rate": 0.003} if is_adam else {})

    def validate_job(self, job: Job) -> None:
        """Raise `ValueError` if `job` has keys that this task does not support."""
        if job.auto_cluster and not self.min_class_count:
            raise ValueError(
                f'auto_cluster = true requires class labels, got task = "{self.name}"; '
                "assign clusters by hand"
            )
        for key in set(TASK_SPECIFIC_KEYS) - self.own_keys:
            if getattr(job, key) != type(job).model_fields[key].default:
                raise ValueError(f'`{key}` does not apply to task = "{self.name}"; remove it')
        if job.class_weight and not self.min_class_count:
            raise ValueError(
                f'class_weight requires class labels, got task = "{self.name}"; remove it'
            )
        if job.declared:
            try:
                if not job.declared.has_only_classes:
                    job.declared.validate_inputs()
                self.validate_schema(job.declared)
            except ValueError as error:
                raise ValueError(f"declared: {error}") from None

    @abstractmethod
    def validate_schema(self, schema: Schema) -> None:
        """Raise `ValueError` if `schema.classes` or `schema.target` is invalid for this task."""

    @abstractmethod
    def create_placeholder_schema(self, schema: Schema) -> Schema:
        """Return `schema` with arbitrary valid outputs, to validate a job before reading data."""

    @abstractmethod
    def summarise_labels(self, dataset: LabelledData) -> dict[str, Any]:
        """Return the fields of `DataSummary` that describe the labels."""

    @abstractmethod
    def accepts_summary(self, summary: DataSummary) -> bool:
        """Return whether an untrusted `summary` has the fields of `summarise_labels`."""

    @abstractmethod
    def encode_targets(self, dataset: LabelledData, schema: Schema, strict: bool = True) -> Array:
        """Return the loss function's target for each example.

        A label that `schema` lacks raises `DataError` if `strict`. Otherwise its target is
        undefined, and the caller must exclude it with `get_known_label_mask`.
        """

    def get_known_label_mask(self, dataset: LabelledData, schema: Schema) -> Array:
        """Return, for each example, whether `schema` can encode its label."""
        return np.full(len(dataset), True)

    def draw_split_scores(self, example_count: int, rng: np.random.Generator) -> Array:
        """Return a score in [0, 1) per example. Those below the job's `holdout` are held out."""
        return rng.random(example_count)

    def count_window_rows(self, job: Job) -> int:
        """Return the number of rows in one training example of a job that has a `window`."""
        return job.window or 1

    def get_input_shape(self, schema: Schema) -> tuple[int, ...]:
        """Return the shape of one input of the model. A window's is (channels, time)."""
        if not self._job.window:
            return schema.shape
        if len(schema.shape) > 1:
            raise ConfigError(
                f"`window` requires rows of a table, got shape {schema.shape}; remove it"
            )
        return schema.shape[0], self._job.window

    def encode_windows(self, schema: Schema, batch: WindowBatch) -> tuple[Array, Array]:
        """Return the model's inputs, a whole number per window, and one target per window."""
        return batch.features, batch.row_targets

    def get_calibration_specs(self, schema: Schema) -> list[TensorSpec]:
        """Return the frozen tensors that each device fills in. They are zero in the meta-model."""
        return []

    def calibrate_inputs(self, schema: Schema, features: Array) -> dict[str, Array]:
        """Return the calibration tensors that follow from preprocessed training rows."""
        return {}

    def calibrate_outputs(
        self, schema: Schema, outputs: Array, targets: Array, row_count: int
    ) -> dict[str, Array]:
        """Return the calibration tensors that follow from windows of `row_count` training rows."""
        return {}

    def add_onnx_inputs(self, graph: OnnxGraphBuilder, schema: Schema, features: str) -> str:
        """Add the nodes that compute the inputs of `encode_windows`, and return their output."""
        return features

    def describe_outputs(self, schema: Schema) -> dict[str, Any]:
        """Return the metadata, beyond the schema, that a caller of the ONNX graph needs."""
        window, period = self._job.window, schema.sample_period
        return {"task": self.name, "window": window, "sample_period": period} if window else {}

    def format_predictions(self, schema: Schema, outputs: Sequence[Array]) -> dict[str, Array]:
        """Return the ONNX graph's `outputs` as the named columns of a table."""
        return {"prediction": outputs[0]}

    @abstractmethod
    def get_output_count(self, schema: Schema) -> int:
        """Return the number of values that the model outputs for one example."""

    @abstractmethod
    def add_onnx_head(self, graph: OnnxGraphBuilder, schema: Schema, outputs: str) -> None:
        """Add the graph's outputs, "prediction" first. `outputs` names the model's raw outputs."""

    def choose_objective(self, is_imbalanced: Callable[[], bool]) -> str:
        """Return a study's default objective. Calling `is_imbalanced` queries the devices."""
        return self.primary_metric

    def count_metrics(
        self, schema: Schema, outputs: Array, targets: Array, loss: float
    ) -> MetricCounts:
        """Return the counts for one batch, from the model's raw `outputs` and summed `loss`."""
        if not loss < MAX_BATCH_LOSS:
            raise MecflError(f"the model diverged (loss {loss:g}); lower the job's learning_rate")
        fields = {"correct": 0} | self._count_batch(schema, outputs, targets)
        return MetricCounts.from_fields(examples=len(targets), loss=loss, **fields)

    def pool_metrics(
        self, counts: Iterable[MetricCounts], cap: float = math.inf
    ) -> dict[str, float]:
        """Return the metrics of all the examples in `counts`, which are untrusted.

        No entry has the weight of more than `cap` examples. Metrics whose counts are absent are
        omitted, and the result is empty if there are no examples.
        """
        if (total := self._pool_counts(counts, cap)) is None:
            return {}
        metrics = {"loss": total.loss / total.examples} | self._compute_metrics(total)
        return {name: float(value) for name, value in metrics.items()}

    def beats_constant(
        self, job: Job, counts: Iterable[MetricCounts], cap: float = math.inf
    ) -> bool | None:
        """Return whether `counts` show a model that is better than the task's naive predictor.

        The result is None if they cannot show it. By default the primary metric must be above 0.
        """
        score = self.pool_metrics(counts, cap).get(self.primary_metric)
        return None if score is None else score > 0

    def beats_baseline(
        self, job: Job, counts: Sequence[MetricCounts], cap: float = math.inf
    ) -> bool | None:
        """Return the verdict that operators see. It may be stricter than the deployment check."""
        return self.beats_constant(job, counts, cap)

    def count_effective_examples(
        self, metric: str, counts: Iterable[MetricCounts], cap: float = math.inf
    ) -> float:
        """Return the size of a simple random sample that would estimate `metric` as precisely.

        A mean over classes is dominated by the sampling noise of the rare ones.
        """
        if (total := self._pool_counts(counts, cap)) is None:
            return 0
        class_sizes = self._get_class_sizes(total)
        if metric not in _CLASS_AVERAGED_METRICS or not class_sizes.any():
            return total.examples
        class_sizes = class_sizes[class_sizes > 0]
        return float(len(class_sizes) ** 2 / np.sum(1 / class_sizes))

    def describe_quality(
        self, schema: Schema, counts: Iterable[MetricCounts], cap: float = math.inf
    ) -> dict[str, Any]:
        """Return the number of `examples` and the task's own results, as JSON values."""
        if (total := self._pool_counts(counts, cap)) is None:
            return {}
        return {"examples": round(total.examples)} | self._describe_quality(schema, total)

    def format_warning(self, metrics: Mapping[str, float], quality: Mapping[str, Any]) -> str:
        """Return what is wrong with a model, or "" unless its `quality` fails the baseline."""
        if quality.get("beats_baseline") is not False:
            return ""
        return self._describe_failure(metrics, quality["baseline"])

    def _describe_failure(self, metrics: Mapping[str, float], baseline: Mapping[str, float]) -> str:
        """Return what is wrong with a model for which `beats_baseline` is False."""
        metric = self.primary_metric
        highest_score = metrics.get(f"{metric}_high", metrics.get(metric, -math.inf))
        is_higher = highest_score > baseline.get(metric, math.inf) + 1e-9
        return f"{'not clearly' if is_higher else 'no'} better than the baseline"

    def describe_check(self, job: Job, metrics: Mapping[str, float], passed: bool) -> str:
        """Return why `beats_constant` returned `passed` for a model with `metrics`."""
        metric = self.get_deployment_metric(job)
        score = f"{metric} of {metrics[metric]:.4f}" if metric in metrics else metric
        return f"its {score} {'beats' if passed else 'does not beat'} a constant predictor"

    def get_deployment_metric(self, job: Job) -> str:
        """Return the metric by which a new model is compared with the deployed one."""
        return self.primary_metric

    def is_comparable(self, job: Job, other_job: Job) -> bool:
        """Return whether the metrics of the two jobs' models measure the same thing."""
        return job.task == other_job.task

    def get_counts_size(self, schema: Schema) -> int:
        """Return the length of the vectors of `flatten_counts`."""
        return len(BASIC_COUNT_FIELDS) + self._get_details_size(schema)

    def flatten_counts(self, schema: Schema, counts: MetricCounts) -> Array:
        """Return `counts` as an additive vector of moderate magnitude, for secure aggregation."""
        basic_values = [getattr(counts, name) for name in BASIC_COUNT_FIELDS]
        details = np.zeros(self._get_details_size(schema))
        if counts.examples:
            details = self._encode_details(schema, counts)
        return np.concatenate([basic_values, details], dtype=float)

    def unflatten_counts(self, schema: Schema, values: Array) -> MetricCounts:
        """Invert `flatten_counts`. `values` may be truncated to the `BASIC_COUNT_FIELDS`."""
        basic_values, details = np.split(values, [len(BASIC_COUNT_FIELDS)])
        examples, correct, loss = basic_values.tolist()
        fields = self._decode_details(schema, details) if len(details) else {}
        return MetricCounts.from_fields(
            examples=round(examples), correct=round(correct), loss=loss, **fields
        )

    def _pool_counts(self, counts: Iterable[MetricCounts], cap: float) -> PooledCounts | None:
        usable_counts = [item for item in counts if item.examples and self._can_pool(item)]
        return pool_counts(usable_counts, cap) if usable_counts else None

    def _get_class_sizes(self, total: PooledCounts) -> Array:
        """Return the number of examples in each class. It is empty if there are no classes."""
        return np.zeros(0)

    def _describe_quality(self, schema: Schema, total: PooledCounts) -> dict[str, Any]:
        """Return any of `baseline`, `classes`, `confusion`, `horizons` and `score_bins`."""
        return {}

    @abstractmethod
    def _count_batch(self, schema: Schema, outputs: Array, targets: Array) -> dict[str, Any]:
        """Return the fields of `MetricCounts` other than `examples` and `loss`."""

    @abstractmethod
    def _can_pool(self, counts: MetricCounts) -> bool:
        """Return whether `_compute_metrics` is defined for untrusted `counts`."""

    @abstractmethod
    def _compute_metrics(self, total: PooledCounts) -> dict[str, float]:
        """Return the metrics other than "loss"."""

    @abstractmethod
    def _get_details_size(self, schema: Schema) -> int:
        """Return the number of values in the details: the fields beyond `BASIC_COUNT_FIELDS`."""

    @abstractmethod
    def _encode_details(self, schema: Schema, counts: MetricCounts) -> Array:
        """Return the details of non-empty `counts` as a vector."""

    @abstractmethod
    def _decode_details(self, schema: Schema, values: Array) -> dict[str, Any]:
        """Invert `_encode_details`, returning fields of `MetricCounts`."""
