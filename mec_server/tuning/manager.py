"""The lifecycle of this server's studies. Each runs in a thread, and queues with the jobs."""

import threading
from contextlib import suppress

import structlog

from mec_core.errors import ConfigError, MecflError
from mec_core.validation import sanitise_text
from mec_server.federation.registry import FederationRegistry
from mec_server.jobs.scheduler import JobScheduler
from mec_server.jobs.waiter import JobWaiter
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.rounds.fleet import JobCancelledError
from mec_server.storage.checkpoint_store import CheckpointStore
from mec_server.storage.database import Database
from mec_server.transport.connection_registry import ConnectionRegistry
from mec_server.tuning.config import StudyConfig
from mec_server.tuning.fleet_backend import DeploymentRequester, FleetBackend
from mec_server.tuning.state import StudyState
from mec_server.tuning.study_store import StudyStore

QUEUE_POLL_INTERVAL_SECONDS = 0.5

log = structlog.get_logger()


class StudyManager:
    """Starts, stops and resumes studies. `wait_reasons` receives why each one is waiting."""

    def __init__(
        self,
        *,
        database: Database,
        registry: FederationRegistry,
        checkpoint_store: CheckpointStore,
        connections: ConnectionRegistry,
        peer_directory: PeerDirectory,
        scheduler: JobScheduler,
        wait_reasons: dict[str, str],
        deployments: DeploymentRequester,
    ) -> None:
        self.wait_reasons = wait_reasons
        self._database = database
        self._registry = registry
        self._studies_directory = checkpoint_store.studies_directory
        self._connections = connections
        self._peer_directory = peer_directory
        self._scheduler = scheduler
        self._deployments = deployments
        self._lock = threading.Lock()
        # Replaced and never mutated, since `_notify_waiters` iterates over it without the lock.
        self._threads: dict[str, tuple[threading.Thread, JobWaiter]] = {}
        connections.on_change.append(self._notify_waiters)

    def start(self) -> None:
        """Resume the stored studies. Call it before the scheduler starts any job."""
        states = []
        for store in StudyStore.list_stores(self._studies_directory):
            try:
                states.append(store.load_state())
            except MecflError as error:
                log.error("study unreadable", reason=str(error))
        # A study with a `detail` had reserved its cluster, so it goes before queued ones.
        for state in sorted(states, key=lambda state: not state.detail):
            if state.status == "running":
                self._start_thread(state)

    def stop(self) -> None:
        """End all threads. Running studies resume at the next `start`."""
        with self._lock:
            for name in list(self._threads):
                self._stop_thread(name)

    def get_store(self, name: str) -> StudyStore:
        return StudyStore.from_name(self._studies_directory, name)

    def submit_study(self, config: StudyConfig) -> str:
        """Start a study, or resume a stopped or failed one. Returns a message for the operator."""
        with self._lock:
            name, store = config.name, self.get_store(config.name)
            exists = store.state_path.exists()
            state = store.load_state() if exists else StudyState(config)
            if state.config != config:
                raise ConfigError(f"a different study is already named {name!r}; choose a new name")
            if not exists or state.status in ("stopped", "failed"):
                self._stop_thread(name)
                state.status, state.detail = "running", ""
                store.save_state(state)
                self._start_thread(state)
        return f"{name} already exists, and keeps its trials." if exists else f"Started {name}."

    def stop_study(self, name: str) -> str:
        """Stop a study until it is submitted again. Returns a message for the operator."""
        with self._lock:
            self._stop_thread(name)
            store = self.get_store(name)
            state = store.load_state()
            if state.status != "running":
                return f"{name} is already {state.status}."
            state.status, state.detail = "stopped", ""
            store.save_state(state)
        return f"Stopped {name}; the same `mecfl tune` command resumes it."

    def _start_thread(self, state: StudyState) -> None:
        config = state.config
        waiter = JobWaiter(
            config.cluster,
            self._registry,
            self._connections,
            self._peer_directory,
            self.wait_reasons,
        )
        secret_seed = self._database.get_secret_seed()
        backend = FleetBackend(
            config.name, waiter, secret_seed, len(state.device_names), self._deployments
        )
        if state.detail:
            self._scheduler.reserve_cluster(config.cluster, config.name, waiter)
        thread = threading.Thread(target=self._run_thread, args=[config, backend], daemon=True)
        self._threads = {**self._threads, config.name: (thread, waiter)}
        thread.start()

    def _stop_thread(self, name: str) -> None:
        if name in self._threads:
            thread, waiter = self._threads[name]
            waiter.cancel()
            thread.join()

    def _run_thread(self, config: StudyConfig, backend: FleetBackend) -> None:
        try:
            with suppress(JobCancelledError):
                self._run_study(config, backend)
        except Exception as error:
            self._record_failure(config.name, error)
        finally:
            backend.waiter.clear_wait_reason(config.name)
            self._scheduler.release_cluster(config.cluster, config.name)

    def _run_study(self, config: StudyConfig, backend: FleetBackend) -> None:
        # Imported here because Optuna takes 60 MiB, which a server without studies can save.
        from mec_server.tuning.search import run_study

        name, waiter = config.name, backend.waiter
        while not self._scheduler.reserve_cluster(config.cluster, name, waiter):
            waiter.set_wait_reason(name, "its cluster is busy; see `mecfl status`")
            waiter.sleep(QUEUE_POLL_INTERVAL_SECONDS)
        log.info("study running", study=name)
        state = waiter.retry(name, lambda: run_study(self.get_store(name), backend))
        log.info("study done", study=name, chosen=state.chosen_trial)

    def _record_failure(self, name: str, error: Exception) -> None:
        reason = sanitise_text(str(error) or repr(error))
        is_unexpected = not isinstance(error, MecflError)
        log.error("study failed", study=name, reason=reason, exc_info=is_unexpected)
        with suppress(OSError, MecflError):
            store = self.get_store(name)
            state = store.load_state()
            state.status, state.detail = "failed", reason
            store.save_state(state)

    def _notify_waiters(self) -> None:
        for _, waiter in self._threads.values():
            waiter.notify()
