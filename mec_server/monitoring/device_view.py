"""The view of one device, for its page and for `mecfl explain`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_server.monitoring.audit import AuditLog
from mec_server.monitoring.device_status import collect_telemetry, list_device_rows
from mec_server.monitoring.evidence import list_measurements
from mec_server.monitoring.explanation import explain_device
from mec_server.monitoring.history import HistoryReader
from mec_server.monitoring.job_status import build_job_row, get_current_jobs
from mec_server.monitoring.rejoins import find_successor
from mec_server.monitoring.sources import MonitoringSources, Row
from mec_server.monitoring.totals import VerdictTotalsReader
from mec_server.monitoring.verdicts import MAP_ROUND_COUNT, build_verdict_map, list_rollback_rounds
from mec_server.rounds.report import RoundReport

DEVICE_AUDIT_ENTRY_COUNT = 20


@dataclass(frozen=True)
class DeviceViewBuilder:
    sources: MonitoringSources
    history: HistoryReader
    totals: VerdictTotalsReader
    audit_log: AuditLog
    started_at: float = field(default_factory=time.time)  # the server knows no earlier connection

    def build_view(self, name: str) -> Row:
        sources = self.sources
        subject = sources.registry.get_member(name).subject
        if subject.role != "device":
            raise MecflError(f"{name} is not a device; `mecfl devices` lists the devices")
        job_by_cluster, telemetry = get_current_jobs(sources), collect_telemetry(sources)
        devices = list_device_rows(sources, self.history, job_by_cluster.values(), telemetry)
        (device,) = (row for row in devices if row["name"] == name)
        job = job_by_cluster.get(subject.cluster)
        job_entry = sources.registry.get_job_entry(job.name) if job else None
        job_row = build_job_row(sources, job_entry, telemetry) if job_entry else None
        study = self._find_study(device)
        report, model_id = self._find_last_report(device, job) if job else (None, None)
        outcome = report.verdicts.get(name) if report else None
        results = self.history.get_round_results(model_id, MAP_ROUND_COUNT) if model_id else {}
        totals = self.totals.count_verdicts(model_id) if model_id else None
        rollback_rounds = list_rollback_rounds(job_entry) if job_entry else []
        entries = [entry for entry in self.audit_log.list_entries() if entry["subject"] == name]
        successor = self._find_successor(device, devices, entries)
        return {
            "device": device,
            "findings": explain_device(device, job, job_row, report, study, successor),
            "track": model_id,
            "measurements": list_measurements(outcome.signals) if outcome else [],
            "map": build_verdict_map(results, [name], totals, rollback_rounds),
            "audit": entries[-DEVICE_AUDIT_ENTRY_COUNT:],
        }

    def _find_study(self, device: Row) -> Row | None:
        """Return the status of the study on the device's cluster, or only its name if remote."""
        if local_name := self.sources.scheduler.study_by_cluster.get(device["cluster"]):
            studies = (row for row in self.sources.list_studies() if row["name"] == local_name)
            return next(studies, {"name": local_name})
        return {"name": device["study"]} if device["study"] else None

    def _find_successor(
        self, device: Row, devices: Sequence[Row], entries: Sequence[Row]
    ) -> str | None:
        """`entries` are the audit entries about `device`."""
        last_used_at = device["left_at"] or self.started_at
        if device["state"] == "revoked":
            revocations = (entry["time"] for entry in entries if entry["action"] == "revoked")
            last_used_at = min([last_used_at, *revocations])
        elif device["online"] or all(entry["time"] > last_used_at for entry in entries):
            return None  # in the second case, it has never connected
        active_names = {row["name"] for row in devices if row["state"] != "revoked"}
        all_entries = self.audit_log.list_entries()
        return find_successor(device["name"], last_used_at, all_entries, active_names)

    def _find_last_report(self, device: Row, job: Job) -> tuple[RoundReport | None, str | None]:
        """Return the latest report of `job` that names the device, and that report's model id."""
        if model_id := device["job"]:
            return self.history.get_report(model_id, device["round"]), model_id
        candidates = [
            (report, model_id)
            for model_id in self.sources.checkpoint_store.list_model_ids(job)
            if (report := self.history.find_last_report_with_device(model_id, device["name"]))
        ]
        return max(candidates, key=lambda candidate: candidate[0].round, default=(None, None))
