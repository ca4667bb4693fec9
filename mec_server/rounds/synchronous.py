"""Synchronous rounds: the selected devices all train from the same checkpoint."""

import math

import numpy as np

from mec_core.errors import MecflError
from mec_core.job.config import Job
from mec_core.reasons import ReasonCode
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import require_min_devices
from mec_server.rounds.collector import UpdateCollector
from mec_server.rounds.fleet import QuorumNotReachedError
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.scheduler import CollectedUpdates, RoundScheduler, RoundSkippedError
from mec_server.rounds.update_validation import ValidatedUpdates


class TrainingDivergedError(MecflError):
    """Local training diverged on most of the selected devices."""


class SynchronousScheduler(RoundScheduler):
    """Selects devices, waits for all of them or for the timeout, and requires the job's quorum."""

    def __init__(self, distributor: ModelDistributor, collector: UpdateCollector) -> None:
        self._distributor, self._collector = distributor, collector
        self._retry_count = 0  # consecutive attempts that did not reach the quorum

    def collect_updates(self, checkpoint: Checkpoint) -> CollectedUpdates:
        job, ready_devices = checkpoint.plan.job, self._distributor.list_ready_devices()
        require_min_devices(job, ready_devices)
        # Each retry draws a new sample. Otherwise it would select the same failing devices.
        rng = np.random.default_rng([job.seed, checkpoint.round + 1, self._retry_count])
        cohorts, state = self._collector.select_cohorts(checkpoint, ready_devices, rng)
        validated = self._collector.collect_updates(checkpoint, cohorts)

        retry_count, self._retry_count = self._retry_count, 0
        try:
            _require_quorum(job, validated, selected_count=sum(map(len, cohorts)))
        except QuorumNotReachedError:
            self._retry_count = retry_count + 1
            # The whole fleet may have slowed, so its measured durations no longer set the timeout.
            self._distributor.straggler_policy.clear_durations()
            raise
        return CollectedUpdates(validated, state)


def _require_quorum(job: Job, validated: ValidatedUpdates, selected_count: int) -> None:
    # A device with too few examples can never train this model, so it is not expected to.
    absence_codes = [reason.code for reason in validated.absent.values()]
    eligible_count = selected_count - absence_codes.count(ReasonCode.TOO_FEW_EXAMPLES)
    required_count = max(1, math.ceil(job.quorum * eligible_count - 1e-9))
    usable_count = sum(len(update.contributors) for update in validated.updates)
    if usable_count >= required_count:
        return
    reasons = {**validated.absent, **validated.rejected}
    codes = [reason.code for reason in reasons.values()]
    if 2 * codes.count(ReasonCode.TRAINING_DIVERGED) > selected_count:
        raise TrainingDivergedError(ReasonCode.TRAINING_DIVERGED.message)
    if job.is_masked and ReasonCode.ROUND_ALREADY_UNMASKED in codes:
        # For example, by a server that then crashed. Devices never unmask a round twice.
        raise RoundSkippedError("abandoned: the devices had already unmasked this round")
    device = min(reasons)
    raise QuorumNotReachedError(
        f"{usable_count} of {selected_count} devices sent a usable update and the quorum is "
        f"{required_count} ({device}: {reasons[device]})",
        reasons,
    )
