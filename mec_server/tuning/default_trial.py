"""The default trial: the job that the study's job keys describe, with nothing searched.

It is trained before the search, and its model is kept. Another trial is chosen only if it is
clearly better on the validation data, so a study never ends below the default job there.
"""

import math
from collections.abc import Mapping

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.tensors.weights import Array
from mec_server.tuning.config import StudyConfig
from mec_server.tuning.cost_model import get_mean_round_seconds
from mec_server.tuning.default_space import MODEL_FORMATTERS
from mec_server.tuning.ranking import compute_error_matrix, is_clearly_better, rank_trials
from mec_server.tuning.round_budget import RoundBudget
from mec_server.tuning.search_space import SearchPoint, SearchSpace
from mec_server.tuning.state import DEFAULT_TRIAL_RUNG, StudyState, Trial
from mec_server.tuning.trials import Allocation, TrialRunner

MAX_BUDGET_FRACTION = 0.5  # of the rounds, and of the time
MAX_EPOCH_FACTOR = 8  # more local steps would let devices with different data drift apart


def train_default_trial(runner: TrialRunner, space: SearchSpace) -> None:
    """Train the default job in one segment, so that its model is the one that a job would give."""
    state, config = runner.state, runner.state.config
    if not config.has_default_trial:
        return
    job_keys = dict(config.fixed)
    if job_keys.get("model") == "mlp":  # a family, which a job would need a width for
        job_keys["model"] = space.get_initial_point("mlp").job_keys["model"]
    job = Job.parse(job_keys | {"name": config.name}, "the study")
    if not state.trials:
        family = name if (name := job.model.partition(":")[0]) in MODEL_FORMATTERS else job.model
        params = _compensate_for_fewer_rounds(job, config)
        point = SearchPoint(params, job_keys | {"model": job.model} | params)
        runner.add_trial(family, point, seed=job.seed).rung = DEFAULT_TRIAL_RUNG
        state.default_trial = 1
    if state.default_trial is None:  # an earlier release began this study
        return
    trial, budget = state.get_trial(state.default_trial), RoundBudget(runner)
    if trial.status == "paused" and not trial.rounds:
        max_rounds = int(MAX_BUDGET_FRACTION * (config.total_rounds - state.rounds_spent))
        time_limit = MAX_BUDGET_FRACTION * budget.get_remaining_seconds()
        if round_count := min(job.rounds, max_rounds):
            runner.advance_trials([Allocation(trial, round_count)], time_limit)


def continue_default_trial(
    runner: TrialRunner, parent: Trial, round_count: int, cooldown: int
) -> Allocation:
    """Give `round_count` rounds to a new trial, so that the model of the default trial is kept."""
    epoch_factor = _compute_epoch_factor(runner, parent)
    trial = runner.add_cooldown_trial(parent, round_count, cooldown)
    if epoch_factor > 1:
        assert trial.job
        trial.params = {"epochs": epoch_factor * trial.job.epochs}
        trial.job = trial.job.model_copy(update=trial.params)
    return Allocation(trial, round_count)


def should_return_to_default(runner: TrialRunner, finalist: Trial) -> bool:
    """Return whether the remaining rounds are better spent on the default trial than on `finalist`.

    A finalist that is not clearly better would not be chosen, and the default trial can catch up.
    """
    state = runner.state
    if state.default_trial is None:
        return False
    default_trial = state.get_trial(state.default_trial)
    return (
        default_trial.status == "paused"
        and default_trial.has_model
        and _compute_epoch_factor(runner, default_trial) > 1
        and not is_clearly_better(finalist.scores[-1], default_trial.scores[-1], state.metric)
    )


def _compute_epoch_factor(runner: TrialRunner, default_trial: Trial) -> int:
    """Return the multiple of its epochs that makes up for the rounds that the search has taken.

    It is limited by the time budget, the limits on costs, and half of a round's `deadline`.
    """
    config, budget = runner.state.config, RoundBudget(runner)
    round_count = budget.count_available_rounds(default_trial)
    assert default_trial.job
    # A trial with `params` has been compensated already.
    if default_trial.params or not (round_count and _can_change_epochs(default_trial.job, config)):
        return 1
    missing_rounds = min(config.total_rounds, config.max_rounds_per_trial) - default_trial.rounds
    bounds = (
        math.ceil(missing_rounds / round_count),
        budget.estimate_affordable_rounds(default_trial) / round_count,
        default_trial.job.deadline / 2 / get_mean_round_seconds(default_trial),
    )
    return int(min(MAX_EPOCH_FACTOR, *bounds))


def _can_change_epochs(job: Job, config: StudyConfig) -> bool:
    return "epochs" not in {*config.fixed, *job.family.ignored_keys}


def _compensate_for_fewer_rounds(job: Job, config: StudyConfig) -> dict[str, int]:
    """Return the job keys with which a shortened trial takes as many local steps as `job` would."""
    is_shortened = job.rounds > MAX_BUDGET_FRACTION * config.total_rounds
    if not is_shortened or not _can_change_epochs(job, config):
        return {}
    return {"epochs": round(job.epochs / MAX_BUDGET_FRACTION)}


def choose_trial(state: StudyState) -> int:
    """Return the best trial, of those that are clearly better than the default trial if any is."""
    errors_by_trial = {
        trial.number: compute_error_matrix(trial.scores[-1], state.metric)
        for trial in state.trials
        if trial.has_model
    }
    if not errors_by_trial:
        example = next((trial for trial in state.trials if trial.reason), None)
        cause = f" (trial {example.number}: {example.reason})" if example else ""
        raise MecflError(
            f"no trial produced a model{cause}; raise the limits or the budget, or widen the space"
        )
    if state.default_trial in errors_by_trial:
        errors_by_trial = _drop_inconclusive_trials(state, errors_by_trial)
    return rank_trials(errors_by_trial)[0]


def _drop_inconclusive_trials(
    state: StudyState, errors_by_trial: Mapping[int, Array]
) -> dict[int, Array]:
    """Return the trials that clearly beat the default job, or else that job's best checkpoint."""
    default_errors = {
        number: errors
        for number, errors in errors_by_trial.items()
        if state.is_default_job(state.get_trial(number))
    }
    best_default = rank_trials(default_errors)[0]
    default_scores = [state.get_trial(number).scores[-1] for number in default_errors]
    better_errors = {
        number: errors
        for number, errors in errors_by_trial.items()
        if all(
            is_clearly_better(state.get_trial(number).scores[-1], score, state.metric)
            for score in default_scores
        )
    }
    return better_errors or {best_default: default_errors[best_default]}
