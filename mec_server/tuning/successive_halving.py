"""Allocation of a study's budget by successive halving (Jamieson and Talwalkar, 2016).

Many trials are trained for a few rounds (rung 0). The best third are promoted to the next rung,
which has three times as many rounds. The best trial then gets the remaining budget.
Every decision is a function of the stored state, so a study can resume.
"""

import math
from collections.abc import Sequence

from mec_core.tensors.weights import Array
from mec_server.tuning.config import MAX_TRIAL_BUDGET, is_maximised
from mec_server.tuning.cost_model import (
    estimate_round_seconds,
    get_mean_round_seconds,
    project_errors,
)
from mec_server.tuning.cost_tracker import find_exceeded_limit
from mec_server.tuning.default_trial import continue_default_trial, should_return_to_default
from mec_server.tuning.ranking import compute_trimmed_value, list_contenders, rank_trials
from mec_server.tuning.round_budget import RoundBudget
from mec_server.tuning.sampler import propose_trial
from mec_server.tuning.search_space import SearchSpace
from mec_server.tuning.state import Trial
from mec_server.tuning.trials import Allocation, TrialRunner

RUNG_BUDGET_FRACTIONS = 0.25, 0.38, 0.52  # of each budget, spent by the end of each rung
FINAL_BUDGET_FRACTION = 1 - RUNG_BUDGET_FRACTIONS[-1]
FINAL_RUNG = len(RUNG_BUDGET_FRACTIONS)
RUNG_OVERRUN_FRACTION = 0.15  # added to a rung's fraction until it has two trials to compare
REDUCTION_FACTOR = 3
ROUNDS_WITHOUT_HALVING = 20  # for each trial, as in AutoFL
MIN_AFFORDABLE_ROUNDS = 30  # a trial starts only if the final phase has time for this many
MAX_CONSECUTIVE_UNSTARTED_TRIALS = 30
MAX_INITIAL_FAILURES = 8  # with no success, this many failures are attributed to the fleet
COOLDOWN_FRACTION = 0.3  # of the final model's rounds
MAX_FINALISTS = 2  # the second gets only the budget that the first did not use


