"""The tables of `mecfl status` and `mecfl devices`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from mec_core.tasks.metric_format import format_metric, format_metric_name
from mecfl.commands.display import build_sparse_table, build_table, create_console
from mecfl.commands.job_table import JOB_HEADINGS, describe_score, format_job_rows

Row = Mapping[str, Any]

MAX_LISTED_DEVICES = 10  # in `mecfl status`


def print_jobs(jobs: Sequence[Row]) -> None:
    create_console().print(build_jobs_table(jobs))


def print_devices(devices: Sequence[Row]) -> None:
    create_console().print(_build_devices_table(devices))


def render_status(view: Row, max_rows: int = 0) -> Group:
    """Render the status with its unhealthy devices or, given `max_rows`, that many devices."""
    parts: list[RenderableType] = []
    if view["jobs"]:
        parts += [build_jobs_table(view["jobs"]), ""]
    if view["studies"]:
        parts += [_build_studies_table(view["studies"]), ""]
    if not parts:
        parts += ["No jobs yet. Start one with `mecfl submit job.toml`.", ""]
    if len(view["servers"]) > 1:
        parts += [_build_servers_table(view["servers"]), ""]
    devices = [device for device in view["devices"] if device["state"] != "revoked"]
    unhealthy = [device for device in devices if device["condition"] != "well"]
    healthy = [device for device in devices if device["condition"] == "well"]
    count = f"{sum(d['online'] for d in devices)} of {len(devices)} devices online"
    if unhealthy:
        verb = "needs" if len(unhealthy) == 1 else "need"
        advice = f"{len(unhealthy)} {verb} attention, and `mecfl explain DEVICE` says why"
    else:
        advice = "`mecfl devices` lists them" if devices else "`mecfl token` enrols one"
    parts.append(f"{count}; {advice}.")
    if view["dashboard"]:
        parts.append(f"Dashboard: {view['dashboard']} (`mecfl dashboard` prints a login link)")
    if listed := [*unhealthy, *healthy][:max_rows] if max_rows else unhealthy[:MAX_LISTED_DEVICES]:
        parts += ["", _build_devices_table(listed)]  # last: a terminal truncates the end
    if not max_rows and len(unhealthy) > MAX_LISTED_DEVICES:
        parts.append(f"And {len(unhealthy) - MAX_LISTED_DEVICES} more; `mecfl devices` lists all.")
    return Group(*parts)


def build_jobs_table(jobs: Sequence[Row]) -> Table:
    return build_table(JOB_HEADINGS, format_job_rows(jobs))


def _build_studies_table(studies: Sequence[Row]) -> Table:
    headings = ["STUDY", "CLUSTER", "STATE", "ROUNDS", "TRIALS", "SCORE", "BASELINE", "DETAIL"]
    return build_table(headings, map(_format_study_cells, studies))


def _format_study_cells(study: Row) -> list[str]:
    metric, metrics, quality = study["metric"], study["metrics"], study["quality"]
    score = baseline = "-"
    if metric:
        score = describe_score(format_metric_name(metric), metric, metrics[metric], study)
        baseline = format_metric(metric, quality.get("baseline", {}).get(metric))
    return [
        study["name"],
        study["cluster"],
        study["state"],
        f"{study['rounds_spent']}/{study['budget_rounds']}",
        str(study["trials"]),
        score,
        baseline,
        "; ".join(filter(None, [study["warning"], study["detail"]])),
    ]


def _build_servers_table(servers: Sequence[Row]) -> Table:
    rows = ([s["name"], s["state"], str(s["devices"]), ", ".join(s["addresses"])] for s in servers)
    return build_table(["SERVER", "STATE", "DEVICES", "ADDRESS"], rows)


def _build_devices_table(devices: Sequence[Row]) -> Table:
    return build_sparse_table([_format_device_cells(device) for device in devices])


def _format_device_cells(device: Row) -> dict[str, str]:
    def format_cell(value: float | None, template: str, unit: float = 1) -> str:
        return "" if value is None else template.format(value / unit)

    traffic = device["sent_bytes"] + device["received_bytes"] if device["online"] else None
    condition = device["condition"]
    exclusion = device["exclusion"] if condition == "unusable" else ""
    version = (device.get("serving") or {}).get("version")
    last = ": ".join(filter(None, [device["verdict"], device["reason"]]))
    refusal = f"declined: {device['refusal']}" if condition == "declining" else ""
    return {
        "DEVICE": device["name"],
        "CLUSTER": device["cluster"],
        "STATE": condition if condition in ("late", "unusable", "reduced") else device["state"],
        "CPU": format_cell(device.get("cpu_percent"), "{:.0f}%"),
        "HEAT": format_cell(device.get("celsius"), "{:.0f} °C"),
        "MEMORY": format_cell(device.get("memory_bytes"), "{:.0f} MiB", 2**20),
        "TRAFFIC": format_cell(traffic, "{:,.0f} MiB", 2**20),
        "ε": format_cell(device["epsilon"], "{:.3g}"),
        "SKIPPED": format_cell(device.get("skipped_count") or None, "{:,.0f}"),
        "SERVES": f"{version['model_id']} round {version['round']}" if version else "",
        "LAST ROUND": refusal or exclusion or last,
    }
