"""Data poisoning: attackers train as usual, on examples that they have altered."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from edge_agent.data.dataset import Dataset
from mec_core.tensors.weights import Array

NOISY_LABEL_FRACTION = 0.3  # of a device's labels, which are drawn at random


def flip_labels(dataset: Dataset, classes: Array) -> Dataset:
    """Replace the i-th of the sorted `classes` with the i-th from the end."""
    return replace(dataset, y=classes[::-1][np.searchsorted(classes, dataset.y)])


def add_label_noise(dataset: Dataset, classes: Array, rng: Generator) -> Dataset:
    is_noisy = rng.random(len(dataset)) < NOISY_LABEL_FRACTION
    return replace(dataset, y=np.where(is_noisy, rng.choice(classes, len(dataset)), dataset.y))
