"""Measurement of each round's duration and traffic."""

import time
from dataclasses import replace

from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet
from mec_server.rounds.report import UpdateOutcome
from mec_server.rounds.straggler_policy import StragglerPolicy


class MeasurementCallback(RoundCallback):
    """Adds the measurements to the report, and passes training durations to `straggler_policy`."""

    def __init__(self, fleet: Fleet, straggler_policy: StragglerPolicy) -> None:
        self._fleet, self._straggler_policy = fleet, straggler_policy
        self._started_at = 0.0

    def on_round_start(self, checkpoint: Checkpoint) -> None:
        self._started_at = time.perf_counter()

    def on_round_end(self, checkpoint: Checkpoint) -> Checkpoint:
        traffic = self._fleet.drain_traffic()
        verdicts = {
            device: self._add_step_fraction(device, outcome)
            for device, outcome in checkpoint.report.verdicts.items()
        }
        # After the step fractions are read, because this changes them for the next round.
        self._straggler_policy.record_durations(traffic.training_seconds)
        return checkpoint.replace_report(
            verdicts=verdicts,
            seconds=time.perf_counter() - self._started_at,
            bytes=traffic.byte_count,
            discarded=traffic.discarded,
            final=checkpoint.is_final,
        )

    def _add_step_fraction(self, device: str, outcome: UpdateOutcome) -> UpdateOutcome:
        step_fraction = self._straggler_policy.get_step_fraction(device)
        return outcome if step_fraction == 1 else replace(outcome, effort=step_fraction)
