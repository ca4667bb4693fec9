"""Execution of one trial segment: train, measure costs, enforce limits, and score."""

from collections.abc import Callable
from functools import partial

from mec_core.errors import MecflError
from mec_core.validation import sanitise_text
from mec_server.jobs.loop_factory import create_outer_loop
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import JobCancelledError
from mec_server.tuning.backend import TrialBackend, prepare_fleet, retry_on_quorum_failure
from mec_server.tuning.cost_tracker import MIB, CostTracker, estimate_rounds_within_limits
from mec_server.tuning.trial_segment import SegmentResult, TrialSegment


def run_segment(segment: TrialSegment, backend: TrialBackend) -> SegmentResult:
    """Run `segment`. Any error but cancellation is returned as the result's `failure`."""
    runner = _SegmentRunner(segment, backend)
    try:
        runner.run()
    except JobCancelledError:
        raise
    except MecflError as error:
        runner.result.failure = sanitise_text(str(error))
    except Exception as error:  # such as MemoryError, which must not end the study
        runner.result.failure = sanitise_text(repr(error))
    return runner.result


class _SegmentRunner:
    """Updates `result` after each round, so that it is valid after an exception too."""

    def __init__(self, segment: TrialSegment, backend: TrialBackend) -> None:
        self.result = SegmentResult(segment.start_checkpoint, segment.costs)
        self._segment = segment
        self._backend = backend
        self._plan = segment.start_checkpoint.plan
        self._start_time = backend.read_clock()
        self._needs_latency = (
            "latency_ms" in segment.tracked_costs and "latency_ms" not in segment.costs
        )

    def run(self) -> None:
        segment, backend, result = self._segment, self._backend, self.result
        self._measure_initial_costs()
        if result.limit_violation:
            return
        fleet = prepare_fleet(backend, self._plan, "memory_mib" in segment.tracked_costs)
        tracker = CostTracker(fleet, result.costs, segment.tracked_costs)
        result.costs = tracker.costs
        secagg = SecAggServer(tracker)
        loop = create_outer_loop(
            segment.start_checkpoint,
            tracker,
            backend.secret_seed,
            callbacks=backend.round_callbacks,
            secure_sums=secagg,
        )
        for checkpoint in loop.iter_rounds(partial(self._run_measured_round, tracker)):
            result.record_round(checkpoint)
            is_last_round = self._is_last_round(checkpoint)
            is_evaluated = is_last_round or checkpoint.round in segment.evaluation_rounds
            if is_evaluated and not tracker.describe_limit_violation(segment.limits):
                score = partial(
                    segment.evaluator.score_checkpoint, checkpoint, loop.distributor, secagg
                )
                result.scores.append(retry_on_quorum_failure(backend, score))
            self._collect_device_costs(tracker, is_last_round)
            result.limit_violation = tracker.describe_limit_violation(segment.limits)
            if is_last_round or result.limit_violation:
                break

    def _measure_initial_costs(self) -> None:
        """Record the costs that are known before training, and check their limits."""
        segment = self._segment
        tracker = CostTracker(self._backend.get_fleet(), segment.costs, segment.tracked_costs)
        tracker.record_cost("model_kib", segment.start_checkpoint.weights.vector.nbytes / 1024)
        is_within_limits = not tracker.describe_limit_violation(segment.limits)
        if is_within_limits and self._plan.family.has_fixed_latency:
            self._collect_latency_once(tracker)
        self.result.costs = tracker.costs
        self.result.limit_violation = tracker.describe_limit_violation(segment.limits)

    def _run_measured_round(
        self, tracker: CostTracker, run_round: Callable[[], Checkpoint]
    ) -> Checkpoint:
        start_time = self._backend.read_clock()
        with tracker.measure_server_costs():
            checkpoint = retry_on_quorum_failure(self._backend, run_round)
        tracker.record_cost("seconds", self._backend.read_clock() - start_time)
        tracker.record_cost("traffic_mib", checkpoint.report.bytes / MIB)
        return checkpoint

    def _is_last_round(self, checkpoint: Checkpoint) -> bool:
        segment = self._segment
        return (
            checkpoint.is_final
            or checkpoint.round >= segment.end_round
            or self._backend.read_clock() - self._start_time > segment.time_limit_seconds
            or estimate_rounds_within_limits(segment.limits, self.result.costs, checkpoint.round)
            < 1
        )

    def _collect_device_costs(self, tracker: CostTracker, is_last_round: bool) -> None:
        if is_last_round or self._segment.limits:
            self._backend.retry_while_devices_missing(
                partial(tracker.collect_device_costs, self._plan)
            )
        if is_last_round:
            self._collect_latency_once(tracker)

    def _collect_latency_once(self, tracker: CostTracker) -> None:
        if self._needs_latency:
            self._backend.retry_while_devices_missing(partial(tracker.collect_latency, self._plan))
            self._needs_latency = False
