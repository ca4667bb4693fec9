"""A study on simulated devices, in this process or on a Dask cluster."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import xxhash

from edge_agent.data.readers.directory_scan import compute_data_fingerprint
from mec_core.errors import ConfigError, MecflError
from mec_core.system.state_files import lock_state_directory
from mec_core.validation import sanitise_text
from mec_server.monitoring.study_status import StudyStatus, build_study_status
from mec_server.tuning.config import StudyConfig
from mec_server.tuning.search import run_study
from mec_server.tuning.state import StudyState
from mec_server.tuning.study_store import StudyStore
from mec_server.tuning.trial_segment import SegmentResult, TrialSegment
from mecfl.backbones.preparation import prepare_job_backbone
from mecfl.experiments.executors import connect_dask_client
from mecfl.simulator.environment import SimulationEnvironment, build_environment
from mecfl.simulator.scenario import Scenario
from mecfl.simulator.tuning_backend import SimulatedBackend

DEFAULT_BUDGET_MINUTES = 45

# Used on Dask workers: the backend of the most recent study, by fingerprint.
_worker_backends: dict[str, SimulatedBackend] = {}
_worker_lock = threading.Lock()


def run_simulated_study(
    keys: Mapping[str, Any],
    scenario: Scenario,
    output_directory: Path | None = None,
    scheduler_address: str | None = None,
    on_progress: Callable[[StudyState], None] = lambda state: None,
    clock: Callable[[], float] = time.monotonic,
    worker_count: int | None = None,
) -> tuple[StudyState, Path]:
    """Run the study that `keys` configure, and return its final state and its directory.

    A call with the same arguments resumes the study. Without Dask, devices train in up to
    `worker_count` processes: by default, one for each core.
    """
    if scenario.availability < 1:
        raise ConfigError("a study needs its devices online; remove --availability")
    origin = str(scenario.job_file or "the options")
    keys = prepare_job_backbone(keys)
    config = StudyConfig.from_keys({"budget_minutes": DEFAULT_BUDGET_MINUTES, **keys}, origin)
    scenario = _replace_job_keys(scenario, config)
    fingerprint = _compute_fingerprint(config.id, scenario)
    store = StudyStore(output_directory or Path("studies", f"{config.name}-{fingerprint[:8]}"))
    environment = build_environment(scenario)
    with lock_state_directory(store.directory), ExitStack() as exit_stack:
        if not store.state_path.exists():
            store.save_state(StudyState(config, simulation_fingerprint=fingerprint))
        elif store.load_state().simulation_fingerprint != fingerprint:
            raise ConfigError(
                f"{store.directory} holds a study with other settings or data; choose another --out"
            )
        if scheduler_address:
            client = exit_stack.enter_context(connect_dask_client(scheduler_address))
            backend: SimulatedBackend = DaskBackend(environment, scenario, client)
        else:
            backend = SimulatedBackend(environment, clock, 1 if _has_gpu() else worker_count)
            exit_stack.callback(backend.close)
        return run_study(store, backend, on_progress), store.directory


def run_study_from_options(
    options: Mapping[str, Any], output_directory: Path | None, scheduler_address: str | None
) -> StudyStatus:
    """Implement `mecfl.tune`, whose `options` mix simulation options and study keys."""
    scenario = Scenario.from_options(options)
    if not scenario.data:
        raise ConfigError("mecfl.tune needs data for its simulated devices; pass `data`")
    state, directory = run_simulated_study(
        scenario.read_job_keys(), scenario, output_directory, scheduler_address
    )
    return build_study_status(state) | {"folder": str(directory)}


class DaskBackend(SimulatedBackend):
    """Runs one segment at a time on each Dask worker. Each worker partitions the data itself."""

    def __init__(self, environment: SimulationEnvironment, scenario: Scenario, client: Any) -> None:
        super().__init__(environment)
        self._scenario = scenario
        self._client = client
        self.parallelism = len(self._list_workers())

    def run_segments(self, segments: Sequence[TrialSegment]) -> Iterable[SegmentResult]:
        # Use distinct workers: two segments on one would measure each other's CPU time.
        futures = [
            self._client.submit(
                _run_on_worker,
                self._scenario,
                segment,
                pure=False,
                workers=[worker],
                allow_other_workers=True,
            )
            for segment, worker in zip(segments, cycle(self._list_workers()))
        ]
        for segment, future in zip(segments, futures, strict=True):
            try:
                yield future.result()
            except Exception as error:  # the worker died, or lacks mecfl or the data
                failure = sanitise_text(f"on Dask: {error!r}")
                yield SegmentResult(segment.start_checkpoint, segment.costs, failure=failure)

    def _list_workers(self) -> list[str]:
        if not (workers := sorted(self._client.nthreads())):
            raise MecflError(
                "the Dask scheduler has no workers; start some with `dask worker` and run again"
            )
        return workers


def _run_on_worker(scenario: Scenario, segment: TrialSegment) -> SegmentResult:
    fingerprint = _compute_fingerprint(segment.start_checkpoint.plan.job.study, scenario)
    with _worker_lock:
        if fingerprint not in _worker_backends:
            _worker_backends.clear()
            _worker_backends[fingerprint] = SimulatedBackend(build_environment(scenario))
        (result,) = _worker_backends[fingerprint].run_segments([segment])
    return result


def _has_gpu() -> bool:
    """A later trial may use the GPU, which a process that was forked before it cannot."""
    from edge_agent.training.torch_backend import DEVICE

    return DEVICE.type != "cpu"


def _replace_job_keys(scenario: Scenario, config: StudyConfig) -> Scenario:
    """Take the job keys from `config`, which has already merged the file and the options."""
    cleared_options: dict[str, Any] = {
        option.name: None for option in fields(Scenario) if option.metadata.get("job_key")
    }
    job_keys = {key: value for key, value in config.fixed.items() if key != "model"}
    data = [path.resolve() for path in scenario.data or ()]
    return replace(scenario, **cleared_options, data=data, job_file=None, more_job_keys=job_keys)


def _compute_fingerprint(study_id: str | None, scenario: Scenario) -> str:
    """Hash a study with its devices and data.

    The hash is stored, and includes `repr(scenario)`. A new `Scenario` field must stay out of
    that repr while it has its default, or stored studies would no longer resume.
    """
    paths = filter(None, [*(scenario.data or ()), scenario.test_data])
    parts = [study_id, scenario, *map(compute_data_fingerprint, paths)]
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())
