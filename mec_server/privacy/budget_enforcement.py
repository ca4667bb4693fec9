"""How the outer loop reacts to, and reports, the privacy budget that devices have spent."""

from collections.abc import Callable
from dataclasses import replace

from mec_server.privacy.budget import BudgetFilteredFleet
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import QuorumNotReachedError, TooFewDevicesError
from mec_server.rounds.scheduler import CollectedUpdates, RoundScheduler, RoundSkippedError


class BudgetAwareScheduler(RoundScheduler):
    """Wraps `scheduler`, and ends the job when too few devices have privacy budget left.

    While `is_training_elsewhere` returns True, the job waits for the peer's result instead.
    """

    def __init__(
        self,
        scheduler: RoundScheduler,
        fleet: BudgetFilteredFleet,
        is_training_elsewhere: Callable[[], bool],
    ) -> None:
        self._scheduler, self._fleet = scheduler, fleet
        self._is_training_elsewhere = is_training_elsewhere

    def collect_updates(self, checkpoint: Checkpoint) -> CollectedUpdates:
        while not self._fleet.is_exhausted:
            exhausted_count = len(self._fleet.exhausted_devices)
            try:
                return self._scheduler.collect_updates(checkpoint)
            except QuorumNotReachedError:
                # Retry at once only if the next attempt excludes newly exhausted devices.
                if len(self._fleet.exhausted_devices) == exhausted_count:
                    raise
        if self._is_training_elsewhere():
            raise TooFewDevicesError(
                "too few devices on this server have privacy budget left; a peer continues the job"
            )
        raise RoundSkippedError(
            "ended early: too few devices have privacy budget left", is_final=True
        )


class ReadmitExhaustedCallback(RoundCallback):
    """Makes exhausted devices ready after the final round, so that they receive the final model."""

    def __init__(self, fleet: BudgetFilteredFleet) -> None:
        self._fleet = fleet

    def on_round_end(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.is_final:
            self._fleet.exhausted_devices.clear()
        return checkpoint


class EpsilonReportCallback(RoundCallback):
    """Adds to the report the ε that each device has spent, and the maximum so far."""

    def __init__(self, fleet: BudgetFilteredFleet) -> None:
        self._fleet = fleet
        self._previous_epsilon = 0.0

    def on_round_start(self, checkpoint: Checkpoint) -> None:
        self._previous_epsilon = checkpoint.report.epsilon or 0.0

    def on_round_end(self, checkpoint: Checkpoint) -> Checkpoint:
        verdicts = {
            device: replace(outcome, epsilon=self._fleet.epsilon_by_device.get(device, 0.0))
            for device, outcome in checkpoint.report.verdicts.items()
        }
        epsilon = max(self._fleet.epsilon, self._previous_epsilon)
        return checkpoint.replace_report(verdicts=verdicts, epsilon=epsilon)
