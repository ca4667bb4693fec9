"""Merges the devices' summaries into one schema. Some summaries may be malicious.

The majority determines the shape or the columns; a schema with only those is *partial*. Classes
and categories are the union over all devices, since an honest device may be the only one with a
class, but no device may add many more values than the median device has.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from mec_core.data.categories import merge_spellings, normalise_category, normalise_label
from mec_core.data.compatibility import find_column_mismatch, find_schema_mismatch
from mec_core.data.schema import MAX_CATEGORIES, MAX_CLASSES, Column, DataSummary, Schema
from mec_core.errors import DataError
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.weights import Array
from mec_server.rounds.fleet import TooFewDevicesError
from mec_server.rounds.update_validation import compute_example_count_cap

MAX_DEVIATIONS_FROM_MEDIAN = 3  # a device's mean is clipped to this distance from the median one
UNIQUE_VALUE_ALLOWANCE = 20  # labels or categories that any device may have and no other has
INPUT_LIMIT = 8  # in standard deviations; a spike or an undeclared code is clipped to it
SINGLE_CLASS_MESSAGE = "the devices have only one class in total; add a device with another class"

SummaryByDevice = Mapping[str, DataSummary]


def merge_summaries(
    summaries: SummaryByDevice, declared_classes: Sequence[str] = ()
) -> tuple[Schema, dict[str, str]]:
    """Return the schema, and why each excluded device does not match it."""
    excluded: dict[str, str] = {}

    def exclude_devices(mismatches: Mapping[str, str]) -> SummaryByDevice:
        excluded.update(mismatches)
        if len(excluded) == len(summaries):
            name, mismatch = min(excluded.items())
            raise TooFewDevicesError(
                f"no device's data matches the others' ({name}: {mismatch})",
                {name: Reason(ReasonCode.DATA_MISMATCH, text) for name, text in excluded.items()},
            )
        return {name: summary for name, summary in summaries.items() if name not in excluded}

    partial_schema = _build_partial_schema(list(summaries.values()))
    included = exclude_devices(_find_structure_mismatches(summaries, partial_schema))
    for column in partial_schema.categorical_columns:
        categories = {name: _get_categories(s, column.key) for name, s in included.items()}
        description = f"categories of {column.name!r}"
        included = exclude_devices(_find_excess_values(categories, MAX_CATEGORIES, description))
    labels = {name: summary.labels for name, summary in included.items()}
    included = exclude_devices(_find_excess_values(labels, MAX_CLASSES, "labels"))
    return _merge_values(partial_schema, list(included.values()), declared_classes), excluded


def merge_redacted_summaries(summaries: SummaryByDevice) -> tuple[Schema, dict[str, str]]:
    """Like `merge_summaries`, but return a partial schema, whose `target` is a placeholder."""
    partial_schema = _build_partial_schema(list(summaries.values()))
    mismatches = _find_structure_mismatches(summaries, partial_schema)
    target = (0, 1) if any(summary.target for summary in summaries.values()) else None
    return Schema(
        shape=partial_schema.shape,
        classes=(),
        mean=(),
        scale=(),
        columns=partial_schema.columns,
        target=target,
    ), mismatches


def build_complete_schema(
    partial_schema: Schema,
    classes: Sequence[str],
    categorical_columns: Sequence[Column],
    mean: Sequence[float],
    scale: Sequence[float],
    target: Sequence[float] | None,
) -> Schema:
    """Add the values to `partial_schema`. A column without any category is omitted."""
    columns = (*partial_schema.numeric_columns, *(c for c in categorical_columns if c.categories))
    input_count = sum(len(column.categories) or 1 for column in columns)
    fields = {
        "shape": (input_count,) if partial_schema.columns else partial_schema.shape,
        "classes": classes,
        "columns": columns,
        "target": target,
        "mean": mean,
        "scale": scale,
        "input_limit": INPUT_LIMIT if len(partial_schema.shape) < 3 else None,  # not images
    }
    return Schema.parse(fields, "the devices' data", DataError)


def _build_partial_schema(summaries: Sequence[DataSummary]) -> Schema:
    create_schema = partial(Schema, classes=(), mean=(), scale=())
    table_summaries = [summary for summary in summaries if summary.header]
    if 2 * len(table_summaries) > len(summaries):
        columns = _select_majority_columns(table_summaries)
        return create_schema(shape=(len(columns),), columns=columns)
    votes = Counter(summary.shape for summary in summaries if not summary.header)
    return create_schema(shape=votes.most_common(1)[0][0])


def _select_majority_columns(summaries: Sequence[DataSummary]) -> tuple[Column, ...]:
    """Return the columns that most devices have, each with the type that most of them report."""
    device_counts, columns_by_key = Counter[str](), defaultdict(list)
    for summary in summaries:
        assert summary.header
        device_counts.update(summary.header.column_indices.keys())
        for column, value_count in zip(summary.header.columns, summary.filled, strict=True):
            if value_count:
                columns_by_key[column.key].append(column)
    columns = []
    for key in sorted(key for key in columns_by_key if 2 * device_counts[key] > len(summaries)):
        categorical = [column for column in columns_by_key[key] if column.categories]
        numeric = [column for column in columns_by_key[key] if not column.categories]
        columns.append(max(numeric, categorical, key=len)[0])
    if not columns:
        raise TooFewDevicesError("no column has values on most devices; give them the same columns")
    return tuple(columns)


def _find_structure_mismatches(summaries: SummaryByDevice, schema: Schema) -> dict[str, str]:
    """Compare only shapes and columns, not labels."""

    def find_mismatch(summary: DataSummary) -> str:
        if schema.columns:
            return find_column_mismatch(summary.header, summary.filled, schema.columns)
        return find_schema_mismatch(summary, schema.model_copy(update={"classes": summary.labels}))

    return {name: mismatch for name, s in summaries.items() if (mismatch := find_mismatch(s))}


def _get_categories(summary: DataSummary, column_key: str) -> tuple[str, ...]:
    assert summary.header
    return summary.header.columns[summary.header.column_indices[column_key]].categories


def _find_excess_values(
    values_by_device: Mapping[str, Collection[str]], max_total_count: int, description: str
) -> dict[str, str]:
    """Return the devices that would add too many values to the union, each with the reason.

    Devices are admitted in order of increasing number of values.
    """
    device_counts = Counter(value for values in values_by_device.values() for value in set(values))
    max_unique_count = max_total_count
    if len(values_by_device) > 2:  # the median of two devices bounds neither
        median_cap = compute_example_count_cap(map(len, values_by_device.values()))
        max_unique_count = max(UNIQUE_VALUE_ALLOWANCE, median_cap)
    union, reasons = set[str](), {}
    for name, values in sorted(values_by_device.items(), key=lambda item: (len(item[1]), item[0])):
        if (unique_count := sum(device_counts[v] == 1 for v in values)) > max_unique_count:
            reasons[name] = (
                f"it has {unique_count} {description} that no other device has; check its data"
            )
        elif len(union.union(values)) > max_total_count:
            reasons[name] = (
                f"with it, the job would have over {max_total_count} {description}; check its data"
            )
        else:
            union.update(values)
    return reasons


def _merge_values(
    partial_schema: Schema, summaries: Sequence[DataSummary], declared_classes: Sequence[str]
) -> Schema:
    labels = [label for summary in summaries for label in summary.labels]
    classes = merge_spellings([*labels, *declared_classes], normalise_label)
    if len(classes) == 1:
        raise TooFewDevicesError(SINGLE_CLASS_MESSAGE)
    example_counts = [summary.examples for summary in summaries]
    weights = np.minimum(np.array(example_counts, float), compute_example_count_cap(example_counts))

    def pool_scaling(get_moments: Callable[[DataSummary], Array]) -> list[list[float]]:
        means, deviations, fractions = np.stack([get_moments(s) for s in summaries], axis=1)
        scaling = _compute_robust_scaling(means, deviations, fractions * weights[:, None])
        return [values.tolist() for values in scaling]

    mean, scale = pool_scaling(partial(_get_feature_moments, schema=partial_schema))
    target = None
    if all(summary.target for summary in summaries):
        target = [value for (value,) in pool_scaling(_get_target_moments)]
    categorical_columns = [
        Column(
            name=column.name,
            categories=merge_spellings(
                (category for s in summaries for category in _get_categories(s, column.key)),
                normalise_category,
            ),
        )
        for column in partial_schema.categorical_columns
    ]
    return build_complete_schema(partial_schema, classes, categorical_columns, mean, scale, target)


def _get_feature_moments(summary: DataSummary, schema: Schema) -> Array:
    """Return three rows: each feature's mean, deviation and fraction of non-missing values."""
    value_counts = summary.filled or [summary.examples] * len(summary.mean)
    moments = np.array([summary.mean, summary.deviation, np.array(value_counts) / summary.examples])
    if summary.header:
        return moments[:, [summary.header.column_indices[c.key] for c in schema.numeric_columns]]
    if summary.shape[0] != schema.shape[0]:  # greyscale images in a colour fleet, or the reverse
        return np.repeat(moments.mean(axis=1, keepdims=True), schema.shape[0], axis=1)
    return moments


def _get_target_moments(summary: DataSummary) -> Array:
    assert summary.target
    return np.array([*summary.target, 1])[:, None]


def _compute_robust_scaling(means: Array, deviations: Array, weights: Array) -> tuple[Array, Array]:
    """Return the pooled mean and standard deviation, with each device's influence clipped.

    Each argument has shape (devices, features).
    """
    weights = np.where(weights.any(axis=0), weights, 1)

    def compute_median(values: Array) -> Array:
        return np.asarray(np.nanmedian(np.where(weights > 0, values, np.nan), axis=0))

    centre = compute_median(means)
    radius = MAX_DEVIATIONS_FROM_MEDIAN * compute_median(np.hypot(deviations, means - centre))
    mean = np.average(np.clip(means, centre - radius, centre + radius), axis=0, weights=weights)
    # A feature that is constant on most devices has radius 0, which must not clip the others.
    rms = np.minimum(np.hypot(deviations, means - mean), np.where(radius > 0, radius, np.inf))
    scale = np.sqrt(np.average(rms**2, axis=0, weights=weights))
    return mean, np.where(scale > 1e-12, scale, 1.0)
