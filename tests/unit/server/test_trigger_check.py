"""The backdoor check, on updates that are sums of outer products of errors and inputs."""

import numpy as np
import pytest
from support.round_updates import make_round_updates

from mec_core.tensors.weights import Layout, TensorSpec
from mec_server.defence.rafl import trigger_check, trigger_score
from mec_server.defence.rafl.input_sketch import WeightMatrix, select_weight_matrices
from mec_server.defence.rafl.trigger_check import (
    MAX_SCORE,
    compute_trigger_trust,
    update_trigger_scores,
)

UNIT_COUNT, INPUT_COUNT, EXAMPLE_COUNT = 30, 200, 100
LAYOUT = Layout((TensorSpec("weight", (UNIT_COUNT, INPUT_COUNT)),))
INPUT_BASIS = np.random.default_rng(0).normal(size=(12, INPUT_COUNT)) / 12**0.5
TRIGGERS = {
    "patch": 4.0 * (np.arange(INPUT_COUNT) // 4 == 20),
    "stripe": 3.0 * (np.arange(INPUT_COUNT) % 20 == 3),
    "pattern": np.random.default_rng(1).choice((-0.6, 0.6), INPUT_COUNT),
}


def compute_update(rng, trigger=None, example_count=EXAMPLE_COUNT, noise_level=0.2):
    inputs = rng.normal(size=(example_count, len(INPUT_BASIS))) @ INPUT_BASIS
    inputs += rng.normal(0, noise_level, inputs.shape)
    errors = rng.normal(size=(example_count, UNIT_COUNT))
    if trigger is not None:  # poisoned examples share a label, and so an error
        inputs[:30] += trigger
        errors[:30] = np.cos(np.arange(UNIT_COUNT))
    return (errors.T @ inputs).ravel()


def compute_scores(rows, means=None, relative_norm=1, first_example_count=60, **fields):
    means = np.zeros(len(rows)) if means is None else means
    round_updates = make_round_updates(
        rows, LAYOUT, encoding="int4", example_counts={0: first_example_count}, **fields
    )
    rng, ones = np.random.default_rng(0), np.ones(len(rows))
    return update_trigger_scores(round_updates, means, ones, relative_norm * ones, rng)


@pytest.mark.parametrize("trigger_name", TRIGGERS)
@pytest.mark.parametrize("device_count, attacker_count", [(10, 2), (50, 10)])
def test_only_updates_with_a_trigger_lose_trust(device_count, attacker_count, trigger_name):
    rng, is_attacker = np.random.default_rng(2), np.arange(device_count) < attacker_count
    rows = [compute_update(rng, TRIGGERS[trigger_name] if flag else None) for flag in is_attacker]
    assert compute_trigger_trust(compute_scores(rows)).tolist() == (~is_attacker).tolist()


def test_large_update_few_examples_and_a_noisy_sensor_are_not_rejected():
    rng = np.random.default_rng(3)
    rows = [compute_update(rng) for _ in range(8)]
    rows[0] *= 100
    rows += [compute_update(rng, example_count=10), compute_update(rng, noise_level=0.4)]
    assert compute_trigger_trust(compute_scores(rows)).all()


def test_late_attacker_is_rejected_at_once_and_recovers_after_it_stops():
    rng, means, trust = np.random.default_rng(4), np.zeros(10), []
    for trigger in [None] * 3 + [TRIGGERS["patch"]] * 5 + [None] * 6:
        rows = [compute_update(rng, trigger), *(compute_update(rng) for _ in range(9))]
        trust.append(compute_trigger_trust(compute_scores(rows, means))[0])
    assert trust[:9] == [1] * 3 + [0] * 6
    assert trust[-1] == 1
    assert means.max() <= MAX_SCORE


def test_score_of_a_small_update_is_reduced_in_proportion_to_its_norm():
    rng = np.random.default_rng(2)
    rows = [compute_update(rng, TRIGGERS["stripe"]), *(compute_update(rng) for _ in range(9))]
    full_score, reduced_score = (compute_scores(rows, relative_norm=n)[0] for n in (0.5, 0.25))
    assert reduced_score == pytest.approx(full_score / 2)


def test_score_of_an_update_with_few_examples_is_reduced_in_proportion_to_their_count():
    rng = np.random.default_rng(2)
    rows = [compute_update(rng, TRIGGERS["stripe"]), *(compute_update(rng) for _ in range(9))]
    full_score, reduced_score = (compute_scores(rows, first_example_count=n)[0] for n in (60, 30))
    assert reduced_score == pytest.approx(full_score / 2)


def test_few_examples_do_not_reduce_the_score_unless_they_reduce_the_weight():
    rng = np.random.default_rng(2)
    rows = [compute_update(rng, TRIGGERS["stripe"]), *(compute_update(rng) for _ in range(9))]
    scores = compute_scores(rows, first_example_count=1, is_weighted_by_examples=False)
    assert scores.tolist() == compute_scores(rows).tolist()


def test_a_round_in_which_most_scores_are_high_is_not_scored(monkeypatch):
    scores = np.array([1, 1, 9, 9, 9.0])
    monkeypatch.setattr(trigger_check, "compute_trigger_scores", lambda *_: scores)
    rows = [compute_update(np.random.default_rng(seed)) for seed in range(5)]
    assert compute_scores(rows, np.full(5, 1.5)).tolist() == [1.5] * 5


def test_round_of_two_updates_is_judged_by_the_history():
    rows = [compute_update(np.random.default_rng(seed)) for seed in range(2)]
    assert compute_scores(rows, np.array([9.0, 0.0])).tolist() == [9, 0]


def test_majority_of_unchanged_layers_rejects_no_update():
    rows = [compute_update(np.random.default_rng(5)), *np.zeros((4, LAYOUT.size))]
    assert compute_scores(rows).tolist() == [1] * 5


def test_first_and_widest_layers_are_selected():
    shapes = (8, 1, 5, 5), (8,), (16, 8, 5, 5), (64, 784), (10, 64)
    layout = Layout(tuple(TensorSpec(str(index), shape) for index, shape in enumerate(shapes)))
    assert select_weight_matrices(layout) == [WeightMatrix(0, 8, 25), WeightMatrix(3408, 64, 784)]
    assert select_weight_matrices(Layout((TensorSpec("weight", (2, 5)),))) == []


def test_residual_energies_equal_those_of_a_direct_ridge_regression():
    """Three updates share a direction, so each is regressed on the other seven."""
    rng = np.random.default_rng(6)
    sketches = rng.normal(size=(10, 4, 100)) / 20
    sketches[:3, 0] += rng.normal(size=100) / 5
    combinations = np.tile(np.eye(4)[:1], (10, 1, 1))
    energies = trigger_score.compute_residual_energies(sketches, combinations)
    others, ridge = sketches[3:].reshape(-1, 100), trigger_score.RIDGE * 10 / 100
    hat = others.T @ np.linalg.solve(others @ others.T + ridge * np.eye(28), others)
    residual_grams = sketches[:3] @ (np.eye(100) - hat) @ sketches[:3].swapaxes(1, 2)
    np.testing.assert_allclose(energies[:3], np.linalg.eigvalsh(residual_grams))
