"""The JSON views that the operator service and the dashboard serve."""

from collections.abc import Callable

from pydantic_core import to_json

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.tasks.metric_format import list_metric_rows
from mec_server.monitoring.audit import AuditLog
from mec_server.monitoring.device_status import (
    RECENT_ROUND_COUNT,
    collect_telemetry,
    list_device_rows,
)
from mec_server.monitoring.device_view import DeviceViewBuilder
from mec_server.monitoring.evidence import build_round_evidence
from mec_server.monitoring.history import MAX_ROUND_NUMBER, HistoryReader
from mec_server.monitoring.job_status import build_job_row, get_current_jobs
from mec_server.monitoring.model_versions import ModelVersionReader
from mec_server.monitoring.sources import MonitoringSources, Row
from mec_server.monitoring.status import build_status
from mec_server.monitoring.study_view import build_study_view
from mec_server.monitoring.totals import VerdictTotalsReader
from mec_server.monitoring.verdicts import MAP_ROUND_COUNT, build_verdict_map, list_rollback_rounds
from mec_server.storage.checkpoint_store import get_job_name
from mec_server.storage.database import Database

MAX_OVERVIEW_CHARTS = 4  # of models, and of studies
AUDIT_PAGE_SIZE = 5000

_PARTICIPATING_CONDITIONS = ("well", "hot", "reduced", "rejected", "revoked")
_PRIORITY_BY_JOB_STATE = {"running": 0, "failed": 1, "waiting": 2}


