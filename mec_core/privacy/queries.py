"""Federated statistics queries. Each device responds with a vector, and the server sums them.

A *quantity* is a value that the schema standardises: a numeric column, an array feature or an
image channel, followed by any regression target. A query's *sensitivity* is the largest L2 change
that one record can cause in a response. It is infinite if noise cannot make the query private.
"""

import math
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from mec_core.base_model import FrozenModel
from mec_core.data.schema import MAX_TEXT_LENGTH, NonNegativeFloat, Schema, Text
from mec_core.job.config import Job
from mec_core.job.provenance import TrainingRecord
from mec_core.privacy.accounting import MIN_NOISE_MULTIPLIER
from mec_core.privacy.secagg.messages import EncryptedShares
from mec_core.tasks.base import Task
from mec_core.tasks.metric_counts import BASIC_COUNT_FIELDS
from mec_core.tasks.registry import get_task
from mec_core.tensors.weights import Array, Floats

LABEL_COLUMN = ""  # denotes the label, since every feature column has a name
DIGIT_BITS = 4
DIGIT_COUNT = 32 // DIGIT_BITS  # of a float32 ordinal
MIN_EXPONENT = -26
EXPONENT_COUNT = 128  # histogram bins for each sign
MAX_RESPONSE_LENGTH = 1 << 22
BASIC_METRIC_COUNT = len(BASIC_COUNT_FIELDS)

Prefix: TypeAlias = tuple[Text, tuple[int, ...]]
"""A column name and the leading symbols of an encoded text value."""


def count_feature_quantities(schema: Schema) -> int:
    """Return the number of quantities that are inputs of the model."""
    return len(schema.numeric_columns) if schema.columns else schema.shape[0]


def count_quantities(schema: Schema) -> int:
    """Return the number of feature and target quantities."""
    return count_feature_quantities(schema) + len(schema.target_scalings)


def to_ordinals(values: Floats) -> Array:
    """Map float32 `values` to integers below 2³² that have the same order."""
    bits = values.view(np.uint32).astype(np.int64)
    return np.where(bits >> 31, bits ^ 0xFFFFFFFF, bits | 1 << 31)


def from_ordinals(ordinals: Array) -> Floats:
    """Invert `to_ordinals`."""
    bits = np.where(ordinals >> 31, ordinals ^ 1 << 31, ordinals ^ 0xFFFFFFFF)
    return bits.astype(np.uint32).view(np.float32)


class ExampleCountQuery(FrozenModel):
    """Counts the examples."""

    kind: Literal["size"] = "size"

    def get_response_length(self, schema: Schema, task: Task) -> int:
        return 1

    def compute_sensitivity(self, schema: Schema) -> float:
        return 1


class PrefixCountQuery(FrozenModel):
    """Counts, for each prefix and each symbol, the text values that continue with that symbol.

    A value's symbols are its length in bytes, followed by its UTF-8 bytes.
    """

    kind: Literal["spelling"] = "spelling"
    prefixes: Annotated[tuple[Prefix, ...], Field(alias="stems", min_length=1)]

    @property
    def prefix_length(self) -> int:
        """The number of symbols in every prefix."""
        return len(self.prefixes[0][1])

    @property
    def symbol_count(self) -> int:
        """The number of possible next symbols: byte values or, at first, lengths."""
        return 256 if self.prefix_length else 4 * MAX_TEXT_LENGTH + 1

    @property
    def incomplete_mask(self) -> Array:
        """Whether each element of the response counts a prefix, as opposed to a whole value."""
        is_incomplete = [not symbols or len(symbols) < symbols[0] for _, symbols in self.prefixes]
        mask = np.repeat(is_incomplete, self.symbol_count)
        if not self.prefix_length:
            mask[:: self.symbol_count] = False  # length 0 completes the empty string
        return mask

    def get_response_length(self, schema: Schema, task: Task) -> int:
        return len(self.prefixes) * self.symbol_count

    def compute_sensitivity(self, schema: Schema) -> float:
        return math.sqrt(len({column for column, _ in self.prefixes}))

    @model_validator(mode="after")
    def _validate_disjoint_prefixes(self) -> "PrefixCountQuery":
        lengths = {len(symbols) for _, symbols in self.prefixes}
        if len(set(self.prefixes)) < len(self.prefixes) or len(lengths) > 1:
            raise ValueError("the prefixes must be distinct and of equal length")
        return self


class MinMaxQuery(FrozenModel):
    """Finds the next digit of the maximum of each quantity, and of its negation.

    Values are compared as ordinals, of which `prefixes` are the first `digit_count` digits. A
    response marks each next digit that the device's maximum reaches. It is presence-only, so the
    sum reveals only the fleet's highest digit.
    """

    kind: Literal["extremes"] = "extremes"
    prefixes: Annotated[tuple[Annotated[int, Field(ge=0, lt=2**32)], ...], Field(alias="known")]
    digit_count: Annotated[int, Field(alias="digits", ge=0, lt=DIGIT_COUNT)]

    def get_response_length(self, schema: Schema, task: Task) -> int:
        return len(self.prefixes) << DIGIT_BITS

    def compute_sensitivity(self, schema: Schema) -> float:
        return math.inf


