"""The buffer of an asynchronous job, and the weights of the updates in it."""

import json
import math
from collections.abc import Collection, Sequence
from typing import ClassVar

import numpy as np

from mec_core.messages import Update
from mec_core.tensors.state import ComponentState, StatefulComponent


class UpdateBufferStore:
    """Keeps buffered updates across restarts. This base class, for simulations, keeps nothing."""

    def save_update(self, round_number: int, update: Update) -> None:
        """Store `update` durably, as part of the buffer of round `round_number`."""

    def load_updates(self, round_number: int) -> list[Update]:
        """Return the stored buffer of round `round_number`."""
        return []

    def delete_updates(self, kept_rounds: Collection[int] = ()) -> None:
        """Delete the buffers of all rounds but `kept_rounds`."""


class UpdateBuffer:
    """The valid updates for the next aggregation: at most one from each device."""

    def __init__(self, store: UpdateBufferStore) -> None:
        self.update_by_device: dict[str, Update] = {}
        self._store = store
        self._round_number: int | None = None

    def open_round(self, round_number: int) -> None:
        """Make this the buffer of `round_number`. The first call loads the stored updates."""
        if self._round_number is None:
            stored_updates = self._store.load_updates(round_number)
            self.update_by_device = {update.sender: update for update in stored_updates}
        elif round_number == self._round_number:
            return
        else:  # any updates are left from before a merge with a peer changed the round number
            for update in self.update_by_device.values():
                self._store.save_update(round_number, update)
        # The previous round's commit may still be in progress, and a restart would repeat it.
        self._store.delete_updates(kept_rounds=(round_number - 1, round_number))
        self._round_number = round_number

    def add_update(self, update: Update) -> None:
        assert self._round_number is not None
        self._store.save_update(self._round_number, update)
        self.update_by_device[update.sender] = update

    def restrict_to_devices(self, device_names: Collection[str]) -> None:
        for name in self.update_by_device.keys() - device_names:
            del self.update_by_device[name]

    def drain_updates(self, is_final: bool) -> list[Update]:
        """Empty the buffer, and return its updates sorted by sender."""
        updates = [self.update_by_device.pop(name) for name in sorted(self.update_by_device)]
        if is_final:
            self._store.delete_updates()
        return updates


class ParticipationHistory(StatefulComponent):
    """The last round in which each device's update was aggregated or rejected."""

    state_prefix: ClassVar[str] = "participation.v1"

    def __init__(self) -> None:
        self._round_by_device: dict[str, int] = {}

    def compute_weight(self, device: str, round_number: int, fair_interval: float) -> float:
        """Return a weight in (0, 1] that is proportional to the rounds since `device` last counted.

        `fair_interval` is that number of rounds if all devices took turns. Over time, no device's
        weights then add up to more than they would in turn, however often it is online.
        """
        interval = round_number - self._round_by_device.get(device, -math.inf)
        return min(max(interval, 1) / fair_interval, 1)

    def record_round(self, devices: Sequence[str], round_number: int) -> None:
        self._round_by_device |= dict.fromkeys(devices, round_number)

    def state_dict(self) -> ComponentState:
        return {"rounds": np.frombuffer(json.dumps(self._round_by_device).encode(), np.uint8)}

    def load_state_dict(self, state: ComponentState) -> None:
        self._round_by_device = json.loads(state["rounds"].tobytes())


def compute_staleness_weight(staleness: int) -> float:
    """FedBuff's 1 / √(1 + τ), where τ is the number of rounds since the update's base model."""
    return 1 / math.sqrt(1 + staleness)
