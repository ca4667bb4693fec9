"""The rows of the job table in `mecfl status` and `mecfl submit --wait`."""

from collections.abc import Mapping, Sequence
from typing import Any

from mec_core.tasks.metric_format import format_metric, format_metric_interval

Row = Mapping[str, Any]

JOB_HEADINGS = ("JOB", "CLUSTER", "STATE", "ROUND", "SCORE", "BASELINE", "PERSONAL", "DETAIL")
MAX_ENDED_JOBS = 10


def format_job_rows(jobs: Sequence[Row]) -> list[list[str]]:
    """Return a row for each job and automatic cluster. Old jobs that have ended are counted."""
    ended_names = [
        job["name"]
        for job in jobs
        if job["state"] in ("done", "stopped", "failed") and not job["retrains"]
    ]
    hidden_names = set(ended_names[:-MAX_ENDED_JOBS])
    rows = []
    if hidden_names:
        blank_cells = [""] * (len(JOB_HEADINGS) - 2)
        rows.append([f"({len(hidden_names)} earlier)", *blank_cells, "--json lists every job"])
    for job in jobs:
        if job["name"] not in hidden_names:
            model_by_name = {model["name"]: model for model in job["tracks"]}
            rows.append(_format_row(job, model_by_name.pop(job["name"], job), job["state"]))
            rows += [_format_row(job, model, "") for model in model_by_name.values()]
    return rows


def _format_row(job: Row, model: Row, state: str) -> list[str]:
    """`model` is `job` itself if the job has no model yet, or several."""
    metric, quality = job["metric"], model.get("quality", {})
    note = (job["detail"] if state else "") or model.get("note", "")
    details = [model.get("warning"), model.get("site_warning"), note]
    baseline = quality.get("baseline", {}).get(metric)
    return [
        model["name"],
        job["cluster"],
        state,
        f"{model['round']}/{job['rounds']}",
        describe_score(job["score"], metric, model["accuracy"], model),
        format_metric(metric, baseline),
        format_metric(metric, model["personal_accuracy"]),
        "; ".join(filter(None, details)),
    ]


def describe_score(label: str, metric: str, value: float | None, model: Row) -> str:
    """Format `value`, with the interval, example count and round that the row `model` has."""
    if value is None:
        return "-"
    remarks = list(filter(None, [format_metric_interval(metric, model.get("metrics", {}))]))
    if example_count := (quality := model.get("quality", {})).get("examples"):
        remarks.append(f"n{'≈' if quality.get('is_noisy') else '='}{example_count:,}")
    if "evaluated_round" in model and model["evaluated_round"] != model["round"]:
        remarks.append(f"round {model['evaluated_round']}")
    score = f"{label} {format_metric(metric, value)}"
    return f"{score} ({', '.join(remarks)})" if remarks else score
