"""The attacks match their published definitions."""

import numpy as np
import pytest

from edge_agent.data.dataset import Dataset
from mecfl.simulator.attacks.adversary import ATTACK_NAMES
from mecfl.simulator.attacks.data_poisoning import flip_labels
from mecfl.simulator.attacks.model_poisoning import ATTACKS
from mecfl.simulator.scenario import ATTACK_HELP

OWN, HONEST = np.split(np.random.default_rng(0).normal(1, 1, (10, 50)), [4])


def craft_rows(attack_name):
    return ATTACKS[attack_name](OWN, HONEST, 1, np.random.default_rng(0))


def test_zero_gradient_cancels_the_honest_sum():
    np.testing.assert_allclose(craft_rows("zero-gradient").sum(axis=0), -HONEST.sum(axis=0))


def test_alie_shifts_every_coordinate_by_the_same_z_score():
    z_scores = (HONEST.mean(axis=0) - craft_rows("alie")) / HONEST.std(axis=0)
    np.testing.assert_allclose(z_scores, 0.4307, atol=1e-3)  # the normal quantile of 4/6


def test_min_max_distance_equals_the_honest_diameter():
    row, mean = craft_rows("min-max")[0], HONEST.mean(axis=0)
    diameter = np.linalg.norm(HONEST[:, None] - HONEST, axis=2).max()
    assert np.linalg.norm(HONEST - row, axis=1).max() == pytest.approx(diameter)
    assert (row - mean) @ mean < 0


def test_label_flip_reverses_the_classes_of_the_whole_fleet():
    flipped = flip_labels(Dataset(np.zeros((2, 1)), np.array(["a", "b"])), np.array([*"abcd"]))
    assert flipped.y.tolist() == ["d", "c"]


def test_noisy_mimic_sends_distinct_rows_near_one_honest_update():
    rows = craft_rows("noisy-mimic")
    distances = np.linalg.norm(rows[:, None] - HONEST, axis=2)
    assert (distances.argmin(axis=1) == 0).all()
    assert distances.min() > 0.1 * np.linalg.norm(HONEST[0])
    assert len(np.unique(rows, axis=0)) == len(OWN)


def test_help_text_lists_every_attack():
    assert all(f" {name}" in ATTACK_HELP for name in ATTACK_NAMES)
