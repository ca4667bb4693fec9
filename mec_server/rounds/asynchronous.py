"""Buffered asynchronous rounds, after FedBuff (Nguyen et al., 2022).

Each device trains from the newest meta-model whenever it is online, and its update is buffered. A
round is one aggregation of a full buffer.
"""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mec_core.job.config import Job
from mec_core.messages import MalformedReply, Reply, Update
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.state import export_state, restore_state
from mec_server.aggregation.base import MIN_UPDATES_TO_SCREEN
from mec_server.rounds.background_fleet import BackgroundFleet
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import TooFewDevicesError
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.scheduler import CollectedUpdates, RoundScheduler, RoundSkippedError
from mec_server.rounds.synchronous import TrainingDivergedError
from mec_server.rounds.update_buffer import (
    ParticipationHistory,
    UpdateBuffer,
    UpdateBufferStore,
    compute_staleness_weight,
)
from mec_server.rounds.update_validation import get_absence_reason, validate_updates

POLL_INTERVAL_SECONDS = 0.5  # between checks for newly ready devices, while others train


@dataclass(frozen=True)
class AsyncDependencies:
    """What an asynchronous job needs to know beyond the devices that are online now."""

    list_members: Callable[[], Collection[str]]  # online or not; none revoked or quarantined
    count_servers: Callable[[], int] = lambda: 1  # among which the members may be divided
    store: UpdateBufferStore = field(default_factory=UpdateBufferStore)


class _TrainingRequest(NamedTuple):
    round_number: int
    base_digest: str


class _Failure(NamedTuple):
    reason: Reason
    is_rejection: bool  # an invalid update, as opposed to no update
    round_number: int