class MonitoringViews:
    """Renders each view. `history_database` should be a connection that nothing else uses."""

    def __init__(self, sources: MonitoringSources, history_database: Database) -> None:
        self.dashboard_url: str | None = None
        self._sources = sources
        self._history = HistoryReader(history_database)
        self._totals = VerdictTotalsReader(self._history)
        self._versions = ModelVersionReader(sources, self._history)
        self._audit_log = AuditLog(sources.registry, self._history)
        self._devices = DeviceViewBuilder(sources, self._history, self._totals, self._audit_log)

    @property
    def member_count(self) -> int:
        return len(self._sources.registry.members)

    def render_view(self, kind: str, name: str = "", number: int = 0) -> bytes:
        """Return the view `kind` as JSON.

        `name` is that of a job, model, device or study, or a deployment request's id.
        `number` is a round number or, for the audit log, an entry number.
        """
        builders: dict[str, Callable[[], object]] = {
            "status": lambda: {"jobs": [self._build_job_row(name)]} if name else self.get_status(),
            "overview": self._build_overview,
            "job": lambda: self._build_job_view(name, number),
            "round_metrics": lambda: self._list_round_metrics(name, number),
            "device": lambda: self._devices.build_view(name),
            "study": lambda: self._get_study(name),
            "versions": self._build_versions_view,
            "deployment": lambda: self._get_deployment(name),
            "audit": lambda: self._build_audit_page(number),
        }
        if kind not in builders:
            raise MecflError(f"unknown view {kind[:40]!r}; use one of {', '.join(builders)}")
        if not 0 <= number < MAX_ROUND_NUMBER:
            raise MecflError(f"round {number} is out of range; use 0 to {MAX_ROUND_NUMBER - 1}")
        return to_json(builders[kind](), inf_nan_mode="null")

    def get_status(self) -> Row:
        """Return the federation's status, with this server's name and dashboard URL."""
        server = {"server": self._sources.registry.server_name, "dashboard": self.dashboard_url}
        return server | build_status(self._sources, self._history)

    def _build_overview(self) -> Row:
        """Return the status, charts of current work, and verdicts on rejected or absent devices."""
        status, history = self.get_status(), self._history
        model_ids = self._select_overview_models(status["jobs"])
        studies = [row for row in status["studies"] if row["state"] in ("running", "waiting")]
        if not (studies or model_ids):
            studies = status["studies"]
        devices_by_model: dict[str, list[str]] = {}
        for device in status["devices"]:
            if device["condition"] in ("rejected", "reduced", "absent") and device["round"]:
                devices_by_model.setdefault(device["job"], []).append(device["name"])
        return status | {
            "curves": [{"track": model_id} | history.get_curve(model_id) for model_id in model_ids],
            "searches": [self._get_study(row["name"]) for row in studies[:MAX_OVERVIEW_CHARTS]],
            "maps": [
                build_verdict_map(history.get_round_results(model_id, RECENT_ROUND_COUNT), names)
                for model_id, names in devices_by_model.items()
            ],
        }

    def _select_overview_models(self, job_rows: list[Row]) -> list[str]:
        """Return the model ids of each cluster's current job: by state, then newest first."""
        current_names = {job.name for job in get_current_jobs(self._sources).values()}
        rows = [row for row in reversed(job_rows) if row["name"] in current_names]
        lowest_priority = len(_PRIORITY_BY_JOB_STATE)
        rows.sort(key=lambda row: _PRIORITY_BY_JOB_STATE.get(row["state"], lowest_priority))
        model_ids = [model["name"] for row in rows for model in row["tracks"] or [row]]
        return model_ids[:MAX_OVERVIEW_CHARTS]

    def _build_job_row(self, job_name: str) -> Row:
        return build_job_row(self._sources, self._sources.registry.get_job_entry(job_name))

    def _get_job(self, model_id: str) -> Job:
        return self._sources.registry.get_job_entry(get_job_name(model_id)).job

    def _resolve_model(self, name: str) -> str:
        """Return the model id for `name`. A job with automatic clusters resolves to its first."""
        job = self._get_job(name)
        model_ids = self._sources.checkpoint_store.list_model_ids(job) or [job.name]
        if name != job.name and name not in model_ids:
            raise MecflError(f"unknown model {name!r}; use one of {', '.join(model_ids)}")
        return name if name in model_ids else model_ids[0]

    def _build_job_view(self, name: str, round_number: int) -> Row:
        """Return a model's page, with the verdicts around `round_number` (0 for the latest)."""
        history, model_id = self._history, self._resolve_model(name)
        job = self._get_job(model_id)
        job_row = self._build_job_row(job.name)
        model = next((row for row in job_row["tracks"] if row["name"] == model_id), None)
        # A running job commits rounds meanwhile, so every part ends at the round of `model`.
        first_round, last_round = (
            min(number, model["round"] if model else 0)
            for number in history.get_round_range(model_id)
        )
        round_number = min(max(round_number or last_round, first_round), last_round)
        # Align the map to the latest round, so that selecting a round in it does not shift it.
        map_end = last_round - (last_round - round_number) // MAP_ROUND_COUNT * MAP_ROUND_COUNT
        results = history.get_round_results(model_id, MAP_ROUND_COUNT, last_round=map_end)
        report = history.get_report(model_id, round_number) if round_number else None
        totals = self._totals.count_verdicts(model_id, last_round)
        rollback_rounds = list_rollback_rounds(self._sources.registry.get_job_entry(job.name))
        return {
            "job": job_row,
            "metric_rows": _list_metric_rows(model) if model else [],
            "idle_devices": self._list_idle_devices(job, job_row),
            "keys": job.model_dump(mode="json", exclude={"declared"}),
            "track": model_id,
            "span": [first_round, last_round],
            "curve": history.get_curve(model_id, last_round),
            "map": build_verdict_map(results, None, totals, rollback_rounds),
            "rollbacks": [
                entry
                for entry in self._audit_log.list_entries()
                if (entry["action"], entry["subject"]) == ("rolled back", job.name)
            ],
            "evidence": report and build_round_evidence(report),
        }

    def _list_round_metrics(self, name: str, after_round: int) -> list[Row]:
        return self._history.list_round_metrics(self._resolve_model(name), after_round)

    def _list_idle_devices(self, job: Job, job_row: Row) -> list[Row]:
        """Return the devices of an active job's cluster that send it no updates, and why."""
        if job_row["state"] not in ("running", "waiting"):
            return []
        rows = list_device_rows(
            self._sources, self._history, [job], collect_telemetry(self._sources)
        )
        return [
            {key: row[key] for key in ("name", "condition", "problem", "left_at")}
            for row in rows
            if row["cluster"] == job.cluster and row["condition"] not in _PARTICIPATING_CONDITIONS
        ]

    def _build_versions_view(self) -> Row:
        versions = self._versions.list_versions()
        records = self._audit_log.list_records()
        return {"models": versions, "cycles": self._versions.list_cycles(versions, records)}

    def _get_deployment(self, request_id: str) -> Row:
        telemetry = collect_telemetry(self._sources)
        return self._sources.deployments.get_request_status(request_id, telemetry)

    def _get_study(self, name: str) -> Row:
        for study in self._sources.list_studies():
            if study["name"] == name:
                return build_study_view(study)
        raise MecflError(f"there is no study named {name!r}; `mecfl status` lists the studies")

    def _build_audit_page(self, end_index: int) -> Row:
        """Return the page of entries that ends before `end_index` (0 for the latest page)."""
        entries = self._audit_log.list_entries()
        end_index = min(end_index or len(entries), len(entries))
        start_index = max(0, end_index - AUDIT_PAGE_SIZE)
        return {"earlier": start_index, "entries": entries[start_index:end_index]}


def _list_metric_rows(model: Row) -> list[dict[str, str]]:
    baseline = model["quality"].get("baseline", {})
    return list_metric_rows(model["metrics"], baseline, model["personal_metrics"])
