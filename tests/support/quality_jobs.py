"""Finished jobs of every task, good and useless, each on a cluster of its own."""

from dataclasses import replace

import numpy as np

from edge_agent.data.dataset import Dataset
from support.datasets import make_blobs
from support.series import make_series
from support.wait import wait_until


def make_constant_dataset(seed):
    """The one feature is constant, so the best model always answers "empty"."""
    labels = np.array(["empty", "empty", "empty", "occupied"] * 100)
    return Dataset(np.ones((len(labels), 1), np.float32), labels)


def make_noise_dataset(seed):
    rng = np.random.default_rng(seed)
    return Dataset(rng.normal(size=(60, 40)).astype(np.float32), rng.normal(20, 3, size=60))


def make_faulty_series(seed):
    """The heat is far too high in 30 labelled rows near the end."""
    series, labels = make_series(seed, 1200), np.zeros(1200, int)
    labels[1100:1130] = 1
    return replace(series, x=series.x + np.float32([0, 6]) * labels[:, None].astype("f4"), y=labels)


# By job name: the data set of a device, and the job's keys.
QUALITY_JOBS = {
    "useless": (make_constant_dataset, {"rounds": 70}),
    "good": (lambda seed: make_blobs(seed, 900, 4, 6), {"rounds": 8}),
    "many": (lambda seed: make_blobs(seed, 2000, 5, 40), {}),
    "sealed": (lambda seed: make_blobs(seed, 600, 3, 4), {"protection": "sealed"}),
    "overfit": (make_noise_dataset, {"task": "regression", "model": "linear", "epochs": 20}),
    "window": (make_series, {"window": 8, "model": "mlp:16", "holdout": 0.3, "rounds": 10}),
    "forecast": (make_series, {"task": "forecast", "model": "linear", "window": 16, "horizon": 6}),
    "anomaly": (make_faulty_series, {"task": "anomaly", "model": "linear", "window": 20}),
}


def run_quality_jobs(testbed, server):
    for name, (make_dataset, keys) in QUALITY_JOBS.items():
        for seed in range(3):
            testbed.start_device(server, f"{name}-{seed}", make_dataset(seed), cluster=name)
        server.client.submit(
            {"name": name, "cluster": name, "model": "logistic", "rounds": 4} | keys
        )
    wait_until(lambda: all(job["state"] == "done" for job in server.client.status()["jobs"]), 180)
