"""The interface between a study and the devices, real or simulated, that run its trials."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from mec_core.errors import MecflError
from mec_core.job.plan import Plan
from mec_core.messages import DescribeRequest, MeasureRequest
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet, QuorumNotReachedError, collect_replies
from mec_server.rounds.quality import EvaluationResult
from mec_server.tuning.cost_tracker import collect_resource_usage
from mec_server.tuning.trial_segment import SegmentResult, TrialSegment

MAX_QUORUM_ATTEMPTS = 3

_T = TypeVar("_T")


class TrialBackend(Protocol):
    """Runs trial segments on a cluster's agents or on simulated devices."""

    secret_seed: int
    parallelism: int  # the number of segments that can run concurrently
    round_callbacks: Sequence[RoundCallback]  # added to each segment's outer loop
    # Scores a model on a test split that no device holds. None if there is no such split.
    test_evaluator: Callable[[Checkpoint], EvaluationResult] | None

    def read_clock(self) -> float:
        """Return a monotonic time in seconds that excludes waits for missing devices."""

    def get_fleet(self, restart_workers: bool = False) -> Fleet:
        """Return the fleet. `restart_workers` resets each device's peak memory."""

    def retry_while_devices_missing(self, operation: Callable[[], _T]) -> _T:
        """Call `operation`, and retry for as long as missing devices may still connect."""

    def run_segments(self, segments: Sequence[TrialSegment]) -> Iterable[SegmentResult]:
        """Run each segment with `run_segment`, and return the results in the same order."""

    def request_deployment(self, checkpoint: Checkpoint) -> str:
        """Queue the chosen model's deployment check. Return the request's ID, or "" if none."""


def retry_on_quorum_failure(backend: TrialBackend, operation: Callable[[], _T]) -> _T:
    """Call `operation`, up to `MAX_QUORUM_ATTEMPTS` times if connected devices fail it.

    Waits for offline devices do not count as attempts.
    """
    failure_count = 0

    def run_attempt() -> _T:
        nonlocal failure_count
        try:
            return operation()
        except QuorumNotReachedError as error:
            failure_count += 1
            if failure_count >= MAX_QUORUM_ATTEMPTS:
                raise MecflError(str(error)) from None
            raise

    while True:
        with suppress(QuorumNotReachedError):
            return backend.retry_while_devices_missing(run_attempt)


def prepare_fleet(backend: TrialBackend, plan: Plan, restart_workers: bool) -> Fleet:
    """Load data and libraries on each device, then reset the usage and traffic counters.

    This keeps start-up out of the trial's costs.
    """
    fleet = backend.get_fleet(restart_workers)
    requests = dict.fromkeys(fleet.list_ready_devices(), DescribeRequest(plan.job))
    collect_replies(fleet, requests, plan.job.deadline)
    backend.retry_while_devices_missing(
        partial(collect_resource_usage, fleet, MeasureRequest(), plan)
    )
    fleet.drain_traffic()
    return fleet
