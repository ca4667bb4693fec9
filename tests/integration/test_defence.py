"""The default defence, on small federations that train a linear model."""

import numpy as np
import pytest
from support.defence_federations import (
    CLASS_COUNT,
    IMAGE_WIDTH,
    LOGISTIC_LAYOUT,
    SoftmaxFederation,
    TableFederation,
    get_signals,
)
from support.round_updates import EXAMPLE_COUNT, make_round_updates, run_defence

from mec_core.reasons import ReasonCode
from mecfl.simulator.attacks.model_poisoning import ATTACKS, craft_bloc, craft_sign_flip


@pytest.mark.parametrize("device_count", [3, 10])
def test_aggregate_of_an_honest_fleet_with_device_offsets_is_the_mean(device_count):
    federation = SoftmaxFederation(device_count, labels_per_device=10)
    federation.datasets = [
        (x * federation.rng.uniform(0.7, 1) + federation.rng.normal(0, 0.1, x.shape[1]), y)
        for x, y in federation.datasets
    ]
    deviations = []  # the total absolute difference from FedAvg's weights
    for _ in range(20):
        assert not federation.run_round().any()
        deviations.append(
            sum(abs(c - 1 / device_count) for c in federation.aggregation.coefficients)
        )
    assert np.median(deviations) < 1e-6
    assert np.mean(deviations) < 0.02


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("device_count", [3, 10])
def test_honest_updates_of_a_small_model_are_accepted(task, device_count):
    federation = TableFederation(task, device_count)
    assert not federation.run_rounds(30).any()
    assert federation.accuracy > 0.97


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("start_round", [1, 10])
@pytest.mark.parametrize("attack", ["sign-flip", "label-flip"])
def test_early_and_late_attacks_on_a_small_model_are_rejected(task, start_round, attack):
    federation = TableFederation(task, 10, 3)
    federation.run_rounds(start_round - 1)
    if attack == "label-flip":
        federation.datasets[:3] = [(x, -y) for x, y in federation.datasets[:3]]
    federation.run_rounds(6, ATTACKS.get(attack))
    true_positive_rate, false_positive_rate = federation.measure_rejection_rates(
        8, ATTACKS.get(attack)
    )
    assert true_positive_rate > 0.5  # the others are on probation
    assert false_positive_rate == 0
    assert sum(federation.aggregation.shares[:3]) < 0.05
    assert federation.accuracy > 0.97


@pytest.mark.parametrize("labels_per_device", [1, 2, 10])
@pytest.mark.parametrize("device_count", [10, 30])
def test_honest_updates_are_accepted_under_label_skew(device_count, labels_per_device):
    federation = SoftmaxFederation(device_count, labels_per_device=labels_per_device)
    assert federation.run_rounds(15).mean() <= 0.01
    assert federation.accuracy > 0.85


@pytest.mark.parametrize("labels_per_device", [2, 10])
@pytest.mark.parametrize("device_count, attacker_count", [(8, 3), (30, 12)])
def test_sign_flip_is_rejected_from_round_five(device_count, attacker_count, labels_per_device):
    federation = SoftmaxFederation(device_count, attacker_count, labels_per_device)
    federation.run_rounds(4, craft_sign_flip)
    assert federation.measure_rejection_rates(10, craft_sign_flip) == (1, 0)


@pytest.mark.parametrize("name", ["gaussian", "zero-gradient", "alie", "ipm", "min-max"])
def test_model_poisoning_is_rejected_and_the_model_learns(name):
    federation = SoftmaxFederation(attacker_count=10)
    true_positive_rate, false_positive_rate = federation.measure_rejection_rates(10, ATTACKS[name])
    assert true_positive_rate >= 0.9
    assert false_positive_rate == 0
    assert federation.accuracy > 0.85


def test_sign_flip_is_rejected_with_sparse_compression():
    federation = SoftmaxFederation(attacker_count=10, encoding="sparse")
    federation.run_round(craft_sign_flip)  # a first update is bounded, and seldom rejected
    true_positive_rate, false_positive_rate = federation.measure_rejection_rates(
        12, craft_sign_flip
    )
    assert true_positive_rate > 0.95
    assert false_positive_rate < 0.02


def test_sign_flip_is_rejected_with_partial_participation():
    federation = SoftmaxFederation(40, 10)
    federation.run_rounds(10, craft_sign_flip, sample_size=14)  # about three updates of each
    true_positive_rate, false_positive_rate = federation.measure_rejection_rates(
        15, craft_sign_flip, sample_size=14
    )
    assert true_positive_rate > 0.9
    assert false_positive_rate < 0.02


def test_true_update_minus_honest_mean_is_rejected():
    federation = SoftmaxFederation(attacker_count=10)
    federation.run_rounds(10, lambda own, honest, *_: own - 3 * honest.mean(axis=0))
    assert [verdict.accepted for verdict in federation.verdicts] == [False] * 10 + [True] * 20
    assert federation.accuracy > 0.85


