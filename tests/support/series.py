"""Synthetic sensor logs."""

from datetime import datetime, timedelta

import numpy as np

from edge_agent.data.dataset import Dataset
from mec_core.data.schema import Column, TableHeader

HEADER = TableHeader(columns=(Column(name="flow"), Column(name="heat")))


def make_series(seed, row_count=400, period=1.0):
    """Return a noisy sine wave and white noise. The alternating label is the wave's speed."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) // 50 % 2
    flow = np.sin(np.cumsum(np.where(labels, 1.2, 0.3))) + 0.05 * rng.normal(size=row_count)
    x = np.c_[10 * flow + 50, rng.normal(20 + seed, size=row_count)].astype(np.float32)
    return Dataset(x, labels, HEADER, times=period * np.arange(row_count), times_are_seconds=True)


def format_log_lines(dataset):
    """Return the header and the rows of a CSV log without labels."""
    times = (datetime(2026, 1, 1) + timedelta(seconds=time) for time in dataset.times)
    rows = zip(times, dataset.x.tolist(), strict=True)
    return ["time,flow,heat\n", *(f"{time},{flow:.5f},{heat:.5f}\n" for time, (flow, heat) in rows)]
