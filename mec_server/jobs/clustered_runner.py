"""Runs a job with `auto_cluster`: one model and one thread for each cluster."""

import threading
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

from mec_core.tensors.state import export_state
from mec_server.clustering.assignment import ClusterAssignment, assign_new_devices
from mec_server.clustering.cluster_fleet import ClusterFleet
from mec_server.jobs.dependencies import JobDependencies
from mec_server.jobs.model_runner import ModelRunner
from mec_server.jobs.waiter import JobWaiter
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet
from mec_server.storage.checkpoint_store import format_cluster_model_id

ASSIGNMENT_INTERVAL_SECONDS = 1
REPROBE_INTERVAL_SECONDS = 60  # for a device that sent no usable reply to the clustering probe


class ClusteredRunner:
    """Trains the clusters' models, and meanwhile assigns new devices to clusters.

    `initial` is the checkpoint under the job's own name. It stays at round 0, and its state is the
    cluster assignment.
    """

    def __init__(
        self,
        initial: Checkpoint,
        create_fleet: Callable[[], Fleet],
        dependencies: JobDependencies,
        waiter: JobWaiter,
    ) -> None:
        assignment = ClusterAssignment.from_state(initial.state)
        assert assignment is not None
        self._assignment = assignment  # replaced when devices are added
        self._initial, self._job_name = initial, initial.plan.job.name
        self._checkpoint_store, self._waiter = dependencies.checkpoint_store, waiter
        self._secret_seed = dependencies.database.get_secret_seed()
        self._create_fleet, self._probe_fleet = create_fleet, create_fleet()

    def run(
        self,
        create_model_runner: Callable[[str, Fleet], ModelRunner],
        run_or_fail_job: Callable[[Callable[[], None]], None],
    ) -> None:
        """Return when every model has finished. `run_or_fail_job` wraps each thread's work."""
        threads = []
        for index, model_id in enumerate(self._commit_initial_checkpoints()):
            fleet = ClusterFleet(self._create_fleet(), partial(self._get_members, index))
            runner = create_model_runner(model_id, fleet)
            threads.append(threading.Thread(target=run_or_fail_job, args=[runner.run], daemon=True))
        for thread in threads:
            thread.start()
        assign_devices = partial(self._assign_devices_while_alive, threads)
        run_or_fail_job(partial(self._waiter.retry, self._job_name, assign_devices))
        for thread in threads:
            thread.join()

    def _commit_initial_checkpoints(self) -> list[str]:
        """Commit round 0 of each cluster that has no checkpoint, and return all model IDs."""
        cluster_indices = range(len(self._assignment))
        model_ids = [format_cluster_model_id(self._job_name, index) for index in cluster_indices]
        checkpoint = replace(self._initial, state={})
        # Readers list IDs from NAME/1 up to the first gap, so committing it last is atomic.
        for model_id in reversed(model_ids):
            if not self._checkpoint_store.get_latest_report(model_id):
                commit = partial(self._checkpoint_store.commit, model_id, checkpoint)
                self._waiter.retry(self._job_name, commit)
        return model_ids

    def _get_members(self, cluster_index: int) -> Container[str]:
        return self._assignment.get_members(cluster_index)

    def _assign_devices_while_alive(self, threads: Sequence[threading.Thread]) -> None:
        probed_at: dict[str, float] = {}
        while any(thread.is_alive() for thread in threads):
            cutoff = time.monotonic() - REPROBE_INTERVAL_SECONDS
            ready_devices = self._probe_fleet.list_ready_devices()
            due_devices = {name for name in ready_devices if probed_at.get(name, cutoff) <= cutoff}
            self._assign_devices(due_devices)
            probed_at |= dict.fromkeys(due_devices, time.monotonic())
            self._waiter.clear_wait_reason(self._job_name)
            self._waiter.sleep(ASSIGNMENT_INTERVAL_SECONDS)

    def _assign_devices(self, devices: set[str]) -> None:
        """Probe and assign those of `devices` that are in no cluster yet."""
        fleet = ClusterFleet(self._probe_fleet, devices.copy)
        assignment = assign_new_devices(self._assignment, self._initial, fleet, self._secret_seed)
        if assignment is not self._assignment:
            checkpoint = replace(self._initial, state=export_state(assignment))
            self._checkpoint_store.commit(self._job_name, checkpoint)
            self._assignment = assignment
            self._waiter.notify()
