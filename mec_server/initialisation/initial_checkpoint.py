"""Builds a job's round 0. The devices' data determines the model's inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mec_core.data.compatibility import find_schema_mismatch
from mec_core.data.sampling import find_period_mismatch, merge_sample_periods
from mec_core.data.schema import DataSummary, Schema, normalise_column_name
from mec_core.errors import ConfigError
from mec_core.export.serialisation import load_initial_tensors
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.messages import DescribeRequest
from mec_core.reasons import Reason, ReasonCode
from mec_core.tasks.registry import get_task
from mec_core.tensors.weights import Array, Weights
from mec_core.validation import sanitise_text
from mec_server.initialisation.model_growth import grow_initial_model
from mec_server.initialisation.plugin_layout import FleetModelProvider
from mec_server.initialisation.private_schema import build_protected_plan
from mec_server.initialisation.schema_merge import merge_redacted_summaries, merge_summaries
from mec_server.privacy.composition import derive_provenance
from mec_server.privacy.dataset_statistics import DatasetStatistics
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import require_min_devices
from mec_server.rounds.fleet import Fleet, TooFewDevicesError, collect_replies
from mec_server.rounds.report import RoundReport
from mec_server.rounds.update_validation import get_absence_reason


def collect_summaries(job: Job, fleet: Fleet) -> tuple[dict[str, DataSummary], dict[str, Reason]]:
    """Return the ready devices' summaries, and why each other ready device sent none.

    For a protected job, the summaries are redacted: they contain no values from the data.
    """
    task, device_names = get_task(job.task), fleet.list_ready_devices()
    requests = dict.fromkeys(device_names, DescribeRequest(job))
    replies = collect_replies(fleet, requests, job.deadline)
    summaries, absence_reasons = {}, {}
    for name in device_names:
        reply = replies.get(name)
        if isinstance(reply, DataSummary) and task.accepts_summary(reply):
            summaries[name] = reply
        else:
            absence_reasons[name] = get_absence_reason(reply)
    return summaries, absence_reasons


def create_initial_checkpoint(
    job: Job,
    fleet: Fleet,
    fetch_remote_summaries: Callable[[], Mapping[str, DataSummary]] = dict,
    initial_weights_path: Path | None = None,
) -> Checkpoint:
    """Determine the schema, the plan and the initial weights.

    `fetch_remote_summaries` returns the summaries of devices attached to other servers. If mecfl
    saved the file at `initial_weights_path`, the job keeps the schema stored in it.
    """
    require_min_devices(job, fleet.list_ready_devices())
    stored_plan, tensors = (
        load_initial_tensors(initial_weights_path) if initial_weights_path else (None, None)
    )
    provenance = derive_provenance(job, stored_plan) if initial_weights_path else ()
    local_summaries, excluded = collect_summaries(job, fleet)
    _require_usable_devices(job, len(local_summaries), excluded)
    # A protected job's statistics are masked sums, which cover only this server's devices.
    remote_summaries = {} if job.is_protected else fetch_remote_summaries()
    summaries = dict(sorted({**remote_summaries, **local_summaries}.items()))

    _validate_column_names(job, summaries)
    fixed_schema = None if job.declared and job.declared.has_only_classes else job.declared
    if stored_plan and tensors is not None:
        fixed_schema, tensors = grow_initial_model(job, stored_plan, tensors, summaries, fleet)
    schema, mismatches = _resolve_schema(job, fixed_schema, summaries)
    period = schema.sample_period or merge_sample_periods(summaries.values())
    for name, summary in summaries.items():
        if mismatch := find_period_mismatch(summary.sample_period, period):
            mismatches.setdefault(name, mismatch)
    excluded |= {name: Reason(ReasonCode.DATA_MISMATCH, text) for name, text in mismatches.items()}
    _require_usable_devices(job, len(summaries) - len(mismatches), excluded)

    def list_included_devices() -> list[str]:
        return [name for name in local_summaries if name not in excluded]

    plan = Plan(job=job, data=schema, provenance=provenance)
    statistics, notes = DatasetStatistics(), list[str]()
    if job.is_protected:
        plan, statistics, absence_reasons, notes = build_protected_plan(
            plan, bool(fixed_schema), fleet, list_included_devices()
        )
        excluded |= absence_reasons
    if period:
        plan = plan.replace(data=plan.data.model_copy(update={"sample_period": period}))
    plan, weights, incompatible = initialise_model(plan, fleet, list_included_devices(), tensors)
    excluded |= incompatible

    notes.append(sanitise_text(plan.tensor_specs.warning) if plan.tensor_specs else "")
    note = "; ".join(filter(None, [*notes, _describe_unused_columns(plan.data, summaries)]))
    report = RoundReport(0, weights.digest, note=note).with_absences(excluded)
    class_counts = {name: dict(s.class_counts) for name, s in summaries.items() if s.class_counts}
    statistics = statistics.model_copy(update={"classes_by_device": class_counts})
    return Checkpoint(plan, weights, statistics.to_state(), report)


def initialise_model(
    plan: Plan,
    fleet: Fleet,
    device_names: Sequence[str],
    tensors: Mapping[str, Array] | None = None,
) -> tuple[Plan, Weights, Mapping[str, Reason]]:
    """Return the completed plan, the initial weights, and the devices that cannot train the model.

    The weights come from `tensors` if it is given.
    """
    provider = FleetModelProvider(fleet, device_names)
    plan = plan.family.complete_plan(plan, provider)
    if tensors is None:
        weights = plan.family.create_initial_weights(plan, provider)
    else:
        weights = _convert_initial_tensors(plan, tensors)
    return plan, weights, provider.excluded_devices


def _require_usable_devices(job: Job, usable_count: int, excluded: Mapping[str, Reason]) -> None:
    if usable_count < job.min_devices:
        name = min(excluded, default=None)
        cause = f"{name}: {excluded[name]}" if name else "a device went offline"
        raise TooFewDevicesError(
            f"{usable_count} of the {job.min_devices} devices needed have usable data ({cause})",
            excluded,
        )


def _resolve_schema(
    job: Job, fixed_schema: Schema | None, summaries: Mapping[str, DataSummary]
) -> tuple[Schema, dict[str, str]]:
    """Return the schema, and a description of each device's mismatch with it.

    For a protected job without `fixed_schema`, the schema is partial: it has no values yet.
    """
    if fixed_schema is None:
        selected_keys = set(map(normalise_column_name, job.columns))
        mismatches = {
            name: "it has none of the job's `columns`; check its data"
            for name, s in summaries.items()
            if selected_keys and s.header and selected_keys.isdisjoint(s.header.column_indices)
        }
        if len(mismatches) == len(summaries):
            raise ConfigError("no device offers any of the job's `columns` as a feature")
        included = {name: s for name, s in summaries.items() if name not in mismatches}
        schema, others = (
            merge_redacted_summaries(included)
            if job.is_protected
            else merge_summaries(included, job.declared.classes if job.declared else ())
        )
        return schema, mismatches | others
    mismatches = {}
    for name, summary in summaries.items():
        if job.is_protected:  # a redacted summary has no labels to compare
            summary = summary.model_copy(update={"labels": fixed_schema.classes})
        if mismatch := find_schema_mismatch(summary, fixed_schema):
            mismatches[name] = mismatch
    return fixed_schema, mismatches


def _convert_initial_tensors(plan: Plan, tensors: Mapping[str, Array]) -> Weights:
    weights = Weights.from_tensors(plan.layout, tensors)
    # torch's batch normalisation stores a counter that mecfl's does not use. A tied weight is
    # stored under each of its names.
    unexpected_names = [
        name
        for name in tensors
        if name not in plan.layout.spans
        and "num_batches_tracked" not in name
        and not any(np.array_equal(tensors[name], tensors.get(n, ())) for n in plan.layout.spans)
    ]
    if unexpected_names:
        raise ConfigError(
            f"`start_from` has a tensor {min(unexpected_names)!r} that the model lacks; "
            "use weights that were saved from the same model"
        )
    if not np.isfinite(weights.vector).all():
        raise ConfigError("`start_from` has values that are not finite; use other weights")
    return weights


def _list_column_exclusions(summaries: Mapping[str, DataSummary]) -> dict[str, str]:
    """Return, for each column of any device, the reason that applies if it is not a feature."""
    reason_by_key: dict[str, str] = {}
    for header in filter(None, (summary.header for summary in summaries.values())):
        reason_by_key = dict.fromkeys(header.column_indices, "most devices lack it") | reason_by_key
        reason_by_key |= {normalise_column_name(n): reason for n, reason in header.unused.items()}
    return reason_by_key


def _validate_column_names(job: Job, summaries: Mapping[str, DataSummary]) -> None:
    """A misspelt `drop` would keep the column, so a name that no device has is an error."""
    keys = _list_column_exclusions(summaries)
    for job_key in ("drop", "columns", "categorical"):
        for name in getattr(job, job_key):
            if normalise_column_name(name) not in keys:
                raise ConfigError(f"no device has a column {name!r}; correct the job's `{job_key}`")


def _describe_unused_columns(schema: Schema, summaries: Mapping[str, DataSummary]) -> str:
    reason_by_key = _list_column_exclusions(summaries)
    unused_keys = sorted(reason_by_key.keys() - {column.key for column in schema.columns})
    listing = ", ".join(f"{key!r} ({reason_by_key[key]})" for key in unused_keys)
    return sanitise_text(f"not features: {listing}") if listing else ""
