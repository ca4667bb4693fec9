"""Runs one job in a background thread, and records its failure."""

import threading
from collections.abc import Callable
from contextlib import suppress

import structlog

from mec_core.errors import MecflError
from mec_core.validation import sanitise_text
from mec_server.deployment.device_gate import GatedFleet
from mec_server.federation.registry import JobEntry
from mec_server.jobs.clustered_runner import ClusteredRunner
from mec_server.jobs.dependencies import JobDependencies
from mec_server.jobs.initialiser import JobInitialiser
from mec_server.jobs.model_runner import ModelRunner
from mec_server.jobs.waiter import JobWaiter
from mec_server.rounds.fleet import Fleet, JobCancelledError
from mec_server.storage.events import JobStateChanged

log = structlog.get_logger()


class JobRunner:
    """Starts on construction: initialises the job, trains its models, then calls `on_end`."""

    def __init__(
        self, entry: JobEntry, dependencies: JobDependencies, on_end: Callable[[], None]
    ) -> None:
        self.entry, self.job = entry, entry.job
        self.waiter = JobWaiter(
            self.job.cluster,
            dependencies.registry,
            dependencies.connections,
            dependencies.peer_directory,
        )
        self.model_runners: dict[str, ModelRunner] = {}  # by model ID
        self.has_ended = False
        self._dependencies, self._on_end = dependencies, on_end
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Cancel the job, and wait for its threads to end."""
        self.waiter.cancel()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._run_or_fail_job(self._initialise_and_train)
            log.info("job halted" if self.waiter.is_cancelled else "job done", job=self.job.name)
        finally:
            self.has_ended = True
            self._on_end()

    def _initialise_and_train(self) -> None:
        initialiser = JobInitialiser(
            self.job, self._create_fleet(), self._dependencies, self.waiter
        )
        if self.job.auto_cluster:
            initial = self.waiter.retry(self.job.name, initialiser.load_or_initialise)
            runner = ClusteredRunner(initial, self._create_fleet, self._dependencies, self.waiter)
            runner.run(self._create_model_runner, self._run_or_fail_job)
        else:
            # The result is not kept, because it would hold a copy of the model for the whole job.
            self.waiter.retry(self.job.name, initialiser.load_or_initialise)
            self._create_model_runner(self.job.name, self._create_fleet()).run()

    def _create_fleet(self) -> Fleet:
        gate = self._dependencies.deployments.get_gate(self.job.cluster)
        return GatedFleet(self.waiter.create_fleet(), gate, lambda: self.waiter.is_cancelled)

    def _create_model_runner(self, model_id: str, fleet: Fleet) -> ModelRunner:
        self.model_runners[model_id] = ModelRunner(
            model_id, self.entry, fleet, self._dependencies, self.waiter
        )
        return self.model_runners[model_id]

    def _run_or_fail_job(self, function: Callable[[], None]) -> None:
        """Call `function`. If it raises, cancel the job's other threads and record the failure."""
        try:
            with suppress(JobCancelledError):
                function()
        except Exception as error:
            name, reason = self.job.name, sanitise_text(str(error) or repr(error))
            is_unexpected = not isinstance(error, MecflError)
            log.error("job failed", job=name, reason=reason, exc_info=is_unexpected)
            self.waiter.cancel()
            event = JobStateChanged(kind="failed", job=name, reason=reason)
            self._dependencies.registry.append_event(event)
