"""The simulator applies built-in and user-defined attacks in the configured rounds."""

import numpy as np
import pytest

import mecfl
from mec_core.errors import ConfigError

BASE_OPTIONS = {"devices": 10, "model": "logistic", "rounds": 6, "seed": 1, "evaluate_every": 0}
USER_ATTACKS = """
flip = lambda own, honest, round, rng: -own
one_row = lambda own, honest, round, rng: honest[0] * float("nan")
too_short = lambda own, honest, round, rng: own[:, :3]
raises = lambda own, honest, round, rng: 1 / 0
"""


def run_simulation(**options):
    return mecfl.simulate(**BASE_OPTIONS | options)


@pytest.fixture
def attack_file(tmp_path):
    path = tmp_path / "user_attacks.py"
    path.write_text(USER_ATTACKS)
    return path


def test_backdoor_succeeds_without_a_defence_and_fails_with_the_oracle():
    undefended = run_simulation(attack="backdoor", defence="none")
    oracle = run_simulation(attack="backdoor", defence="oracle")
    assert undefended.backdoor_success > 0.8
    assert oracle.backdoor_success < 0.3
    assert (oracle.true_positive_rate, oracle.false_positive_rate) == (1, 0)


def test_attack_start_and_pause_select_the_active_rounds():
    result = run_simulation(attack="ipm", defence="oracle", attack_start=2, attack_pause=2)
    attacker = result.attackers[0]
    rejected = [report.round for report in result.history if not report.verdicts[attacker].accepted]
    assert rejected == [2, 3, 6]


@pytest.mark.parametrize("disabling_options", [{"attack_start": 7}, {"attack_blend": 1}], ids=str)
@pytest.mark.parametrize("attack", ["sign-flip", "ipm", "label-flip"])
def test_inactive_attack_leaves_the_model_unchanged(attack, disabling_options):
    options = {"defence": "none", "compression": "float32", "rounds": 2}
    inactive = run_simulation(attack=attack, **disabling_options, **options)
    assert inactive.model_digest == run_simulation(attack="none", **options).model_digest


@pytest.mark.parametrize("attack", ["sign-flip", "ipm", "label-flip"])
def test_attack_scale_applies_only_in_active_rounds(attack):
    options = {"defence": "none", "rounds": 2, "attack": attack, "attack_start": 2}
    plain, scaled = (run_simulation(attack_scale=scale, **options) for scale in (1, 20))
    assert scaled.history[0].digest == plain.history[0].digest
    assert scaled.accuracy < plain.accuracy


def test_noisy_labels_count_as_honest():
    assert run_simulation(attack="noisy-labels", rounds=1).true_positive_rate is None


def test_adaptive_attack_is_mostly_accepted_and_raises_the_loss():
    options = {"rounds": 5, "partition": "shards:2"}
    attacked, baseline = (run_simulation(attack=name, **options) for name in ("adaptive", "none"))
    assert attacked.true_positive_rate < 0.5
    assert attacked.metrics["loss"] > baseline.metrics["loss"]


def test_adaptive_attack_requires_weight_deltas():
    with pytest.raises(ConfigError, match="requires weight deltas"):
        run_simulation(attack="adaptive", model="forest:10,4", rounds=1)


def test_published_rafl_rejects_honest_updates_in_every_round():
    result = run_simulation(attack="none", defence="rafl-paper", rounds=11)
    assert not any(all(v.accepted for v in report.verdicts.values()) for report in result.history)


def test_user_attack_matches_the_equivalent_built_in_attack(attack_file):
    user_defined = run_simulation(attack=f"{attack_file}:flip", defence="none")
    built_in = run_simulation(attack="sign-flip", defence="none")
    assert user_defined.model_digest == built_in.model_digest


def test_user_attack_may_return_one_non_finite_row(attack_file):
    assert run_simulation(attack=f"{attack_file}:one_row", rounds=1).true_positive_rate == 1


@pytest.mark.parametrize(
    "attack, expected_message",
    [
        ("{}:too_short", "returned shape"),
        ("{}:raises", "failed in round 1: ZeroDivisionError"),
        ("{}:missing", "has no function missing"),
        ("{}.not.py:flip", "does not exist"),
        ("sing-flip", "unknown attack"),
    ],
)
def test_invalid_attack_raises_an_error_with_its_cause(attack_file, attack, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        run_simulation(attack=attack.format(attack_file))


@pytest.mark.parametrize("attack", ["backdoor-stripe", "backdoor-pattern", "backdoor-column"])
def test_default_defence_stops_backdoors_of_any_shape(attack, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(2000) % 5
    grid = np.linspace(0, np.pi, 16)
    waves = np.cos(np.arange(3)[:, None] * grid)
    coefficients = rng.normal(size=(5, 3, 3))[labels] + rng.normal(0, 0.7, (2000, 3, 3))
    images = 80 + 15 * waves.T @ coefficients @ waves + rng.normal(0, 5, (2000, 16, 16))
    np.savez(tmp_path / "images.npz", x=images.clip(0, 255).astype(np.uint8), y=labels)
    options = {"data": tmp_path / "images.npz", "attack": attack, "attackers": 0.2, "epochs": 4}
    defended = run_simulation(**options)
    assert run_simulation(defence="none", **options).backdoor_success > 0.5
    assert defended.backdoor_success < 0.2
    assert defended.false_positive_rate == 0


@pytest.mark.parametrize("seed", range(4))
def test_one_of_four_devices_with_shifted_labels_is_rejected(tmp_path, seed):
    """The honest devices then never raise the bias that it raises, although they have the class."""
    rng, class_means = np.random.default_rng(seed), np.array([[0, 0, 0], [3, 0, 2], [0, 3, -2]])
    for index in range(4):
        classes = rng.integers(3, size=2000)
        features = np.float32(class_means[classes] + rng.normal(size=(2000, 3)))
        np.savez(tmp_path / f"pi{index}.npz", x=features, y=(classes + (index == 0)) % 3)
    result = mecfl.simulate(data=tmp_path, partition="files", attack="none", rounds=15, seed=seed)
    for report in result.history[-10:]:
        assert [name for name, each in report.verdicts.items() if not each.accepted] == ["pi0"]
