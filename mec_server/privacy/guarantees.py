"""The summary of a job's privacy guarantees that is shown when the job is submitted."""

from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_core.job.privacy_rules import NON_SCREENING_DEFENCES, compute_min_device_count
from mec_server.privacy.budget import compute_noise_multiplier


def describe_guarantees(job: Job, device_count: int) -> str:
    """Return the guarantees of `job` on `device_count` devices. Raises if they are too few."""
    required_count = compute_min_device_count(job.protection, job.group_size, job.defence)
    if job.is_masked and device_count < required_count:
        raise ConfigError(
            f'protection = "{job.protection}" requires {required_count} devices, and cluster '
            f"{job.cluster!r} has {device_count}; enrol more, or choose another protection"
        )
    sentences = [
        _describe_noise(job),
        _describe_attacker_tolerance(job, device_count),
        _describe_statistics_risk(job),
    ]
    return " ".join(filter(None, sentences))


def _describe_noise(job: Job) -> str:
    # Calibrating the noise here reports a missing library or an infeasible ε at submission.
    if not compute_noise_multiplier(job, 1):
        return ""
    exception = ", except from the server" if job.privacy == "central" else ""
    return (
        f"Differential privacy protects each {job.privacy_unit}{exception}, "
        f"at ε = {job.epsilon:g} and δ = {job.delta:g}."
    )


def _describe_attacker_tolerance(job: Job, device_count: int) -> str:
    if not job.is_masked:
        return ""
    if job.defence in NON_SCREENING_DEFENCES:
        return "Updates are masked and not screened, so the job tolerates no attacker."
    sampled_group_count = round(job.participation * (device_count // job.group_size))
    group_count = max(sampled_group_count, job.min_devices // job.group_size)
    # Each attacker can corrupt one group, and the defence requires a majority of honest groups.
    attacker_count = (group_count - 1) // 2
    return (
        f"Each round screens {group_count} groups of {job.group_size} or more devices, so the job "
        f"tolerates at most {attacker_count} attacker{'s' * (attacker_count != 1)}."
    )


def _describe_statistics_risk(job: Job) -> str:
    has_schema = job.declared or job.start_from
    if not job.is_protected or job.defence in NON_SCREENING_DEFENCES or has_schema:
        return ""
    return "The federated statistics are not screened; `declared` would replace them."
