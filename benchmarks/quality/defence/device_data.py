"""Divides each workload's data among devices.

Each `split_*` function takes the data directory, the device count and a random generator. It
returns the devices' data sets and the test set. Data is subsampled, so that a run takes seconds.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from edge_agent.data.dataset import ROW_ARRAY_NAMES, Dataset
from edge_agent.data.readers.registry import read_dataset
from edge_agent.data.selection import ColumnSelection
from edge_agent.data.split_scores import compute_time_scores
from mec_core.job.config import Job
from mecfl.backbones.models import apply_backbone
from mecfl.backbones.preparation import prepare_job_backbone
from mecfl.simulator.partitions import partition_indices

TEST_FRACTION = 0.2
MAX_TEST_COUNT = 4000
MAX_TRAIN_COUNT = 10_000
EXAMPLES_PER_DEVICE = 300
BACKBONE_KEYS = {"backbone": "timm/resnet18.a1_in1k", "image_size": 64}
BACKBONE_IMAGES_PER_CLASS = 300
SPAR_WINDOW = 100  # rows

read_cached = cache(read_dataset)


def sample_rows(dataset, max_count, rng):
    return dataset[np.sort(rng.permutation(len(dataset))[:max_count])]


def concatenate_datasets(datasets):
    names = [name for name in ROW_ARRAY_NAMES if getattr(datasets[0], name) is not None]
    arrays = {name: np.concatenate([getattr(part, name) for part in datasets]) for name in names}
    return replace(datasets[0], **arrays)


def partition_sample(train, test, partition, device_count, rng):
    train = sample_rows(train, min(MAX_TRAIN_COUNT, EXAMPLES_PER_DEVICE * device_count), rng)
    parts = partition_indices(partition, train.y, device_count, rng)
    return [train[part] for part in parts], sample_rows(test, MAX_TEST_COUNT, rng)


def split_at_random(dataset, rng):
    """Return a training set and a test set."""
    is_test = rng.random(len(dataset)) < TEST_FRACTION
    return dataset[np.flatnonzero(~is_test)], dataset[np.flatnonzero(is_test)]


def pool_test_sets(datasets, rng):
    """Hold out a random part of each device's data, and join those parts as the test set."""
    pairs = [split_at_random(dataset, rng) for dataset in datasets]
    test = concatenate_datasets([test for _, test in pairs])
    return [train for train, _ in pairs], sample_rows(test, MAX_TEST_COUNT, rng)


def drop_times(dataset):
    """Return `dataset` as an unordered table, whose holdout is random."""
    return Dataset(dataset.x, dataset.y, dataset.header)


def split_images(name, partition, directory, device_count, rng):
    splits = read_cached(directory / name, ColumnSelection())
    return partition_sample(splits.train, splits.test, partition, device_count, rng)


def split_small_images(directory, device_count, rng):
    """MNIST at 14 × 14 pixels, which a convolutional network trains on in seconds."""

    def downscale_images(dataset):
        blocks = dataset.x.reshape(-1, 1, 14, 2, 14, 2)
        return Dataset(blocks.mean(axis=(3, 5)).astype(np.uint8), dataset.y)

    devices, test = split_images("mnist", "dirichlet:0.5", directory, device_count, rng)
    return list(map(downscale_images, devices)), downscale_images(sample_rows(test, 2000, rng))


def split_distorted_images(directory, device_count, rng):
    """MNIST with a gain, an offset and a shift for each device, also on its part of the test."""
    devices, test = split_images("mnist", "dirichlet:0.5", directory, device_count, rng)
    tests = [test[rows] for rows in np.array_split(np.arange(len(test)), device_count)]
    for index in range(device_count):
        gain, offset, shift = rng.uniform(0.4, 1), rng.uniform(0, 90), rng.integers(-2, 3, 2)
        for datasets in devices, tests:
            pixels = np.roll(datasets[index].x, shift, axis=(2, 3)) * gain + offset
            datasets[index] = Dataset(pixels.clip(0, 255).astype(np.uint8), datasets[index].y)
    return devices, concatenate_datasets(tests)


@cache
def extract_cifar_features(directory):
    """The product's feature cache keeps these across processes."""
    job = Job.parse(prepare_job_backbone({"name": "features", **BACKBONE_KEYS}), "the benchmark")
    sample_directory = directory / "cifar10" / "test"

    def read_images(selection):
        splits = read_dataset(sample_directory, ColumnSelection())
        images = splits.train
        labels = np.unique(images.y)
        rows = [np.flatnonzero(images.y == y)[:BACKBONE_IMAGES_PER_CLASS] for y in labels]
        sample = images[np.concatenate(rows)]
        return replace(splits, train=Dataset(np.asarray(sample.x), sample.y))

    return apply_backbone(read_images, ColumnSelection(), job, "defence benchmark").train


def split_backbone_features(directory, device_count, rng):
    train, test = split_at_random(extract_cifar_features(directory), rng)
    return partition_sample(train, test, "dirichlet:0.5", device_count, rng)


def split_spar(directory, device_count, rng):
    """A subject on each device. The last fifth of each recording is the test data."""
    paths = sorted((directory / "spar").glob("*.csv"))
    devices, tests = [], []
    for index in np.sort(rng.permutation(len(paths))[:device_count]):
        rows = read_cached(paths[index], ColumnSelection("exercise", group_by="recording")).train
        _, recordings = np.unique(rows.groups, return_inverse=True)
        rows = replace(rows, groups=recordings + 1000 * index)
        is_test = compute_time_scores(rows) < TEST_FRACTION
        devices.append(rows[np.flatnonzero(~is_test)])
        tests.append(rows[np.flatnonzero(is_test)])
    return devices, concatenate_datasets(tests)


