"""Ranking of trials that tolerates one fold of devices with false scores.

Entry (i, j) of a leave-out matrix is a metric with folds i and j omitted. Two trials are compared
without the fold that most favours each. A dishonest fold is then either omitted, or no more
extreme than an honest one.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from mec_core.tasks.metric_format import PROPORTION_METRICS
from mec_core.tensors.weights import Array
from mec_server.tuning.config import is_maximised
from mec_server.tuning.state import DEFAULT_TRIAL_RUNG, Trial, TrialScore

MIN_STANDARD_ERRORS = 2


def find_extreme_folds(matrix: Array) -> tuple[int, int]:
    """Return the folds whose omission gives the lowest and the highest value."""
    return int(matrix.diagonal().argmin()), int(matrix.diagonal().argmax())


def compute_trimmed_value(matrix: Array) -> float:
    """Return a leave-out matrix's value with both extreme folds omitted."""
    return float(matrix[find_extreme_folds(matrix)])


def compute_error_matrix(score: TrialScore, metric: str) -> Array:
    """Convert the score's leave-out matrix to positive errors, of which lower is better."""
    matrix: Array = np.array(score.leave_out_matrix)
    return (1 - matrix if is_maximised(metric) else matrix).clip(1e-9)


def is_clearly_better(score: TrialScore, other_score: TrialScore, metric: str) -> bool:
    """Return whether `score` is better by more than the noise of the validation data.

    The gain must exceed `MIN_STANDARD_ERRORS` by the jackknife over the folds, without the two
    extreme ones, so that a dishonest fold cannot inflate the estimate. A few small folds can agree
    by chance, so it must also exceed one standard error of sampling the examples.
    """
    other_errors = compute_error_matrix(other_score, metric)
    difference = other_errors - compute_error_matrix(score, metric)
    inner_values = np.sort(difference.diagonal())[1:-1]
    spread = inner_values.std(ddof=1) if len(inner_values) > 1 else 0
    fold_noise = MIN_STANDARD_ERRORS * math.sqrt(len(difference) - 1) * spread
    # One example's deviation: that of a Poisson count, or of a squared normal error.
    error = compute_trimmed_value(other_errors)
    deviation = math.sqrt(error) if metric in PROPORTION_METRICS else math.sqrt(2) * error
    sampling_noise = deviation / math.sqrt(max(1, other_score.example_count))
    return bool(compute_trimmed_value(difference) > max(fold_noise, sampling_noise))


def rank_trials(errors_by_trial: Mapping[int, Array]) -> list[int]:
    """Return the trial numbers, best first, by pairwise wins minus losses (Copeland's method).

    Ties go to the lower trimmed error, and then to the later trial.
    """
    net_wins = dict.fromkeys(errors_by_trial, 0.0)
    for first, second in itertools.combinations(errors_by_trial, 2):
        difference = compute_trimmed_value(errors_by_trial[second] - errors_by_trial[first])
        outcome = np.sign(round(difference, 9))
        net_wins[first] += outcome
        net_wins[second] -= outcome

    def get_sort_key(number: int) -> tuple[float, float, int]:
        return -net_wins[number], compute_trimmed_value(errors_by_trial[number]), -number

    return sorted(errors_by_trial, key=get_sort_key)


def list_contenders(trials: Sequence[Trial], metric: str) -> list[Trial]:
    """Return the trials that may become the finalist.

    They are the default trial, those of the highest rung, and any that is ahead of that rung with
    fewer rounds. Such a trial was too slow to be promoted, or the promoted ones have got worse.
    """
    top_rung = max(trial.rung for trial in trials)
    errors = {t.number: compute_error_matrix(t.scores[-1], metric) for t in trials}
    top_errors = [errors[trial.number] for trial in trials if trial.rung == top_rung]
    return [
        trial
        for trial in trials
        if trial.rung in (top_rung, DEFAULT_TRIAL_RUNG)
        or all(compute_trimmed_value(other - errors[trial.number]) > 0 for other in top_errors)
    ]
