"""The status of a job and of each of its models."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from mec_core.job.config import Job
from mec_core.tasks.base import Task
from mec_core.tasks.registry import get_primary_metric, get_task
from mec_core.validation import STATISTICS_JOB_PREFIX
from mec_server.federation.registry import JobEntry
from mec_server.monitoring.device_status import collect_telemetry
from mec_server.monitoring.site_status import format_site_warning, list_site_rows
from mec_server.monitoring.sources import MonitoringSources, Row, Telemetry
from mec_server.rounds.report import RoundReport
from mec_server.storage.checkpoint_store import CheckpointStore


def get_current_jobs(sources: MonitoringSources) -> dict[str, Job]:
    """Return each cluster's running job, or else the training job last submitted to it."""
    submitted_jobs = [entry.job for entry in sources.registry.jobs.values() if entry.job.rounds]
    running_jobs = [runner.job for runner in sources.scheduler.runners.values()]
    return {job.cluster: job for job in [*submitted_jobs, *running_jobs]}


def list_job_rows(sources: MonitoringSources, telemetry: Mapping[str, Telemetry]) -> list[Row]:
    """Return the status of every job, except `mecfl stats` jobs that have ended."""
    return [
        build_job_row(sources, entry, telemetry)
        for entry in sources.registry.jobs.values()
        if not _is_ended_statistics_job(sources.checkpoint_store, entry)
    ]


def build_job_row(
    sources: MonitoringSources, entry: JobEntry, telemetry: Mapping[str, Telemetry] | None = None
) -> Row:
    """Return the status of one job. `tracks` has a row for each of its models."""
    job, store, task = entry.job, sources.checkpoint_store, get_task(entry.job.task)
    is_done = store.is_done(job)  # first, so that a job that is done has its final round
    models = [_build_model_row(store, model_id, task) for model_id in store.list_model_ids(job)]
    deployment = None
    if is_done:
        telemetry = collect_telemetry(sources) if telemetry is None else telemetry
        deployment = sources.deployments.get_job_status(job, telemetry)
        state, detail = _get_trained_job_state(entry, deployment)
    else:
        state, detail = _get_job_state(sources, entry)
    return {
        "name": job.name,
        "cluster": job.cluster,
        "state": state,
        "detail": detail,
        "round": min((model["round"] for model in models), default=0),
        "rounds": job.rounds,
        "accuracy": _average_over_devices(models, "accuracy"),
        "personal_accuracy": _average_over_devices(models, "personal_accuracy"),
        "metric": task.primary_metric,
        "score": task.primary_metric_label,
        "baseline_description": task.baseline_description,
        "epsilon_budget": job.epsilon,
        "retrains": _is_retraining_scheduled(entry),
        "next_round_at": _get_next_round_time(store, job, models),
        "deployment": deployment,
        "missing_devices": _list_missing_devices(models),
        "tracks": models,
    }


def _is_ended_statistics_job(store: CheckpointStore, entry: JobEntry) -> bool:
    job = entry.job
    is_statistics_job = not job.rounds and job.name.startswith(STATISTICS_JOB_PREFIX)
    return is_statistics_job and (not entry.is_active or store.is_done(job))


def _get_trained_job_state(entry: JobEntry, deployment: Row | None) -> tuple[str, str]:
    """A job whose rounds have run is done only once the online boards serve what they should."""
    if deployment and not deployment["settled"]:
        return "running", deployment["detail"]
    if _is_retraining_scheduled(entry):
        return "done", f"retrains every {entry.job.retrain_every} if there is new data"
    return "done", ""


def _is_retraining_scheduled(entry: JobEntry) -> bool:
    return entry.is_active and bool(entry.job.retrain_every)


def _get_next_round_time(store: CheckpointStore, job: Job, models: Sequence[Row]) -> float | None:
    """Return the Unix time until which `min_round_interval` delays the job's slowest model."""
    model = min(models, key=lambda model: model["round"], default=None)
    if job.min_round_interval and model and 0 < model["round"] < job.rounds:
        with suppress(FileNotFoundError):  # pruned or rolled back since `models` was read
            commit_time = store.get_path(model["name"], model["round"]).stat().st_mtime
            return commit_time + job.min_round_interval_seconds
    return None


def _list_missing_devices(models: Sequence[Row]) -> list[str]:
    """Return the enrolled devices that have sent no update to any of `models`."""
    name_sets = [set(model["missing_devices"]) for model in models]
    return sorted(set.intersection(*name_sets)) if name_sets else []


def _get_job_state(sources: MonitoringSources, entry: JobEntry) -> tuple[str, str]:
    """Return the state of an unfinished job, and a description of its cause."""
    if not entry.is_active:
        return entry.desired_state.value, entry.reason
    job = entry.job
    runner = sources.scheduler.runners.get(job.cluster)
    if runner is not None and runner.job.name != job.name:
        return "queued", f"its cluster is busy with {runner.job.name!r}; `mecfl stop` ends that job"
    if study_name := sources.scheduler.study_by_cluster.get(job.cluster):
        return "queued", f"its cluster is busy with the study {study_name!r}"
    for server_name, peer in sources.peer_directory.get_live_peers().items():
        if job.name in peer.training_jobs:
            return "running", f"on {server_name}"
    wait_reasons = list(runner.waiter.wait_reasons.values()) if runner else []
    return ("waiting", wait_reasons[0]) if wait_reasons else ("running", "")


def _build_model_row(store: CheckpointStore, model_id: str, task: Task) -> Row:
    latest = store.get_latest_report(model_id) or RoundReport(0, "")
    evaluated = latest
    if not latest.meta:
        evaluated = store.get_latest_evaluated_report(model_id, latest.round) or latest
    sites = list_site_rows(latest)
    return {
        "name": model_id,
        "round": latest.round,
        "model_digest": latest.digest,
        "devices": len(latest.verdicts),
        "rejected": sum(not outcome.accepted for outcome in latest.verdicts.values()),
        "absent": len(latest.absent),
        "missing_devices": latest.missing_devices,
        "seconds": latest.seconds,
        "bytes": latest.bytes,
        "epsilon": latest.epsilon,
        "note": latest.note,
        "accuracy": get_primary_metric(evaluated.meta),
        "personal_accuracy": get_primary_metric(evaluated.personal),
        "loss": evaluated.meta.get("loss"),
        "personal_loss": evaluated.personal.get("loss"),
        "metrics": evaluated.meta,
        "personal_metrics": evaluated.personal,
        "evaluated_round": evaluated.round,
        "quality": evaluated.quality,
        "warning": task.format_warning(evaluated.meta, evaluated.quality),
        "sites": sites,
        "site_warning": format_site_warning(sites),
    }


def _average_over_devices(models: Sequence[Row], key: str) -> float | None:
    """Return the mean of `key` over `models`, weighted by their device counts."""
    scores = [(model[key], max(1, model["devices"])) for model in models if model[key] is not None]
    total_count = sum(count for _, count in scores)
    return sum(score * (count / total_count) for score, count in scores) if scores else None
