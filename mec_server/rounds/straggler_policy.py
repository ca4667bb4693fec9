"""Adapts timeouts and local step counts to the devices' measured speed (AutoFL, section 5.4).

Every device runs all of the job's local steps until it has lagged for `MIN_LAG_ROUNDS` consecutive
rounds, so ordinary timing noise does not change the model of a seeded job.
"""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping

from mec_core.job.config import Job

LAG_FACTOR = 2.5  # a device lags if it takes over this multiple of the median duration,
MIN_LAG_SECONDS = 0.2  # and exceeds the median by this, which is above a busy network's jitter
MIN_LAG_ROUNDS = 3
MIN_STEP_FRACTION = 0.02
MAX_STEP_FRACTION_GROWTH = 1.5  # per round
TIMEOUT_FACTOR = 4  # the timeout, as a multiple of the duration at which a device lags
MIN_TIMEOUT_SECONDS = 10.0


class StragglerPolicy:
    """Tracks training durations, and derives each round's timeout and step fractions."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._step_fractions: dict[str, float] = {}  # only those below 1
        self._lag_round_counts: Counter[str] = Counter()
        self._durations: dict[str, float] = {}
        self._requested_devices: set[str] = set()
        self._known_devices: set[str] = set()  # have had their first round, with the full timeout

    def get_step_fraction(self, device: str) -> float:
        """Return the fraction of the job's local steps that `device` is to run."""
        return self._step_fractions.get(device, 1.0)

    def compute_timeout(self, devices: Iterable[str], size_ratio: float = 1) -> float:
        """Return the timeout in seconds for a request that is about to be sent to `devices`.

        It is the job's `deadline` in any device's first round, which includes loading torch and
        the data. Later it follows the median duration, so a few slow devices cannot extend it.
        `size_ratio` is how many times more bytes the request moves than a usual round does.
        """
        names = set(devices)
        self._requested_devices |= names
        durations = [self._durations[name] for name in names & self._durations.keys()]
        if not durations or names - self._durations.keys() - self._known_devices:
            return self._job.deadline
        timeout = TIMEOUT_FACTOR * LAG_FACTOR * statistics.median_high(durations) * size_ratio
        return min(self._job.deadline, max(MIN_TIMEOUT_SECONDS, timeout))

    def record_durations(self, durations: Mapping[str, float]) -> None:
        """Record a round's seconds from request to update by device, including late updates."""
        self._known_devices |= self._requested_devices
        if not self._job.adapt_to_speed or not durations:
            return
        self._durations.update(durations)
        if self._job.schedule == "async":  # no round waits for a slow device, so it runs all steps
            return
        median_duration = statistics.median_low(durations.values())
        lag_threshold = max(LAG_FACTOR * median_duration, median_duration + MIN_LAG_SECONDS)
        for device, duration in durations.items():
            lag_rounds = self._lag_round_counts[device] + 1 if duration > lag_threshold else 0
            self._lag_round_counts[device] = lag_rounds
            if device in self._step_fractions or lag_rounds >= MIN_LAG_ROUNDS:
                self._scale_step_fraction(device, median_duration / duration)

    def clear_durations(self) -> None:
        """Discard all measured durations, so that the next timeout is the job's `deadline`."""
        self._durations.clear()

    def _scale_step_fraction(self, device: str, factor: float) -> None:
        step_fraction = self.get_step_fraction(device) * min(MAX_STEP_FRACTION_GROWTH, factor)
        if step_fraction >= 1:
            self._step_fractions.pop(device, None)
        else:
            self._step_fractions[device] = max(MIN_STEP_FRACTION, step_fraction)
