"""Each trigger family alters images, tables and windows, and leaves the clean data unchanged."""

import numpy as np
import pytest

from edge_agent.data.dataset import Dataset
from mec_core.data.schema import Column, TableHeader
from mec_core.job.config import Job
from mecfl.simulator.attacks.backdoor import BACKDOOR_ATTACKS, draw_backdoor

LABELS = np.arange(1200) // 100 % 3


def make_images():
    return Dataset(np.random.default_rng(0).integers(0, 256, (1200, 3, 12, 12), np.uint8), LABELS)


def make_table(column_count=6):
    x = np.random.default_rng(0).normal(20, 2, (1200, column_count)).astype(np.float32)
    return Dataset(x, LABELS, groups=np.arange(1200) // 100)


def draw_attack(attack_name, dataset, seed=0, **job_keys):
    job = Job(name="job", **job_keys)
    return draw_backdoor(attack_name, [dataset], job, np.random.default_rng(seed))


@pytest.mark.parametrize("attack_name", BACKDOOR_ATTACKS)
@pytest.mark.parametrize("dataset", [make_images(), make_table(), make_table(1)], ids="ITC")
def test_poisoned_examples_have_the_trigger_and_the_target(attack_name, dataset):
    clean_inputs, backdoor = dataset.x.copy(), draw_attack(attack_name, dataset)
    poisoned = backdoor.poison_dataset(dataset, np.random.default_rng(1))
    is_changed = (poisoned.x != dataset.x).reshape(len(dataset), -1).any(axis=1)
    assert is_changed.mean() == pytest.approx(backdoor.poisoned_fraction, abs=0.05)
    assert (poisoned.y[is_changed] == backdoor.target).all()
    assert poisoned.x.dtype == dataset.x.dtype
    np.testing.assert_array_equal(dataset.x, clean_inputs)


@pytest.mark.parametrize(
    ("attack_name", "pixel_counts"),
    [
        ("backdoor", {9}),
        ("backdoor-patch", {9, 16}),
        ("backdoor-stripe", {12}),
        ("backdoor-column", {12}),
        ("backdoor-pattern", {144}),
    ],
)
def test_triggered_test_set_holds_modified_copies_of_the_other_classes(attack_name, pixel_counts):
    test_set = Dataset(np.full((6, 3, 12, 12), 100, np.uint8), np.arange(6) % 3)
    for seed in range(4):
        backdoor = draw_attack(attack_name, make_images(), seed)
        triggered = backdoor.build_triggered_test_set(test_set)
        assert triggered.y.tolist() == [backdoor.target] * 4
        assert np.count_nonzero(triggered.x[0, 0] != 100) in pixel_counts


@pytest.mark.parametrize("attack_name", BACKDOOR_ATTACKS)
def test_trigger_has_the_same_position_in_every_window(attack_name):
    dataset = make_table()
    backdoor = draw_attack(attack_name, dataset, window=32)
    triggered = backdoor.build_triggered_test_set(dataset)
    is_changed = (triggered.x != dataset.x[dataset.y != backdoor.target]).reshape(8, 100, 6)
    assert len(triggered.groups) == 800
    assert is_changed[0, :32].any()
    assert (is_changed[:, 8:40] == is_changed[0, :32]).all()


def test_triggers_keep_category_codes_valid_and_tolerate_missing_values():
    columns = Column(name="a"), Column(name="b", categories=("x", "y", "z")), Column(name="c")
    x = np.stack([np.arange(1200.0), np.arange(1200) % 3, np.arange(1200.0)], axis=1)
    x[::7, 0] = np.nan
    dataset = Dataset(x.astype(np.float32), LABELS, TableHeader(columns=columns))
    for attack_name in BACKDOOR_ATTACKS:
        for seed in range(4):
            triggered = draw_attack(attack_name, dataset, seed).build_triggered_test_set(dataset)
            assert set(triggered.x[:, 1]) <= {0, 1, 2}
            assert np.isnan(triggered.x[:, 0]).mean() < 0.2
