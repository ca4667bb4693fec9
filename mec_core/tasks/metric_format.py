"""The names and values of metrics as text, for the terminal, the dashboard and reports."""

from collections.abc import Mapping
from typing import Any

PERCENT_METRICS = frozenset(
    {"accuracy", "balanced_accuracy", "precision", "recall", "false_alarm_rate"}
)
PROPORTION_METRICS = PERCENT_METRICS | {"f1", "roc_auc"}
_ABBREVIATIONS = {"r2": "R²"} | {
    word: word.upper() for word in ("auc", "f1", "mae", "mse", "rmse", "roc")
}


def format_metric_name(name: str) -> str:
    return " ".join(_ABBREVIATIONS.get(word, word) for word in name.split("_"))


def format_metric(name: str, value: float | None) -> str:
    """Return a percentage or three decimals. Very small and large values get an exponent."""
    if value is None:
        return "-"
    if name in PERCENT_METRICS:
        return f"{value:.1%}"
    return f"{value:.3f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.2e}"


def format_metric_interval(name: str, metrics: Mapping[str, Any]) -> str:
    """Return the 95% interval of a noisy metric, or "" for an exact one."""
    if f"{name}_low" not in metrics:
        return ""
    return " to ".join(format_metric(name, metrics[f"{name}_{end}"]) for end in ("low", "high"))


def list_metric_rows(
    metrics: Mapping[str, float],
    baseline: Mapping[str, float],
    personal_metrics: Mapping[str, float],
) -> list[dict[str, str]]:
    """Return the formatted values of each metric, with the loss last. A missing one is ""."""
    names = [
        name
        for name in sorted(metrics, key=lambda name: name == "loss")
        if not (name.startswith("baseline_") or name.endswith(("_low", "_high")))
    ]
    columns = {"value": metrics, "baseline": baseline, "personal": personal_metrics}
    return [
        {"name": name, "label": format_metric_name(name)}
        | {"interval": format_metric_interval(name, metrics)}
        | {
            column: format_metric(name, values[name]) if name in values else ""
            for column, values in columns.items()
        }
        for name in names
    ]
