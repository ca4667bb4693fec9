"""Compatibility of a device's data with a schema, checked by both the device and the server.

Each function returns a description of the first mismatch, or "" if there is none. Descriptions
are sent to the operator, so they contain no value from the data.
"""

from collections.abc import Collection, Sequence

from mec_core.data.categories import UNKNOWN_CATEGORY, match_categories
from mec_core.data.sampling import find_period_mismatch
from mec_core.data.schema import Column, DataSummary, Schema, TableHeader


def find_schema_mismatch(summary: DataSummary, schema: Schema) -> str:
    """Check the inputs, then the labels."""
    if summary.resizable and len(schema.shape) == 3:
        return find_label_mismatch(summary.labels, schema)
    input_mismatch = find_input_mismatch(summary.shape, summary.header, summary.filled, schema)
    period_mismatch = find_period_mismatch(summary.sample_period, schema.sample_period)
    return input_mismatch or period_mismatch or find_label_mismatch(summary.labels, schema)


def find_input_mismatch(
    shape: tuple[int, ...],
    header: TableHeader | None,
    non_empty_counts: Sequence[int],
    schema: Schema,
) -> str:
    """Check a table's columns, or the shape of arrays or images."""
    if schema.columns:
        return find_column_mismatch(header, non_empty_counts, schema.columns)
    if header is not None:
        return "the data is a table and the job requires arrays or images; use another cluster"
    if shape != schema.shape:
        return (
            f"the examples have shape {shape} and the job requires {schema.shape}; "
            "convert the data, or use another cluster"
        )
    return ""


def find_column_mismatch(
    header: TableHeader | None, non_empty_counts: Sequence[int], columns: Sequence[Column]
) -> str:
    """Check that each of `columns` is in `header`, with the same type unless it is empty."""
    if header is None:
        return "the data is not a table and the job requires one; use another cluster"
    for column in columns:
        if (index := header.column_indices.get(column.key)) is None:
            return f"the data has no column {column.name!r}; add it, or name it in the job's `drop`"
        is_categorical = bool(header.columns[index].categories)
        if non_empty_counts[index] and is_categorical != bool(column.categories):
            actual, expected = ("text", "numbers") if is_categorical else ("numbers", "text")
            return (
                f"column {column.name!r} holds {actual} and the job requires {expected}; "
                "correct it, or name it in the job's `categorical`"
            )
    return ""


def find_label_mismatch(labels: Collection[str], schema: Schema) -> str:
    """Check that each of the distinct class `labels` is in `schema.classes`."""
    if bool(labels) != bool(schema.classes):
        return "the model was built for another task; set the job's `task` to match it"
    if unknown_count := match_categories(set(labels), schema.classes).count(UNKNOWN_CATEGORY):
        return (
            f"the job has no class for {unknown_count} of the device's labels; "
            "correct them, or submit a new job while the device is online"
        )
    return ""
