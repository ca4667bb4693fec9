"""Prepares a job's checkpoint for more rounds, after `mecfl resume --rounds` or `retrain_every`."""

from dataclasses import replace

import structlog

from mec_server.deployment.versions import VersionStore
from mec_server.federation.deployment_log import DeploymentLog
from mec_server.federation.registry import JobEntry
from mec_server.initialisation.initial_checkpoint import collect_summaries
from mec_server.initialisation.model_growth import extend_schema, grow_model
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet

log = structlog.get_logger()


def restore_deployed_model(
    checkpoint: Checkpoint, model_id: str, deployments: DeploymentLog, versions: VersionStore
) -> Checkpoint:
    """Return `checkpoint` with the latest deployed weights of `model_id`, if there are any.

    A retraining cycle starts from these, so that it inherits nothing from a rejected cycle.
    """
    decisions = deployments.deployments.get(checkpoint.plan.job.cluster, ())
    models = (model for each in reversed(decisions) for model in each.candidate.models)
    model = next((model for model in models if model.version.model_id == model_id), None)
    if model is None or model.version.digest == checkpoint.weights.digest:
        return checkpoint
    if versions.list_missing_files([model.file]):
        return checkpoint
    deployed = versions.load_model(model)
    if deployed.report.opened != checkpoint.report.opened:  # an earlier job of the same name
        return checkpoint
    log.info("retraining from the deployed model", job=model_id, round=model.version.round)
    return replace(
        checkpoint, plan=deployed.plan, weights=deployed.weights, state=checkpoint.privacy_state
    )


def extend_checkpoint(checkpoint: Checkpoint, entry: JobEntry, fleet: Fleet) -> Checkpoint:
    """Return `checkpoint` with the round count of `entry`, and any new classes and categories."""
    plan = checkpoint.plan.replace(job=entry.job)
    if entry.job.is_protected:  # its summaries have no labels or categories
        return replace(checkpoint, plan=plan)
    summaries, _ = collect_summaries(entry.job, fleet)
    schema = extend_schema(plan.data, summaries)
    if schema == plan.data:
        return replace(checkpoint, plan=plan)
    grown_plan, weights = grow_model(plan, checkpoint.weights, schema, fleet, list(summaries))
    log.info("model grown", job=entry.job.name, classes=len(schema.classes), shape=schema.shape)
    # The defence's and the optimiser's arrays refer to the old layout.
    return replace(checkpoint, plan=grown_plan, weights=weights, state=checkpoint.privacy_state)