class LogHistogramQuery(FrozenModel):
    """Counts the values of each quantity in bins whose edges are signed powers of two."""

    kind: Literal["magnitudes"] = "magnitudes"

    def get_response_length(self, schema: Schema, task: Task) -> int:
        return count_quantities(schema) * 2 * EXPONENT_COUNT

    def compute_sensitivity(self, schema: Schema) -> float:
        return math.sqrt(count_quantities(schema))


class MomentsQuery(FrozenModel):
    """Sums 1, z and z² for each quantity, where z = (x − centre) / radius, clipped to ±1."""

    kind: Literal["moments"] = "moments"
    centre: tuple[float, ...]
    radius: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(alias="reach")]

    def get_response_length(self, schema: Schema, task: Task) -> int:
        return 3 * count_quantities(schema)

    def compute_sensitivity(self, schema: Schema) -> float:
        return math.sqrt(3 * count_quantities(schema))


class MetricsQuery(FrozenModel):
    """Requests the metric counts of the meta-model and then of the personalised model.

    The models are those of the last `EvaluateRequest`. Unless `whole`, the response has only the
    first `BASIC_METRIC_COUNT` counts of each.
    """

    kind: Literal["marks"] = "marks"
    whole: bool = True

    def get_response_length(self, schema: Schema, task: Task) -> int:
        return 2 * (task.get_counts_size(schema) if self.whole else BASIC_METRIC_COUNT)

    def compute_sensitivity(self, schema: Schema) -> float:
        return math.inf


class CorrectCountQuery(FrozenModel):
    """Counts the meta-model's correct and then its incorrect predictions on held-out examples.

    With `by_class`, each of the two parts has one count per class.
    """

    kind: Literal["hits"] = "hits"
    by_class: bool = False

    def get_response_length(self, schema: Schema, task: Task) -> int:
        return 2 * task.get_output_count(schema) if self.by_class else 2

    def compute_sensitivity(self, schema: Schema) -> float:
        return 1


StatisticQuery: TypeAlias = (
    ExampleCountQuery
    | PrefixCountQuery
    | MinMaxQuery
    | LogHistogramQuery
    | MomentsQuery
    | MetricsQuery
    | CorrectCountQuery
)


class SumQuery(FrozenModel):
    """Requests the device's response to `question`, on its examples read with the schema `data`.

    With `encrypted_shares`, the device masks the response.
    """

    job: Job
    data: Schema
    question: StatisticQuery = Field(discriminator="kind")
    noise: NonNegativeFloat = 0  # the noise multiplier
    encrypted_shares: Annotated[EncryptedShares | None, Field(alias="envelopes")] = None
    provenance: tuple[TrainingRecord, ...] = ()  # of the plan, for the ε in the response

    @property
    def response_length(self) -> int:
        """The number of values in a response."""
        return self.question.get_response_length(self.data, get_task(self.job.task))

    @property
    def presence_only_mask(self) -> Array:
        """The elements of a response in which a non-zero value is replaced by a random word.

        Their sum reveals whether any device has a non-zero value, but not which or how many. A
        text value is therefore counted only once, at its last byte, and the counts of a device
        that drops out cannot be computed as a difference between two queries.
        """
        if isinstance(self.question, PrefixCountQuery) and not self.job.privacy_unit:
            return self.question.incomplete_mask
        return np.full(self.response_length, isinstance(self.question, MinMaxQuery))

    @model_validator(mode="after")
    def _validate_question(self) -> "SumQuery":
        question, count = self.question, count_quantities(self.data)
        if self.response_length > MAX_RESPONSE_LENGTH:
            raise ValueError(
                f"too many columns or categories: a response has {self.response_length:,} values, "
                f"and the limit is {MAX_RESPONSE_LENGTH:,}; set `declared`"
            )
        if isinstance(question, MomentsQuery) and not (
            len(question.centre) == len(question.radius) == count
        ):
            raise ValueError(f"expected {count} centres and radii, one for each quantity")
        if isinstance(question, MinMaxQuery) and len(question.prefixes) != 2 * count:
            raise ValueError(f"expected {2 * count} prefixes, got {len(question.prefixes)}")
        task = get_task(self.job.task)
        if isinstance(question, CorrectCountQuery) and not task.noisy_metric_names:
            raise ValueError(f'task = "{task.name}" has no count of correct predictions')
        if 0 < self.noise < MIN_NOISE_MULTIPLIER:
            raise ValueError(
                f"noise must be 0 or at least {MIN_NOISE_MULTIPLIER}, got {self.noise}"
            )
        return self