def split_flattened_spar(directory, device_count, rng):
    """As `split_spar`, with each window as one row of 600 features."""

    def flatten_windows(rows, stride):
        starts = np.arange(0, len(rows) - SPAR_WINDOW, stride)
        starts = starts[rows.groups[starts] == rows.groups[starts + SPAR_WINDOW - 1]]
        windows = rows.x[starts[:, None] + np.arange(SPAR_WINDOW)]
        return Dataset(windows.reshape(len(starts), -1).astype(np.float32), rows.y[starts])

    devices, test = split_spar(directory, device_count, rng)
    return [flatten_windows(rows, 70) for rows in devices], flatten_windows(test, 15)


def split_skab(directory, device_count, rng):
    """A run of the pump on each device, with its `anomaly` column as the class."""
    paths = sorted(path for path in directory.glob("skab/*/*.csv") if path.stem.isdigit())
    selection = ColumnSelection("anomaly", drop=("changepoint",))
    runs = [
        drop_times(read_cached(paths[index], selection).train)
        for index in rng.permutation(len(paths))[:device_count]
    ]
    devices, test = pool_test_sets(runs, rng)
    return [sample_rows(rows, EXAMPLES_PER_DEVICE, rng) for rows in devices], test


def assign_periods(rows, period_length, device_count, rng):
    """Give each device random periods of `period_length` consecutive rows."""
    periods = np.array_split(np.arange(len(rows)), max(device_count, len(rows) // period_length))
    assignment = np.array_split(rng.permutation(len(periods)), device_count)
    parts = [rows[np.concatenate([periods[index] for index in part])] for part in assignment]
    return [sample_rows(part, EXAMPLES_PER_DEVICE, rng) for part in parts]


def split_occupancy(directory, device_count, rng):
    """Random hours of the training log on each device. The test data is from later days."""
    train, test = (
        drop_times(read_cached(directory / "occupancy" / name, ColumnSelection("Occupancy")).train)
        for name in ("datatraining.txt", "datatest2.txt")
    )
    return assign_periods(train, 60, device_count, rng), sample_rows(test, MAX_TEST_COUNT, rng)


def split_air_quality(directory, device_count, rng):
    """Random weeks on each device. The target is the reference analyser's CO concentration."""
    reference_columns = "NMHC(GT)", "C6H6(GT)", "NOx(GT)", "NO2(GT)", "Air_Quality", "Date", "Time"
    selection = ColumnSelection("CO(GT)", drop=reference_columns, missing=("-200",))
    rows = read_cached(directory / "tables" / "AirQualityUCI-decimal-comma.csv", selection).train
    rows = drop_times(rows[np.flatnonzero(np.isfinite(rows.x).all(axis=1))])
    train, test = split_at_random(rows, rng)
    return assign_periods(train, 7 * 24, device_count, rng), test


def split_ett(directory, device_count, rng):
    """Consecutive spans of ETTh1's first 16 months. The test data is the next four months."""
    rows = read_cached(directory / "ett" / "ETTh1.csv", ColumnSelection(require_labels=False)).train
    spans = np.array_split(np.arange(11_520), device_count)
    return [rows[span] for span in spans], rows[np.arange(11_520, 14_400)]


def generate_classes(class_count, feature_count, example_count, rng):
    """Return overlapping Gaussian classes."""
    centres = rng.normal(size=(class_count, feature_count)) * 3 / np.sqrt(feature_count)
    labels = rng.integers(class_count, size=example_count)
    features = centres[labels] + rng.normal(size=(example_count, feature_count))
    return Dataset(features.astype(np.float32), labels)


def split_generated_classes(class_count, partition, directory, device_count, rng):
    train, test = split_at_random(generate_classes(class_count, 48, 15_000, rng), rng)
    return partition_sample(train, test, partition, device_count, rng)


def split_generated_sensors(directory, device_count, rng):
    """Six classes, read through a gain and an offset for each feature of each device."""
    devices = []
    rows = generate_classes(6, 48, 2 * EXAMPLES_PER_DEVICE * device_count, rng)
    for part in partition_indices("iid", rows.y, device_count, rng):
        gains, offsets = rng.uniform(0.4, 1.6, 48), rng.normal(0, 0.5, 48)
        devices.append(Dataset((rows.x[part] * gains + offsets).astype(np.float32), rows.y[part]))
    devices, test = pool_test_sets(devices, rng)
    return [sample_rows(rows, EXAMPLES_PER_DEVICE, rng) for rows in devices], test


def split_generated_regression(directory, device_count, rng):
    """One linear function, of which each device sees a different region."""
    coefficients, devices = rng.normal(size=16) / 4, []
    for _ in range(device_count):
        features = rng.normal(rng.normal(0, 0.5, 16), 1, (EXAMPLES_PER_DEVICE, 16))
        targets = features @ coefficients + rng.normal(0, 0.3, EXAMPLES_PER_DEVICE)
        devices.append(Dataset(features.astype(np.float32), targets))
    return pool_test_sets(devices, rng)
