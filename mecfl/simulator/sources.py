"""Reading a scenario's data, and dividing it into each device's data and the test data."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from edge_agent.data.dataset import Dataset, DatasetSplits
from edge_agent.data.readers.directory_scan import list_visible_entries, strip_rotation_suffix
from edge_agent.data.selection import ColumnSelection
from edge_agent.data.split_scores import compute_time_scores, is_time_split
from mec_core.errors import ConfigError, DataError
from mec_core.job.config import Job
from mec_core.validation import require_valid_name
from mec_server.initialisation.schema_merge import merge_summaries
from mecfl.backbones.models import apply_backbone, read_job_dataset
from mecfl.simulator.partitions import partition_indices, partition_sequences
from mecfl.simulator.scenario import FILES_PARTITION, MAX_DEVICES, Scenario

TEST_FRACTION = 0.2  # of a data set that has no test split
DIGITS = "digits"  # the application name of the bundled data set


@dataclass
class SimulationData:
    """An *application* is one of the scenario's `--data` paths."""

    application_by_device: dict[str, str]
    device_datasets: dict[str, Dataset] = field(default_factory=dict)
    test_datasets: dict[str, list[Dataset]] = field(default_factory=dict)  # by application
    device_test_datasets: dict[str, Dataset] = field(default_factory=dict)  # partition `files` only
    example_count: int = 0  # valid records read, for training and testing
    skipped_count: int = 0  # damaged records

    def count_records(self, sources: Iterable[DatasetSplits]) -> None:
        """Add `sources` to the counts, and print their notes to stderr."""
        for splits in sources:
            self.example_count += len(splits.train) + len(splits.test or ())
            self.skipped_count += splits.skipped_count
            for note in splits.notes:
                print(note, file=sys.stderr)


