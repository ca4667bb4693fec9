"""The trial backend for simulated devices."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from edge_agent.data.dataset import Dataset
from edge_agent.worker.request_handler import RequestHandler
from edge_agent.worker.resource_monitor import ResourceMonitor
from mec_core.messages import EvaluateRequest, MeasureRequest, Reply, Request
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet
from mec_server.rounds.quality import EvaluationResult
from mec_server.tuning.segment_runner import run_segment
from mec_server.tuning.trial_segment import SegmentResult, TrialSegment
from mecfl.simulator.devices import create_simulated_device
from mecfl.simulator.environment import SimulationEnvironment
from mecfl.simulator.memory_probe import measure_peak_memory_mib
from mecfl.simulator.parallel_fleet import ParallelFleet
from mecfl.simulator.run import AttackCallback
from mecfl.simulator.scoring import evaluate_on_test_split
from mecfl.simulator.worker_process import limit_to_one_thread

_T = TypeVar("_T")


class MeteredParticipant(RequestHandler):
    """Measures a request handler's resource usage, as an agent's worker process does.

    All simulated devices share one computer, so only the one with the most data measures a
    trial's memory and latency. For a local baseline, every device does.
    """

    def __init__(
        self, handler: RequestHandler, read_memory_mib: Callable[[], float], is_largest: bool
    ) -> None:
        self._handler = handler
        self._monitor = ResourceMonitor(read_memory_mib)
        self._is_largest = is_largest
        self._has_trained_baseline = False

    def compute_unmasked_reply(self, request: Request) -> Reply:
        if isinstance(request, MeasureRequest):
            if not (self._is_largest or self._has_trained_baseline):
                request = MeasureRequest()  # times only
            return self._monitor.collect_usage(request, self._handler)
        self._has_trained_baseline = isinstance(request, EvaluateRequest) and request.final
        with self._monitor.measure_time():
            return self._handler.compute_unmasked_reply(request)

    def mask_reply(self, request: Request, reply: Reply) -> Reply:
        with self._monitor.measure_time():
            return self._handler.mask_reply(request, reply)


class SimulatedBackend:
    """Implements `TrialBackend` on this computer, one segment at a time.

    `worker_count` is that of `ParallelFleet`. Unless it is 1, the caller must call `close`.
    """

    parallelism = 1

    def __init__(
        self,
        environment: SimulationEnvironment,
        clock: Callable[[], float] = time.monotonic,
        worker_count: int | None = 1,
    ) -> None:
        self.secret_seed = environment.secret_seed
        self.test_evaluator: Callable[[Checkpoint], EvaluationResult] | None = partial(
            evaluate_on_test_split, environment
        )
        self._clock = clock
        self._peak_memory_cache: dict[object, float] = {}
        datasets = environment.device_datasets
        largest_device = max(datasets, key=lambda name: len(datasets[name]))
        self._fleet = ParallelFleet(
            {
                name: self._create_device(name, dataset, is_largest=name == largest_device)
                for name, dataset in datasets.items()
            },
            {name: len(dataset) for name, dataset in datasets.items()},
            worker_count,
        )
        self.round_callbacks: Sequence[RoundCallback] = [
            AttackCallback(environment.adversary, self._fleet)
        ]

    def close(self) -> None:
        self._fleet.close()

    def read_clock(self) -> float:
        return self._clock()

    def get_fleet(self, restart_workers: bool = False) -> Fleet:
        return self._fleet

    def retry_while_devices_missing(self, operation: Callable[[], _T]) -> _T:
        return operation()  # simulated devices are never offline

    def run_segments(self, segments: Sequence[TrialSegment]) -> Iterable[SegmentResult]:
        with limit_to_one_thread():
            results = [run_segment(segment, self) for segment in segments]
        self._fleet.transform_updates = list  # removes the attack and its checkpoint
        return results

    def request_deployment(self, checkpoint: Checkpoint) -> str:
        return ""  # simulated devices serve nothing

    def _create_device(self, name: str, dataset: Dataset, is_largest: bool) -> RequestHandler:
        handler = create_simulated_device(name, dataset)
        read_memory_mib = partial(self._get_peak_memory_mib, handler, dataset)
        return MeteredParticipant(handler, read_memory_mib, is_largest)

    def _get_peak_memory_mib(self, handler: RequestHandler, dataset: Dataset) -> float:
        """Devices with the same data size, in whole MiB, share one measurement."""
        if (plan := handler.plan) is None:
            return 0
        cache_key = plan.job.memory_settings, dataset.x.nbytes >> 20
        if cache_key not in self._peak_memory_cache:
            self._peak_memory_cache[cache_key] = measure_peak_memory_mib(plan, dataset)
        return self._peak_memory_cache[cache_key]
