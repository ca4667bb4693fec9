"""The tasks that a job can name."""

from collections.abc import Mapping

from mec_core.errors import ConfigError
from mec_core.tasks.anomaly import AnomalyTask
from mec_core.tasks.base import Task
from mec_core.tasks.classification import ClassificationTask
from mec_core.tasks.forecast import ForecastTask
from mec_core.tasks.regression import RegressionTask

TASKS: dict[str, Task] = {
    task.name: task
    for task in (ClassificationTask(), RegressionTask(), ForecastTask(), AnomalyTask())
}


def validate_task_name(name: str) -> str:
    """Return `name`, or raise `ValueError` as a pydantic validator must."""
    if name not in TASKS:
        raise ValueError(f"should be {' or '.join(map(repr, TASKS))}")
    return name


def get_task(name: str) -> Task:
    """Return the task called `name`, or raise `ConfigError`."""
    try:
        return TASKS[validate_task_name(name)]
    except ValueError as error:
        raise ConfigError(f"task = {name!r:.60}: {error}") from None


def get_primary_metric_name(metrics: Mapping[str, float]) -> str:
    """Return the first registered task's primary metric that `metrics` contains, or ""."""
    names = (task.primary_metric for task in TASKS.values())
    return next((name for name in names if name in metrics), "")


def get_primary_metric(metrics: Mapping[str, float]) -> float | None:
    return metrics.get(get_primary_metric_name(metrics))


def get_score_label(metrics: Mapping[str, float]) -> str:
    """Return the display name of the metric that `get_primary_metric` selects from `metrics`."""
    name = get_primary_metric_name(metrics)
    return next((t.primary_metric_label for t in TASKS.values() if t.primary_metric == name), "")
