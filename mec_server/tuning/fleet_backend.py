"""The trial backend for the devices that are connected to this server."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from mec_server.jobs.waiter import JobWaiter
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet
from mec_server.rounds.quality import EvaluationResult
from mec_server.tuning.segment_runner import run_segment
from mec_server.tuning.trial_segment import SegmentResult, TrialSegment

_T = TypeVar("_T")


class DeploymentRequester(Protocol):
    def request_deployment(self, name: str, cluster: str, checkpoints: Sequence[Checkpoint]) -> str:
        """Queue the check of a model, and return the request's ID."""


class FleetBackend:
    """Implements `TrialBackend` over gRPC, one segment at a time."""

    parallelism = 1
    round_callbacks: Sequence[RoundCallback] = ()
    test_evaluator: Callable[[Checkpoint], EvaluationResult] | None = None

    def __init__(
        self,
        study_name: str,
        waiter: JobWaiter,
        secret_seed: int,
        expected_device_count: int,
        deployments: DeploymentRequester,
    ) -> None:
        self.secret_seed = secret_seed
        self.waiter = waiter
        self._study_name = study_name
        self._deployments = deployments
        self._expected_device_count = expected_device_count
        self._fleet = waiter.create_fleet()
        self._waited_seconds = 0.0

    def read_clock(self) -> float:
        return time.monotonic() - self._waited_seconds

    def get_fleet(self, restart_workers: bool = False) -> Fleet:
        self.waiter.wait_for_majority(self._study_name, self._fleet, self._expected_device_count)
        self.waiter.clear_wait_reason(self._study_name)
        if ready_count := len(self._fleet.list_ready_devices()):
            self._expected_device_count = ready_count
        if restart_workers:
            self._fleet.stop_workers()
        return self._fleet

    def retry_while_devices_missing(self, operation: Callable[[], _T]) -> _T:
        attempt_time = time.monotonic()

        def run_attempt() -> _T:
            nonlocal attempt_time
            previous_attempt_time, attempt_time = attempt_time, time.monotonic()
            self._waited_seconds += attempt_time - previous_attempt_time
            self.waiter.clear_wait_reason(self._study_name)
            return operation()

        return self.waiter.retry(self._study_name, run_attempt)

    def run_segments(self, segments: Sequence[TrialSegment]) -> Iterable[SegmentResult]:
        return [run_segment(segment, self) for segment in segments]

    def request_deployment(self, checkpoint: Checkpoint) -> str:
        cluster = checkpoint.plan.job.cluster
        return self._deployments.request_deployment(self._study_name, cluster, [checkpoint])
