"""Extends a schema with new classes and categories, and a network's weights to match it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mec_core.data.categories import normalise_category, normalise_label
from mec_core.data.schema import MAX_CATEGORIES, MAX_CLASSES, Column, Schema
from mec_core.errors import ConfigError
from mec_core.tensors.weights import Array, Layout, Weights


def grow_schema(schema: Schema, classes: Iterable[str], columns: Iterable[Column] = ()) -> Schema:
    """Append the `classes`, and the categories of `columns`, that `schema` lacks.

    Existing classes keep their indices, and the scaling is unchanged.
    """
    changes: dict[str, Any] = {}
    if schema.classes:
        changes["classes"] = _append_values(schema.classes, classes, normalise_label, MAX_CLASSES)
    if schema.columns and len(schema.shape) == 1:
        categories_by_key = {column.key: column.categories for column in columns}
        grown_columns = [
            _grow_column(column, categories_by_key.get(column.key, ())) for column in schema.columns
        ]
        added_count = _count_inputs(grown_columns) - _count_inputs(schema.columns)
        changes |= {"columns": tuple(grown_columns), "shape": (schema.shape[0] + added_count,)}
    return Schema(**{name: getattr(schema, name) for name in Schema.model_fields} | changes)


def get_input_indices(schema: Schema, grown_schema: Schema) -> Array:
    """Return, for each index on the first input axis of `schema`, its index in `grown_schema`."""
    if schema.shape == grown_schema.shape:
        return np.arange(schema.shape[0])
    indices, offset = list[int](), 0
    for column, grown_column in zip(schema.columns, grown_schema.columns, strict=True):
        indices += range(offset, offset + _count_inputs([column]))
        offset += _count_inputs([grown_column])
    return np.array(indices)


def grow_network(weights: Weights, layout: Layout, input_indices: Array) -> Weights:
    """Return weights with `layout` that make the same predictions as `weights` on the old inputs.

    A new input gets zero weights. A new class gets the mean of the other classes' weights, so its
    logit is never the largest until it has been trained.
    """
    tensors = weights.to_tensors()
    if tensors.keys() != layout.spans.keys():
        raise ConfigError("the model's layers depend on its classes or categories; start a new job")
    # As in torch, a matrix has shape (outputs, inputs), and shares a name prefix with its bias.
    matrix_layers = {_get_layer(spec.name) for spec in layout.tensors if len(spec.shape) > 1}
    for spec in layout.tensors:
        tensor = tensors[spec.name]
        for axis, size in enumerate(spec.shape):
            if size == tensor.shape[axis]:
                continue
            is_input_axis = axis > 0 or _get_layer(spec.name) not in matrix_layers
            indices = np.arange(tensor.shape[axis])
            if is_input_axis and len(indices) == len(input_indices):
                indices = input_indices
            tensor = _resize_axis(tensor, axis, size, indices, use_mean=axis == 0)
        tensors[spec.name] = tensor
    return Weights.from_tensors(layout, tensors)


def _resize_axis(tensor: Array, axis: int, size: int, indices: Array, use_mean: bool) -> Array:
    """Move the slices along `axis` to `indices`, and fill the others with their mean or with 0."""
    slices = np.moveaxis(tensor, axis, 0)
    resized = np.zeros((size, *slices.shape[1:]), tensor.dtype)
    if use_mean:
        resized[:] = slices.mean(axis=0)
    resized[indices] = slices
    return np.moveaxis(resized, 0, axis)


def _get_layer(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _grow_column(column: Column, categories: Iterable[str]) -> Column:
    if not column.categories:
        return column
    grown_categories = _append_values(
        column.categories, categories, normalise_category, MAX_CATEGORIES
    )
    return column.model_copy(update={"categories": grown_categories})


def _append_values(
    values: Sequence[str], others: Iterable[str], normalise: Callable[[str], str], limit: int
) -> tuple[str, ...]:
    known_keys = set(map(normalise, values))
    new_values = {normalise(value): value for value in others if normalise(value) not in known_keys}
    return (*values, *new_values.values())[:limit]


def _count_inputs(columns: Iterable[Column]) -> int:
    return sum(len(column.categories) or 1 for column in columns)
