"""Execution of simulations in local processes or on Dask. Outcomes arrive in completion order."""

from collections.abc import Iterator, Mapping
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from typing import Any, TypeAlias

from joblib import Parallel, cpu_count, delayed

from mec_core.errors import MecflError
from mecfl.experiments.cell_result import CellFailure, CellOutcome, simulate_cell
from mecfl.simulator.scenario import Scenario

KeyedOutcome: TypeAlias = tuple[str, CellOutcome]

CONNECT_TIMEOUT_SECONDS = 10.0


def run_locally(
    scenarios: Mapping[str, Scenario], worker_count: int | None
) -> Iterator[KeyedOutcome]:
    """Run in `worker_count` processes, by default one per core. With 1, run in this process."""
    remaining = dict(scenarios)
    worker_count = min(worker_count or cpu_count(), len(scenarios))
    try:
        for key, outcome in _run_in_pool(scenarios, worker_count):
            del remaining[key]
            yield key, outcome
    except BrokenProcessPool:
        # One dead process breaks the whole pool. Running the rest one at a time identifies the
        # cell at fault, and removes the most common cause: too little memory for all workers.
        for key, scenario in remaining.items():
            try:
                yield from _run_in_pool({key: scenario}, worker_count=2)
            except BrokenProcessPool:
                reason = "the worker process died; if memory ran out, use a smaller scenario"
                yield key, CellFailure(reason)


def connect_dask_client(scheduler_address: str) -> Any:
    distributed: Any = import_module("distributed")  # takes 0.5 s, which local runs avoid
    try:
        # Parse the address first: a Client given a malformed one hangs at exit.
        distributed.comm.get_address_host_port(scheduler_address)
        return distributed.Client(
            scheduler_address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError, RuntimeError):
        raise MecflError(
            f"cannot connect to a Dask scheduler at {scheduler_address!r}; give its address as "
            "tcp://HOST:PORT, or omit --scheduler to use this computer's cores"
        ) from None


def run_on_dask(
    scenarios: Mapping[str, Scenario], scheduler_address: str
) -> Iterator[KeyedOutcome]:
    with connect_dask_client(scheduler_address) as client:
        key_by_future = {
            client.submit(simulate_cell, scenario, pure=False): key
            for key, scenario in scenarios.items()
        }
        for future in import_module("distributed").as_completed(key_by_future, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:  # the worker died, or mecfl is not installed on it
                outcome = CellFailure.from_error(error)
            yield key_by_future[future], outcome


def _run_in_pool(scenarios: Mapping[str, Scenario], worker_count: int) -> Iterator[KeyedOutcome]:
    parallel = Parallel(worker_count, return_as="generator_unordered", batch_size=1)
    yield from parallel(delayed(_simulate_with_key)(*item) for item in scenarios.items())


def _simulate_with_key(key: str, scenario: Scenario) -> KeyedOutcome:
    return key, simulate_cell(scenario)
