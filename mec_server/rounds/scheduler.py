"""The interface that decides when a round has enough updates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mec_core.tensors.state import ComponentState
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.update_validation import ValidatedUpdates


@dataclass(frozen=True)
class CollectedUpdates:
    """The input of one aggregation, and the scheduler's state to store in the new checkpoint."""

    validated: ValidatedUpdates
    state: ComponentState
    # By sender: a multiplier of the aggregation weight, and measurements for the report.
    weight_factors: Mapping[str, float] = field(default_factory=dict)
    signals: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


class RoundSkippedError(Exception):
    """The round must be recorded without a change to the model.

    The message becomes the report's note. If `is_final`, the job ends with this round.
    """

    def __init__(self, note: str, is_final: bool = False) -> None:
        super().__init__(note)
        self.is_final = is_final


class RoundScheduler(Protocol):
    """Chooses the devices that train, and how long to wait for them."""

    def collect_updates(self, checkpoint: Checkpoint) -> CollectedUpdates:
        """Return at least one valid update for the round after `checkpoint`.

        Raises `TooFewDevicesError` if the round can be retried later, and `RoundSkippedError` if
        it cannot.
        """
