"""Simulated devices that are online only part of the time."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet, FleetDecorator, TooFewDevicesError

# About an hour. It is irrational, so that over many days the steps reach every time of day.
TIME_STEP_DAYS = 1 / (23 + math.sqrt(2))
MAX_WAIT_DAYS = 100


class IntermittentFleet(FleetDecorator):
    """Each device is online for the fraction `availability` of a day, from its own random time.

    Time is simulated: it advances by one step with each attempt at a round.
    """

    def __init__(self, fleet: Fleet, availability: float, seed: int) -> None:
        super().__init__(fleet)
        self.availability = availability
        names = fleet.list_ready_devices()
        start_times = np.random.default_rng([seed, 5]).random(len(names))
        self._start_time_by_device = dict(zip(names, start_times.tolist(), strict=True))
        self._step_count = 0

    def list_ready_devices(self) -> Sequence[str]:
        now = self._step_count * TIME_STEP_DAYS
        return [
            name
            for name in super().list_ready_devices()
            if (now - self._start_time_by_device[name]) % 1 < self.availability
        ]

    def run_when_available(self, run_round: Callable[[], Checkpoint]) -> Checkpoint:
        """A `RoundExecutor` that retries `run_round` at later times while it lacks devices."""
        last_step = self._step_count + MAX_WAIT_DAYS / TIME_STEP_DAYS
        while True:
            self._step_count += 1
            try:
                return run_round()
            except TooFewDevicesError:
                if self.availability == 1 or self._step_count > last_step:
                    raise