def test_flipped_labels_are_rejected():
    federation = SoftmaxFederation(40, 8)
    federation.datasets[:8] = [(x, CLASS_COUNT - 1 - y) for x, y in federation.datasets[:8]]
    federation.run_rounds(10)
    true_positive_rate, false_positive_rate = federation.measure_rejection_rates(5)
    assert true_positive_rate > 0.9
    assert false_positive_rate == 0


@pytest.mark.parametrize("start_round", [1, 8])
def test_scaled_flipped_labels_lose_their_weight_under_label_skew(start_round):
    federation = SoftmaxFederation(20, 4)
    federation.run_rounds(start_round - 1)
    federation.datasets[:4] = [(x, CLASS_COUNT - 1 - y) for x, y in federation.datasets[:4]]
    assert not federation.run_rounds(8, lambda own, *_: 1.8 * own)[:, 4:].any()
    assert (get_signals(federation, "mismatch") > 1).tolist() == [True] * 4 + [False] * 16
    assert sum(federation.aggregation.shares[:4]) < 0.03
    assert federation.accuracy > 0.85


@pytest.mark.parametrize("labels_per_device", [2, 10])
def test_claiming_more_examples_does_not_hide_flipped_labels(labels_per_device):
    federation = SoftmaxFederation(20, 4, labels_per_device)
    federation.datasets[:4] = [(x, CLASS_COUNT - 1 - y) for x, y in federation.datasets[:4]]
    federation.run_rounds(10, example_counts=dict.fromkeys(range(4), 3 * EXAMPLE_COUNT))
    assert sum(federation.aggregation.shares[:4]) < 0.05
    assert federation.accuracy > 0.85


@pytest.mark.parametrize("scale", [2, 2.5, 3])
def test_sign_flip_that_balances_the_honest_updates_does_not_stall_a_regression(scale):
    federation = TableFederation("regression", 10, 3)
    federation.run_rounds(20, lambda own, *_: -scale * own)
    assert federation.accuracy > 0.97


def test_scaled_false_targets_do_not_outweigh_slow_honest_devices():
    federation = TableFederation("regression", 10, 3)
    federation.datasets[:3] = [(x, -y) for x, y in federation.datasets[:3]]

    def scale_updates(own, honest, *_):
        honest[:3] *= 0.05
        return 2 * own

    federation.run_rounds(20, scale_updates)
    assert federation.accuracy > 0.97


def test_backdoor_trigger_is_detected_in_round_one():
    federation = SoftmaxFederation(attacker_count=6)
    for x, y in federation.datasets[:6]:
        x.reshape(-1, IMAGE_WIDTH, IMAGE_WIDTH)[:20, 1:3, 1:3], y[:20] = 2, 8
    assert federation.measure_rejection_rates(1) == (1, 0)
    assert federation.verdicts[0].reason.code is ReasonCode.BACKDOOR_TRIGGER


def test_vae_rejects_noise_that_passes_the_outlier_checks():
    def add_noise(own, honest, round_number, rng):
        return own + 8 * own.std() * rng.normal(size=own.shape)

    federation = SoftmaxFederation(attacker_count=3)
    federation.run_rounds(10)
    assert federation.measure_rejection_rates(1, add_noise) == (1, 0)
    for verdict in federation.verdicts[:3]:
        assert verdict.signals["vae_score"] > verdict.signals["vae_threshold"]


@pytest.mark.parametrize(
    "attack, expected_code",
    [
        (lambda own, *_: 30 * own, ReasonCode.NORM_OUTLIER),
        (lambda own, *_: 0 * own, ReasonCode.ZERO_UPDATE),
        (ATTACKS["alie"], ReasonCode.RANK_OUTLIER),
        (craft_sign_flip, ReasonCode.DIRECTION_REVERSED),
    ],
)
def test_rejection_has_the_reason_code_of_the_first_failed_check(attack, expected_code):
    federation = SoftmaxFederation(attacker_count=12)
    federation.run_rounds(5)
    federation.run_round(attack)
    codes = [verdict.reason and verdict.reason.code for verdict in federation.verdicts]
    assert codes == [expected_code] * 12 + [None] * 18


def test_bloc_attack_causes_no_false_positives():
    assert SoftmaxFederation(attacker_count=12).measure_rejection_rates(12, craft_bloc)[1] == 0


@pytest.mark.parametrize("relative_noise", [0, 0.2, 0.7])
@pytest.mark.parametrize("device_count, attacker_count", [(5, 2), (30, 12)])
def test_noisy_copies_of_one_update_share_its_weight(device_count, attacker_count, relative_noise):
    def craft_copies(own, honest, round_number, rng):
        return honest[0] + relative_noise * honest[0].std() * rng.normal(size=own.shape)

    federation = SoftmaxFederation(device_count, attacker_count)
    assert not federation.run_rounds(8, craft_copies)[:, attacker_count:].any()
    shares = federation.aggregation.shares
    assert sum(shares[: attacker_count + 1]) < 3 * np.median(shares[attacker_count + 1 :])