def assign_applications(scenario: Scenario) -> dict[str, str]:
    """Return the application of each device, in the order of the devices. Reads no file."""
    if scenario.partition == FILES_PARTITION:
        return {name: str(path.parent) for name, path in _list_device_paths(scenario).items()}
    applications = [str(path) for path in scenario.data] if scenario.data else [DIGITS]
    device_count, width = scenario.devices, len(str(scenario.devices))
    if len(applications) > device_count:
        raise ConfigError(
            f"{len(applications)} data sets need a device each, and --devices is {device_count}; "
            "raise --devices"
        )
    return {
        f"device-{index + 1:0{width}}": applications[index * len(applications) // device_count]
        for index in range(device_count)
    }


def load_simulation_data(scenario: Scenario, job: Job) -> SimulationData:
    data = SimulationData(assign_applications(scenario))
    applications = list(dict.fromkeys(data.application_by_device.values()))
    if scenario.test_data and (len(applications) > 1 or not scenario.data):
        raise ConfigError("--test-data requires exactly one --data path")
    rng = np.random.default_rng([job.seed, 2])
    if scenario.partition == FILES_PARTITION:
        _load_device_files(data, scenario, job, rng)
    else:
        for application in applications:
            _partition_application(data, application, scenario, job, rng)
    _require_same_shape({name: parts[0] for name, parts in data.test_datasets.items()})
    data.device_datasets = {name: data.device_datasets[name] for name in data.application_by_device}
    return data


def _partition_application(
    data: SimulationData, application: str, scenario: Scenario, job: Job, rng: Generator
) -> None:
    """Read one data set, and divide its training split among the application's devices."""
    test_paths = [scenario.test_data] if scenario.test_data else []
    if scenario.data:
        (splits,), test_sources = _read_sources([Path(application)], test_paths, scenario, job)
    else:
        splits = apply_backbone(lambda _: _load_digits(), ColumnSelection(), job, "digits")
        test_sources = []
    data.count_records([splits, *test_sources])
    if test_sources:
        train_set, test_set = splits.train, _get_test_set(test_sources[0])
    else:
        train_set, test_set = _split_train_test(splits, job, rng, application)
    data.test_datasets[application] = [test_set]

    names = [name for name, value in data.application_by_device.items() if value == application]
    if job.window:
        row_count, groups = len(train_set), train_set.groups
        parts = partition_sequences(scenario.partition, row_count, groups, len(names), rng)
    else:
        parts = partition_indices(scenario.partition, train_set.y, len(names), rng)
    if is_time_split(job, train_set):
        parts = [np.sort(part) for part in parts]
    data.device_datasets |= {name: train_set[part] for name, part in zip(names, parts, strict=True)}


def _load_device_files(data: SimulationData, scenario: Scenario, job: Job, rng: Generator) -> None:
    """Give each device its own file, and the test file with its name or a part of its own."""
    paths = _list_device_paths(scenario)
    test_paths = _list_named_entries([scenario.test_data]) if scenario.test_data else {}
    sources, test_sources = _read_sources(paths.values(), test_paths.values(), scenario, job)
    data.count_records([*sources, *test_sources])
    for (name, path), splits in zip(paths.items(), sources, strict=True):
        data.device_datasets[name] = splits.train
        if not test_sources:
            data.device_datasets[name], test_set = _split_train_test(splits, job, rng, str(path))
            data.device_test_datasets[name] = test_set
            data.test_datasets.setdefault(str(path.parent), []).append(test_set)
    for name, splits in zip(test_paths, test_sources, strict=True):
        application = next(iter(data.application_by_device.values()))
        data.test_datasets.setdefault(application, []).append(_get_test_set(splits))
        if name in paths:
            data.device_test_datasets[name] = _get_test_set(splits)


def _list_device_paths(scenario: Scenario) -> dict[str, Path]:
    if not scenario.data or not all(path.is_dir() for path in scenario.data):
        raise ConfigError(
            "--partition files requires --data to be a directory with a file or a subdirectory "
            "for each device"
        )
    paths = _list_named_entries(scenario.data)
    if len(paths) > MAX_DEVICES:
        raise ConfigError(
            f"--data has {len(paths):,} entries; the limit is {MAX_DEVICES:,} devices"
        )
    return paths


def _list_named_entries(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the entries of the directories in `paths`, and its files, by name without extension.

    A rotated log such as `a.csv.1` is omitted if `a.csv` exists, because reading that includes it.
    """
    entry_by_name: dict[str, Path] = {}
    for path in paths:
        entries = list_visible_entries(path) if path.is_dir() else [path]
        if not entries:
            raise DataError(f"{path} is empty; put a file or a subdirectory there for each device")
        for entry in entries:
            current_log = entry.with_name(strip_rotation_suffix(entry.name))
            if current_log != entry and current_log in entries:
                continue
            name = require_valid_name(entry.name if entry.is_dir() else current_log.stem)
            if entry_by_name.setdefault(name, entry) is not entry:
                raise ConfigError(
                    f"{entry_by_name[name]} and {entry} both name the device {name!r}; rename one"
                )
    return entry_by_name


def _read_sources(
    train_paths: Iterable[Path], test_paths: Iterable[Path], scenario: Scenario, job: Job
) -> tuple[list[DatasetSplits], list[DatasetSplits]]:
    """Read all paths so that one model can take their examples.

    As on real devices, a source whose inferred columns or image shape differ from the schema of
    the training data is read again with that schema.
    """
    selection = ColumnSelection(
        scenario.label,
        missing=tuple(scenario.missing or ()),
        column_names=scenario.column_name_list,
    ).restrict_to_job(job)
    sources = {path: read_job_dataset(path, selection, job) for path in train_paths}
    test_paths = list(test_paths)
    if len(sources) == 1 and not test_paths:
        return list(sources.values()), []
    summaries = {str(path): splits.train.summarise(job.task) for path, splits in sources.items()}
    schema, _ = merge_summaries(summaries)

    def read_with_schema(path: Path) -> DatasetSplits:
        splits = read_job_dataset(path, replace(selection, schema=schema), job)
        if mismatch := splits.train.find_input_mismatch(schema):
            raise DataError(f"{path} does not match the other data: {mismatch}")
        return splits

    train_sources = [
        read_with_schema(path) if splits.train.find_input_mismatch(schema) else splits
        for path, splits in sources.items()
    ]
    return train_sources, [read_with_schema(path) for path in test_paths]


def _get_test_set(splits: DatasetSplits) -> Dataset:
    """Return the examples of a `--test-data` source: its own test split, if it has one."""
    return splits.train if splits.test is None else splits.test


def _split_train_test(
    splits: DatasetSplits, job: Job, rng: Generator, source_name: str
) -> tuple[Dataset, Dataset]:
    """Without a test split, take the latest examples of time-ordered data, or else random ones."""
    dataset = splits.train
    if splits.test is not None:
        return dataset, splits.test
    if job.window or is_time_split(job, dataset):
        is_test = compute_time_scores(dataset) < TEST_FRACTION
        train_indices, test_indices = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    else:
        test_count = max(1, round(TEST_FRACTION * len(dataset)))
        test_indices, train_indices = np.split(rng.permutation(len(dataset)), [test_count])
    if not (len(train_indices) and len(test_indices)):
        raise DataError(
            f"{source_name} has too few examples ({len(dataset)}) for a test split; add examples, "
            "or give --test-data"
        )
    return dataset[train_indices], dataset[test_indices]


def _require_same_shape(datasets: dict[str, Dataset]) -> None:
    shapes = ((application, dataset.x.shape[1:]) for application, dataset in datasets.items())
    (first_application, first_shape), *others = shapes
    for application, shape in others:
        if shape != first_shape:
            raise DataError(
                f"examples in {application} have shape {shape} and those in {first_application} "
                f"have {first_shape}; mix only data sets of one shape"
            )


@lru_cache(1)
def _load_digits() -> DatasetSplits:
    from sklearn.datasets import load_digits  # takes a second to import

    digits = load_digits()
    return DatasetSplits(Dataset(digits.images[:, None].astype(np.uint8), digits.target))
