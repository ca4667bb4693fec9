"""A protected job's plan. Devices report only shapes and columns; values come from masked sums."""

import math
from collections.abc import Mapping, Sequence

from mec_core.data.categories import (
    match_categories,
    merge_spellings,
    normalise_category,
    normalise_label,
)
from mec_core.data.schema import Column, Schema
from mec_core.errors import ConfigError, DataError
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.privacy.queries import LABEL_COLUMN
from mec_core.reasons import Reason
from mec_core.tasks.registry import get_task
from mec_server.initialisation.schema_merge import (
    SINGLE_CLASS_MESSAGE,
    build_complete_schema,
)
from mec_server.privacy.budget import calibrate_plan_noise
from mec_server.privacy.dataset_statistics import DatasetStatistics
from mec_server.privacy.federated_statistics import INSUFFICIENT_DATA_MESSAGE, FederatedStatistics
from mec_server.rounds.fleet import Fleet, TooFewDevicesError

_MIN_VARIANCE = 1e-24  # a feature with less is constant, and is not scaled


def build_protected_plan(
    plan: Plan, is_schema_complete: bool, fleet: Fleet, device_names: Sequence[str]
) -> tuple[Plan, DatasetStatistics, Mapping[str, Reason], list[str]]:
    """Return the completed plan, the queried statistics, the absent devices, and notes.

    Unless `is_schema_complete`, `plan.data` has only its shape or columns; queries complete it.
    """
    job, schema = plan.job, plan.data
    if job.privacy_unit == "device":
        if not is_schema_complete:
            raise ConfigError("`start_from` has no schema; set the job's `declared` as well")
        return calibrate_plan_noise(plan, []), DatasetStatistics(), {}, []
    queries = FederatedStatistics(job, schema, fleet, device_names)
    example_count, mean_example_count = queries.count_examples()
    statistics = DatasetStatistics(
        noisy=bool(job.privacy_unit), devices=len(queries.devices), examples=example_count
    )
    if not is_schema_complete:
        statistics = _query_values(job, statistics, schema, queries)
        schema = _build_schema(schema, statistics)
    training_count = math.ceil(mean_example_count * (1 - job.holdout))
    plan = plan.replace(data=schema, mean_example_count=training_count)
    return calibrate_plan_noise(plan, queries.charges), statistics, queries.absent, queries.notes


def _query_values(
    job: Job, statistics: DatasetStatistics, partial_schema: Schema, queries: FederatedStatistics
) -> DatasetStatistics:
    """Return `statistics` with the classes, the categories and the numeric statistics."""
    min_class_count = get_task(job.task).min_class_count
    keys = [LABEL_COLUMN] if min_class_count else []
    keys += [column.key for column in partial_schema.categorical_columns]
    counts_by_key = {
        key: _merge_counts(counts, is_label=key == LABEL_COLUMN)
        for key, counts in queries.count_text_values(keys).items()
    }
    class_counts = counts_by_key.get(LABEL_COLUMN, {})
    if len(class_counts) < min_class_count:
        if statistics.noisy:
            raise DataError(INSUFFICIENT_DATA_MESSAGE.format("two classes"))
        raise TooFewDevicesError(SINGLE_CLASS_MESSAGE)
    fields = {
        "classes": class_counts,
        "categories": {c.name: counts_by_key[c.key] for c in partial_schema.categorical_columns},
        "quantities": queries.compute_quantities(),
    }
    return statistics.model_copy(update=fields)


def _merge_counts(counts: Mapping[str, int], is_label: bool) -> dict[str, int]:
    """Add up the counts of values that devices spell differently."""
    values = merge_spellings(counts, normalise_label if is_label else normalise_category)
    merged_counts = dict.fromkeys(values, 0)
    for index, count in zip(match_categories(counts, values), counts.values(), strict=True):
        merged_counts[values[index]] += count
    return merged_counts


def _build_schema(partial_schema: Schema, statistics: DatasetStatistics) -> Schema:
    scalings = [
        (quantity.mean, quantity.variance**0.5 if quantity.variance > _MIN_VARIANCE else 1.0)
        for quantity in statistics.quantities
    ]
    feature_count = len(scalings) - len(partial_schema.target_scalings)
    feature_scalings, target_scalings = scalings[:feature_count], scalings[feature_count:]
    return build_complete_schema(
        partial_schema,
        classes=tuple(statistics.classes),
        categorical_columns=[
            Column(name=name, categories=tuple(counts))
            for name, counts in statistics.categories.items()
        ],
        mean=[mean for mean, _ in feature_scalings],
        scale=[scale for _, scale in feature_scalings],
        target=next(iter(target_scalings), None),
    )
