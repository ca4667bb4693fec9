"""Client selection: sampling the devices that take part in a round."""

import json
import math
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

import numpy as np

from mec_core.job.config import Job
from mec_core.tensors.state import ComponentState, StatefulComponent, export_state, restore_state
from mec_core.tensors.weights import Array
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import TooFewDevicesError
from mec_server.rounds.report import RoundReport
from mec_server.rounds.update_validation import EXAMPLE_COUNT_CAP_FACTOR

Cohorts: TypeAlias = list[list[str]]
"""The selected devices. Under secure aggregation, each inner list produces one sum."""


class ExampleCountHistory(StatefulComponent):
    """Each device's example count in the last round that it took part in."""

    state_prefix: ClassVar[str] = "selection.v1"

    def __init__(self) -> None:
        self._count_by_device: dict[str, int] = {}

    def record_round(self, report: RoundReport) -> None:
        for device, outcome in report.verdicts.items():
            if outcome.examples:
                self._count_by_device[device] = outcome.examples

    def estimate_counts(self, devices: Sequence[str]) -> Array:
        """Return the capped count of each device. An unknown device gets the median count."""
        median_count = np.median(list(self._count_by_device.values()) or [1])
        counts = np.array([self._count_by_device.get(name, median_count) for name in devices])
        return counts.clip(max=EXAMPLE_COUNT_CAP_FACTOR * median_count)

    def state_dict(self) -> ComponentState:
        return {"examples": np.frombuffer(json.dumps(self._count_by_device).encode(), np.uint8)}

    def load_state_dict(self, state: ComponentState) -> None:
        self._count_by_device = json.loads(state["examples"].tobytes())


def require_min_devices(job: Job, ready_devices: Sequence[str]) -> None:
    """Raise `TooFewDevicesError` if fewer than `job.min_devices` devices are ready."""
    if len(ready_devices) < job.min_devices:
        raise TooFewDevicesError(
            f"{len(ready_devices)} of the {job.min_devices} devices needed are ready in cluster "
            f"{job.cluster!r}; start agents, or enrol more with `mecfl token`"
        )


def sample_devices(
    checkpoint: Checkpoint,
    ready_devices: Sequence[str],
    min_sample_size: int,
    rng: np.random.Generator,
) -> tuple[list[str], ComponentState]:
    """Return the devices for the round after `checkpoint`, and the state to store with it."""
    example_counts: Array = np.ones(len(ready_devices))
    state: ComponentState = {}
    if checkpoint.plan.job.selection == "by-data":
        history = ExampleCountHistory()
        restore_state(history, checkpoint.state)
        history.record_round(checkpoint.report)
        example_counts, state = history.estimate_counts(ready_devices), export_state(history)
    indices = sample_indices(checkpoint, example_counts, min_sample_size, rng)
    return [ready_devices[index] for index in indices], state


def sample_indices(
    checkpoint: Checkpoint, example_counts: Array, min_sample_size: int, rng: np.random.Generator
) -> list[int]:
    """Sample sorted indices into `example_counts`, by the job's `participation` and `selection`."""
    job, candidate_count = checkpoint.plan.job, len(example_counts)
    sample_size = max(min_sample_size, round(job.participation * candidate_count))
    if sample_size >= candidate_count:
        return list(range(candidate_count))
    if job.selection == "in-turn":
        # Each pass has its own permutation. Otherwise the same devices would always train together.
        pass_index, batch_index = divmod(checkpoint.round, math.ceil(candidate_count / sample_size))
        permutation = np.random.default_rng([job.seed, pass_index]).permutation(candidate_count)
        batch = range(batch_index * sample_size, (batch_index + 1) * sample_size)
        return sorted(permutation.take(batch, mode="wrap").tolist())
    probabilities = example_counts / example_counts.sum() if job.selection == "by-data" else None
    return sorted(rng.choice(candidate_count, sample_size, replace=False, p=probabilities).tolist())
