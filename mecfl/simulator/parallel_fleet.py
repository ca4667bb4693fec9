"""A simulated fleet that divides its devices among one process for each core."""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from edge_agent.worker.request_handler import RequestHandler
from mec_core.messages import Reply, TrainRequest
from mecfl.simulator.fleet import DeviceCall, SimulatedFleet
from mecfl.simulator.worker_process import WorkerProcess, count_usable_cores

# Both are CPU time of local training. Below either, more processes would cost more than they save.
MIN_TOTAL_SECONDS = 0.2
MIN_SECONDS_PER_ROUND = 0.002


class ParallelFleet(SimulatedFleet):
    """Starts in this process, and forks once training has proved long enough to gain from it.

    A device then stays in one process, which holds its state, so `participants` is stale for the
    others. Replies keep the order of their requests, so no result depends on the process count.
    `example_counts` balances the processes, and `worker_count` replaces the number of cores.
    """

    def __init__(
        self,
        participants: Mapping[str, RequestHandler],
        example_counts: Mapping[str, int],
        worker_count: int | None = None,
    ) -> None:
        super().__init__(participants)
        self._example_counts, self._worker_count = example_counts, worker_count
        self._can_fork = worker_count != 1
        self._training_seconds, self._round_count = 0.0, 0
        self._names_by_worker: dict[WorkerProcess, list[str]] = {}

    def close(self) -> None:
        """End the processes. Their devices' state is lost, so the fleet must not be used again."""
        while self._names_by_worker:
            self._names_by_worker.popitem()[0].close()

    def _run_calls(self, calls: Mapping[str, DeviceCall]) -> dict[str, Reply]:
        replies, pending = dict[str, Reply](), deque(calls.items())
        if self._can_fork and any(isinstance(c.request, TrainRequest) for c in calls.values()):
            self._round_count += 1
            while pending and self._can_fork:
                start_seconds = time.thread_time()
                replies |= super()._run_calls(dict([pending.popleft()]))
                self._training_seconds += time.thread_time() - start_seconds
                min_seconds = max(MIN_TOTAL_SECONDS, MIN_SECONDS_PER_ROUND * self._round_count)
                if self._training_seconds >= min_seconds:
                    self._start_workers()
        replies |= self._dispatch_calls(dict(pending))
        return {name: replies[name] for name in calls}

    def _start_workers(self) -> None:
        self._can_fork = False
        process_count = min(count_usable_cores(self._worker_count), len(self.participants))
        with suppress(OSError):  # if a fork fails, the remaining devices stay in this process
            for names in partition_devices(self._example_counts, process_count)[1:]:
                worker = WorkerProcess(super()._run_calls, list(self._names_by_worker))
                self._names_by_worker[worker] = names

    def _dispatch_calls(self, local_calls: dict[str, DeviceCall]) -> dict[str, Reply]:
        """Move the workers' calls out of `local_calls`, and run the others meanwhile."""
        busy_workers, replies, errors = [], dict[str, Reply](), []
        for worker, names in self._names_by_worker.items():
            if calls := {name: local_calls.pop(name) for name in names if name in local_calls}:
                worker.submit_call(calls)
                busy_workers.append(worker)
        try:
            replies |= super()._run_calls(local_calls)
        except Exception as error:
            errors.append(error)
        # A study continues after an error, so no result may stay unread.
        for worker in busy_workers:
            try:
                replies |= worker.receive_result()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return replies


def partition_devices(example_counts: Mapping[str, int], group_count: int) -> list[list[str]]:
    """Add each device, largest first, to the group with the fewest examples."""
    groups, totals = [list[str]() for _ in range(group_count)], [0] * group_count
    for name in sorted(example_counts, key=lambda name: -example_counts[name]):
        index = totals.index(min(totals))
        groups[index].append(name)
        totals[index] += example_counts[name]
    return groups
