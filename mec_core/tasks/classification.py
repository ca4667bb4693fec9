"""Classification: the model outputs one logit per class in `Schema.classes`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mec_core.data.categories import UNKNOWN_CATEGORY, match_categories
from mec_core.data.compatibility import find_label_mismatch
from mec_core.data.schema import DataSummary, Schema
from mec_core.errors import DataError
from mec_core.tasks.base import LabelledData, Task
from mec_core.tasks.class_quality import (
    MAX_MATRIX_CLASSES,
    build_confusion_matrix,
    list_class_results,
)
from mec_core.tasks.metric_counts import (
    ROC_BIN_COUNT,
    MetricCounts,
    PooledCounts,
    select_confusions,
)
from mec_core.tensors.weights import Array

if TYPE_CHECKING:
    from mec_core.job.config import Job
    from mec_core.tensors.onnx_builder import OnnxGraphBuilder

ROC_LOG_ODDS_LIMIT = 16  # the ROC bins divide [-limit, limit] evenly


class ClassificationTask(Task):
    name = "classification"
    loss_name = "cross_entropy"
    metric_names = ("accuracy", "balanced_accuracy", "f1", "precision", "recall", "roc_auc", "loss")
    noisy_metric_names = ("accuracy", "balanced_accuracy")
    primary_metric = "accuracy"
    primary_metric_label = "accuracy"
    baseline_description = "always predicts the most frequent class"
    min_class_count = 2

    def validate_schema(self, schema: Schema) -> None:
        are_distinct = len(schema.classes) == len(set(schema.classes))
        if len(schema.classes) < self.min_class_count or not are_distinct or schema.target:
            raise ValueError("classification requires two or more distinct classes, and no target")

    def create_placeholder_schema(self, schema: Schema) -> Schema:
        return schema.model_copy(update={"classes": ("0", "1"), "target": None})

    def summarise_labels(self, dataset: LabelledData) -> dict[str, Any]:
        return {"labels": dataset.shareable_labels}

    def accepts_summary(self, summary: DataSummary) -> bool:
        return bool(summary.labels) and summary.target is None

    def encode_targets(self, dataset: LabelledData, schema: Schema, strict: bool = True) -> Array:
        """Return each example's index in `schema.classes`."""
        labels, label_indices = dataset.encoded_labels
        if strict and (mismatch := find_label_mismatch(dataset.shareable_labels, schema)):
            raise DataError(mismatch)
        class_indices = match_categories(labels, schema.classes)
        return np.array(class_indices, np.int64)[label_indices]

    def get_known_label_mask(self, dataset: LabelledData, schema: Schema) -> Array:
        return np.asarray(self.encode_targets(dataset, schema, strict=False) != UNKNOWN_CATEGORY)

    def get_output_count(self, schema: Schema) -> int:
        return len(schema.classes)

    def add_onnx_head(self, graph: OnnxGraphBuilder, schema: Schema, outputs: str) -> None:
        class_index = graph.add_node("ArgMax", outputs, axis=1, keepdims=0)
        prediction = graph.add_output("prediction", object)
        graph.add_node("Gather", np.array(schema.classes, object), class_index, output=prediction)
        probabilities = graph.add_output("probabilities", np.float32, [len(schema.classes)])
        graph.add_node("Softmax", outputs, axis=1, output=probabilities)

    def format_predictions(self, schema: Schema, outputs: Sequence[Array]) -> dict[str, Array]:
        return {"prediction": outputs[0], "confidence": outputs[1].max(1).astype(float).round(4)}

    def choose_objective(self, is_imbalanced: Callable[[], bool]) -> str:
        """With imbalanced classes, accuracy would reward never predicting a rare one."""
        return "balanced_accuracy" if is_imbalanced() else "accuracy"

    def beats_constant(
        self, job: Job, counts: Iterable[MetricCounts], cap: float = math.inf
    ) -> bool | None:
        """Balanced accuracy must be two standard errors above chance.

        Without `class_weight`, accuracy must also reach the share of the largest class.
        """
        total = self._pool_counts(counts, cap)
        if total is None or not total.classes.size:
            return None
        class_sizes, _, true_positives = total.classes[total.classes[:, 0] > 0].T
        if len(class_sizes) < self.min_class_count:
            return None
        chance = 1 / len(class_sizes)
        standard_error = chance * math.sqrt(np.sum(chance * (1 - chance) / class_sizes))
        beats_chance = np.mean(true_positives / class_sizes) > chance + 2 * standard_error
        return bool(beats_chance and (job.class_weight or total.correct >= class_sizes.max()))

    def get_deployment_metric(self, job: Job) -> str:
        return "balanced_accuracy" if job.class_weight else "accuracy"

    def _count_batch(self, schema: Schema, outputs: Array, targets: Array) -> dict[str, Any]:
        predictions = outputs.argmax(1)
        true_positives = targets[predictions == targets]
        class_counts = [
            np.bincount(indices, minlength=len(schema.classes))
            for indices in (targets, predictions, true_positives)
        ]
        fields = {"correct": len(true_positives), "classes": np.transpose(class_counts).tolist()}
        if len(schema.classes) == 2:
            fields["roc"] = _count_roc_bins(outputs[:, 1] - outputs[:, 0], targets).tolist()
        else:
            fields["confusions"] = _count_confusions(targets, predictions, len(schema.classes))
        return fields

    def _can_pool(self, counts: MetricCounts) -> bool:
        return counts.sums is None

    def _compute_metrics(self, total: PooledCounts) -> dict[str, float]:
        metrics = {"accuracy": total.correct / total.examples}
        if total.classes.size:
            metrics |= _compute_class_metrics(total.classes)
        if total.roc.size:
            metrics |= compute_roc_auc(total.roc)
        return metrics

    def _get_class_sizes(self, total: PooledCounts) -> Array:
        return total.classes.reshape(-1, 3)[:, 0]

    def _describe_quality(self, schema: Schema, total: PooledCounts) -> dict[str, Any]:
        if len(total.classes) != len(schema.classes):
            return {}
        return {
            "baseline": _score_majority_class(total.classes[:, 0]),
            "classes": list_class_results(schema.classes, total.classes),
            "confusion": build_confusion_matrix(schema.classes, total),
        }

    def _get_details_size(self, schema: Schema) -> int:
        roc_size = 2 * ROC_BIN_COUNT if len(schema.classes) == 2 else 0
        return 3 * len(schema.classes) + _get_summed_matrix_size(schema) ** 2 + roc_size

    def _encode_details(self, schema: Schema, counts: MetricCounts) -> Array:
        size = _get_summed_matrix_size(schema)
        matrix = np.zeros((size, size))
        for actual, predicted, count in counts.confusions if size else ():
            matrix[actual, predicted] = count
        return np.concatenate([np.ravel(counts.classes), matrix.ravel(), np.ravel(counts.roc)])

    def _decode_details(self, schema: Schema, values: Array) -> dict[str, Any]:
        size, start = _get_summed_matrix_size(schema), 3 * len(schema.classes)
        classes, matrix, roc = np.split(np.rint(values).astype(int), [start, start + size**2])
        matrix = matrix.reshape(size, size)
        return {
            "classes": classes.reshape(-1, 3).tolist(),
            "confusions": np.c_[np.argwhere(matrix), matrix[matrix != 0]].tolist(),
            "roc": roc.reshape(-1, 2).tolist(),
        }


