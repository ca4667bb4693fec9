"""The round callbacks that a job has on a server, and not in a simulation."""

import time

from mec_core.job.plan import Plan
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint


class ProgressCallback(RoundCallback):
    """Maintains the report's `missing_devices` and `finished_at`."""

    def __init__(self) -> None:
        self._missing_devices: tuple[str, ...] = ()

    def on_round_start(self, checkpoint: Checkpoint) -> None:
        self._missing_devices = checkpoint.report.missing_devices

    def on_round_end(self, checkpoint: Checkpoint) -> Checkpoint:
        verdicts = checkpoint.report.verdicts
        return checkpoint.replace_report(
            missing_devices=tuple(name for name in self._missing_devices if name not in verdicts),
            finished_at=time.time() if checkpoint.is_final else 0.0,
        )


class PlanChangeCallback(RoundCallback):
    """Stops a loop that was built for `plan` when a merge brings a checkpoint with another."""

    def __init__(self, plan: Plan) -> None:
        self._plan_id = plan.id

    def should_stop(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.plan.id != self._plan_id
