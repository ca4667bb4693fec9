"""Running a scenario through the server's outer loop, with one loop for each cluster."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from mec_server.clustering.assignment import create_clusters
from mec_server.clustering.cluster_fleet import ClusterFleet
from mec_server.clustering.probe import build_probe_checkpoint
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.jobs.loop_factory import create_outer_loop
from mec_server.rounds.asynchronous import AsyncDependencies
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet
from mec_server.rounds.loop import OuterLoop
from mec_server.rounds.report import RoundReport
from mecfl.simulator.attacks.adversary import Adversary
from mecfl.simulator.availability import IntermittentFleet
from mecfl.simulator.devices import create_simulated_device
from mecfl.simulator.environment import SimulationEnvironment, build_environment
from mecfl.simulator.fleet import SimulatedFleet
from mecfl.simulator.parallel_fleet import ParallelFleet
from mecfl.simulator.result import (
    ClusterRun,
    SimulationResult,
    build_simulation_result,
    merge_cluster_reports,
)
from mecfl.simulator.scenario import Scenario
from mecfl.simulator.scoring import compute_test_score
from mecfl.simulator.worker_process import limit_to_one_thread, validate_worker_count


class AttackCallback(RoundCallback):
    """Routes each round's updates through `adversary`, which knows the server's checkpoint."""

    def __init__(self, adversary: Adversary, fleet: SimulatedFleet) -> None:
        self._adversary, self._fleet = adversary, fleet

    def on_round_start(self, checkpoint: Checkpoint) -> None:
        craft_updates = partial(self._adversary.craft_updates, previous_checkpoint=checkpoint)
        self._fleet.transform_updates = craft_updates


class HistoryCallback(RoundCallback):
    """Records each round in `run`, with the test score if the round was evaluated or is final."""

    def __init__(self, environment: SimulationEnvironment, run: ClusterRun) -> None:
        self._environment, self._run = environment, run

    def on_round_end(self, checkpoint: Checkpoint) -> Checkpoint:
        run = self._run
        run.checkpoint = checkpoint
        run.history.append(checkpoint.report)
        if checkpoint.report.meta or checkpoint.is_final:
            score = compute_test_score(self._environment, checkpoint, run.members)
            run.curve[checkpoint.round] = score
        return checkpoint


def run_scenario(scenario: Scenario, worker_count: int | None = None) -> SimulationResult:
    validate_worker_count(worker_count)
    return run_simulation(build_environment(scenario), worker_count=worker_count)


def run_simulation(
    environment: SimulationEnvironment,
    on_round: Callable[[RoundReport], None] = lambda report: None,
    worker_count: int | None = None,
) -> SimulationResult:
    """Train until a cluster's checkpoint is final. `on_round` gets the clusters' merged report.

    Devices train in up to `worker_count` processes: by default, one for each core.
    """
    with limit_to_one_thread(), closing(create_simulated_fleet(environment, worker_count)) as fleet:
        weights_path = environment.initial_weights_path
        initial = create_initial_checkpoint(
            environment.job, fleet, initial_weights_path=weights_path
        )
        if initial.report.note:
            print(initial.report.note, file=sys.stderr)
        clusters = find_cluster_members(environment, fleet, initial)
        runs = [ClusterRun(members, initial, [], {}) for members in clusters]
        online_fleet = IntermittentFleet(fleet, environment.availability, environment.job.seed)
        loops = [_create_cluster_loop(environment, fleet, online_fleet, run) for run in runs]
        iterators = [loop.iter_rounds(online_fleet.run_when_available) for loop in loops]
        for checkpoints in zip(*iterators, strict=False):
            on_round(merge_cluster_reports(runs, -1))
            if any(checkpoint.is_final for checkpoint in checkpoints):
                break
        return build_simulation_result(environment, runs)


def create_simulated_fleet(
    environment: SimulationEnvironment, worker_count: int | None = 1
) -> ParallelFleet:
    """Return the environment's devices. Unless `worker_count` is 1, the caller must close it."""
    datasets = environment.device_datasets.items()
    return ParallelFleet(
        {name: create_simulated_device(name, dataset) for name, dataset in datasets},
        {name: len(dataset) for name, dataset in datasets},
        worker_count,
    )


def find_cluster_members(
    environment: SimulationEnvironment, fleet: SimulatedFleet, checkpoint: Checkpoint
) -> Sequence[frozenset[str]]:
    """Return each cluster's device names. Attackers treat the probe as they treat round 1."""
    if not environment.job.auto_cluster:
        return [frozenset(environment.device_datasets)]
    adversary = environment.adversary
    AttackCallback(adversary, fleet).on_round_start(build_probe_checkpoint(checkpoint))
    defence = adversary.build_defence(environment.defence_name, environment.job)
    assignment = create_clusters(checkpoint, fleet, defence, environment.secret_seed)
    return [assignment.get_members(index) for index in range(len(assignment))]


def _create_cluster_loop(
    environment: SimulationEnvironment, fleet: SimulatedFleet, online_fleet: Fleet, run: ClusterRun
) -> OuterLoop:
    adversary = environment.adversary
    return create_outer_loop(
        run.checkpoint,
        ClusterFleet(online_fleet, lambda: run.members),
        environment.secret_seed,
        defence=adversary.build_defence(environment.defence_name, environment.job),
        callbacks=[AttackCallback(adversary, fleet), HistoryCallback(environment, run)],
        async_dependencies=AsyncDependencies(lambda: run.members),
    )
