"""Partitions of one data set among devices, from IID to strongly label-skewed."""

import re

import numpy as np
from numpy.random import Generator

from mec_core.errors import ConfigError
from mec_core.tensors.weights import Array


def partition_indices(
    partition: str, labels: Array, device_count: int, rng: Generator
) -> list[Array]:
    """Return each device's example indices. Each example has one device; no device is empty."""
    if len(labels) < device_count:
        raise ConfigError(
            f"{len(labels)} examples cannot fill {device_count} devices; lower --devices"
        )
    classes, class_indices = np.unique(labels, return_inverse=True)
    kind, _, argument = partition.partition(":")
    if partition == "iid":
        parts = np.array_split(rng.permutation(len(labels)), device_count)
    elif partition == "unbalanced":
        proportions = rng.lognormal(size=(1, device_count))
        parts = _split_by_proportions(np.zeros_like(class_indices), proportions, rng)
    elif re.fullmatch(r"shards:[1-9]\d{0,3}", partition):
        parts = _split_into_shards(class_indices, device_count, int(argument), rng)
    elif re.fullmatch(r"dominant:[1-9]\d{0,3}", partition):
        proportions = _build_dominant_proportions(len(classes), device_count, int(argument))
        parts = _split_by_proportions(class_indices, proportions, rng)
    elif kind == "dirichlet" and re.fullmatch(r"\d*\.?\d+", argument) and float(argument) > 0:
        proportions = rng.dirichlet([float(argument)] * device_count, len(classes))
        parts = _split_by_proportions(class_indices, proportions, rng)
    else:
        raise ConfigError(
            f"unknown partition {partition!r}; "
            "use iid, shards:K, dominant:K, dirichlet:A, unbalanced or files"
        )
    for empty in [index for index, part in enumerate(parts) if not len(part)]:
        largest = max(range(device_count), key=lambda index: len(parts[index]))
        parts[empty], parts[largest] = parts[largest][:1], parts[largest][1:]
    return parts


def partition_sequences(
    partition: str, row_count: int, groups: Array | None, device_count: int, rng: Generator
) -> list[Array]:
    """Return each device's row indices, so that windows can be cut from consecutive rows.

    Devices get whole recordings (equal values of `groups`) if there are enough, and otherwise
    equal spans.
    """
    if partition != "iid":
        raise ConfigError(
            f"partition {partition!r} would cut windows apart; with `window`, use iid or files"
        )
    if row_count < device_count:
        raise ConfigError(f"{row_count} rows cannot fill {device_count} devices; lower --devices")
    groups = np.zeros(row_count) if groups is None else groups
    recordings = np.unique(groups)
    if len(recordings) < device_count:
        spans = np.array_split(np.argsort(groups, kind="stable"), device_count)
        return [np.sort(span) for span in spans]
    assignment = np.array_split(rng.permutation(recordings), device_count)
    return [np.flatnonzero(np.isin(groups, assigned)) for assigned in assignment]


def _split_into_shards(
    class_indices: Array, device_count: int, shards_per_device: int, rng: Generator
) -> list[Array]:
    """Sort by label, split into equal shards and assign them at random (RAFL, section V-B)."""
    shuffled = rng.permutation(len(class_indices))
    sorted_by_label = shuffled[np.argsort(class_indices[shuffled], kind="stable")]
    shards = np.array_split(sorted_by_label, device_count * shards_per_device)
    assignment = rng.permutation(len(shards)).reshape(device_count, shards_per_device)
    return [np.concatenate([shards[index] for index in indices]) for indices in assignment]


def _build_dominant_proportions(class_count: int, device_count: int, dominant_count: int) -> Array:
    """AutoFL, section 5.3: 2 examples of every other class for 3,000 of each dominant class."""
    proportions = np.full((class_count, device_count), 2 / 3000)
    for index in range(device_count * dominant_count):
        proportions[index % class_count, index // dominant_count] = 1
    return proportions


def _split_by_proportions(class_indices: Array, proportions: Array, rng: Generator) -> list[Array]:
    """Give device `d` a part of class `c` in proportion to `proportions[c, d]`."""
    parts_by_class = []
    for class_index, row in enumerate(proportions):
        indices = rng.permutation(np.flatnonzero(class_indices == class_index))
        boundaries = (np.cumsum(row)[:-1] / row.sum() * len(indices)).astype(int)
        parts_by_class.append(np.split(indices, boundaries))
    return [np.concatenate(parts) for parts in zip(*parts_by_class, strict=True)]
