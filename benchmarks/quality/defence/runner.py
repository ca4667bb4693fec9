"""Runs cells through `mecfl.simulate`, and caches the measurements."""

import io
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import numpy as np
import xxhash

import mecfl
from benchmarks import REPOSITORY_ROOT
from benchmarks.harness.result_cache import ResultCache
from benchmarks.quality.defence.cells import Cell, create_rng
from benchmarks.quality.defence.device_data import sample_rows
from edge_agent.data.readers.arrays import write_npz
from mec_core.job.config import Job
from mec_server.rounds.straggler_policy import MIN_STEP_FRACTION, StragglerPolicy
from mecfl.simulator.attacks.adversary import Adversary
from mecfl.simulator.run import HistoryCallback
from mecfl.simulator.scoring import compute_test_score

SCORED_ROUND_COUNT = 5  # one round's score is noisy, and may fall in a pause of the attack
ASYNC_AVAILABILITY = 0.3
MIN_DATA_FRACTION = 0.15  # in an unequal fleet
SLOW_DEVICE_FRACTION = 0.2
MAX_SLOW_STEP_FRACTION = 0.5
DEFENCE_PACKAGES = "mec_server/defence", "mec_server/aggregation"


@dataclass(frozen=True)
class CellResult:
    """Each run is a dictionary from `measure_run`."""

    cell: Cell
    defended: dict
    reference: dict  # FedAvg without an attack, and otherwise the oracle
    undefended: dict | None = None  # None without an attack


def hash_defence_source():
    paths = (path for name in DEFENCE_PACKAGES for path in (REPOSITORY_ROOT / name).rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(paths)))


class CellRunner:
    """Reference runs are cached apart, so a changed defence, with a new `label`, reuses them."""

    def __init__(self, data_directory, store_directory, label, defence="rafl", read_only=False):
        store_directory.mkdir(parents=True, exist_ok=True)
        self._data_directory, self._defence = data_directory, defence
        self._fleets_directory = store_directory / "fleets"
        self._references = ResultCache(store_directory / "references.jsonl", read_only)
        self._defended = ResultCache(store_directory / f"{defence}-{label}.jsonl", read_only)

    def run_cell(self, cell):
        """Return the cell's result, or None if a read-only runner lacks one of its runs."""
        options = cell.attack_options | {"defence": self._defence}
        runs = [self._get_run(self._defended, cell, options), *self.run_references(cell)]
        return CellResult(cell, *runs) if all(runs) else None

    def run_references(self, cell):
        """Return FedAvg's run or, under attack, the oracle's and the undefended one."""
        if not (options := cell.attack_options):
            return [self._get_run(self._references, cell, {"defence": "fedavg"})]
        oracle_options = options | {"defence": "oracle"}
        if not cell.is_backdoor:  # the oracle depends only on who attacks, and when
            oracle_options["attack"] = "sign-flip"
            for key in "attack_scale", "attack_blend":
                oracle_options.pop(key, None)
        run_options = oracle_options, options | {"defence": "none"}
        return [self._get_run(self._references, cell, each) for each in run_options]

    def _get_run(self, cache, cell, options):
        options = {"seed": cell.seed, "evaluate_every": 0} | cell.workload.job_keys | options
        if cell.fleet.kind == "async":
            options |= {"schedule": "async", "availability": ASYNC_AVAILABILITY}
        fleet_name = f"{cell.workload.name}-{cell.fleet}-{cell.seed}"
        key = options | {"fleet": fleet_name, "compression": Job(name="default").compression}

        def measure():
            directory = self._fleets_directory / fleet_name
            if not directory.exists():
                write_fleet_data(cell, self._data_directory, directory)
            paths = {"data": directory / "devices", "test_data": directory / "test.npz"}
            return measure_run(options | paths | {"partition": "files"}, draw_step_fractions(cell))

        return cache.get_or_measure(key, measure)


def get_device_name(index):
    return f"device-{index:03}"


