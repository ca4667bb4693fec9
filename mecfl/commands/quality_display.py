"""A model's quality in the terminal: the metrics of the dashboard's job page, as tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType

from mec_core.tasks.metric_format import format_metric, format_metric_interval, list_metric_rows
from mecfl.commands.display import build_sparse_table, build_table
from mecfl.commands.status_display import build_jobs_table

Row = Mapping[str, Any]

MAX_BAR_LENGTH = 40
MAX_HISTOGRAM_ROWS = 16
MAX_HEADINGS_LENGTH = 80  # beyond it, the columns of a confusion matrix are numbered


def render_job(job: Row, idle_devices: Sequence[Row]) -> Group:
    """Render a job's status row, the devices that send it no updates, and each model's quality."""
    parts: list[RenderableType] = [build_jobs_table([job])]
    if idle_devices:
        rows = ([row["name"], row["condition"], row["problem"]] for row in idle_devices)
        parts += ["", build_table(["NOT TAKING PART", "STATE", "REASON"], rows)]
    for model in job["tracks"]:
        if sites := model["sites"]:
            parts += ["", build_sparse_table([_format_site_cells(site) for site in sites])]
        if model["metrics"]:
            title = f"{model['name']}, round {model['evaluated_round']}"
            parts += ["", _describe_evaluation(title, model["quality"])]
            if model["quality"].get("baseline"):
                parts.append(f"The baseline {job['baseline_description']}.")
            parts += [
                "",
                render_quality(model["metrics"], model["quality"], model["personal_metrics"]),
            ]
    if deployment := job["deployment"]:
        parts += ["", deployment["detail"]]
    return Group(*parts)


def render_quality(metrics: Row, quality: Row, personal_metrics: Row) -> Group:
    """Render `metrics` beside their baselines, and the tables that `quality` has data for."""
    rows = list_metric_rows(metrics, quality.get("baseline", {}), personal_metrics)
    headings = {"label": "METRIC", "value": "META-MODEL", "interval": "95% INTERVAL"}
    headings |= {"baseline": "BASELINE", "personal": "PERSONAL"}
    parts: list[RenderableType] = [
        build_sparse_table([{headings[key]: row[key] for key in headings} for row in rows])
    ]
    for table in _iter_detail_tables(quality):
        parts += ["", table]
    return Group(*parts)


def _describe_evaluation(title: str, quality: Row) -> str:
    if not (example_count := quality.get("examples")):
        return f"{title}."
    prefix = "about " if quality.get("is_noisy") else ""
    return f"{title}: {prefix}{example_count:,} held-out examples."


def _iter_detail_tables(quality: Row) -> Iterator[RenderableType]:
    if classes := quality.get("classes"):
        yield build_sparse_table([_format_class_cells(row) for row in classes])
    if matrix := quality.get("confusion"):
        yield _render_confusion_matrix(matrix)
    if horizons := quality.get("horizons"):
        yield build_sparse_table([_format_horizon_cells(row) for row in horizons])
    if score_bins := quality.get("score_bins"):
        yield _render_score_histogram(score_bins)


def _format_site_cells(site: Row) -> dict[str, str]:
    cells = {"SITE": site["name"], "LAST MERGE": site["verdict"]}
    return cells | {"WEIGHT": f"{site['share']:.1%}", "REASON": site["reason"]}


def _format_class_cells(row: Row) -> dict[str, str]:
    precision = row["correct"] / row["predicted"] if row.get("predicted") else None
    return {
        "CLASS": row["name"],
        "EXAMPLES": f"{row['examples']:,}",
        "RECALL": format_metric("recall", row["recall"]),
        "95% INTERVAL": format_metric_interval("recall", row),
        "PRECISION": "" if precision is None else format_metric("precision", precision),
    }


def _render_confusion_matrix(matrix: Row) -> RenderableType:
    names, has_other = matrix["classes"], any(matrix["other"])
    column_names = names
    if sum(len(name) + 2 for name in names) > MAX_HEADINGS_LENGTH:
        column_names = [f"({number})" for number in range(1, len(names) + 1)]
        names = [f"{prefix} {name}" for prefix, name in zip(column_names, names, strict=True)]
    headings = ["TRUE \\ PREDICTED", *column_names]
    rows = (
        [name, *map(str, counts), *([str(other)] if has_other else [])]
        for name, counts, other in zip(names, matrix["counts"], matrix["other"], strict=True)
    )
    table = build_table([*headings, *(["OTHER"] if has_other else [])], rows)
    if len(names) == matrix["class_count"]:
        return table
    return Group(table, f"These are the most often confused of {matrix['class_count']} classes.")


def _format_horizon_cells(row: Row) -> dict[str, str]:
    first_step, last_step = row["first_step"], row["last_step"]
    return {
        "STEPS AHEAD": str(last_step) if first_step == last_step else f"{first_step}-{last_step}",
        "SCALED MSE": format_metric("scaled_mse", row["scaled_mse"]),
        "BASELINE": format_metric("scaled_mse", row["baseline_scaled_mse"]),
    }


def _render_score_histogram(score_bins: Sequence[Row]) -> RenderableType:
    """Adjacent bins are merged, but never across the alarm threshold, which is a score of 1."""
    group_size = -(-len(score_bins) // MAX_HISTOGRAM_ROWS)
    threshold_index = sum(row["high"] <= 1 for row in score_bins)
    groups: dict[int, list[Row]] = {}
    for index, row in enumerate(score_bins):
        groups.setdefault((index - threshold_index) // group_size, []).append(row)
    counts = [
        [sum(row[key] for row in group) for key in ("normal", "anomalous")]
        for group in groups.values()
    ]
    max_count, has_labels = max(map(sum, counts)), any(anomalous for _, anomalous in counts)
    return build_sparse_table(
        [
            {
                "SCORE": f"{group[0]['low']:.3g} to {group[-1]['high']:.3g}",
                "ALARM": "yes" if group[0]["low"] >= 1 else "no",
                "NORMAL": f"{normal:,}",
                "ANOMALOUS": f"{anomalous:,}" if has_labels else "",
                "WINDOWS": "#" * round(MAX_BAR_LENGTH * (normal + anomalous) / max_count) or " ",
            }
            for group, (normal, anomalous) in zip(groups.values(), counts, strict=True)
        ]
    )
