"""A study's results as tables, summary lines, a CSV file and a plot.

Each function takes the study's status, as `build_study_status` returns it.
"""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from mec_core.tasks.metric_format import PERCENT_METRICS, format_metric, format_metric_interval
from mec_server.monitoring.study_view import list_outlier_trials
from mec_server.tuning.config import is_maximised
from mecfl.reporting.csv_escape import escape_csv_formula

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Status: TypeAlias = Mapping[str, Any]
Table: TypeAlias = tuple[list[str], list[list[str]]]  # headings and rows

_INFEASIBLE_STATES = "failed", "excluded"


def format_objective_value(objective: str, value: float | None) -> str:
    """Format a proportion as a percentage, and any other metric or a cost as a number."""
    if value is None:
        return "-"
    if objective in PERCENT_METRICS:
        return f"{value:.2%}"
    if is_maximised(objective):
        return format_metric(objective, value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_progress(study: Status) -> str:
    """Return one line with the best score, the ε spent and the current activity."""
    metric, parts = study["objectives"][0]["name"], []
    if study["pareto"]:
        parts.append(
            f"best {metric} {format_objective_value(metric, study['pareto'][0]['values'][metric])}"
        )
    if study["epsilon"]:
        parts.append(f"ε {study['epsilon']:.2f}")
    if study["detail"]:
        parts.append(study["detail"])
    return "; ".join(parts)


def build_front_table(study: Status) -> Table:
    objectives = [objective["name"] for objective in study["objectives"]]
    rows = [
        [
            _format_trial_label(study, trial),
            *(format_objective_value(name, trial["values"].get(name)) for name in objectives),
            str(trial["rounds"]),
            trial["model"],
        ]
        for trial in study["pareto"]
    ]
    return ["TRIAL", *map(_format_heading, objectives), "ROUNDS", "MODEL"], rows


def build_baseline_table(study: Status) -> Table:
    metric, costs = study["objectives"][0]["name"], ("seconds", "cpu_seconds", "memory_mib")
    rows = [
        [
            baseline["device"],
            *(format_objective_value(cost, baseline[cost]) for cost in costs),
            *(format_objective_value(metric, baseline[key]) for key in ("alone", "together")),
        ]
        for baseline in study["baselines"]
    ]
    score_headings = f"LOCAL {_format_heading(metric)}", "FEDERATED"
    return ["DEVICE", *map(_format_heading, costs), *score_headings], rows


def format_summary_lines(study: Status) -> list[str]:
    """Describe a finished study: exclusions, failures, test scores and the budget spent."""
    lines = [f"Excluded {family}: {reason}." for family, reason in study["left_out"].items()]
    for state in _INFEASIBLE_STATES:
        if trials := [trial for trial in study["trials"] if trial["state"] == state]:
            example = f"trial {trials[0]['number']}: {trials[0]['reason']}"
            lines.append(f"{len(trials)} {state}, such as {example}.")
    warnings = [f"Its model is {study['warning']}."] if study["warning"] else []
    epsilon = f", ε {study['epsilon']:.3g}" if study["epsilon"] else ""
    minutes = study["seconds_spent"] / 60
    return [
        *lines,
        f"Chose trial {study['chosen']} (*). On the test split: {_format_test_scores(study)}.",
        *warnings,
        study["choice_reason"],
        f"Spent {study['rounds_spent']} rounds and {minutes:.1f} minutes{epsilon}.",
    ]


def _format_test_scores(study: Status) -> str:
    metrics, quality, scores = study["test"], study["quality"], []
    for name in dict.fromkeys([study["objectives"][0]["name"], "accuracy"]):
        if name not in metrics:
            continue
        score = f"{name} {format_objective_value(name, metrics[name])}"
        if interval := format_metric_interval(name, metrics):
            score += f" (95% interval {interval})"
        if name in quality.get("baseline", {}):
            score += f" (baseline {format_objective_value(name, quality['baseline'][name])})"
        scores.append(score)
    if example_count := quality.get("examples"):
        scores.append(f"on {'about ' if quality.get('is_noisy') else ''}{example_count:,} examples")
    return ", ".join(scores) or "no score"


def write_trials_csv(study: Status, path: Path) -> None:
    common_keys = ["number", "state", "pareto", "family", "model", "rounds", "reason"]
    rows = [
        {key: trial[key] for key in common_keys} | trial["values"] | trial["params"]
        for trial in study["trials"]
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: escape_csv_formula(row[key]) for key in row} for row in rows)


def plot_pareto_front(study: Status, path: Path) -> None:
    """Plot the first objective against each other one, or against rounds if it is the only one."""
    from mecfl.reporting.plot_style import add_legend, create_subplots

    metric, *other_objectives = (objective["name"] for objective in study["objectives"])
    outliers = list_outlier_trials(study)
    trials = [
        trial
        for trial in study["trials"]
        if trial["number"] not in outliers
        and trial["values"].keys() >= {metric, *other_objectives}
        and trial["state"] not in _INFEASIBLE_STATES
    ]
    x_names = other_objectives or ["rounds"]
    figure, subplots = create_subplots([""] * len(x_names), "", metric)
    for axes, x_name in zip(subplots, x_names, strict=True):
        _draw_trials(axes, study, trials, x_name, metric)
    suffix = f" Far worse trials not shown: {len(outliers)}." if outliers else ""
    figure.suptitle(f"Filled: on the Pareto front. *: chosen.{suffix}", size=11)
    add_legend(figure).savefig(path)


def _draw_trials(
    axes: "Axes", study: Status, trials: Sequence[Status], x_name: str, y_name: str
) -> None:
    from mecfl.reporting.plot_style import COLOURS, MARKERS

    families = list(dict.fromkeys(trial["family"] for trial in trials))
    for trial in sorted(trials, key=lambda trial: trial["pareto"]):  # the front goes on top
        index = families.index(trial["family"])
        colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
        point = trial["values"].get(x_name, trial["rounds"]), trial["values"][y_name]
        label = trial["family"][:30].replace("$", "")  # "$" would start Matplotlib's math mode
        axes.plot(*point, marker, c=colour, mfc=colour if trial["pareto"] else "none", label=label)
        if trial["pareto"]:
            text = _format_trial_label(study, trial)
            axes.annotate(text, point, (4, 4), textcoords="offset points")
    low, high = axes.dataLim.intervalx
    axes.set(xlabel=x_name, xscale="log" if low > 0 and high > 10 * low else "linear")


def _format_trial_label(study: Status, trial: Status) -> str:
    return f"{trial['number']} *" if trial["number"] == study["chosen"] else str(trial["number"])


def _format_heading(name: str) -> str:
    return name.upper().replace("_", " ")
