"""Labelled examples as arrays, independent of the file format."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from edge_agent.data.outliers import compute_fences, sample_rows
from edge_agent.data.preprocessing import convert_category_codes, preprocess_features
from mec_core.data.compatibility import find_input_mismatch
from mec_core.data.schema import MAX_CLASSES, MAX_COLUMNS, Column, DataSummary, Schema, TableHeader
from mec_core.errors import DataError
from mec_core.tasks.registry import get_task
from mec_core.tensors.weights import Array, Floats

CHUNK_VALUE_COUNT = 1 << 18  # converted to float32 at a time, so that stored pixels stay uint8
MAX_EXAMPLE_COUNT = 10_000_000
ROW_ARRAY_NAMES = ("x", "y", "times", "groups", "file_ids", "record_keys", "image_paths")


@dataclass(frozen=True, eq=False)
class Dataset:
    """`x` has shape (examples, features) or (examples, channels, height, width).

    With a `header`, `x` is a table: a missing value is NaN, and a category is stored as its index
    in its column's categories.
    """

    x: Array
    y: Array
    header: TableHeader | None = None
    is_resizable: bool = False  # image files, which can be decoded again at another shape
    times: Array | None = None  # from a table's time column; never NaN
    times_are_seconds: bool = False  # false if the unit is unknown
    groups: Array | None = None  # equal for the rows of one recording
    file_ids: Array | None = None  # equal for the rows of one table file
    record_keys: Array | None = None  # the hash of each raw record or image file
    image_paths: Array | None = None
    # A label or a category in fewer rows must not leave the device. None if nothing is withheld.
    min_shared_count: int | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row_indices: Array) -> "Dataset":
        arrays = {name: getattr(self, name) for name in ROW_ARRAY_NAMES}
        rows = {name: array[row_indices] for name, array in arrays.items() if array is not None}
        return replace(self, **rows)

    @cached_property
    def regression_targets(self) -> Array:
        """The labels as float64."""
        if self.y.dtype.kind not in "biuf":
            raise DataError('the labels are not all numbers; remove task = "regression"')
        return self.y.astype(float)

    @cached_property
    def encoded_labels(self) -> tuple[list[str], Array]:
        """The distinct labels, and for each example the index of its label among them."""
        labels, codes = np.unique(self.y, return_inverse=True)
        is_float = labels.dtype.kind == "f"
        has_fractions = is_float and (labels != np.rint(labels)).any()
        if has_fractions or len(labels) > MAX_CLASSES:
            cause = "fractions" if has_fractions else f"over {MAX_CLASSES} distinct values"
            raise DataError(
                f'the labels contain {cause}; set task = "regression", or check --label'
            )
        return [str(int(label) if is_float else label) for label in labels], codes

    @cached_property
    def inlier_bounds(self) -> Array:
        """The lower and the upper bounds, for each index of axis 1, of the values that set scaling.

        Images and 8-bit arrays have no outliers. Arrays wider than any table are not searched.
        """
        if self.x.ndim == 4 or self.x.itemsize == 1 or self.x.shape[1] > MAX_COLUMNS:
            return np.repeat([[-np.inf], [np.inf]], self.x.shape[1], axis=1)
        return np.array([compute_fences(v) for v in sample_rows(self.x).swapaxes(0, 1)]).T

    def with_min_shared_count(self, min_shared_count: int) -> "Dataset":
        dataset = replace(self, min_shared_count=min_shared_count)
        if "encoded_labels" in vars(self):
            dataset.set_encoded_labels(*self.encoded_labels)
        return dataset

    def set_encoded_labels(self, labels: list[str], codes: Array) -> None:
        """Spare `encoded_labels` from sorting the labels, which takes a large part of a round."""
        if len(labels) <= MAX_CLASSES:
            vars(self)["encoded_labels"] = labels, codes

    @cached_property
    def shareable_labels(self) -> list[str]:
        """The labels that may leave the device. Rows with another one are skipped, not refused."""
        if not (labels := list(self.count_shareable_values(None))):
            raise DataError(f"no label has {self.min_shared_count} examples yet; add more data")
        return labels

    def count_shareable_values(
        self, column_key: str | None, is_noisy: bool = False
    ) -> Counter[str]:
        """Count the rows with each category of a column or, for None, with each label.

        Rare values are left out. If noise will be added, the threshold is also subtracted from the
        other counts, so that one record changes a count by at most 1.
        """
        if column_key is None:
            values, codes = self.encoded_labels
        elif self.header and (index := self.header.column_indices.get(column_key)) is not None:
            values, cells = list(self.header.columns[index].categories), self.x[:, index]
            codes = cells[np.isfinite(cells) & bool(values)].astype(int)
        else:
            return Counter()
        threshold = (self.min_shared_count or 1) - 1
        counts = zip(values, np.bincount(codes).tolist(), strict=False)
        return Counter(
            {v: count - threshold * is_noisy for v, count in counts if count > threshold}
        )

    def iter_chunks(
        self, row_indices: Array, batch_size: int = 1, input_size: int = 0
    ) -> Iterator[Array]:
        """Split `row_indices` into multiples of `batch_size`, of about `CHUNK_VALUE_COUNT` values.

        `input_size` is the number of values in one example after preprocessing.
        """
        input_size = max(input_size, math.prod(self.x.shape[1:]))
        length = batch_size * max(1, CHUNK_VALUE_COUNT // (batch_size * input_size))
        return (row_indices[start : start + length] for start in range(0, len(row_indices), length))

    def summarise(self, task_name: str = "classification") -> DataSummary:
        fields: dict[str, Any] = {
            "examples": len(self),
            "shape": self.x.shape[1:],
            "resizable": self.is_resizable,
        }
        fields |= self._summarise_columns() if self.header else self._summarise_channels()
        fields |= get_task(task_name).summarise_labels(self)
        return DataSummary.parse(fields, "the data", DataError)

    def find_input_mismatch(self, schema: Schema) -> str:
        """Return why a model with `schema` cannot take these inputs, or an empty string."""
        return find_input_mismatch(self.x.shape[1:], self.header, self._non_missing_counts, schema)

    def preprocess_inputs(self, row_indices: Array, schema: Schema) -> Floats:
        """Return the model's input for these rows: scaled numbers, then one-hot categories."""
        return preprocess_features(
            self.get_numeric_features(row_indices, schema),
            self._get_category_codes(row_indices, schema),
            schema,
        )

    def get_numeric_features(self, row_indices: Array, schema: Schema) -> Floats:
        """Return an unscaled copy, with the columns in the order of `schema`."""
        features = self.x[row_indices]
        if self.header:
            index_by_key = self.header.column_indices
            features = features[:, [index_by_key[column.key] for column in schema.numeric_columns]]
        return np.ascontiguousarray(features, np.float32)

    def get_categorical_features(self, row_indices: Array, schema: Schema) -> Array:
        """Return the categories as text. One that `schema` lacks is an empty string."""
        category_codes = self._get_category_codes(row_indices, schema)
        text_columns = [
            np.array([*column.categories, ""], object)[codes]
            for codes, column in zip(category_codes, schema.categorical_columns, strict=True)
        ]
        return np.stack(text_columns, axis=1)

    def _get_category_codes(self, row_indices: Array, schema: Schema) -> list[Array]:
        category_codes = []
        for column in schema.categorical_columns:
            assert self.header
            index = self.header.column_indices[column.key]
            local_codes, local_column = self.x[row_indices, index], self.header.columns[index]
            category_codes.append(convert_category_codes(local_codes, local_column, column))
        return category_codes

    def _summarise_channels(self) -> dict[str, Any]:
        if self.x.ndim < 4:
            mean, variance = self._compute_inlier_moments()
            return {"mean": mean.tolist(), "deviation": np.sqrt(variance).tolist()}
        axes = 0, 2, 3
        # Subtracting the first example's mean avoids cancellation in the variance.
        offset = self.x[:1].mean(axes, np.float64, keepdims=True)
        sums = np.zeros((2, self.x.shape[1]))
        for chunk in self.iter_chunks(np.arange(len(self))):
            values = self.x[chunk] - offset
            sums += values.sum(axes), np.square(values, out=values).sum(axes)
        mean, mean_square = sums / (self.x.size / self.x.shape[1])
        deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
        return {"mean": (offset.ravel() + mean).tolist(), "deviation": deviation.tolist()}

    def _compute_inlier_moments(self) -> tuple[Array, Array]:
        """Return the mean and variance of each column, feature or channel of a series."""
        low, high = self.inlier_bounds

        def iter_inliers() -> Iterator[Array]:
            for chunk in self.iter_chunks(np.arange(len(self))):
                block = np.moveaxis(self.x[chunk], 1, -1).reshape(-1, self.x.shape[1])
                yield np.where((low <= block) & (block <= high), block, np.nan)

        counts = np.maximum(sum(np.isfinite(block).sum(0) for block in iter_inliers()), 1)
        mean = sum(np.nansum(block, 0, float) for block in iter_inliers()) / counts
        variance = sum(np.nansum((block - mean) ** 2, 0) for block in iter_inliers()) / counts
        return np.asarray(mean), np.asarray(variance)

    def _summarise_columns(self) -> dict[str, Any]:
        """The moments leave out outliers, and the header leaves out rare categories."""
        assert self.header
        mean, variance = self._compute_inlier_moments()
        columns, filled = list(self.header.columns), list(self._non_missing_counts)
        for index, column in enumerate(self.header.columns):
            if column.categories:
                category_counts = self.count_shareable_values(column.key)
                columns[index] = Column(name=column.name, categories=tuple(category_counts))
                filled[index] = category_counts.total()
        is_numeric = [not column.categories for column in self.header.columns]
        return {
            "header": TableHeader(columns=tuple(columns), unused=self.header.unused),
            "filled": filled,
            "mean": (mean * is_numeric).tolist(),
            "deviation": (np.sqrt(variance) * is_numeric).tolist(),
        }

    @cached_property
    def _non_missing_counts(self) -> list[int]:
        if not self.header:
            return []
        chunks = self.iter_chunks(np.arange(len(self)))
        counts = [np.isfinite(self.x[chunk]).sum(0) for chunk in chunks]
        return [int(count) for count in np.sum(counts, axis=0)]


@dataclass(frozen=True)
class DatasetSplits:
    train: Dataset
    test: Dataset | None = None
    notes: tuple[str, ...] = ()  # for the device's owner: what was skipped or converted
    skipped_count: int = 0  # damaged or unlabelled records
