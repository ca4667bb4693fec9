"""The status of each device: membership, telemetry and the result of its last round."""

import math
import statistics
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from mec_core.job.config import Job
from mec_core.reasons import ReasonCode
from mec_server.federation.registry import DesiredJobState, Member
from mec_server.jobs.scheduler import JobScheduler
from mec_server.monitoring.history import HistoryReader
from mec_server.monitoring.sources import MonitoringSources, Row, Telemetry
from mec_server.rounds.device_results import DeviceRoundResult, RoundResults
from mec_server.transport.connection_registry import ConnectionRegistry

RECENT_ROUND_COUNT = 20  # how many rounds are searched for a device's last result
MIN_REDUCED_ROUND_COUNT = 3  # and most of the device's recent rounds, for its condition
MIN_LATE_SECONDS = 30
LATE_FACTOR = 4  # times the median round time of the device's cluster
HOT_CELSIUS = 80  # a Raspberry Pi begins to throttle at this temperature

_NO_RESULT = {"job": None, "round": None, "verdict": None, "reason": "", "epsilon": None}


def collect_telemetry(sources: MonitoringSources) -> dict[str, Telemetry]:
    """Return the telemetry of each device that is connected to this server or to a live peer."""
    telemetry: dict[str, Telemetry] = {}
    for peer in sources.peer_directory.get_live_peers().values():
        telemetry.update(peer.client.fetch_device_status())
    return telemetry | collect_local_telemetry(sources.connections, sources.scheduler)


def collect_local_telemetry(
    connections: ConnectionRegistry, scheduler: JobScheduler
) -> dict[str, Telemetry]:
    """Return the telemetry of this server's devices.

    `exclusion` is why a waiting job or study cannot use a device. `study` is the study that has
    reserved its cluster, which peers have no other record of.
    """
    exclusions = scheduler.get_device_reasons()
    study_by_device = {
        name: scheduler.study_by_cluster.get(connection.cluster)
        for name, connection in connections.connections.items()
    }
    return {
        name: state
        | {"exclusion": str(exclusions.get(name, "")), "study": study_by_device.get(name)}
        for name, state in connections.get_device_states().items()
    }


def list_device_rows(
    sources: MonitoringSources,
    history: HistoryReader,
    current_jobs: Collection[Job],
    telemetry: Mapping[str, Telemetry],
) -> list[Row]:
    """Return the status of every enrolled device, sorted by name."""
    last_results: dict[str, Row] = {}
    for job in current_jobs:
        model_ids = sources.checkpoint_store.list_model_ids(job)
        last_results |= _get_last_results(history, job, model_ids)
    disconnect_times = sources.connections.disconnect_times
    rows = [
        _build_device_row(member, telemetry.get(name), last_results.get(name, _NO_RESULT))
        | {"left_at": None if name in telemetry else disconnect_times.get(name)}
        for name, member in sorted(sources.registry.members.items())
        if member.subject.role == "device"
    ]
    _drop_refusals_after_stop(sources, rows, current_jobs)
    return [row | {"problem": _describe_problem(row)} for row in add_conditions(rows)]


def _drop_refusals_after_stop(
    sources: MonitoringSources, rows: Iterable[Row], current_jobs: Iterable[Job]
) -> None:
    """A stop ends the devices' workers, which makes their pending requests fail."""
    entries = sources.registry.jobs
    idle_clusters = {
        job.cluster
        for job in current_jobs
        if entries[job.name].desired_state is DesiredJobState.STOPPED
    }
    for row in rows:
        if row["cluster"] in idle_clusters and row.get("refusal_code") == ReasonCode.WORKER_FAILED:
            row |= {"refusal": "", "refusal_code": ""}


def add_conditions(devices: Sequence[Row]) -> list[Row]:
    """Add to each row its `condition`: the most urgent fact about the device, or "well"."""
    durations_by_cluster: dict[str, list[float]] = {}
    for device in devices:
        if duration := device.get("round_seconds"):
            durations_by_cluster.setdefault(device["cluster"], []).append(duration)
    medians = {
        cluster: statistics.median(durations) for cluster, durations in durations_by_cluster.items()
    }
    return [
        device | {"condition": _get_condition(device, medians.get(device["cluster"], math.inf))}
        for device in devices
    ]


