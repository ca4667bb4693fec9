"""The status of the whole federation, as `mecfl status --json` prints it."""

from collections.abc import Mapping, Sequence

from mec_core.job.config import Job
from mec_core.network.addresses import format_address
from mec_core.tasks.registry import get_score_label
from mec_server.federation.registry import Member
from mec_server.monitoring.device_status import collect_telemetry, list_device_rows
from mec_server.monitoring.history import HistoryReader
from mec_server.monitoring.job_status import get_current_jobs, list_job_rows
from mec_server.monitoring.sources import MonitoringSources, Row, Telemetry

_STUDY_KEYS = (
    *("name", "cluster", "state", "detail", "rounds_spent", "budget_rounds"),
    *("accuracy", "quality", "warning"),
)


def build_status(sources: MonitoringSources, history: HistoryReader) -> Row:
    """Return a list of rows for each of servers, clusters, jobs, studies, devices and operators."""
    members = [member for _, member in sorted(sources.registry.members.items())]
    job_by_cluster = get_current_jobs(sources)
    telemetry = collect_telemetry(sources)
    devices = list_device_rows(sources, history, job_by_cluster.values(), telemetry)
    return {
        "servers": [
            _build_server_row(sources, member, telemetry)
            for member in members
            if member.subject.role == "server"
        ],
        "clusters": _build_cluster_rows(devices, job_by_cluster),
        "jobs": list_job_rows(sources, telemetry),
        "studies": [_build_study_row(study) for study in sources.list_studies()],
        "devices": devices,
        "operators": [
            {"name": member.subject.name, "revoked": member.revoked}
            for member in members
            if member.subject.role == "operator"
        ],
    }


def _build_study_row(study: Row) -> Row:
    """`metric` is the study's first objective that has a test score, or None."""
    metrics = study["test"] or {}
    objective_names = (objective["name"] for objective in study["objectives"])
    return {key: study[key] for key in _STUDY_KEYS} | {
        "trials": len(study["trials"]),
        "score": get_score_label(metrics),
        "metric": next((name for name in objective_names if name in metrics), None),
        "metrics": metrics,
    }


def _build_server_row(
    sources: MonitoringSources, member: Member, telemetry: Mapping[str, Telemetry]
) -> Row:
    name, peers = member.subject.name, sources.peer_directory
    is_online = name == sources.registry.server_name or name in peers.get_live_peers()
    return {
        "name": name,
        "online": is_online,
        "state": "revoked" if member.revoked else "online" if is_online else "unreachable",
        "devices": sum(device.get("server") == name for device in telemetry.values()),
        "addresses": [
            format_address(endpoint.host, endpoint.port)
            for endpoint in peers.list_endpoints()
            if endpoint.server == name
        ],
    }


def _build_cluster_rows(devices: Sequence[Row], job_by_cluster: Mapping[str, Job]) -> list[Row]:
    online_flags: dict[str, list[bool]] = {cluster: [] for cluster in job_by_cluster}
    for device in devices:
        if device["state"] != "revoked":
            online_flags.setdefault(device["cluster"], []).append(device["online"])
    job_names = {cluster: job.name for cluster, job in job_by_cluster.items()}
    return [
        {"name": name, "devices": len(flags), "online": sum(flags), "job": job_names.get(name)}
        for name, flags in sorted(online_flags.items())
    ]
