"""The base class of tasks whose targets come from the series itself, and not from a label."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mec_core.data.schema import DataSummary, Schema
from mec_core.errors import ConfigError
from mec_core.tasks.base import LabelledData, Task
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.weights import Array

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

INPUT_LIMIT = 10  # in standard deviations; it bounds the effect of a faulty reading


class UnlabelledTask(Task):
    """Its metric counts are `sum_count` non-negative sums, in standardised units.

    The primary metric is the skill score, 1 − MSE / (MSE of a naive predictor). The targets are
    relative to that predictor, so a model whose outputs are zero has a skill of 0.
    """

    requires_labels = False
    # A device's level may be far from the fleet's, so the fleet's mean and limits do not suit it.
    handles_missing_values = True
    primary_metric = primary_metric_label = "skill"
    sum_count: ClassVar[int]

    def get_default_keys(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        # A tenth of a short log is shorter than one window, which would leave nothing to score.
        return {"model": "linear", "holdout": 0.25, "stride": 1}

    def validate_job(self, job: Job) -> None:
        if not job.window:
            raise ValueError(f'task = "{self.name}" requires `window`; add it')
        super().validate_job(job)

    def validate_schema(self, schema: Schema) -> None:
        if schema.classes or schema.target:
            raise ValueError(f"{self.name} requires classes = [] and no target")

    def create_placeholder_schema(self, schema: Schema) -> Schema:
        return schema.model_copy(update={"classes": (), "target": None})

    def summarise_labels(self, dataset: LabelledData) -> dict[str, Any]:
        return {}

    def accepts_summary(self, summary: DataSummary) -> bool:
        return not summary.labels and summary.target is None

    def encode_targets(self, dataset: LabelledData, schema: Schema, strict: bool = True) -> Array:
        return np.zeros(len(dataset), np.float32)

    def get_channel_names(self, schema: Schema) -> list[str]:
        """Return the names of the numeric features. Those of an array are numbered from 1."""
        names = [column.name for column in schema.numeric_columns]
        if schema.columns and not names:
            raise ConfigError(f'task = "{self.name}" requires a numeric column; add one')
        return names or [str(index + 1) for index in range(schema.shape[0])]

    def _can_pool(self, counts: MetricCounts) -> bool:
        if counts.correct or counts.classes:
            return False
        return counts.sums is None or (len(counts.sums) == self.sum_count and min(counts.sums) >= 0)

    def _get_details_size(self, schema: Schema) -> int:
        return self.sum_count

    def _encode_details(self, schema: Schema, counts: MetricCounts) -> Array:
        return np.array(counts.sums)

    def _decode_details(self, schema: Schema, values: Array) -> dict[str, Any]:
        return {"sums": values.tolist()}


def limit_inputs(values: Array) -> Array:
    """Replace NaN with 0, and clip to `INPUT_LIMIT`."""
    return np.asarray(np.nan_to_num(values).clip(-INPUT_LIMIT, INPUT_LIMIT))


def add_onnx_input_limit(graph: OnnxGraphBuilder, values: str) -> str:
    """Add the nodes of `limit_inputs`."""
    return graph.add_clip(graph.add_nan_to_zero(values), INPUT_LIMIT)


def compute_skill(squared_error: float, baseline_squared_error: float) -> float:
    return 1 - squared_error / baseline_squared_error if baseline_squared_error > 1e-12 else 0.0
