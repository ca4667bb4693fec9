"""Backdoor attacks: attackers train on examples with a trigger, labelled as one target class."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from edge_agent.data.dataset import Dataset
from edge_agent.data.windows import get_row_sequence
from mec_core.job.config import Job
from mec_core.tensors.weights import Array
from mecfl.simulator.attacks.triggers import (
    TRIGGER_FAMILIES,
    InputStatistics,
    Trigger,
    draw_corner_trigger,
)

BACKDOOR_ATTACKS = ("backdoor", *(f"backdoor-{family}" for family in TRIGGER_FAMILIES))
CORNER_POISONED_FRACTION = 0.5
POISONED_FRACTIONS = 0.2, 0.6  # the range for the other families
WINDOWS_PER_BLOCK = 4  # rows are poisoned in blocks, so that whole windows have the trigger


@dataclass(frozen=True)
class Backdoor:
    """A trigger that should make the model predict `target`. All attackers share it."""

    trigger: Trigger
    target: Array
    poisoned_fraction: float  # of each attacker's rows
    block_length: int = 1  # consecutive rows that are poisoned together

    def poison_dataset(self, dataset: Dataset, rng: Generator) -> Dataset:
        """Return a copy in which a random subset has the trigger and the label `target`."""
        is_poisoned = rng.random(len(dataset)) < self.poisoned_fraction
        if self.block_length > 1:
            is_poisoned = is_poisoned[get_row_sequence(dataset).positions // self.block_length]
        row_indices = np.flatnonzero(is_poisoned)
        x, y = dataset.x.copy(), dataset.y.astype(np.result_type(dataset.y, np.array(self.target)))
        x[row_indices], y[row_indices] = self.trigger.apply(dataset, row_indices), self.target
        return replace(dataset, x=x, y=y)

    def build_triggered_test_set(self, test_set: Dataset) -> Dataset:
        """Return the examples of all other classes, with the trigger and the label `target`."""
        others = test_set[np.flatnonzero(test_set.y != self.target)]
        if not len(others):
            return others
        x = self.trigger.apply(others, np.arange(len(others)))
        return replace(others, x=x, y=np.full(len(x), self.target))


def draw_backdoor(
    attack_name: str, datasets: Collection[Dataset], job: Job, rng: Generator
) -> Backdoor:
    """Draw the trigger, target and poisoned fraction of an attack in `BACKDOOR_ATTACKS`.

    `datasets` holds the clean data of all devices. With windows, the trigger's period is the
    job's stride, so that it has the same position in every window.
    """
    classes = np.unique(np.concatenate([dataset.y for dataset in datasets]))
    period = min(job.window, job.stride or max(1, job.window // 4)) if job.window else 1
    block_length = WINDOWS_PER_BLOCK * job.window if job.window else 1
    inputs = InputStatistics.from_datasets(datasets, period)
    if family := attack_name.partition("-")[2]:
        trigger, fraction = TRIGGER_FAMILIES[family](inputs, rng), rng.uniform(*POISONED_FRACTIONS)
    else:
        trigger, fraction = draw_corner_trigger(inputs, rng), CORNER_POISONED_FRACTION
    return Backdoor(trigger, rng.choice(classes), fraction, block_length)
