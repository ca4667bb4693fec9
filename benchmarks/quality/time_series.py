"""The figures in docs/time-series.md: federated, on one device alone, and on the pooled data.

    python -m benchmarks.quality.time_series spar DIRECTORY    # one CSV for each subject
    python -m benchmarks.quality.time_series ett ETTh1.csv
    python -m benchmarks.quality.time_series skab DIRECTORY    # valve1/, valve2/ and other/
    python -m benchmarks.quality.time_series skab-short anomaly-free.csv   # or skab-long

Further arguments select from federated, alone and pooled.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from edge_agent.data.dataset import ROW_ARRAY_NAMES, Dataset
from edge_agent.data.readers.registry import read_dataset
from edge_agent.data.selection import ColumnSelection
from edge_agent.data.split_scores import compute_time_scores
from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.learner import InMemoryLearner
from edge_agent.training.personalisation import personalise_model
from edge_agent.worker.request_handler import RequestHandler
from mec_core.job.config import Job
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mecfl.simulator.fleet import SimulatedFleet

METRIC_NAMES = "accuracy", "scaled_mse", "baseline_scaled_mse", "f1", "false_alarm_rate", "roc_auc"


def load_spar(directory):
    """A subject on each device. The last fifth of each recording is the test data."""
    selection, devices = ColumnSelection("exercise", group_by="recording"), []
    for path in sorted(directory.glob("*.csv")):
        dataset = read_dataset(path, selection).train
        is_test = compute_time_scores(dataset) < 0.2
        devices.append((dataset[np.flatnonzero(~is_test)], dataset[np.flatnonzero(is_test)]))
    return {"window": 100, "stride": 25, "group_by": "recording"}, devices


def load_ett(path, first_target=11_520):
    """The first year in four quarters. The standard test split has 2,880 target rows."""
    dataset = read_dataset(path, ColumnSelection(require_labels=False)).train
    test = dataset[np.arange(first_target - 336, first_target + 2880)]
    devices = [(dataset[rows], test) for rows in np.split(np.arange(8640), 4)]
    return {"task": "forecast", "window": 336, "horizon": 96}, devices


def load_skab(directory):
    """A run on each device. Its first 400 rows train, without their labels."""
    selection, devices = ColumnSelection("anomaly", drop=("changepoint",)), []
    for path in sorted(set(directory.glob("*/*.csv")) - set(directory.glob("anomaly-free/*"))):
        dataset = read_dataset(path, selection).train
        train = replace(dataset[np.arange(400)], y=np.full(400, np.nan))
        devices.append((train, dataset[np.arange(400, len(dataset))]))
    return {"task": "anomaly"}, devices


def load_fault_free_run(path, training_row_count, test_row_count):
    """Parts of SKAB's fault-free run, starting every 250 rows. Each alarm is a false one."""
    dataset = read_dataset(path, ColumnSelection(require_labels=False)).train
    starts = range(0, len(dataset) - training_row_count - test_row_count + 1, 250)
    parts = (start + np.arange(training_row_count + test_row_count) for start in starts)
    devices = [(dataset[p[:training_row_count]], dataset[p[training_row_count:]]) for p in parts]
    return {"task": "anomaly"}, devices


def concatenate_datasets(datasets, is_one_series):
    arrays = {
        name: np.concatenate([getattr(dataset, name) for dataset in datasets])
        for name in ROW_ARRAY_NAMES
        if getattr(datasets[0], name) is not None
    }
    if not is_one_series:  # recordings of different devices must have different ids
        device_ids = np.repeat(np.arange(len(datasets)), list(map(len, datasets)))
        pairs = np.c_[device_ids, arrays.get("groups", device_ids).astype(np.int64)]
        arrays["groups"] = np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
    return replace(datasets[0], **arrays)


def train_model(keys, datasets):
    handlers = {
        f"d{index}": RequestHandler(f"d{index}", InMemoryLearner(f"d{index}", dataset))
        for index, dataset in enumerate(datasets)
    }
    fleet = SimulatedFleet(handlers)
    initial = create_initial_checkpoint(Job(name="series", **keys), fleet)
    return create_outer_loop(initial, fleet, secret_seed=0).run()


def print_metrics(title, checkpoint, devices, personalise=False):
    """Score the model that each device would serve on that device's test data."""
    plan, counts = checkpoint.plan, []
    for index, (train, test) in enumerate(devices):
        learner, weights = InMemoryLearner(f"d{index}", train), checkpoint.weights
        if personalise:
            weights = personalise_model(learner, plan, weights, checkpoint.round)
        counts.append(evaluate_model(plan, learner.calibrate_model(plan, weights), test))
    metrics = plan.task.pool_metrics(counts)
    print(title, {name: round(metrics[name], 3) for name in METRIC_NAMES if name in metrics})


def run_benchmark(keys, devices, conditions):
    datasets: list[Dataset] = [train for train, _ in devices]
    if "federated" in conditions:
        final = train_model(keys, datasets)
        print_metrics("federated, meta-model:", final, devices)
        print_metrics("federated, personalised:", final, devices, personalise=True)
    if "alone" in conditions:
        final = train_model(keys, datasets[:1])
        print_metrics("first device alone, on all test data:", final, devices)
        print_metrics("first device alone, on its own test data:", final, devices[:1])
    if "pooled" in conditions:
        pooled = concatenate_datasets(datasets, is_one_series=devices[0][1] is devices[1][1])
        print_metrics("pooled:", train_model(keys, [pooled]), devices)


if __name__ == "__main__":
    name, path, *conditions = sys.argv[1:]
    load = {
        "spar": load_spar,
        "ett": load_ett,
        "skab": load_skab,
        "skab-short": partial(load_fault_free_run, training_row_count=400, test_row_count=700),
        "skab-long": partial(load_fault_free_run, training_row_count=4000, test_row_count=4000),
    }[name]
    run_benchmark(*load(Path(path)), conditions or ["federated", "alone", "pooled"])