def test_one_large_update_is_not_clipped_and_a_group_of_them_is():
    rows = np.random.default_rng(0).normal(size=(10, 2000))
    rows[0] *= 3
    assert run_defence(make_round_updates(rows))[1].coefficients == pytest.approx([0.1] * 10)
    rows[1:3] *= 3
    coefficients = run_defence(make_round_updates(rows))[1].coefficients
    assert max(coefficients[:3]) < 0.07
    assert coefficients[3:] == pytest.approx([0.1] * 7)


def test_forty_label_flippers_of_a_hundred_lose_their_weight():
    federation = SoftmaxFederation(100, 40, encoding="float32")
    federation.datasets[:40] = [(x, CLASS_COUNT - 1 - y) for x, y in federation.datasets[:40]]
    assert not federation.run_rounds(4)[:, 40:].any()
    assert sum(federation.aggregation.shares[:40]) < 0.08
    assert federation.accuracy > 0.85


def test_doubtful_device_gets_a_lower_weight_before_it_is_rejected():
    federation, trust = SoftmaxFederation(10, 3, labels_per_device=10), []
    federation.datasets[:3] = [(x, CLASS_COUNT - 1 - y) for x, y in federation.datasets[:3]]
    for _ in range(6):
        federation.run_round()
        trust.append(get_signals(federation, "trust")[0])
    assert 0 < trust[0] < 1
    assert trust[-1] == 0


@pytest.mark.parametrize("labels_per_device", [1, 2, 10])
def test_wrongly_rejected_device_regains_its_full_weight(labels_per_device):
    federation = SoftmaxFederation(10, 1, labels_per_device)
    federation.run_rounds(15, lambda own, *_: 100 * own)  # the model is trained without it
    federation.state["history.v1.statistics"][0, 0] = 3  # the highest opposition score
    federation.run_rounds(10)
    assert get_signals(federation, "trust")[0] == 1


def test_absent_devices_vote_in_a_round_of_two_updates():
    federation = SoftmaxFederation(10, 3, labels_per_device=10)
    federation.datasets[:3] = [(x, CLASS_COUNT - 1 - y) for x, y in federation.datasets[:3]]
    federation.run_rounds(25, sample_size=2)
    assert federation.measure_rejection_rates(15, sample_size=2) == (1, 0)


@pytest.mark.parametrize("start_round", [1, 8])
def test_group_that_alone_holds_some_classes_is_accepted_and_learned(start_round):
    federation = SoftmaxFederation(13)
    labels = [np.resize(range(7), EXAMPLE_COUNT)] * 10 + [np.resize([7, 8, 9], EXAMPLE_COUNT)] * 3
    datasets, residuals = [federation.sample_examples(y) for y in labels], federation.residuals
    federation.datasets, federation.residuals = datasets[:10], residuals[:10]
    federation.run_rounds(start_round - 1)
    federation.datasets, federation.residuals = datasets, residuals
    assert not federation.run_rounds(20).any()
    assert federation.accuracy > 0.85


def test_first_device_with_a_new_class_is_accepted():
    federation = SoftmaxFederation()
    labels = [np.maximum(y, 1) for _, y in federation.datasets]
    federation.datasets = [federation.sample_examples(y) for y in labels]
    federation.run_rounds(10)
    federation.datasets.append(federation.sample_examples(np.zeros(EXAMPLE_COUNT, int)))
    federation.residuals = np.zeros((31, LOGISTIC_LAYOUT.size), np.float32)
    assert not federation.run_rounds(8)[:, -1].any()


def test_rejection_starts_and_ends_with_the_attack():
    federation = SoftmaxFederation(10, 3, labels_per_device=10)
    federation.run_rounds(25)
    assert federation.measure_rejection_rates(5, craft_sign_flip) == (1, 0)
    assert not federation.run_rounds(3).any()


def test_pardon_resets_the_scores_of_that_device_only():
    federation = SoftmaxFederation(10, 2, labels_per_device=10)
    federation.run_rounds(10, craft_sign_flip)
    federation.run_round(craft_sign_flip, pardoned_devices=["device-00000"])
    pardoned_score, other_score = get_signals(federation, "ascent")[:2]
    assert pardoned_score == 0
    assert other_score > 0.6


def test_two_updates_are_clipped_with_a_note():
    screening, aggregation = run_defence(make_round_updates([np.ones(20), np.full(20, -1e6)]))
    assert "too few updates" in screening.note
    assert np.abs(aggregation.delta).max() <= 2


def test_step_is_bounded_with_a_malicious_majority():
    federation = SoftmaxFederation(10, 7)
    federation.run_rounds(3)
    honest_norm = np.linalg.norm(federation.compute_update(*federation.datasets[0]))
    federation.run_round(lambda own, *_: own * 1e6)
    assert np.linalg.norm(federation.aggregation.delta) < 5 * honest_norm