class AsynchronousScheduler(RoundScheduler):
    """Asks every idle device that has no update in the buffer, until the buffer is full.

    It wraps `distributor.fleet` in a `BackgroundFleet`, so that the distributor's other requests
    do not cancel training that is in progress.
    """

    def __init__(self, distributor: ModelDistributor, dependencies: AsyncDependencies) -> None:
        self._fleet = distributor.fleet = BackgroundFleet(distributor.fleet)
        self._distributor, self._dependencies = distributor, dependencies
        self._buffer = UpdateBuffer(dependencies.store)
        self._request_by_device: dict[str, _TrainingRequest] = {}
        self._failure_by_device: dict[str, _Failure] = {}  # until the device's next valid update
        self._skipped_devices: set[str] = set()  # have failed in this attempt
        self._resent_devices: set[str] = set()  # have been sent the full model in this attempt

    def collect_updates(self, checkpoint: Checkpoint) -> CollectedUpdates:
        job = checkpoint.plan.job
        self._buffer.open_round(checkpoint.round + 1)
        self._skipped_devices, self._resent_devices = set(), set()
        deadline = time.monotonic() + job.deadline
        while len(self._buffer.update_by_device) < (buffer_size := self._update_members(job)):
            self._request_updates(checkpoint)
            next_poll = time.monotonic() + POLL_INTERVAL_SECONDS / 2
            if named_reply := next(
                self._fleet.iter_background_replies(POLL_INTERVAL_SECONDS), None
            ):
                self._handle_reply(*named_reply, checkpoint)
            # The wait ends early only if no device is training. After an error the caller retries,
            # and pending requests and the buffer are kept.
            elif not next_poll <= time.monotonic() < deadline:
                raise TooFewDevicesError(self._describe_wait(buffer_size))
        return self._drain_buffer(checkpoint)

    def _update_members(self, job: Job) -> int:
        """Drop the updates of former members, and return the number of updates that is required."""
        members = set(self._dependencies.list_members())
        self._buffer.restrict_to_devices(members)
        codes = [f.reason.code for name, f in self._failure_by_device.items() if name in members]
        if 2 * codes.count(ReasonCode.TRAINING_DIVERGED) > len(members):
            raise TrainingDivergedError(ReasonCode.TRAINING_DIVERGED.message)
        exhausted_count = codes.count(ReasonCode.PRIVACY_BUDGET_EXHAUSTED)
        if exhausted_count and len(members) - exhausted_count < (
            job.buffer_size or job.min_devices
        ):
            raise RoundSkippedError(
                "ended early: too few devices have privacy budget left", is_final=True
            )
        usable_count = math.ceil((len(members) - len(codes)) / self._dependencies.count_servers())
        return job.buffer_size or max(job.min_devices, compute_default_buffer_size(usable_count))

    def _request_updates(self, checkpoint: Checkpoint) -> None:
        excluded = self._skipped_devices.union(self._buffer.update_by_device)
        if devices := [name for name in self._fleet.list_idle_devices() if name not in excluded]:
            request = _TrainingRequest(checkpoint.round + 1, checkpoint.weights.digest)
            self._request_by_device |= dict.fromkeys(devices, request)
            self._fleet.send_background_requests(
                self._distributor.create_train_requests(
                    devices, checkpoint.weights, request.round_number
                )
            )

    def _handle_reply(self, device: str, reply: Reply, checkpoint: Checkpoint) -> None:
        request = self._request_by_device.pop(device)
        if isinstance(reply, Update):
            reason = _validate_update(device, reply, request, checkpoint)
            if reason is None:
                self._distributor.record_device_model(device, request.base_digest)
                self._buffer.add_update(reply)
                self._failure_by_device.pop(device, None)
                return
        else:
            reason = get_absence_reason(reply)
        if reason.code is ReasonCode.MODEL_MISSING and device not in self._resent_devices:
            self._resent_devices.add(device)
            return
        is_rejection = isinstance(reply, Update | MalformedReply)
        self._failure_by_device[device] = _Failure(reason, is_rejection, checkpoint.round + 1)
        self._skipped_devices.add(device)

    def _describe_wait(self, buffer_size: int) -> str:
        message = f"{len(self._buffer.update_by_device)} of {buffer_size} updates are buffered"
        if device := min(self._failure_by_device, default=None):
            message += f" ({device}: {self._failure_by_device[device].reason})"
        return f"{message}; if no other device will come online, lower buffer_size"

    def _drain_buffer(self, checkpoint: Checkpoint) -> CollectedUpdates:
        round_number = checkpoint.round + 1
        updates = self._buffer.drain_updates(is_final=round_number >= checkpoint.plan.job.rounds)
        failures = [
            (n, f) for n, f in self._failure_by_device.items() if f.round_number == round_number
        ]
        validated = replace(
            validate_updates(updates, checkpoint),
            rejected={name: f.reason for name, f in failures if f.is_rejection},
            absent={name: f.reason for name, f in failures if not f.is_rejection},
        )
        history = ParticipationHistory()
        restore_state(history, checkpoint.state)
        member_count = len(self._dependencies.list_members()) / self._dependencies.count_servers()
        fair_interval = max(member_count / len(updates), 1)
        weight_factors, signals = {}, {}
        for update in updates:
            staleness = max(round_number - update.round_number, 0)
            participation_weight = history.compute_weight(
                update.sender, round_number, fair_interval
            )
            weight_factors[update.sender] = (
                compute_staleness_weight(staleness) * participation_weight
            )
            signals[update.sender] = {"staleness": float(staleness)}
        history.record_round(list(weight_factors), round_number)
        return CollectedUpdates(validated, export_state(history), weight_factors, signals)


def compute_default_buffer_size(device_count: int) -> int:
    """Return a majority of the devices, so that no minority can fill a buffer by itself."""
    return max(device_count // 2 + 1, min(device_count, MIN_UPDATES_TO_SCREEN))


def _validate_update(
    device: str, update: Update, request: _TrainingRequest, checkpoint: Checkpoint
) -> Reason | None:
    """Compare `update` with its own request, which may be from before `checkpoint`."""
    if update.contributors != {device}:
        return Reason(ReasonCode.WRONG_SENDER)
    if (update.round_number, update.base_digest) != request:
        return Reason(ReasonCode.STALE_UPDATE, "not trained from the meta-model that was sent")
    return validate_updates([update], checkpoint).rejected.get(device)
