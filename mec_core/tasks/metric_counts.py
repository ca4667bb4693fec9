"""Additive sufficient statistics for metrics, which can be pooled across batches and devices."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field, model_validator

from mec_core.base_model import FrozenModel
from mec_core.data.schema import MAX_CLASSES, BoundedFloat, Count, NonNegativeFloat
from mec_core.errors import DataError
from mec_core.tensors.weights import Array

ROC_BIN_COUNT = 256
MAX_SUM_COUNT = 1024
MAX_CONFUSION_COUNT = 1024  # enough for every pair of 32 classes
BASIC_COUNT_FIELDS = ("examples", "correct", "loss")  # every task has these; flattened first


class MetricCounts(FrozenModel):
    examples: Count
    correct: Count
    loss: NonNegativeFloat  # summed over the examples
    # Per class: the numbers of true labels, predictions and true positives.
    classes: tuple[tuple[Count, Count, Count], ...] = Field(default=(), max_length=MAX_CLASSES + 1)
    # Per bin of a binary score: the numbers of negative and positive examples.
    roc: tuple[tuple[Count, Count], ...] = Field(default=(), max_length=ROC_BIN_COUNT)
    # Sums over the examples, which the task defines.
    sums: tuple[BoundedFloat, ...] | None = Field(default=None, max_length=MAX_SUM_COUNT)
    # With over two classes, the most frequent errors: a true class, a predicted class and a count.
    confusions: tuple[tuple[Count, Count, Count], ...] = Field(
        default=(), max_length=MAX_CONFUSION_COUNT
    )

    @classmethod
    def from_fields(cls, **fields: object) -> "MetricCounts":
        """Validate computed values, raising `DataError` if they are inconsistent."""
        return cls.parse(fields, "the metric counts", DataError)

    @model_validator(mode="after")
    def _validate_totals(self) -> "MetricCounts":
        if self.correct > self.examples or any(row[2] > min(row[:2]) for row in self.classes):
            raise ValueError("the count of correct predictions exceeds the count of examples")
        totals = [sum(counts) for counts in zip(*self.classes, strict=True)]
        if totals not in ([], [self.examples, self.examples, self.correct]):
            raise ValueError("the counts in `classes` do not add up to `examples` and `correct`")
        if self.roc and sum(map(sum, self.roc)) != self.examples:
            raise ValueError("the counts in `roc` do not add up to `examples`")
        return self

    @model_validator(mode="after")
    def _validate_confusions(self) -> "MetricCounts":
        error_counts = [actual - correct for actual, _, correct in self.classes]
        for actual, predicted, count in self.confusions:
            is_valid_pair = actual != predicted and max(actual, predicted) < len(error_counts)
            if not is_valid_pair or count > error_counts[actual]:
                raise ValueError("`confusions` has errors that the counts in `classes` lack")
            error_counts[actual] -= count
        return self


@dataclass(frozen=True)
class PooledCounts:
    """A weighted sum of `MetricCounts`. An array is empty if the counts omit that field."""

    examples: float
    correct: float
    loss: float
    classes: Array
    roc: Array
    sums: Array
    terms: Sequence[tuple[MetricCounts, float]] = ()  # the counts and their weights

    def sum_confusions(self) -> dict[tuple[int, int], float]:
        """Return the weighted number of errors, by true and predicted class index."""
        return _sum_confusions(self.terms)


def select_confusions(confusions: Iterable[Sequence[int]]) -> list[Sequence[int]]:
    """Return the `MAX_CONFUSION_COUNT` most frequent entries, for `MetricCounts.confusions`."""
    return sorted(confusions, key=lambda entry: -entry[2])[:MAX_CONFUSION_COUNT]


def sum_metric_counts(batch_counts: Sequence[MetricCounts]) -> MetricCounts:
    """Add the counts of several batches that were evaluated with one model."""
    if len(batch_counts) <= 1:
        return batch_counts[0] if batch_counts else MetricCounts(examples=0, correct=0, loss=0)
    totals = {
        name: np.sum([getattr(counts, name) for counts in batch_counts], axis=0).tolist()
        for name, value in batch_counts[0]
        if value not in ((), None) and name != "confusions"
    }
    confusions = _sum_confusions((counts, 1) for counts in batch_counts)
    entries = ((*pair, round(count)) for pair, count in confusions.items())
    return MetricCounts.from_fields(**totals, confusions=select_confusions(entries))


def pool_counts(device_counts: Sequence[MetricCounts], cap: float) -> PooledCounts:
    """Add non-empty counts, each scaled down to at most `cap` examples.

    Honest devices all send fields of the same lengths, so counts with other lengths than the most
    common ones are ignored.
    """
    majority_lengths = Counter(map(_get_field_lengths, device_counts)).most_common(1)[0][0]
    included = [item for item in device_counts if _get_field_lengths(item) == majority_lengths]
    terms = [(counts, min(1, cap / counts.examples)) for counts in included]

    def sum_field(name: str) -> Array:
        arrays = (
            np.array(() if (value := getattr(counts, name)) is None else value, float) * weight
            for counts, weight in terms
        )
        return np.asarray(sum(arrays))

    examples, correct, loss = (float(sum_field(name)) for name in BASIC_COUNT_FIELDS)
    return PooledCounts(
        examples, correct, loss, sum_field("classes"), sum_field("roc"), sum_field("sums"), terms
    )


def _sum_confusions(terms: Iterable[tuple[MetricCounts, float]]) -> dict[tuple[int, int], float]:
    totals: dict[tuple[int, int], float] = {}
    for counts, weight in terms:
        for actual, predicted, count in counts.confusions:
            totals[actual, predicted] = totals.get((actual, predicted), 0) + weight * count
    return totals


def _get_field_lengths(counts: MetricCounts) -> tuple[int, int, int]:
    return len(counts.classes), len(counts.roc), len(counts.sums or ())
