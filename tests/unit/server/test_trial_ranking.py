"""The Pareto front, the pairwise ranking of trials, and the class imbalance test."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mec_server.tuning.cost_model import project_errors
from mec_server.tuning.data_traits import has_label_skew, is_imbalanced
from mec_server.tuning.pareto import compute_pareto_front
from mec_server.tuning.ranking import is_clearly_better, list_contenders, rank_trials
from mec_server.tuning.state import Trial, TrialScore

OBJECTIVES = "accuracy", "memory_mib", "cpu_seconds"
AUTOFL_TABLE_3 = {
    "0032": (0.9824, 707.252, 52.782),
    "0037": (0.9826, 714.510, 56.720),
    "0038": (0.9810, 714.653, 56.625),
    "0039": (0.9824, 705.339, 52.802),
    "0044": (0.9822, 734.507, 65.311),
    "0057": (0.9808, 708.911, 51.312),
    "0071": (0.9825, 744.964, 76.580),
    "0093": (0.9822, 747.036, 77.205),
    "0095": (0.9804, 708.087, 51.691),
    "0100": (0.9807, 716.832, 56.687),
}


def test_front_of_autofl_table_3():
    points = {name: dict(zip(OBJECTIVES, row, strict=True)) for name, row in AUTOFL_TABLE_3.items()}
    expected = ["0032", "0037", "0039", "0057", "0095"]
    assert sorted(compute_pareto_front(points, OBJECTIVES)) == expected
    assert compute_pareto_front(points, OBJECTIVES, tolerance=0.1) == ["0037"]


@given(st.sets(st.tuples(*[st.integers(0, 4)] * 3), max_size=12))
def test_front_without_tolerance_is_the_non_dominated_set(rows):
    points = {row: dict(zip(OBJECTIVES, row, strict=True)) for row in rows}
    dominated = {
        a for a in rows for b in rows - {a} if b[0] >= a[0] and b[1] <= a[1] and b[2] <= a[2]
    }
    assert set(compute_pareto_front(points, OBJECTIVES)) == rows - dominated


def make_leave_out_matrix(errors):
    folds = range(len(errors))
    return np.array([[np.delete(errors, [i, j]).mean() for i in folds] for j in folds])


@given(
    honest_errors=st.lists(st.floats(0.01, 0.9), min_size=2, max_size=8),
    false_errors=st.tuples(st.floats(0, 1), st.floats(0, 1)),
)
def test_trial_preferred_by_all_honest_devices_ranks_first(honest_errors, false_errors):
    better = make_leave_out_matrix([false_errors[0], *honest_errors])
    worse = make_leave_out_matrix([false_errors[1], *np.add(honest_errors, 0.001)])
    assert rank_trials({1: better, 2: worse}) == [1, 2]


def make_score(errors, example_count=10_000):
    return TrialScore(1, {}, (1 - make_leave_out_matrix(errors)).tolist(), example_count)


def test_gain_within_the_noise_between_devices_is_not_clear():
    noisy = make_score([0.1, 0.28, 0.12, 0.26, 0.14, 0.22])
    assert not is_clearly_better(noisy, make_score([0.2] * 6), "accuracy")


def test_small_gain_is_clear_only_on_many_examples():
    better = make_score([0.18] * 5)
    assert is_clearly_better(better, make_score([0.2] * 5), "accuracy")
    assert not is_clearly_better(better, make_score([0.2] * 5, example_count=50), "accuracy")


def test_gain_in_r2_is_relative_to_the_error():
    nearly_exact, close = (make_score([error] * 5, example_count=200) for error in (1e-5, 4e-3))
    assert is_clearly_better(nearly_exact, close, "r2")
    assert not is_clearly_better(make_score([3.9e-3] * 5, example_count=200), close, "r2")


@given(false_error=st.floats(0, 1))
def test_one_device_cannot_hide_a_clear_gain(false_error):
    better = make_score([false_error, 0.1, 0.12, 0.11, 0.09, 0.1])
    assert is_clearly_better(better, make_score([0.2] * 6), "accuracy")


def test_label_skew_is_told_apart_from_sampling_noise():
    rng = np.random.default_rng(0)
    assert not has_label_skew(rng.multinomial(15, [0.1] * 10, size=10))
    assert has_label_skew(
        np.array([rng.multinomial(100, shares) for shares in rng.dirichlet([0.3] * 10, 10)])
    )


def test_one_device_cannot_make_classes_imbalanced():
    assert not is_imbalanced(np.array([[10**6, 0], *[[100, 100]] * 4]))


def test_sampling_noise_is_not_imbalance():
    assert not is_imbalanced(np.array([[2, 1], [3, 0], [1, 1]]))


def rank_by_projection(curves):
    """`curves` has a family and its errors after rounds 1 and 3, for each trial."""
    trials = [
        Trial(
            number,
            family,
            params={},
            rounds=3,
            scores=[TrialScore(1, {}, [[first_error]]), TrialScore(3, {}, [[last_error]])],
        )
        for number, (family, first_error, last_error) in enumerate(curves, 1)
    ]
    return rank_trials({t.number: project_errors(t, "loss", 200, trials) for t in trials})


def test_recovery_from_a_poor_first_round_does_not_outrank_a_better_trial():
    assert rank_by_projection([("cnn", 0.6, 0.55), ("cnn", 0.9, 0.6)]) == [1, 2]


def test_promoted_trial_still_limits_the_slope_of_a_recovering_one():
    def create_trial(number, errors_by_round):
        scores = [TrialScore(n, {}, [[error]]) for n, error in errors_by_round.items()]
        return Trial(number, "cnn", {}, rounds=scores[-1].round, scores=scores)

    trials = [create_trial(1, {1: 0.55, 3: 0.55, 9: 0.5}), create_trial(2, {1: 0.9, 3: 0.6})]
    assert project_errors(trials[1], "loss", 200, trials) == 0.6


def test_family_that_is_still_improving_outranks_one_that_has_converged():
    assert rank_by_projection([("logistic", 0.1, 0.1), ("cnn", 0.3, 0.12)]) == [2, 1]


def test_slow_trial_that_is_ahead_of_the_highest_rung_can_be_the_finalist():
    trials = [
        Trial(number, family, {}, rung=rung, scores=[TrialScore(3**rung, {}, [[error]])])
        for number, (family, rung, error) in enumerate(
            [("cnn", 1, 0.35), ("mlp", 2, 0.48), ("logistic", 1, 0.6)], 1
        )
    ]
    assert [trial.family for trial in list_contenders(trials, "loss")] == ["cnn", "mlp"]