def write_fleet_data(cell, data_directory, output_directory):
    """Write a file for each device, and the test file."""
    rng = create_rng(cell.workload.name, cell.fleet, cell.seed, "data")
    datasets, test_set = cell.workload.split_data(data_directory, cell.fleet.device_count, rng)
    output_directory.parent.mkdir(exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(dir=output_directory.parent))
    (temporary_directory / "devices").mkdir()
    for index, dataset in enumerate(datasets):
        if cell.fleet.kind == "unequal":
            if window := cell.workload.job_keys.get("window"):
                row_count = max(4 * window, len(dataset) * MIN_DATA_FRACTION ** rng.random())
                dataset = dataset[np.arange(min(len(dataset), int(row_count)))]
            else:
                row_count = len(dataset) * MIN_DATA_FRACTION ** rng.random()
                dataset = sample_rows(dataset, int(row_count) + 1, rng)
        write_npz(temporary_directory / "devices" / f"{get_device_name(index)}.npz", dataset)
    write_npz(temporary_directory / "test.npz", test_set)
    temporary_directory.rename(output_directory)


def draw_step_fractions(cell):
    """Return the fraction of the local steps that each slow device runs."""
    if cell.fleet.kind != "unequal":
        return {}
    rng = create_rng(cell.workload.name, cell.fleet, cell.seed, "speed")
    device_count = cell.fleet.device_count
    indices = rng.permutation(device_count)[: max(1, round(SLOW_DEVICE_FRACTION * device_count))]
    exponents = rng.uniform(*np.log([MIN_STEP_FRACTION, MAX_SLOW_STEP_FRACTION]), len(indices))
    return dict(zip(map(get_device_name, indices), np.exp(exponents).tolist(), strict=True))


def measure_run(options, step_fractions):
    """Simulate, and return the score in points and the rejection counts."""
    scores, record_round = [], HistoryCallback.on_round_end

    def record_and_score_round(callback, checkpoint):
        if checkpoint.round > options["rounds"] - SCORED_ROUND_COUNT:
            scores.append(compute_test_score(callback._environment, checkpoint))
        return record_round(callback, checkpoint)

    def get_step_fraction(policy, device):
        return step_fractions.get(device, 1.0)

    start_seconds = time.process_time()
    with (
        redirect_stderr(io.StringIO()),  # notes on the data, repeated for each run
        patch.object(HistoryCallback, "on_round_end", record_and_score_round),
        patch.object(StragglerPolicy, "get_step_fraction", get_step_fraction),
    ):
        result = mecfl.simulate(**options, workers=1)
    return {
        # A model that is worse than a constant scores 0, however far it has diverged.
        "score": 100 * mean(score if score > 0 else 0 for score in scores),
        "backdoor_success": result.backdoor_success,
        "cpu_seconds": round(time.process_time() - start_seconds, 2),
        **count_rejections(result, options),
    }


def count_rejections(result, options):
    """An attacker's update counts as neither honest nor malicious while the attack is inactive."""
    schedule = options.get("attack_start", 1), options.get("attack_pause", 0)
    adversary = Adversary(options.get("attack"), frozenset(result.attackers), 0, *schedule)
    honest, malicious, reason_counts = defaultdict(list), [], Counter()
    attacker_weights = []
    for report in result.history:
        for name, verdict in report.verdicts.items():
            if adversary.is_malicious(name, report.round):
                malicious.append(not verdict.accepted)
                attacker_weights.append((report.round, verdict.share))
            elif name not in adversary.attackers:
                honest[name].append(not verdict.accepted)
                if verdict.code:
                    reason_counts[verdict.code.value] += 1
    attacked_round_count = max(1, len(dict(attacker_weights)))
    return {
        "honest_rejected": mean(value for values in honest.values() for value in values),
        "worst_device_rejected": max(map(mean, honest.values())),
        "honest_reasons": dict(reason_counts),
        "malicious_rejected": mean(malicious) if malicious else None,
        "malicious_weight": sum(weight for _, weight in attacker_weights) / attacked_round_count,
    }
