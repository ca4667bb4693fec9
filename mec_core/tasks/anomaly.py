"""Anomaly detection without labels.

The model predicts each numeric channel's mean over the recent half of a window from the earlier
half. A window has two statistics per channel: the error of that prediction, and the *roughness* of
the recent half, which is the root mean square of its successive differences. Averaging over half a
window makes a small, lasting shift stand out from noise; roughness finds spikes and stuck sensors.

Each device standardises the channels and the statistics on its own training rows, and divides by
its own threshold. The score is the largest result, and a score above 1 is an alarm. A channel that
drifts, as a temperature does, has a range of normal levels, its *drift limit*. Within that range it
is centred on the window's earlier half.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mec_core.data.categories import normalise_category
from mec_core.data.schema import Schema
from mec_core.tasks.anomaly_calibration import compute_drift_limits, compute_thresholds
from mec_core.tasks.base import LabelledData, WindowBatch
from mec_core.tasks.classification import compute_roc_auc
from mec_core.tasks.metric_counts import MetricCounts, PooledCounts
from mec_core.tasks.series_quality import list_score_bins
from mec_core.tasks.unlabelled import (
    UnlabelledTask,
    add_onnx_input_limit,
    compute_skill,
    limit_inputs,
)
from mec_core.tensors.weights import Array, TensorSpec

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

DEFAULT_WINDOW = 60
MIN_WINDOW = 4
NORMAL_LABELS = frozenset({"0", "false", "no", "normal", "ok", "healthy"})
MAX_DEPLOYED_FALSE_ALARM_RATE = 0.25
MIN_INPUT_SCALE = 1e-4  # in the fleet's standard deviations
MAX_DRIFT_LIMIT = 1e9  # in the device's standard deviations
UNCALIBRATED_THRESHOLD = 3  # applies to a meta-model, whose calibration tensors are zero
MAX_SQUARED_ERROR = 4  # per window, so that unlabelled anomalies do not decide the skill score
SCORE_BIN_COUNT = 128
MAX_LOG2_SCORE = 8  # the bins divide log₂(score) evenly, from minus this to this

_STANDARDISED = "mecfl/standardised"


class AnomalyTask(UnlabelledTask):
    name = "anomaly"
    loss_name = "masked_huber"
    metric_names = ("skill", "false_alarm_rate", "precision", "recall", "f1", "roc_auc", "loss")
    own_keys = frozenset({"false_alarm_rate"})
    # The squared errors of the model and of the device's mean; then, per score bin, the numbers of
    # normal or unlabelled windows, and of anomalous ones.
    sum_count = 2 + 2 * SCORE_BIN_COUNT
    baseline_description = "predicts each board's mean, and scores at random"

    def get_default_keys(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        return super().get_default_keys(keys) | {"window": DEFAULT_WINDOW, "optimiser": "adam"}

    def validate_job(self, job: Job) -> None:
        super().validate_job(job)
        if (job.window or 0) < MIN_WINDOW:
            raise ValueError(f"anomaly requires window >= {MIN_WINDOW}, got {job.window}; raise it")

    def beats_constant(
        self, job: Job, counts: Iterable[MetricCounts], cap: float = math.inf
    ) -> bool | None:
        """A detector is useful even on unpredictable noise, provided that it seldom alarms."""
        rate = self.pool_metrics(counts, cap).get("false_alarm_rate")
        return None if rate is None else rate <= _get_max_deployed_rate(job)

    def beats_baseline(
        self, job: Job, counts: Sequence[MetricCounts], cap: float = math.inf
    ) -> bool | None:
        if _misses_anomalies(self.pool_metrics(counts, cap)):
            return False
        return self.beats_constant(job, counts, cap)

    def describe_check(self, job: Job, metrics: Mapping[str, float], passed: bool) -> str:
        relation = "within" if passed else "over"
        return (
            f"its false alarm rate of {metrics['false_alarm_rate']:.1%} is {relation} the limit of "
            f"{_get_max_deployed_rate(job):.0%}"
        )

    def _describe_failure(self, metrics: Mapping[str, float], baseline: Mapping[str, float]) -> str:
        if _misses_anomalies(metrics):
            return "no better than random alarms at finding the labelled anomalies"
        return f"raising alarms on {metrics['false_alarm_rate']:.0%} of the normal windows"

    def encode_targets(self, dataset: LabelledData, schema: Schema, strict: bool = True) -> Array:
        """Return 1 for each row that is labelled as an anomaly, and otherwise 0."""
        if dataset.y.dtype.kind in "biuf":
            return np.asarray(np.nan_to_num(dataset.y) != 0, np.float32)
        labels, indices = dataset.encoded_labels
        flags = [normalise_category(label) not in ("", *NORMAL_LABELS) for label in labels]
        return np.array(flags, np.float32)[indices]

    def get_input_shape(self, schema: Schema) -> tuple[int, ...]:
        feature_count, window = super().get_input_shape(schema)
        return feature_count, window // 2

    def get_output_count(self, schema: Schema) -> int:
        return len(self.get_channel_names(schema))

    def get_calibration_specs(self, schema: Schema) -> list[TensorSpec]:
        """The first two are means, then logarithms of scales. A drift limit L is L / (1 + L)."""
        feature_count, channel_count = schema.shape[0], self.get_output_count(schema)
        sizes = {
            "inputs": 2 * feature_count,
            "statistics": 4 * channel_count,
            "drifts": feature_count,
        }
        return [TensorSpec(f"calibration.{n}", (size,), role="frozen") for n, size in sizes.items()]

    def calibrate_inputs(self, schema: Schema, features: Array) -> dict[str, Array]:
        is_numeric = np.arange(schema.shape[0]) < self.get_output_count(schema)
        counts = np.maximum(np.sum(~np.isnan(features), 0), 1)
        mean = np.nansum(features, 0, float) / counts
        centred = np.nan_to_num(features - mean)
        scale = np.maximum(np.sqrt(np.square(centred).sum(0) / counts), MIN_INPUT_SCALE)
        limits = compute_drift_limits(
            centred / scale, self.get_input_shape(schema)[1], self._job.false_alarm_rate
        )
        return {
            "calibration.inputs": np.ravel([mean * is_numeric, np.log(scale) * is_numeric]),
            "calibration.drifts": limits / (1 + limits) * is_numeric,
        }

    def calibrate_outputs(
        self, schema: Schema, outputs: Array, targets: Array, row_count: int
    ) -> dict[str, Array]:
        statistics = _compute_statistics(outputs, targets)
        thresholds = compute_thresholds(
            statistics,
            is_drifting=self._get_drift_limits()[: outputs.shape[1], 0] > 0,
            block_count=row_count / self.get_input_shape(schema)[1],
            false_alarm_rate=self._job.false_alarm_rate,
        )
        log_scale = np.log(thresholds / UNCALIBRATED_THRESHOLD)
        return {"calibration.statistics": np.ravel([statistics.mean(0), log_scale])}

    def encode_windows(self, schema: Schema, batch: WindowBatch) -> tuple[Array, Array]:
        """The targets are each channel's level, then each one's roughness, then the label."""
        mean, scale = self._get_scaling("inputs")
        values, split = (
            (batch.features - mean[:, None]) / scale[:, None],
            batch.features.shape[2] // 2,
        )
        earlier = values[:, :, :split]
        counts = np.maximum(np.sum(~np.isnan(earlier), 2, np.float32, keepdims=True), 1)
        levels = np.nansum(earlier, 2, keepdims=True) / counts
        drift_limits = self._get_drift_limits()
        values = values - levels.clip(-drift_limits, drift_limits)
        recent = values[:, : self.get_output_count(schema), split:]
        roughness = np.sqrt(np.square(np.nan_to_num(np.diff(recent))).mean(2))
        targets = np.c_[np.nan_to_num(recent).mean(2), roughness, batch.row_targets]
        return limit_inputs(values[:, :, :split]), targets

    def add_onnx_inputs(self, graph: OnnxGraphBuilder, schema: Schema, features: str) -> str:
        mean, scale = self._get_scaling("inputs")
        values = graph.add_node(
            "Div", graph.add_node("Sub", features, mean[:, None]), scale[:, None]
        )
        length = self.get_input_shape(schema)[1]
        ones, one = np.ones((length, 1), np.float32), np.ones((), np.float32)
        earlier = _add_time_slice(graph, values, 0, length)
        is_present = graph.add_node(
            "Where", graph.add_node("IsNaN", earlier), np.zeros_like(one), one
        )
        counts = graph.add_node("Max", graph.add_node("MatMul", is_present, ones), one)
        sums = graph.add_node("MatMul", graph.add_nan_to_zero(earlier), ones)
        levels, drift_limits = graph.add_node("Div", sums, counts), self._get_drift_limits()
        offsets = graph.add_node("Max", graph.add_node("Min", levels, drift_limits), -drift_limits)
        graph.add_node("Sub", values, offsets, output=_STANDARDISED)
        return add_onnx_input_limit(graph, graph.add_node("Sub", earlier, offsets))

    def add_onnx_head(self, graph: OnnxGraphBuilder, schema: Schema, outputs: str) -> None:
        channel_count, window = self.get_output_count(schema), self._job.window or 0
        channels = graph.add_node("Gather", _STANDARDISED, np.arange(channel_count), axis=1)

        def add_rows(start: int, stop: int) -> str:
            return _add_time_slice(graph, channels, start, stop)

        def add_mean(values: str, count: int) -> str:
            return graph.add_node(
                "MatMul", graph.add_nan_to_zero(values), np.full(count, 1 / count, np.float32)
            )

        start = window // 2
        errors = graph.add_node("Sub", add_mean(add_rows(start, window), window - start), outputs)
        steps = graph.add_node("Sub", add_rows(start + 1, window), add_rows(start, window - 1))
        mean_square = add_mean(graph.add_node("Mul", steps, steps), window - start - 1)
        means, scales = (np.split(values, 2) for values in self._get_scaling("statistics"))
        scores = [
            graph.add_node("Abs", graph.add_node("Div", graph.add_node("Sub", values, mean), scale))
            for values, mean, scale in zip(
                (errors, graph.add_node("Sqrt", mean_square)), means, scales, strict=True
            )
        ]
        alarm, score = graph.add_output("prediction", bool), graph.add_output("score", np.float32)
        channel_scores = graph.add_output("channel_scores", np.float32, [channel_count])
        graph.add_node("Max", *scores, output=channel_scores)
        largest = graph.add_node("ArgMax", channel_scores, axis=1)
        maxima = graph.add_node("GatherElements", channel_scores, largest, axis=1)
        graph.add_node("Reshape", maxima, np.array([-1]), output=score)
        graph.add_node("Greater", score, np.array(1, np.float32), output=alarm)

    def describe_outputs(self, schema: Schema) -> dict[str, Any]:
        return super().describe_outputs(schema) | {"channels": self.get_channel_names(schema)}

    def format_predictions(self, schema: Schema, outputs: Sequence[Array]) -> dict[str, Array]:
        """`channels` lists those whose score is above 1, highest first."""
        alarms, scores, channel_scores = outputs
        names, causes = self.get_channel_names(schema), np.full(len(alarms), "", object)
        for row in np.flatnonzero(alarms):
            indices = np.argsort(-channel_scores[row])[: np.sum(channel_scores[row] > 1)]
            causes[row] = "; ".join(names[index] for index in indices)
        return {"alarm": alarms.astype(int), "score": scores, "channels": causes}

    def _get_scaling(self, name: str) -> tuple[Array, Array]:
        mean, log_scale = np.split(self._calibration[f"calibration.{name}"], 2)
        return mean, np.exp(log_scale) * (UNCALIBRATED_THRESHOLD if name == "statistics" else 1)

    def _get_drift_limits(self) -> Array:
        """Return a column vector with a value for each feature."""
        fractions = self._calibration["calibration.drifts"][:, None]
        return np.asarray(fractions / np.maximum(1 - fractions, 1 / MAX_DRIFT_LIMIT), np.float32)

    def _count_batch(self, schema: Schema, outputs: Array, targets: Array) -> dict[str, Any]:
        mean, scale = self._get_scaling("statistics")
        scores = np.abs((_compute_statistics(outputs, targets) - mean) / scale).max(1)
        positions = np.log2(np.maximum(scores, 1e-30)) * (SCORE_BIN_COUNT / 2 / MAX_LOG2_SCORE)
        bins = (np.ceil(positions) + SCORE_BIN_COUNT // 2 - 1).clip(0, SCORE_BIN_COUNT - 1)
        labels, levels = targets[:, -1], targets[:, : outputs.shape[1]]
        histogram = np.bincount((2 * bins + labels).astype(int), minlength=2 * SCORE_BIN_COUNT)
        squared_errors = [
            float(np.minimum(np.square(errors).mean(1), MAX_SQUARED_ERROR) @ (1 - labels))
            for errors in (levels - outputs, levels)
        ]
        return {"sums": [*squared_errors, *histogram.tolist()]}

    def _get_class_sizes(self, total: PooledCounts) -> Array:
        return np.asarray(total.sums[2:].reshape(-1, 2).sum(0))

    def _describe_quality(self, schema: Schema, total: PooledCounts) -> dict[str, Any]:
        return {"score_bins": list_score_bins(total.sums[2:].reshape(-1, 2), MAX_LOG2_SCORE)}

    def _compute_metrics(self, total: PooledCounts) -> dict[str, float]:
        if not total.sums.size:
            return {}
        histogram = total.sums[2:].reshape(-1, 2)
        negatives, positives = histogram.sum(0)
        false_positives, true_positives = histogram[SCORE_BIN_COUNT // 2 :].sum(0)
        metrics = {"skill": compute_skill(*total.sums[:2])}
        if negatives:
            metrics["false_alarm_rate"] = false_positives / negatives
        if positives:
            alarms = true_positives + false_positives
            metrics["precision"] = true_positives / alarms if alarms else 0.0
            metrics["recall"] = true_positives / positives
            metrics["f1"] = 2 * true_positives / (alarms + positives)
        return metrics | compute_roc_auc(histogram)


def _misses_anomalies(metrics: Mapping[str, float]) -> bool:
    """Random alarms have a recall that equals their false-alarm rate."""
    return metrics.get("recall", math.inf) <= metrics.get("false_alarm_rate", 0)


def _get_max_deployed_rate(job: Job) -> float:
    return max(MAX_DEPLOYED_FALSE_ALARM_RATE, job.false_alarm_rate)


def _add_time_slice(graph: OnnxGraphBuilder, values: str, start: int, stop: int) -> str:
    return graph.add_node("Slice", values, np.array([start]), np.array([stop]), np.array([2]))


def _compute_statistics(outputs: Array, targets: Array) -> Array:
    levels, roughness = np.split(targets[:, :-1].astype(float), 2, axis=1)
    return np.concatenate([levels - outputs, roughness], axis=1)
