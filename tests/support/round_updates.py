"""Building a defence's input from rows of numbers, and running a defence on it."""

import numpy as np

from mec_core.job.config import Job
from mec_core.messages import Update
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import Layout, TensorSpec
from mec_server.aggregation.base import RoundUpdates
from mec_server.defence.registry import create_defence

RAFL_DEFENCE = create_defence(Job(name="test"))
EXAMPLE_COUNT = 60


def make_round_updates(
    rows, layout=None, device_indices=None, encoding="float32", example_counts=None, **fields
):
    """Return one update for each of `rows`. `fields` override those of `RoundUpdates`."""
    layout = layout or Layout((TensorSpec("weight", (len(rows[0]),)),))
    device_indices = range(len(rows)) if device_indices is None else device_indices
    example_counts = example_counts or {}  # by device index
    deltas = [encode_vector(np.float32(row), encoding) for row in rows]
    updates = [
        Update(
            1,
            "",
            frozenset({f"device-{index:05}"}),
            example_counts.get(index, EXAMPLE_COUNT),
            delta,
        )
        for index, delta in zip(device_indices, deltas, strict=True)
    ]
    defaults = {"round_number": 1, "secret_seed": 7, "state": {}}
    return RoundUpdates(updates, layout, **defaults | fields)


def run_defence(round_updates, defence=RAFL_DEFENCE):
    """Return the screening result and the aggregation result."""
    screening = defence.screen(round_updates)
    return screening, defence.aggregate(round_updates, screening)
