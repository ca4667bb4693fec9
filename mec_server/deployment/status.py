"""Read-only views of model versions, and of how far each deployment has reached."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from mec_core.job.config import Job
from mec_server.deployment.versions import build_candidate, find_finished_models
from mec_server.federation.deployment_log import Decision
from mec_server.federation.registry import FederationRegistry
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.deployment_events import Candidate

Row: TypeAlias = dict[str, Any]
TelemetryByDevice: TypeAlias = Mapping[str, Mapping[str, Any]]

SETTLE_TIMEOUT_SECONDS = 600  # commands stop waiting for boards that are connected but unresponsive
MAX_LISTED_DEVICE_COUNT = 5


@dataclass(frozen=True)
class DeploymentStatusReader:
    """`telemetry` covers the devices of all servers.

    A status has `state`, `detail`, the `serving` and `waiting` device names, and `settled`: whether
    nothing more will happen until a board comes online.
    """

    registry: FederationRegistry
    checkpoint_store: CheckpointStore

    def get_job_status(self, job: Job, telemetry: TelemetryByDevice) -> Row | None:
        """Return the status of the job's final model, or None if it has none."""
        if (finished := find_finished_models(self.checkpoint_store, job)) is None:
            return None
        deployments = self.registry.deployments
        current = deployments.get_current(job.cluster)
        if current and current.candidate.versions == finished.candidate.versions:
            return self._describe_decision(current, telemetry)
        if job.deploy == "manual":
            return _build_status("manual", f"not deployed; `mecfl deploy {job.name}` deploys it")
        if decision := finished.find_decision(deployments):
            return self._describe_decision(decision, telemetry)
        is_overdue = time.time() - finished.finished_at > SETTLE_TIMEOUT_SECONDS
        return self._describe_pending(job.cluster, telemetry, is_overdue)

    def get_request_status(self, request_id: str, telemetry: TelemetryByDevice) -> Row:
        """Return the status of a request from `mecfl deploy`."""
        deployments = self.registry.deployments
        if decision := deployments.find_decision(request_id):
            return self._describe_decision(decision, telemetry)
        if candidate := deployments.requests.get(request_id):
            return self._describe_pending(candidate.cluster, telemetry, is_overdue=False)
        return _build_status("superseded", "a concurrent deployment replaced this request")

    def list_versions(self, telemetry: TelemetryByDevice) -> list[Row]:
        """Return a row for each recently decided model and each job's final one, newest first."""
        devices_by_version: dict[tuple[str, int, str], list[str]] = {}
        for name, device in sorted(telemetry.items()):
            if served := (device.get("serving") or {}).get("version"):
                key = served["model_id"], served["round"], served["digest"]
                devices_by_version.setdefault(key, []).append(name)
        rows: dict[tuple[str, int, str], Row] = {}
        for candidate, state, detail, timestamp in self._iter_candidates(telemetry):
            for model in candidate.models:
                key = model.version.model_id, model.version.round, model.version.digest
                row = {"cluster": candidate.cluster, "job": candidate.job, **dict(model.version)}
                row |= {"metrics": model.metrics, "state": state, "detail": detail}
                rows.setdefault(
                    key, row | {"time": timestamp, "boards": devices_by_version.get(key, [])}
                )
        return sorted(rows.values(), key=lambda row: -row["time"])

    def _iter_candidates(
        self, telemetry: TelemetryByDevice
    ) -> Iterator[tuple[Candidate, str, str, float]]:
        """Yield `(candidate, state, detail, time)`. The first entry for a version is its status."""
        deployments, store = self.registry.deployments, self.checkpoint_store
        stacks = deployments.deployments.values()
        deployed = [decision for stack in stacks for decision in reversed(stack)]
        for decision in (*deployed, *reversed(deployments.recent_decisions)):
            yield decision.candidate, self._get_state(decision), decision.detail, decision.time
        for job in (entry.job for entry in self.registry.jobs.values()):
            reports = {
                model_id: report
                for model_id in store.list_model_ids(job)
                if (report := store.get_latest_report(model_id)) and report.round
            }
            if reports:
                detail = f"not deployed; `mecfl deploy {job.name}` deploys it"
                status = self.get_job_status(job, telemetry) or _build_status("manual", detail)
                timestamp = max(report.finished_at for report in reports.values())
                candidate = build_candidate(job.name, job.cluster, reports)
                yield candidate, status["state"], status["detail"], timestamp

    def _get_state(self, decision: Decision) -> str:
        if not decision.is_deployed:
            return "rejected"
        current = self.registry.deployments.get_current(decision.candidate.cluster)
        return "deployed" if current and current.id == decision.id else "superseded"

    def _describe_pending(
        self, cluster: str, telemetry: TelemetryByDevice, is_overdue: bool
    ) -> Row:
        if devices := self._select_available_devices(cluster, telemetry):
            detail = "checking the model on the boards"
            return _build_status("pending", detail, settled=is_overdue, waiting=sorted(devices))
        return _build_status("pending", "not deployed yet: it is checked when a board is online")

    def _describe_decision(self, decision: Decision, telemetry: TelemetryByDevice) -> Row:
        candidate, state = decision.candidate, self._get_state(decision)
        if state == "rejected":
            remedy = f"`mecfl deploy {candidate.job} --force` deploys it regardless"
            return _build_status(
                state, f"{candidate} was not deployed: {decision.detail}; {remedy}"
            )
        if state == "superseded":
            return _build_status(state, f"{candidate} was deployed, and has since been replaced")

        entry = self.registry.jobs.get(candidate.job)
        is_private = bool(entry and entry.job.privacy_unit)
        serving, waiting, exceptions, undisclosed = [], [], [], []
        for name, device in self._select_available_devices(candidate.cluster, telemetry).items():
            status = device.get("serving") or {}
            if status.get("deployment_id") == decision.id:
                if (status.get("version") or {}).get("digest") in {
                    v.digest for v in candidate.versions
                }:
                    serving.append(name)
                elif is_private:
                    undisclosed.append(name)
                else:
                    exceptions.append(f"{name}: {status.get('detail')}")
            elif device.get("refusal") and device.get("state") == "idle":
                exceptions.append(f"{name}: {device['refusal']}")
            else:
                waiting.append(name)
        is_settled = not waiting or time.time() - decision.time > SETTLE_TIMEOUT_SECONDS
        total_count = len(serving) + len(waiting) + len(exceptions) + len(undisclosed)
        progress = f"{len(serving)} of {total_count} online boards serve it"
        if is_private:
            progress = f"{len(undisclosed)} of {total_count} online boards have checked it"
        if not total_count:
            progress = "no board is online"
        if exceptions:
            progress += f" ({'; '.join(exceptions[:MAX_LISTED_DEVICE_COUNT])})"
        detail = f"{candidate} is deployed: {decision.detail}; {progress}"
        return _build_status(state, detail, is_settled, serving, waiting)

    def _select_available_devices(
        self, cluster: str, telemetry: TelemetryByDevice
    ) -> TelemetryByDevice:
        members = self.registry.members
        return {
            name: device
            for name, device in sorted(telemetry.items())
            if (member := members.get(name))
            and member.subject.cluster == cluster
            and not (member.quarantined or device.get("state") == "resting")
        }


def _build_status(
    state: str,
    detail: str,
    settled: bool = True,
    serving: list[str] | None = None,
    waiting: list[str] | None = None,
) -> Row:
    devices = {"serving": serving or [], "waiting": waiting or []}
    return {"state": state, "detail": detail, "settled": settled, **devices}
