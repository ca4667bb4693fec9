"""Studies as JSON-compatible data, for the command line and the dashboard."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from mec_core.errors import MecflError
from mec_core.tasks.registry import get_primary_metric, get_task
from mec_server.tuning.config import is_maximised
from mec_server.tuning.state import LocalBaseline, StudyState, Trial
from mec_server.tuning.study_store import StudyStore

StudyStatus = dict[str, Any]


def list_study_statuses(
    studies_directory: Path, wait_reasons: Mapping[str, str]
) -> list[StudyStatus]:
    """Return the status of each readable study, sorted by name."""
    statuses = []
    for store in StudyStore.list_stores(studies_directory):
        with suppress(OSError, MecflError):  # `mecfl tune` reports the error
            statuses.append(load_study_status(store, wait_reasons))
    return sorted(statuses, key=lambda status: status["name"])


def load_study_status(store: StudyStore, wait_reasons: Mapping[str, str]) -> StudyStatus:
    """Return a study's status. Its nested values are cached, and must not be modified."""
    file_stat = store.state_path.stat()
    status = _load_cached_status(store.directory, (file_stat.st_mtime_ns, file_stat.st_ino))
    if reason := wait_reasons.get(status["name"]):
        return status | {"state": "waiting", "detail": reason}
    return dict(status)


@lru_cache(64)
def _load_cached_status(directory: Path, file_version: tuple[int, int]) -> StudyStatus:
    """`file_version` serves only as part of the cache key."""
    return build_study_status(StudyStore(directory).load_state())


def build_study_status(state: StudyState) -> StudyStatus:
    """Return the object that `mecfl tune --json` prints."""
    config, front = state.config, state.compute_front()
    task = get_task(config.initialisation_job.task)
    trials = [_build_trial_status(trial, trial.number in front) for trial in state.trials]
    return {
        "name": config.name,
        "cluster": config.cluster,
        "state": state.status,
        "detail": state.detail,
        "accuracy": get_primary_metric(state.test_metrics or {}),
        "test": state.test_metrics,
        "quality": state.test_quality,
        "warning": task.format_warning(state.test_metrics or {}, state.test_quality),
        "rounds_spent": state.rounds_spent,
        "budget_rounds": config.total_rounds,
        "seconds_spent": state.seconds_spent,
        "epsilon": state.epsilon,
        "objectives": [
            {"name": name, "direction": "max" if is_maximised(name) else "min"}
            for name in state.objectives
        ],
        "chosen": state.chosen_trial,
        "choice_reason": _describe_choice(state),
        "default_trial": state.default_trial,
        "pareto": [trials[number - 1] for number in front],
        "left_out": dict(state.excluded_families),
        "baselines": list(map(_build_baseline_status, state.baselines or ())),
        "trials": trials,
        "deployment_request_id": state.deployment_request_id or None,
    }


def _describe_choice(state: StudyState) -> str | None:
    if state.chosen_trial is None:
        return None
    subject, number = f"Trial {state.chosen_trial}", state.default_trial
    if state.is_default_job(trial := state.get_trial(state.chosen_trial)):
        exception = " with more epochs in fewer rounds" if trial.params else ""
        settings = f"the default job's settings{exception}"
        return f"{subject} has {settings}, and no other trial was clearly better."
    reason = f"{subject} wins the most pairwise comparisons of validation scores"
    if number and state.get_trial(number).has_model:
        return f"{reason}, among the trials that clearly beat the default job (trial {number})."
    return f"{reason}."


def _build_trial_status(trial: Trial, is_on_front: bool) -> dict[str, Any]:
    return {
        "number": trial.number,
        "state": trial.status,
        "family": trial.family,
        "model": trial.job.model if trial.job else trial.family,
        "params": {name.rpartition(".")[2]: value for name, value in trial.params.items()},
        "rounds": trial.rounds,
        "values": trial.values,
        "pareto": is_on_front,
        "reason": trial.reason,
    }


def _build_baseline_status(baseline: LocalBaseline) -> dict[str, Any]:
    return {
        "device": baseline.device,
        "seconds": baseline.seconds,
        "cpu_seconds": baseline.cpu_seconds,
        "memory_mib": baseline.memory_mib,
        "alone": baseline.local_score,
        "together": baseline.federated_score,
    }
