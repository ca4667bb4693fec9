"""The view of model versions: each one's score and baseline, and the cycles of retraining jobs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mec_core.tasks.metric_format import format_metric, format_metric_interval
from mec_core.tasks.registry import get_primary_metric_name, get_score_label, get_task
from mec_server.federation.registry import JobEntry
from mec_server.monitoring.device_status import collect_telemetry
from mec_server.monitoring.sources import MonitoringSources, Row
from mec_server.storage.checkpoint_store import get_job_name
from mec_server.storage.deployment_events import JobExtended, JobReplaced
from mec_server.storage.events import EventRecord
from mec_server.storage.history_queries import HistoryQueries

MAX_LISTED_CYCLES = 100  # for each job

_QUALITY_KEYS = ("examples", "baseline", "beats_baseline")

_VersionKey = tuple[str, int, str]  # model ID, round number and digest


class ModelVersionReader:
    def __init__(self, sources: MonitoringSources, history: HistoryQueries) -> None:
        self._sources, self._history = sources, history
        self._quality_by_version: dict[_VersionKey, Mapping[str, Any]] = {}

    def list_versions(self) -> list[Row]:
        """Return the versions, newest first. A version's baseline is in its round's report."""
        versions = self._sources.deployments.list_versions(collect_telemetry(self._sources))
        keys = [(row["model_id"], row["round"], row["digest"]) for row in versions]
        cache = self._quality_by_version
        self._quality_by_version = cache = {k: cache.get(k) or self._load_quality(k) for k in keys}
        return [
            row | _describe_score(row["metrics"] or {}, cache[key])
            for row, key in zip(versions, keys, strict=True)
        ]

    def list_cycles(self, versions: Sequence[Row], records: Iterable[EventRecord]) -> list[Row]:
        """Return a row for each recent cycle that `retrain_every` has started, newest first."""
        starts_by_job: dict[str, dict[int, float]] = {}  # Unix time, by the cycle's last round
        for record in records:
            if isinstance(event := record.event, JobExtended) and event.is_retraining:
                starts_by_job.setdefault(event.job, {}).setdefault(event.rounds, record.time)
            elif isinstance(event, JobReplaced):
                starts_by_job.pop(event.job.name, None)
        version_by_round = {(row["job"], row["round"]): row for row in reversed(versions)}
        cycles = []
        for job_name, starts in starts_by_job.items():
            entry = self._sources.registry.jobs[job_name]
            numbered_starts = list(enumerate(starts.items(), 2))[-MAX_LISTED_CYCLES:]
            for number, (last_round, timestamp) in numbered_starts:
                version = version_by_round.get((job_name, last_round))
                cycles.append(
                    {"job": job_name, "cycle": number, "round": last_round, "time": timestamp}
                    | {"score": version["score"] if version else ""}
                    | {"state": version["state"] if version else _get_state(entry, last_round)}
                )
        return sorted(cycles, key=lambda row: -row["time"])

    def _load_quality(self, key: _VersionKey) -> Mapping[str, Any]:
        model_id, round_number, digest = key
        if (entry := self._sources.registry.jobs.get(get_job_name(model_id))) is None:
            return self._load_study_quality(model_id)
        report = self._history.get_report(model_id, round_number)
        if report is None or report.digest != digest:
            return {}
        return _summarise_quality(
            report.quality, get_task(entry.job.task).format_warning(report.meta, report.quality)
        )

    def _load_study_quality(self, name: str) -> Mapping[str, Any]:
        """A study's only version is its chosen trial, which has no report."""
        for study in self._sources.list_studies():
            if study["name"] == name and study["quality"]:
                return _summarise_quality(study["quality"], study["warning"])
        return {}


def _summarise_quality(quality: Mapping[str, Any], warning: str) -> Row:
    return {name: quality.get(name) for name in _QUALITY_KEYS} | {"warning": warning}


def _describe_score(metrics: Mapping[str, float], quality: Mapping[str, Any]) -> Row:
    metric, baseline = get_primary_metric_name(metrics), quality.get("baseline") or {}
    score = metric and f"{get_score_label(metrics)} {format_metric(metric, metrics[metric])}"
    interval = format_metric_interval(metric, metrics)
    return {name: quality.get(name) for name in _QUALITY_KEYS} | {
        "baseline": baseline,
        "warning": quality.get("warning", ""),
        "score": f"{score} ({interval})" if interval else score,
        "baseline_score": format_metric(metric, baseline[metric]) if metric in baseline else "",
    }


def _get_state(entry: JobEntry, last_round: int) -> str:
    """Return the state of a cycle that has no version: it is unfinished, or was abandoned."""
    return "unfinished" if last_round == entry.job.rounds else "no version"