def _get_summed_matrix_size(schema: Schema) -> int:
    """A masked sum needs a dense confusion matrix, so it has one only for a few classes."""
    return len(schema.classes) if 2 < len(schema.classes) <= MAX_MATRIX_CLASSES else 0


def _count_confusions(targets: Array, predictions: Array, class_count: int) -> list[Sequence[int]]:
    pair_indices = (targets.astype(int) * class_count + predictions)[predictions != targets]
    pair_indices, counts = np.unique(pair_indices, return_counts=True)
    return select_confusions(np.transpose([*divmod(pair_indices, class_count), counts]).tolist())


def _score_majority_class(class_sizes: Array) -> dict[str, float]:
    """Return the metrics of a model that always predicts the most frequent class."""
    class_counts = np.c_[class_sizes, np.zeros((len(class_sizes), 2))]
    class_counts[class_sizes.argmax(), 1:] = class_sizes.sum(), class_sizes.max()
    accuracy = float(class_sizes.max() / class_sizes.sum())
    return {"accuracy": accuracy} | _compute_class_metrics(class_counts)


def _count_roc_bins(log_odds: Array, targets: Array) -> Array:
    """Return the numbers of negative and positive examples per bin, with shape (bins, 2)."""
    positions = (log_odds + ROC_LOG_ODDS_LIMIT) * (ROC_BIN_COUNT / 2 / ROC_LOG_ODDS_LIMIT)
    flat_indices = 2 * positions.clip(0, ROC_BIN_COUNT - 1).astype(int) + targets
    return np.bincount(flat_indices, minlength=2 * ROC_BIN_COUNT).reshape(-1, 2)


def _compute_class_metrics(class_counts: Array) -> dict[str, float]:
    """With two classes the second is positive. With more, macro-average over those that occur."""
    averaged = class_counts[1:] if len(class_counts) == 2 else class_counts[class_counts.any(1)]
    actual, predicted, true_positives = averaged.T
    denominators = {"precision": predicted, "recall": actual, "f1": (actual + predicted) / 2}
    metrics = {
        name: float(np.mean(true_positives / np.maximum(denominator, 1e-30)))
        for name, denominator in denominators.items()
    }
    present = class_counts[class_counts[:, 0] > 0]
    return metrics | {"balanced_accuracy": float(np.mean(present[:, 2] / present[:, 0]))}


def compute_roc_auc(bin_counts: Array) -> dict[str, float]:
    """The probability that a positive outscores a negative. Scores in one bin are tied."""
    negatives, positives = bin_counts.T
    pair_count = negatives.sum() * positives.sum()
    if not pair_count:
        return {}
    return {"roc_auc": positives @ (negatives.cumsum() - negatives / 2) / pair_count}
