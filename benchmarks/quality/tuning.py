"""Measure the figures of docs/tuning.md. Studies are stored under --out, so a run can resume.

python -m benchmarks.quality.tuning table DATA --partition dominant:2 --minutes 12
python -m benchmarks.quality.tuning hypervolume
python -m benchmarks.quality.tuning default-job DATA label=Occupancy devices=5

Time budgets are counted in CPU time, so that other load on the computer does not change a search.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np

import mecfl
from mec_server.monitoring.study_status import build_study_status
from mec_server.tuning.study_store import StudyStore
from mecfl.experiments.simulated_study import run_simulated_study
from mecfl.simulator.environment import build_environment
from mecfl.simulator.scenario import Scenario
from mecfl.simulator.scoring import compute_test_metrics

STRATEGIES = {
    "default": {},
    "random": {"sampler": "random", "halving": False},
    "random, halved": {"sampler": "random"},
}
# The box in which hypervolume is measured.
MAX_ERROR = 0.2
CPU_SECONDS_RANGE = 1e-3, 10


def read_cpu_seconds():
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure_table_row(arguments):
    """Run the study for one cell of AutoFL's Table 2."""
    scenario = Scenario([arguments.data], devices=arguments.devices, partition=arguments.partition)
    name = f"{arguments.data.name}-{arguments.devices}-{arguments.partition}"
    keys = {"budget_rounds": 500, "budget_minutes": arguments.minutes}
    state, _ = run_simulated_study(
        keys, scenario, arguments.out / name, clock=read_cpu_seconds, worker_count=1
    )
    status, job = build_study_status(state), state.get_trial(state.chosen_trial).job
    row = {
        "study": name,
        "accuracy": status["accuracy"],
        "rounds_spent": state.rounds_spent,
        "cpu_minutes": state.seconds_spent / 60,
        "trials": len(state.trials),
        "model": job.model,
        "epochs": job.epochs,
        "chosen": status["pareto"][0],
    }
    print(json.dumps(row))


def compare_with_default_job(arguments):
    """Score a study on the test split, beside the default job at its own rounds and the study's."""
    options = dict(map(parse_option, arguments.options)) | {"data": arguments.data}
    name = "-".join([arguments.data.stem, str(arguments.rounds), *sorted(arguments.options)])
    study = mecfl.tune(
        out=arguments.out / name.replace("/", "_"),
        budget_rounds=arguments.rounds,
        objectives=["score", "cpu_seconds"],
        **options,
    )
    metric, chosen = study["objectives"][0]["name"], study["pareto"][0]
    row = {"study": name, "metric": metric, "tune": study["test"][metric]}
    row["default_job"] = mecfl.simulate(**options).metrics[metric]
    if arguments.equal_rounds:
        row["equal_rounds"] = mecfl.simulate(**options, rounds=arguments.rounds).metrics[metric]
    print(json.dumps(row | {"reason": study["choice_reason"], "chosen": chosen}), flush=True)


def parse_option(text):
    """Parse KEY=VALUE, whose value is JSON or else a string."""
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def compare_hypervolumes(arguments):
    """Compare search strategies on scikit-learn's digits, by their fronts on the test split."""
    from sklearn.datasets import load_digits

    arguments.out.mkdir(parents=True, exist_ok=True)
    if not (data_path := arguments.out / "digits.npz").exists():
        digits = load_digits()
        np.savez(data_path, x=digits.images.astype(np.uint8), y=digits.target)
    for strategy, strategy_keys in STRATEGIES.items():
        volumes = []
        for seed in range(5):
            keys = {"seed": seed, "budget_rounds": arguments.rounds, "tolerance": 0} | strategy_keys
            keys["objectives"] = ["accuracy", "cpu_seconds"]
            scenario = Scenario([data_path], devices=5, seed=seed)
            directory = arguments.out / f"digits-{strategy}-{seed}"
            state, _ = run_simulated_study(keys, scenario, directory)
            points = evaluate_front(state, StudyStore(directory), scenario)
            volumes.append(compute_hypervolume(points))
        by_seed = " ".join(f"{volume:.3f}" for volume in volumes)
        print(f"{strategy:15} mean {statistics.fmean(volumes):.3f}   by seed {by_seed}", flush=True)


def evaluate_front(state, store, scenario):
    """Yield the test error and CPU seconds of each trial on the Pareto front."""
    environment = build_environment(scenario)
    for number in state.compute_front():
        checkpoint, _ = store.load_checkpoint(number)
        accuracy = compute_test_metrics(environment, checkpoint)["accuracy"]
        yield 1 - accuracy, state.get_trial(number).costs["cpu_seconds"]


def compute_hypervolume(points):
    """Return the fraction of the box that the points dominate, with cost on a logarithmic scale."""
    volume, lowest_error = 0.0, MAX_ERROR
    for error, cost in sorted(points, key=lambda point: point[1]):
        if error < lowest_error:
            width = 1 - np.interp(np.log(cost), np.log(CPU_SECONDS_RANGE), (0, 1))
            volume += width * (lowest_error - error) / MAX_ERROR
            lowest_error = error
    return volume


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("studies"))
    commands = parser.add_subparsers(required=True)
    table_parser = commands.add_parser("table", help=measure_table_row.__doc__)
    table_parser.add_argument("data", type=Path)
    table_parser.add_argument("--partition", default="iid")
    table_parser.add_argument("--devices", type=int, default=10)
    table_parser.add_argument("--minutes", type=float, default=12)
    table_parser.set_defaults(run=measure_table_row)
    hypervolume_parser = commands.add_parser("hypervolume", help=compare_hypervolumes.__doc__)
    hypervolume_parser.add_argument("--rounds", type=int, default=200)
    hypervolume_parser.set_defaults(run=compare_hypervolumes)
    default_parser = commands.add_parser("default-job", help=compare_with_default_job.__doc__)
    default_parser.add_argument("data", type=Path)
    default_parser.add_argument("options", nargs="*", help="of `mecfl.simulate`, as KEY=VALUE")
    default_parser.add_argument("--rounds", type=int, default=200)
    default_parser.add_argument("--equal-rounds", action="store_true")
    default_parser.set_defaults(run=compare_with_default_job)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
