"""Forecasting: the next `horizon` rows of each target column, from the last `window` rows.

One model is shared by all targets and runs once for each. Its first input channel is that target's
history, and the other channels are the columns that are not targets. Inputs and outputs are
relative to each column's last value, as in NLinear (Zeng et al., 2023), so the model does not
depend on a series' level, which differs between devices and drifts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mec_core.data.schema import Schema, normalise_column_name
from mec_core.errors import ConfigError
from mec_core.tasks.base import WindowBatch
from mec_core.tasks.metric_counts import PooledCounts
from mec_core.tasks.series_quality import (
    HORIZON_SUM_COUNT,
    list_horizon_errors,
    sum_errors_by_horizon,
)
from mec_core.tasks.unlabelled import (
    UnlabelledTask,
    add_onnx_input_limit,
    compute_skill,
    limit_inputs,
)
from mec_core.tensors.weights import Array

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

DEFAULT_WINDOW = 96
LEARNING_RATE_FACTOR = 0.175
MAX_DEFAULT_LEARNING_RATE = 0.05
_LAST_VALUES = "mecfl/last_values"


class ForecastTask(UnlabelledTask):
    name = "forecast"
    loss_name = "masked_huber"
    metric_names = (
        *("skill", "scaled_mse", "scaled_mae"),
        *("baseline_scaled_mse", "baseline_scaled_mae", "loss"),
    )
    own_keys = frozenset({"horizon", "targets"})
    # The fraction of values present; the model's squared and absolute errors; the baseline's.
    # The sums by horizon follow.
    sum_count = 5 + HORIZON_SUM_COUNT
    baseline_description = "repeats the last value"

    def get_default_keys(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {"window": DEFAULT_WINDOW, "horizon": 1, "optimiser": "momentum"}
        window, horizon, optimiser = (keys.get(key, value) for key, value in defaults.items())
        if optimiser == "momentum" and all(isinstance(n, int) and n > 0 for n in (window, horizon)):
            # The loss is a mean over the horizon, so its curvature is about window / horizon.
            rate = LEARNING_RATE_FACTOR * horizon / window
            defaults["learning_rate"] = round(min(rate, MAX_DEFAULT_LEARNING_RATE), 8)
        return super().get_default_keys(keys) | defaults

    def is_comparable(self, job: Job, other_job: Job) -> bool:
        return all(getattr(job, k) == getattr(other_job, k) for k in ("task", "targets", "horizon"))

    def count_window_rows(self, job: Job) -> int:
        return (job.window or 0) + (job.horizon or 1)

    def get_input_shape(self, schema: Schema) -> tuple[int, ...]:
        feature_count, window = super().get_input_shape(schema)
        return 1 + feature_count - len(self._get_target_indices(schema)), window

    def get_output_count(self, schema: Schema) -> int:
        return self._job.horizon or 1

    def encode_windows(self, schema: Schema, batch: WindowBatch) -> tuple[Array, Array]:
        """The shapes are (windows × targets, channels, time) and (windows, targets, horizon)."""
        history = batch.features[:, :, : self._job.window]
        is_present = ~np.isnan(history)
        last_indices = (is_present * np.arange(history.shape[2])).argmax(2, keepdims=True)
        last_values = np.nan_to_num(np.take_along_axis(history, last_indices, 2))
        last_values *= _get_numeric_mask(schema, self.get_channel_names(schema))
        inputs = limit_inputs(history - last_values)[:, self._get_channel_indices(schema)]
        indices = self._get_target_indices(schema)
        targets = batch.features[:, indices, self._job.window :] - last_values[:, indices]
        return inputs.reshape(-1, *inputs.shape[2:]), targets

    def add_onnx_inputs(self, graph: OnnxGraphBuilder, schema: Schema, features: str) -> str:
        mask = _get_numeric_mask(schema, self.get_channel_names(schema))
        positions = np.arange(self._job.window or 0, dtype=np.float32)
        is_missing = graph.add_node("IsNaN", features)
        present_positions = graph.add_node("Where", is_missing, np.zeros((), np.float32), positions)
        last_indices = graph.add_node("ArgMax", present_positions, axis=2)
        last_values = graph.add_node("GatherElements", features, last_indices, axis=2)
        graph.add_node("Mul", graph.add_nan_to_zero(last_values), mask, output=_LAST_VALUES)
        relative = add_onnx_input_limit(graph, graph.add_node("Sub", features, _LAST_VALUES))
        inputs = graph.add_node("Gather", relative, self._get_channel_indices(schema), axis=1)
        return graph.add_node("Reshape", inputs, np.array([-1, *self.get_input_shape(schema)]))

    def add_onnx_head(self, graph: OnnxGraphBuilder, schema: Schema, outputs: str) -> None:
        indices, horizon = self._get_target_indices(schema), self.get_output_count(schema)
        changes = graph.add_node("Reshape", outputs, np.array([-1, len(indices), horizon]))
        last_values = graph.add_node("Gather", _LAST_VALUES, indices, axis=1)
        scaled = graph.add_node(
            "Transpose", graph.add_node("Add", changes, last_values), perm=[0, 2, 1]
        )
        mean, scale = (np.array(v, np.float32)[indices] for v in (schema.mean, schema.scale))
        prediction = graph.add_output("prediction", np.float32, [horizon, len(indices)])
        graph.add_node("Add", graph.add_node("Mul", scaled, scale), mean, output=prediction)

    def describe_outputs(self, schema: Schema) -> dict[str, Any]:
        names = self.get_channel_names(schema)
        targets = [names[index] for index in self._get_target_indices(schema)]
        return super().describe_outputs(schema) | {"horizon": self._job.horizon, "targets": targets}

    def format_predictions(self, schema: Schema, outputs: Sequence[Array]) -> dict[str, Array]:
        return {
            f"{name}+{step + 1}": outputs[0][:, step, index]
            for index, name in enumerate(self.describe_outputs(schema)["targets"])
            for step in range(outputs[0].shape[1])
        }

    def _get_target_indices(self, schema: Schema) -> Array:
        keys = [normalise_column_name(name) for name in self.get_channel_names(schema)]
        target_keys = list(dict.fromkeys(map(normalise_column_name, self._job.targets)))
        if unknown_keys := [key for key in target_keys if key not in keys]:
            raise ConfigError(
                f"the target {unknown_keys[0]!r} is not a numeric feature on most devices; correct "
                "`targets`, and do not make that column a device's --label"
            )
        return np.array([keys.index(key) for key in target_keys or keys])

    def _get_channel_indices(self, schema: Schema) -> Array:
        """Return, for each target, the indices of the features that are its input channels."""
        target_indices = self._get_target_indices(schema)
        other_indices = np.setdiff1d(np.arange(schema.shape[0]), target_indices)
        return np.array([[index, *other_indices] for index in target_indices])

    def _count_batch(self, schema: Schema, outputs: Array, targets: Array) -> dict[str, Any]:
        errors = outputs.reshape(targets.shape).astype(float) - targets
        terms = ~np.isnan(targets), errors**2, abs(errors), targets.astype(float) ** 2, abs(targets)
        sums = [float(np.nansum(term)) / targets[0].size for term in terms]
        return {"sums": sums + sum_errors_by_horizon(errors, targets)}

    def _describe_quality(self, schema: Schema, total: PooledCounts) -> dict[str, Any]:
        return {"horizons": list_horizon_errors(total.sums[5:], self.get_output_count(schema))}

    def _compute_metrics(self, total: PooledCounts) -> dict[str, float]:
        if not (total.sums.size and total.sums[0]):
            return {}
        mse, mae, baseline_mse, baseline_mae = total.sums[1:5] / total.sums[0]
        return {
            "skill": compute_skill(mse, baseline_mse),
            "scaled_mse": mse,
            "scaled_mae": mae,
            "baseline_scaled_mse": baseline_mse,
            "baseline_scaled_mae": baseline_mae,
        }


def _get_numeric_mask(schema: Schema, channel_names: Sequence[str]) -> Array:
    """Return a column vector with 1 for each numeric feature and 0 for each one-hot feature."""
    return (np.arange(schema.shape[0]) < len(channel_names)).astype(np.float32)[:, None]