def _get_condition(device: Row, median_round_seconds: float) -> str:
    if device["state"] not in ("idle", "working"):
        return str(device["state"])
    if device["busy_seconds"] > max(MIN_LATE_SECONDS, LATE_FACTOR * median_round_seconds):
        return "late"
    if device.get("exclusion"):
        return "unusable"
    if device["verdict"] in ("rejected", "absent"):
        return str(device["verdict"])
    if device.get("is_often_reduced"):
        return "reduced"
    if device["refusal"]:
        return "declining"
    return "hot" if device.get("celsius", 0) >= HOT_CELSIUS else "well"


def _describe_problem(device: Row) -> str:
    """Return the cause of the device's `condition`, or "" if it needs no attention."""
    expiry_suffix = ", and is renewed when it connects" if device["readmitted"] else ""
    descriptions = {
        "well": "",
        "revoked": "",
        "offline": "not connected to any server",
        "expired": f"its certificate has expired{expiry_suffix}",
        "quarantined": "excluded from rounds by an operator",
        "late": f"no reply for {device.get('busy_seconds', 0):.0f} s",
        "unusable": device["exclusion"],
        "declining": device.get("refusal"),
        "hot": f"at {device.get('celsius', 0):.0f} °C",
    }
    return str(descriptions.get(device["condition"], device["reason"]))


def _build_device_row(member: Member, telemetry: Telemetry | None, last_result: Row) -> Row:
    row = {
        "name": member.subject.name,
        "cluster": member.subject.cluster,
        "online": telemetry is not None,
        "state": "offline",
        "certificate_expires": member.expires_at,
        "readmitted": member.readmitted_at > 0,
        "exclusion": "",
        "study": None,
        **last_result,
        **(telemetry or {}),
    }
    row["skipped_count"] = row.pop("skipped_records", 0)
    if member.revoked or member.quarantined:
        row["state"] = "revoked" if member.revoked else "quarantined"
    elif member.expires_at < time.time():
        row["state"] = "expired"
    elif row["state"] == "resting":
        row |= {"verdict": None, "reason": row["resting"]}
    return row


def _get_last_results(history: HistoryReader, job: Job, model_ids: Iterable[str]) -> dict[str, Row]:
    """Return, by device name, the result of the last recent round that selected the device."""
    rows: dict[str, Row] = {}
    epsilon_by_device: dict[str, float] = {}
    for model_id in model_ids:
        results_by_round = history.get_round_results(model_id, RECENT_ROUND_COUNT, first_round=0)
        last_round_by_device: dict[str, int] = {}
        for round_number, results in results_by_round.items():
            last_round_by_device |= dict.fromkeys(results, round_number)
            if job.privacy_unit:
                epsilon_by_device |= {
                    name: result.epsilon for name, result in results.items() if result.epsilon
                }
        for name, round_number in last_round_by_device.items():
            result = results_by_round[round_number][name]
            rows[name] = {
                "job": model_id,
                "round": round_number,
                "verdict": "accepted" if result.verdict == "reduced" else result.verdict,
                "is_often_reduced": result.verdict == "reduced"
                and _is_mostly_distrusted(name, results_by_round.values()),
                "reason": _format_reason(result),
                "epsilon": epsilon_by_device.get(name),
            }
    return rows


def _is_mostly_distrusted(name: str, round_results: Iterable[RoundResults]) -> bool:
    verdicts = [results[name].verdict for results in round_results if name in results]
    count = verdicts.count("reduced") + verdicts.count("rejected")
    return count >= MIN_REDUCED_ROUND_COUNT and count > verdicts.count("accepted")


def _format_reason(result: DeviceRoundResult) -> str:
    if result.step_fraction >= 1:
        return result.reason
    straggler_note = f"slow, so it runs {result.step_fraction:.0%} of the steps"
    return "; ".join(filter(None, [result.reason, straggler_note]))
