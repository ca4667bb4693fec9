"""Grows a trained model, so that it covers the classes and categories that devices now have."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from mec_core.data.schema import DataSummary, Schema
from mec_core.errors import DataError
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.models.growth import get_input_indices, grow_schema
from mec_core.tensors.weights import Array, Weights
from mec_server.initialisation.plugin_layout import FleetModelProvider
from mec_server.initialisation.schema_merge import merge_summaries
from mec_server.rounds.fleet import Fleet, TooFewDevicesError


def extend_schema(
    schema: Schema, summaries: Mapping[str, DataSummary], declared_classes: Sequence[str] = ()
) -> Schema:
    """Append to `schema` the `declared_classes`, and the new values in unredacted `summaries`.

    The summaries are merged as for a new job, which limits what one device can add.
    """
    schema = grow_schema(schema, declared_classes)
    if summaries:
        with suppress(TooFewDevicesError, DataError):  # the summaries alone give no schema
            current_schema, _ = merge_summaries(summaries)
            return grow_schema(schema, current_schema.classes, current_schema.columns)
    return schema


def grow_model(
    plan: Plan, weights: Weights, schema: Schema, fleet: Fleet, devices: Sequence[str]
) -> tuple[Plan, Weights]:
    """Return the plan and weights for `schema`, a result of `extend_schema` for `plan.data`."""
    if schema == plan.data:
        return plan, weights
    grown_plan = plan.replace(data=schema)
    if plan.tensor_specs is not None:  # only the devices can build this model
        specs = FleetModelProvider(fleet, devices).fetch_tensor_specs(grown_plan)
        grown_plan = grown_plan.replace(tensor_specs=specs)
    input_indices = get_input_indices(plan.data, schema)
    return grown_plan, plan.family.grow_weights(weights, grown_plan.layout, input_indices)


def grow_initial_model(
    job: Job,
    stored_plan: Plan,
    tensors: Mapping[str, Array],
    summaries: Mapping[str, DataSummary],
    fleet: Fleet,
) -> tuple[Schema, Mapping[str, Array]]:
    """Return the schema and the tensors of the model of `job.start_from`, grown for `job`."""
    declared_classes = job.declared.classes if job.declared else ()
    schema = extend_schema(
        stored_plan.data, {} if job.is_protected else summaries, declared_classes
    )
    if schema == stored_plan.data or (job.model, job.task) != (
        stored_plan.job.model,
        stored_plan.job.task,
    ):
        return stored_plan.data, tensors
    weights = Weights.from_tensors(stored_plan.layout, tensors)
    devices = fleet.list_ready_devices()
    _, weights = grow_model(stored_plan.replace(job=job), weights, schema, fleet, devices)
    return schema, weights.to_tensors()
