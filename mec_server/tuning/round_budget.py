"""The rounds and the time that remain of a study's budget."""

import math

from mec_server.tuning.cost_model import get_mean_round_seconds
from mec_server.tuning.cost_tracker import estimate_rounds_within_limits
from mec_server.tuning.state import Trial
from mec_server.tuning.trials import TrialRunner

USABLE_TIME_FRACTION = 0.95  # of the remaining time, since round times vary


class RoundBudget:
    """In each method, `fraction` is how much of the search's budget may be spent by the end.

    The search's budget is what the default trial has left of the study's.
    """

    def __init__(self, runner: TrialRunner) -> None:
        self._runner = runner
        self._config = runner.state.config
        # Reserved for the local baselines.
        self.baseline_round_count = min(5, 1 + self._config.total_rounds // 100)
        number = runner.state.default_trial
        default_trial = runner.state.get_trial(number) if number else Trial(0, "", {})
        self._default_seconds = default_trial.costs.get("seconds", 0)
        self.search_rounds = self._config.total_rounds - default_trial.rounds
        self.search_seconds = self._config.total_seconds - self._default_seconds

    def get_remaining_rounds(self, fraction: float) -> float:
        reserved_rounds = max((1 - fraction) * self.search_rounds, self.baseline_round_count)
        return self._config.total_rounds - reserved_rounds - self._runner.state.rounds_spent

    def get_remaining_seconds(self, fraction: float = 1) -> float:
        return self._default_seconds + fraction * self.search_seconds - self._runner.seconds_spent

    def count_available_rounds(
        self, trial: Trial, fraction: float = 1, planned_rounds: int = 0
    ) -> int:
        """Return how many more rounds `trial` can have within all budgets and limits.

        `planned_rounds` are assigned to other trials, and not yet counted as spent.
        """
        bounds = (
            self.get_remaining_rounds(fraction) - planned_rounds,
            self._config.max_rounds_per_trial - trial.rounds,
            self.estimate_affordable_rounds(trial, fraction),
        )
        return max(0, int(min(bounds)))

    def estimate_affordable_rounds(self, trial: Trial, fraction: float = 1) -> float:
        """Return how many more rounds of `trial` fit the time budget and the limits on costs."""
        if not trial.rounds:
            return math.inf
        usable_seconds = USABLE_TIME_FRACTION * self.get_remaining_seconds(fraction)
        reserved_rounds = self.baseline_round_count if fraction == 1 else 0
        return min(
            usable_seconds / get_mean_round_seconds(trial) - reserved_rounds,
            estimate_rounds_within_limits(self._config.limits, trial.costs, trial.rounds),
        )
