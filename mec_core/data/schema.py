"""A device's summary of its data, and the schema that the server merges from the summaries."""

import math
import unicodedata
from functools import cached_property
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from mec_core.base_model import FrozenModel
from mec_core.tensors.weights import Floats

MAX_CLASSES = 1000
MAX_CATEGORIES = 200  # per column
MAX_COLUMNS = 10_000
MAX_FEATURES = 1 << 22
MAX_TEXT_LENGTH = 200  # characters in a label, a category or a column name
REDACTED_VALUES = ("",)  # replaces the labels or categories in a redacted summary

Shape: TypeAlias = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1, max_length=3)
]
Text: TypeAlias = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
BoundedFloat: TypeAlias = Annotated[float, Field(ge=-1e30, le=1e30)]
NonNegativeFloat: TypeAlias = Annotated[BoundedFloat, Field(ge=0)]
Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]


def normalise_column_name(name: str) -> str:
    """Apply NFKC normalisation and case folding, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Column(FrozenModel):
    """A table column: categorical if it has `categories`, and otherwise numeric."""

    name: Text
    categories: tuple[Text, ...] = Field(default=(), max_length=MAX_CATEGORIES)

    @property
    def key(self) -> str:
        """The normalised name, by which columns are matched across devices."""
        return normalise_column_name(self.name)


class TableHeader(FrozenModel):
    """A table's feature columns. `unused` maps each other column to the reason for excluding it."""

    columns: tuple[Column, ...] = Field(min_length=1, max_length=MAX_COLUMNS)
    unused: dict[Text, Text] = Field(default={}, max_length=MAX_COLUMNS)

    @cached_property
    def column_indices(self) -> dict[str, int]:
        """The index in `columns` for each `Column.key`."""
        return {column.key: index for index, column in enumerate(self.columns)}


class DataSummary(FrozenModel):
    """The format and statistics of one device's data.

    `mean` and `deviation` have one entry per index of the first axis of `shape`: a channel, a
    feature or a column. With the counts, they determine the statistics of the pooled data.
    """

    examples: int = Field(ge=1, lt=2**63)
    shape: Shape
    mean: tuple[BoundedFloat, ...]
    deviation: tuple[NonNegativeFloat, ...]
    labels: tuple[Text, ...] = Field(default=(), max_length=MAX_CLASSES)  # distinct class labels
    target: tuple[BoundedFloat, NonNegativeFloat] | None = None  # numeric label: mean, deviation
    header: TableHeader | None = None
    filled: tuple[Count, ...] = ()  # non-empty cells per table column
    resizable: bool = False  # true for image files, which can be decoded at any size
    # Examples per label. Empty unless the device's owner shares them.
    class_counts: tuple[tuple[Text, Count], ...] = Field(default=(), max_length=MAX_CLASSES)
    # Seconds between rows, for a job with a `window`.
    sample_period: float | None = Field(default=None, gt=0, exclude_if=lambda period: not period)

    def redact_statistics(self) -> "DataSummary":
        """Return a copy with only the format: the shape, or the column names and types."""
        zeros, header = (0.0,) * len(self.mean), self.header
        if header:
            columns = tuple(
                Column(name=column.name, categories=column.categories and REDACTED_VALUES)
                for column in header.columns
            )
            header = TableHeader(columns=columns, unused=header.unused)
        return DataSummary(
            examples=1,
            shape=self.shape,
            mean=zeros,
            deviation=zeros,
            labels=self.labels and REDACTED_VALUES,
            target=self.target and (0, 0),
            header=header,
            filled=tuple(min(1, count) for count in self.filled),
            resizable=self.resizable,
            sample_period=self.sample_period,
        )

    @model_validator(mode="after")
    def _validate_consistency(self) -> "DataSummary":
        if math.prod(self.shape) > MAX_FEATURES:
            raise ValueError(f"an example has over {MAX_FEATURES:,} values")
        if not len(self.mean) == len(self.deviation) == self.shape[0]:
            raise ValueError(f"`mean` and `deviation` must each have {self.shape[0]} entries")
        columns = self.header.columns if self.header else ()
        if len(self.filled) != len(columns) or max(self.filled, default=0) > self.examples:
            raise ValueError("`filled` must have one count per column, each at most `examples`")
        if self.header and not self.shape == (len(columns),) == (len(self.header.column_indices),):
            raise ValueError(f"shape {self.shape} does not match the number of distinct columns")
        if self.resizable and len(self.shape) != 3:
            raise ValueError(f"`resizable` requires an image shape, got {self.shape}")
        return self


class Schema(FrozenModel):
    """The model's inputs, their preprocessing, and the meaning of its outputs.

    The model's input is `(x - mean) / scale`. For a table, `x` is the numeric columns, with the
    mean in empty cells, and the one-hot encoding of each categorical column is appended. The
    job's task interprets `classes` and `target`.
    """

    shape: Shape  # of one example after preprocessing
    classes: tuple[Text, ...]
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    columns: tuple[Column, ...] = ()
    target: tuple[float, float] | None = None  # mean and scale of a numeric label
    # If set, the scaled inputs are clipped to ± this, which limits the effect of a faulty reading.
    input_limit: float | None = Field(default=None, gt=0, exclude_if=lambda limit: limit is None)
    sample_period: float | None = Field(default=None, gt=0, exclude_if=lambda period: not period)

    @property
    def target_scalings(self) -> tuple[tuple[float, float], ...]:
        """The mean and scale of each numeric target."""
        return (self.target,) if self.target else ()

    @property
    def has_only_classes(self) -> bool:
        """Whether this is a job's `declared` list of classes, whose inputs the devices supply."""
        return bool(self.classes) and not (self.mean or self.columns)

    def validate_inputs(self) -> None:
        """Raise `ValueError` if the input fields of a hand-written schema are inconsistent."""
        scaled_count = len(self.numeric_columns) if self.columns else self.shape[0]
        input_count = sum(len(column.categories) or 1 for column in self.columns)
        if self.columns and self.shape != (input_count,):
            raise ValueError(
                f"`columns` encode to {input_count} inputs; write shape = [{input_count}]"
            )
        if self.columns != self.numeric_columns + self.categorical_columns:
            raise ValueError("list the numeric columns before the categorical ones")
        if not len(self.mean) == len(self.scale) == scaled_count or min(self.scale, default=1) <= 0:
            raise ValueError(
                f"`mean` and `scale` must each have {scaled_count} values, with each scale above 0"
            )

    def get_scaling(self) -> tuple[Floats, Floats]:
        """Return `mean` and `1 / scale`, shaped to broadcast over one example."""
        shape = (-1,) + (1,) * (len(self.shape) - 1)
        mean = np.array(self.mean, np.float32).reshape(shape)
        return mean, np.reciprocal(np.array(self.scale, np.float32).reshape(shape))

    @cached_property
    def numeric_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if not column.categories)

    @cached_property
    def categorical_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.categories)
