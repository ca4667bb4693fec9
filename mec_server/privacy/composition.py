"""Keeps a private job's ε valid when it starts from another model, or is rolled back."""

from dataclasses import astuple, replace

from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.job.provenance import TrainingRecord, get_earlier_records
from mec_core.privacy.accounting import (
    Charge,
    compute_epsilon,
    compute_round_charge,
    list_prior_charges,
)
from mec_server.privacy.budget import (
    EVALUATION_QUERY_COUNT,
    EXAMPLE_COUNT_BUDGET_FRACTION,
    STATISTICS_BUDGET_FRACTION,
    compute_accuracy_noise_multiplier,
    compute_noise_multiplier,
)
from mec_server.rounds.report import RoundReport

MAX_NON_PRIVATE_RECORDS = 32  # a job without `epsilon` keeps only the most recent records
MIN_EPSILON_RATIO = 1.1  # of a job's `epsilon` to the ε that its initial model has spent


def derive_provenance(job: Job, source_plan: Plan | None) -> tuple[TrainingRecord, ...]:
    """Return the provenance of `job`, which starts from a model of `source_plan`.

    `source_plan` is None for weights that mecfl did not write. Raises `ConfigError` if the ε of
    `job` could not cover the source model.
    """
    if source_plan is None:
        return (TrainingRecord(privacy="external"),)
    check_start_job(job, source_plan.job)
    charges = tuple(astuple(charge) for charge in _list_planned_charges(source_plan))
    records = *get_earlier_records(source_plan), TrainingRecord.from_job(source_plan.job, charges)
    if job.epsilon is None:
        return records[-MAX_NON_PRIVATE_RECORDS:]
    if any(record.privacy == "unknown" for record in records):
        raise _make_start_error(job, source_plan.job, "started from weights of unrecorded origin")
    spent_epsilon = compute_epsilon(list_prior_charges(records), job.delta)
    if job.epsilon < MIN_EPSILON_RATIO * spent_epsilon:
        raise ConfigError(
            f"`epsilon` must also cover the model of `start_from`, which has spent ε = "
            f"{spent_epsilon:.3g}; got epsilon = {job.epsilon:g}. Raise it to over "
            f"{MIN_EPSILON_RATIO * spent_epsilon:.3g}, or remove `start_from`"
        )
    return records


def check_start_job(job: Job, source_job: Job) -> None:
    """Raise `ConfigError` if `job` cannot start from a model of `source_job`."""
    if job.backbone != source_job.backbone:
        raise ConfigError(
            f"the model of `start_from` (job {source_job.name!r}) has another backbone; "
            "give both jobs the same `backbone` and `image_size`"
        )
    if job.privacy_unit is None:
        return
    if source_job.privacy_unit is None:
        raise _make_start_error(job, source_job, "was trained without `epsilon`")
    if (source_job.privacy_unit, job.privacy_unit) == ("record", "device"):
        raise _make_start_error(job, source_job, "protects each record, not each device")
    if source_job.study:
        raise _make_start_error(job, source_job, "was selected with a study's whole budget")


def check_rollback(plan: Plan, latest_report: RoundReport, round_number: int) -> None:
    """Raise `ConfigError` if the budget cannot retrain the rounds after `round_number`.

    The noise is calibrated so that the budget covers each round once. Retraining therefore fits
    only if no device has yet spent more than the retained rounds would have cost.
    """
    job = plan.job
    if job.epsilon is None or latest_report.epsilon is None or round_number >= latest_report.round:
        return
    charge = compute_round_charge(plan, plan.noise_multiplier)
    retained_charges = list_prior_charges(plan.provenance)
    retained_charges += [replace(charge, count=charge.count * round_number)] * bool(round_number)
    if latest_report.epsilon > compute_epsilon(retained_charges, job.delta):
        raise ConfigError(
            f"job {job.name!r} has spent ε = {latest_report.epsilon:.3g} of epsilon = "
            f"{job.epsilon:g}, and the rest cannot retrain the rounds after {round_number}; "
            f"use that round's model with `mecfl export {job.name} FILE --round {round_number}`, "
            "or submit a new job"
        )


def _list_planned_charges(plan: Plan) -> list[Charge]:
    """Return an upper bound on the releases of the job of `plan`, without its provenance."""
    job, charges = plan.job, list[Charge]()
    if job.epsilon is None:
        return charges
    if job.privacy_unit == "record":
        has_schema = job.declared or any(record.job for record in plan.provenance)
        fraction = EXAMPLE_COUNT_BUDGET_FRACTION if has_schema else STATISTICS_BUDGET_FRACTION
        charges.append(Charge(compute_noise_multiplier(job, fraction)))
    if job.rounds:
        charge = compute_round_charge(plan, plan.noise_multiplier)
        charges.append(replace(charge, count=charge.count * job.rounds))
        if multiplier := compute_accuracy_noise_multiplier(job):
            charges.append(Charge(multiplier, count=EVALUATION_QUERY_COUNT))
    return charges


def _make_start_error(job: Job, source_job: Job, cause: str) -> ConfigError:
    return ConfigError(
        f"the model of `start_from` (job {source_job.name!r}) {cause}, so epsilon = "
        f"{job.epsilon:g} would not hold; remove `start_from`. If that model was trained on public "
        "data only, save its tensors as a plain state dict and start from that file"
    )
