"""The interface for obtaining updates from devices, and its implementation without masking."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from mec_core.messages import Update
from mec_core.tensors.state import ComponentState
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import Cohorts, sample_devices
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.update_validation import ValidatedUpdates, validate_reply_stream


class UpdateCollector(Protocol):
    """Obtains the updates of one round: individually, or as sums through secure aggregation."""

    def select_cohorts(
        self, checkpoint: Checkpoint, ready_devices: Sequence[str], rng: np.random.Generator
    ) -> tuple[Cohorts, ComponentState]:
        """Return the cohorts of the round after `checkpoint`, and the state to store with it."""

    def collect_updates(self, checkpoint: Checkpoint, cohorts: Cohorts) -> ValidatedUpdates:
        """Have `cohorts` train from `checkpoint`.

        Each device is then either a contributor to one update, rejected, or absent.
        """


class PlainUpdateCollector(UpdateCollector):
    """Collects each device's own update, and validates it while waiting for the others.

    It also calls `prepare_update` with each valid update then, for the defence.
    """

    def __init__(
        self,
        distributor: ModelDistributor,
        prepare_update: Callable[[Update], object] | None = None,
    ) -> None:
        self._distributor, self._prepare_update = distributor, prepare_update

    def select_cohorts(
        self, checkpoint: Checkpoint, ready_devices: Sequence[str], rng: np.random.Generator
    ) -> tuple[Cohorts, ComponentState]:
        devices, state = sample_devices(checkpoint, ready_devices, 1, rng)
        return [devices], state

    def collect_updates(self, checkpoint: Checkpoint, cohorts: Cohorts) -> ValidatedUpdates:
        (devices,) = cohorts
        replies = self._distributor.iter_updates(devices, checkpoint.weights, checkpoint.round + 1)
        return validate_reply_stream(devices, replies, checkpoint, self._prepare_update)
