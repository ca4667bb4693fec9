"""Regression: the model outputs one value, standardised by `Schema.target`.

`MetricCounts.sums` holds the sums of |error|, error², y and y², in the label's units, where y is
the label minus the schema's mean.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mec_core.data.schema import DataSummary, Schema
from mec_core.errors import DataError
from mec_core.tasks.base import LabelledData, Task
from mec_core.tasks.metric_counts import MetricCounts, PooledCounts
from mec_core.tensors.weights import Array

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

SUM_COUNT = 4


class RegressionTask(Task):
    name = "regression"
    loss_name = "huber"
    metric_names = ("r2", "rmse", "mae", "loss")
    primary_metric = "r2"
    primary_metric_label = "R²"
    baseline_description = "always predicts the mean"

    def validate_schema(self, schema: Schema) -> None:
        if schema.classes or not schema.target or schema.target[1] <= 0:
            raise ValueError("regression requires classes = [] and target = [MEAN, SCALE]")

    def create_placeholder_schema(self, schema: Schema) -> Schema:
        return schema.model_copy(update={"classes": (), "target": (0.0, 1.0)})

    def summarise_labels(self, dataset: LabelledData) -> dict[str, Any]:
        return {"target": (dataset.regression_targets.mean(), dataset.regression_targets.std())}

    def accepts_summary(self, summary: DataSummary) -> bool:
        return summary.target is not None and not summary.labels

    def encode_targets(self, dataset: LabelledData, schema: Schema, strict: bool = True) -> Array:
        """Return each example's standardised label."""
        mean, scale = _get_target_scaling(schema)
        return np.asarray((dataset.regression_targets - mean) / scale, np.float32)

    def get_output_count(self, schema: Schema) -> int:
        return 1

    def add_onnx_head(self, graph: OnnxGraphBuilder, schema: Schema, outputs: str) -> None:
        mean, scale = (np.array(value, np.float32) for value in _get_target_scaling(schema))
        scaled = graph.add_node("Mul", graph.add_node("Reshape", outputs, np.array([-1])), scale)
        graph.add_node("Add", scaled, mean, output=graph.add_output("prediction", np.float32))

    def beats_constant(
        self, job: Job, counts: Iterable[MetricCounts], cap: float = math.inf
    ) -> bool | None:
        r2 = self.pool_metrics(counts, cap).get("r2")
        return r2 > 0 if r2 else None  # R² is reported as 0 for a constant label

    def _count_batch(self, schema: Schema, outputs: Array, targets: Array) -> dict[str, Any]:
        _, scale = _get_target_scaling(schema)
        labels = targets.astype(float) * scale
        errors = outputs[:, 0] * scale - labels
        return {"sums": (np.abs(errors).sum(), errors @ errors, labels.sum(), labels @ labels)}

    def _can_pool(self, counts: MetricCounts) -> bool:
        if counts.sums is None:
            return not (counts.correct or counts.classes)
        if len(counts.sums) != SUM_COUNT or min(*counts.sums[:2], counts.sums[3]) < 0:
            return False
        # Sums that violate the Cauchy-Schwarz inequality could make the pooled variance 0.
        label_sum, label_square_sum = counts.sums[2:]
        return abs(label_sum) <= 1.001 * math.sqrt(counts.examples * label_square_sum) + 1e-3

    def _compute_metrics(self, total: PooledCounts) -> dict[str, float]:
        if not total.sums.size:
            return {}
        absolute_error, squared_error, label_mean, label_square_mean = total.sums / total.examples
        variance = label_square_mean - label_mean * label_mean
        r2 = 1 - squared_error / variance if variance > 1e-30 else 0.0
        return {"r2": r2, "rmse": math.sqrt(squared_error), "mae": absolute_error}

    def _describe_quality(self, schema: Schema, total: PooledCounts) -> dict[str, Any]:
        if not total.sums.size:
            return {}
        label_mean, label_square_mean = (total.sums[2:] / total.examples).tolist()
        return {"baseline": {"rmse": math.sqrt(max(0, label_square_mean - label_mean**2))}}

    def _get_details_size(self, schema: Schema) -> int:
        return SUM_COUNT

    def _encode_details(self, schema: Schema, counts: MetricCounts) -> Array:
        return np.asarray(np.array(counts.sums) / _get_sum_scales(schema))

    def _decode_details(self, schema: Schema, values: Array) -> dict[str, Any]:
        return {"sums": (values * _get_sum_scales(schema)).tolist()}


def _get_target_scaling(schema: Schema) -> tuple[float, float]:
    if schema.target is None:
        raise DataError('task = "regression" requires a schema with `target`, and it has none')
    return schema.target


def _get_sum_scales(schema: Schema) -> Array:
    """Return the divisors that make `MetricCounts.sums` dimensionless."""
    _, scale = _get_target_scaling(schema)
    return np.array([scale, scale**2, scale, scale**2])
