"""What the dashboard and the plots add to a study's status."""

from collections.abc import Mapping
from typing import Any

from mec_core.tasks.metric_format import PERCENT_METRICS

OUTLIER_FACTOR = 10  # times the range of the best three quarters of the trials
MIN_TRIAL_COUNT = 4


def build_study_view(study: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **study,
        "outliers": list_outlier_trials(study),
        "percent_metrics": sorted(PERCENT_METRICS),
    }


def list_outlier_trials(study: Mapping[str, Any]) -> list[int]:
    """Return the numbers of the trials that are so bad that they would compress the score's axis.

    `study` is a result of `build_study_status`. The chosen trial is never an outlier.
    """
    objective = study["objectives"][0]
    sign = -1 if objective["direction"] == "max" else 1
    error_by_trial = {
        trial["number"]: sign * value
        for trial in study["trials"]
        if (value := trial["values"].get(objective["name"])) is not None
    }
    errors = sorted(error_by_trial.values())
    if len(errors) < MIN_TRIAL_COUNT:
        return []
    spread = errors[3 * (len(errors) - 1) // 4] - errors[0]
    return [
        number
        for number, error in error_by_trial.items()
        if spread and error > errors[0] + OUTLIER_FACTOR * spread and number != study["chosen"]
    ]