class SuccessiveHalving:
    def __init__(self, runner: TrialRunner, space: SearchSpace) -> None:
        self._runner = runner
        self._space = space
        self._state = runner.state
        self._config = config = runner.state.config
        self._budget = RoundBudget(runner)
        if config.halving:
            first_rung_rounds = min(REDUCTION_FACTOR, max(1, config.total_rounds // 50))
            rung_rounds = [first_rung_rounds * REDUCTION_FACTOR**rung for rung in range(FINAL_RUNG)]
        else:
            rung_rounds = [min(ROUNDS_WITHOUT_HALVING, config.total_rounds // 2)]
        self._rung_rounds = [min(rounds, config.max_rounds_per_trial) for rounds in rung_rounds]
        self._rung_fractions = RUNG_BUDGET_FRACTIONS if config.halving else (1,)

    def run(self) -> None:
        """Run the remaining rungs, and then train the finalists."""
        state, budget = self._state, self._budget
        while state.rung < len(self._rung_rounds):
            while allocations := self._plan_rung_allocations():
                rung_seconds = budget.get_remaining_seconds(self._rung_fractions[state.rung])
                time_limit = max(rung_seconds, budget.get_remaining_seconds() / 10)
                self._runner.advance_trials(allocations, time_limit)
                self._record_first_rung_values()
            state.rung += 1
        while self._config.halving and (allocation := self._plan_final_allocation()):
            round_seconds = get_mean_round_seconds(allocation.trial)
            reserved_seconds = (1 + budget.baseline_round_count) * round_seconds
            time_limit = budget.get_remaining_seconds() - reserved_seconds
            self._runner.advance_trials([allocation], time_limit)
        for trial in self._list_paused_trials():
            trial.status = "stopped"

    def _plan_rung_allocations(self) -> list[Allocation]:
        """Plan as many segments as can run concurrently, with interrupted trials first."""
        rung, allocations = self._state.rung, list[Allocation]()
        pending_trials = [
            trial
            for trial in self._list_paused_trials()
            if trial.rung == rung and (trial.interruptions or not trial.rounds)
        ]
        select_trial = self._promote_trial if rung else self._create_trial
        while len(allocations) < self._runner.backend.parallelism:
            planned_rounds = sum(allocation.round_count for allocation in allocations)
            trial = pending_trials.pop() if pending_trials else select_trial(planned_rounds)
            if trial is None:
                break
            available = self._budget.count_available_rounds(trial, planned_rounds=planned_rounds)
            if (round_count := min(self._count_rounds_to_rung(trial), available)) > 0:
                allocations.append(Allocation(trial, round_count))
            elif not trial.rounds:
                trial.status, trial.reason = "excluded", "the study's budget is exhausted"
        return allocations

    def _create_trial(self, planned_rounds: int) -> Trial | None:
        """Add trials until one can start. Returns None when rung 0 is complete."""
        state, budget = self._state, self._budget
        has_candidate = planned_rounds or any(trial.has_model for trial in state.trials)
        fraction = self._rung_fractions[0] if has_candidate else 1
        if self._config.budget_trials:  # requested trials may use the later rungs' budget too
            fraction = max(fraction, RUNG_BUDGET_FRACTIONS[-1])
        for _ in range(MAX_CONSECUTIVE_UNSTARTED_TRIALS):
            if (
                self._should_stop_sampling()
                or budget.get_remaining_rounds(fraction) - planned_rounds < self._rung_rounds[0]
                or (state.trials and budget.get_remaining_seconds(fraction) <= 0)
            ):
                break
            family, point = propose_trial(state, self._space)
            if any((t.family, t.params) == (family, point.params) for t in state.trials):
                continue
            trial = self._runner.add_trial(family, point)
            if trial.status == "excluded":
                continue
            if (reason := self._find_exclusion_reason(trial)) is None:
                return trial
            trial.status, trial.reason = "excluded", reason
        return None

    def _should_stop_sampling(self) -> bool:
        trials = self._state.trials
        started_count = sum(trial.status != "excluded" or trial.rounds > 0 for trial in trials)
        recent_trials = trials[-MAX_CONSECUTIVE_UNSTARTED_TRIALS:]
        unstarted_count = sum(t.status != "paused" and not t.rounds for t in recent_trials)
        failed_count = sum(trial.status == "failed" for trial in trials)
        return (
            started_count >= (self._config.budget_trials or MAX_TRIAL_BUDGET)
            or len(trials) >= 2 * MAX_TRIAL_BUDGET
            or unstarted_count == MAX_CONSECUTIVE_UNSTARTED_TRIALS
            or (failed_count >= MAX_INITIAL_FAILURES and not any(t.has_model for t in trials))
        )

    def _find_exclusion_reason(self, trial: Trial) -> str | None:
        """Predict from earlier trials whether a new one would exceed a limit or the time budget."""
        assert trial.job
        config, trials = self._config, self._state.trials
        for other in trials:
            is_same_size = other.job and other.job.memory_settings == trial.job.memory_settings
            if is_same_size and (cost := find_exceeded_limit(config.peak_limits, other.costs)):
                return f"same size as trial {other.number}, which exceeded the limit on {cost}"
        round_seconds = estimate_round_seconds(trial, trials)
        if round_seconds > config.limits.get("seconds", math.inf):
            return f"one round is estimated at {round_seconds:.3g} s, over the limit on seconds"
        round_count = min(MIN_AFFORDABLE_ROUNDS, config.max_rounds_per_trial)
        if round_seconds * round_count > self._budget.search_seconds * FINAL_BUDGET_FRACTION:
            return f"{round_count} rounds of about {round_seconds:.3g} s do not fit budget_minutes"
        return None

    def _promote_trial(self, planned_rounds: int) -> Trial | None:
        """Promote the best trial of the rung below. Returns None when this rung is complete."""
        rung, trials = self._state.rung, self._state.trials
        promoted = [trial for trial in trials if trial.rung == rung]
        lower_rung_size = sum(trial.rung >= rung - 1 and trial.rounds > 0 for trial in trials)
        if len(promoted) >= max(2, math.ceil(lower_rung_size / REDUCTION_FACTOR)):
            return None
        fraction = self._rung_fractions[rung] + (RUNG_OVERRUN_FRACTION if len(promoted) < 2 else 0)

        def is_affordable(trial: Trial) -> bool:
            available = self._budget.count_available_rounds(trial, fraction, planned_rounds)
            return 0 < self._count_rounds_to_rung(trial) <= 1.5 * available

        lower_rung = [trial for trial in self._list_paused_trials() if trial.rung == rung - 1]
        ranked_trials = self._sort_by_projected_error(lower_rung)
        candidates = list(filter(is_affordable, ranked_trials))
        # A rung that the best trial is too slow for would only compare worse ones.
        if not candidates or not (promoted or candidates[0] is ranked_trials[0]):
            return None
        # Every second promotion prefers a family that has none, since some start slowly.
        if len(promoted) % 2:
            promoted_families = {trial.family for trial in promoted}
            candidates.sort(key=lambda trial: trial.family in promoted_families)
        candidates[0].rung = rung
        return candidates[0]

    def _plan_final_allocation(self) -> Allocation | None:
        """Plan a finalist's next segment. Each adds half its rounds, until the cooldown."""
        runner, min_segment_rounds = self._runner, self._rung_rounds[1]
        while trial := self._select_finalist():
            assert trial.job
            if trial.parent is not None:  # a crash or a budget ended its only segment early
                runner.abort_trial(trial, "its cooldown was interrupted")
                if not trial.has_model:
                    self._state.get_trial(trial.parent).status = "paused"
                continue
            available = self._budget.count_available_rounds(trial)
            if available and trial.job.privacy_unit:
                plan = runner.load_start_checkpoint(trial).plan
                available = runner.privacy_budget.count_affordable_rounds(plan, available)
            cooldown = min(available, math.ceil(COOLDOWN_FRACTION * (trial.rounds + available)))
            if available and trial.number == self._state.default_trial:
                return continue_default_trial(runner, trial, available, cooldown)
            before_cooldown = available - cooldown
            if before_cooldown > trial.rounds / 10 and not self._has_plateaued(trial):
                round_count = trial.rounds // 2
                if trial.job.privacy_unit:  # a crash wastes the ε of a whole segment
                    round_count = min(round_count, self._config.total_rounds // 10)
                return Allocation(trial, min(before_cooldown, max(min_segment_rounds, round_count)))
            if should_return_to_default(runner, trial):
                self._state.get_trial(self._state.default_trial or 0).rung = FINAL_RUNG
            elif round_count := min(available, max(min_segment_rounds, trial.rounds * 2 // 3)):
                cooldown_trial = runner.add_cooldown_trial(trial, round_count, round_count)
                return Allocation(cooldown_trial, round_count)
            trial.status = "done"
        return None

    def _select_finalist(self) -> Trial | None:
        """Return the unfinished finalist, or else promote the best contender."""
        finalists = [trial for trial in self._state.trials if trial.rung == FINAL_RUNG]
        if unfinished := [trial for trial in finalists if trial.status == "paused"]:
            return unfinished[-1]
        finished_count = sum(trial.parent is not None and trial.has_model for trial in finalists)
        # A second finalist is trained only if its rounds can more than double.
        candidates = [
            trial
            for trial in self._list_paused_trials()
            if trial.has_model
            and self._budget.count_available_rounds(trial) > (trial.rounds if finished_count else 0)
        ]
        if finished_count >= MAX_FINALISTS or not candidates:
            return None
        best_trial = self._sort_by_projected_error(list_contenders(candidates, self._state.metric))[
            0
        ]
        best_trial.rung = FINAL_RUNG
        return best_trial

    def _has_plateaued(self, trial: Trial) -> bool:
        """Return whether neither of the last two scores improved on the earlier ones."""
        if self._config.initialisation_job.privacy_unit:  # the scores are too noisy to tell
            return False
        metric = self._state.metric
        sign = 1 if is_maximised(metric) else -1
        values = [sign * score.metrics[metric] for score in trial.scores]
        return len(values) > 5 and max(values[-2:]) <= max(values[:-2])

    def _sort_by_projected_error(self, trials: Sequence[Trial]) -> list[Trial]:
        errors = {t.number: self._project_final_errors(t) for t in trials if t.has_model}
        return [self._state.get_trial(number) for number in rank_trials(errors)]

    def _project_final_errors(self, trial: Trial) -> Array:
        """Project errors over the rounds that `trial` would get as a finalist: fewer if slow."""
        extra_rounds = min(
            self._budget.count_available_rounds(trial),
            FINAL_BUDGET_FRACTION * self._budget.search_rounds,
            FINAL_BUDGET_FRACTION * self._budget.search_seconds / get_mean_round_seconds(trial),
        )
        extra_rounds = 0 if trial.status == "done" else int(extra_rounds)
        return project_errors(trial, self._state.metric, extra_rounds, self._state.trials)

    def _record_first_rung_values(self) -> None:
        metric = self._state.metric
        for trial in self._state.trials:
            if trial.has_model and not trial.first_rung_values:
                error = compute_trimmed_value(self._project_final_errors(trial))
                projected_value = 1 - error if is_maximised(metric) else error
                trial.first_rung_values = trial.values | {metric: projected_value}

    def _count_rounds_to_rung(self, trial: Trial) -> int:
        assert trial.job
        return min(self._rung_rounds[self._state.rung], trial.job.rounds) - trial.rounds

    def _list_paused_trials(self) -> list[Trial]:
        return [trial for trial in self._state.trials if trial.status == "paused"]
