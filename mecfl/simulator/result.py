"""The result of a demo or a simulation, scored with the test data and the list of attackers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from statistics import mean, median
from typing import Any

import xxhash

from mec_core.tasks.registry import get_primary_metric
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.report import RoundReport
from mecfl.export import validate_export_path, write_model
from mecfl.simulator.attacks.adversary import Adversary
from mecfl.simulator.environment import SimulationEnvironment
from mecfl.simulator.scoring import (
    average_by_key,
    compute_personal_metrics,
    compute_test_metrics,
    count_applications,
)


@dataclass
class ClusterRun:
    """The progress of one cluster's outer loop."""

    members: frozenset[str]
    checkpoint: Checkpoint  # the latest
    history: list[RoundReport]
    curve: dict[int, float]  # test score by round


@dataclass(frozen=True)
class ClusterResult:
    members: list[str]
    applications: dict[str, int]  # the number of members with each data set
    accuracy: float
    personal_accuracy: float | None
    model_digest: str


@dataclass(frozen=True)
class SimulationResult:
    """With several clusters, a score is their mean, weighted by their numbers of honest devices."""

    accuracy: float
    personal_accuracy: float | None
    metrics: dict[str, float]  # of the meta-model on the test split
    personal_metrics: dict[str, float]  # of each device's model on its own test data, pooled
    example_count: int  # valid records read
    skipped_count: int  # damaged records
    false_positive_rate: float | None  # the fraction of honest updates that were rejected
    true_positive_rate: float | None  # the fraction of malicious updates that were rejected
    backdoor_success: float | None
    seconds_per_round: float
    bytes_per_round: float
    epsilon: float | None
    model_digest: str
    rounds: int
    attackers: list[str]
    clusters: list[ClusterResult]  # empty unless the job has `auto_cluster`
    curve: Mapping[int, float] = field(repr=False)  # test accuracy by round
    history: Sequence[RoundReport] = field(repr=False)
    checkpoints: Sequence[Checkpoint] = field(repr=False)  # each cluster's final one

    def export(self, file: str | Path) -> list[Path]:
        """Write the final meta-model as `mecfl export` does, and return the paths written.

        Several clusters get one file each: for `model.onnx`, `model-1.onnx` and so on.
        """
        validate_export_path(path := Path(file))
        numbers = range(1, len(self.checkpoints) + 1)
        paths = [path.with_stem(f"{path.stem}-{n}") for n in numbers] if numbers[1:] else [path]
        for cluster_path, checkpoint in zip(paths, self.checkpoints, strict=True):
            write_model(cluster_path, checkpoint.plan, checkpoint.weights)
        return paths

    def to_summary(self) -> dict[str, Any]:
        """Return what `--json` prints: every field but `curve`, `history` and `checkpoints`."""
        summary = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        return summary | {"clusters": [asdict(cluster) for cluster in self.clusters]}


def build_simulation_result(
    environment: SimulationEnvironment, runs: Sequence[ClusterRun]
) -> SimulationResult:
    """Score `runs`, all of which have ended."""
    adversary = environment.adversary
    history = [merge_cluster_reports(runs, index) for index in range(len(runs[0].history))]
    # A cluster of attackers has no weight, since no honest device uses its model.
    honest_counts = [len(run.members - adversary.attackers) for run in runs]
    curve = average_by_key(honest_counts, [run.curve for run in runs])
    personal = average_by_key(honest_counts, [run.checkpoint.report.personal for run in runs])
    metrics = [compute_test_metrics(environment, run.checkpoint, run.members) for run in runs]
    personal_metrics = [
        compute_personal_metrics(environment, run.checkpoint, run.members) for run in runs
    ]
    final_report = history[-1]
    timed_reports = history[1:] or history  # round 1 includes start-up costs
    clusters = runs if environment.job.auto_cluster else []
    return SimulationResult(
        accuracy=curve[final_report.round],
        personal_accuracy=get_primary_metric(personal),
        metrics=average_by_key(honest_counts, metrics),
        personal_metrics=average_by_key(honest_counts, personal_metrics),
        example_count=environment.example_count,
        skipped_count=environment.skipped_count,
        false_positive_rate=_compute_rejection_rate(history, adversary, is_malicious=False),
        true_positive_rate=_compute_rejection_rate(history, adversary, is_malicious=True),
        backdoor_success=_measure_max_backdoor_success(environment, runs),
        seconds_per_round=median(report.seconds for report in timed_reports),
        bytes_per_round=median(report.bytes for report in timed_reports),
        epsilon=final_report.epsilon,
        model_digest=final_report.digest,
        rounds=final_report.round,
        attackers=sorted(adversary.attackers),
        clusters=[_build_cluster_result(environment, run) for run in clusters],
        curve=curve,
        history=history,
        checkpoints=[run.checkpoint for run in runs],
    )


def merge_cluster_reports(runs: Sequence[ClusterRun], history_index: int) -> RoundReport:
    """Combine the reports at `history_index` of all clusters into one."""
    reports = [run.history[history_index] for run in runs]
    if len(reports) == 1:
        return reports[0]
    sizes = [len(run.members) for run in runs]
    return RoundReport(
        round=reports[0].round,
        digest=_combine_digests(report.digest for report in reports),
        parent=_combine_digests(report.parent for report in reports),
        verdicts=dict(item for report in reports for item in report.verdicts.items()),
        absent=dict(item for report in reports for item in report.absent.items()),
        absent_codes=dict(item for report in reports for item in report.absent_codes.items()),
        note="; ".join(
            f"cluster {index}: {report.note}" for index, report in enumerate(reports) if report.note
        ),
        meta=average_by_key(sizes, [report.meta for report in reports]),
        personal=average_by_key(sizes, [report.personal for report in reports]),
        seconds=sum(report.seconds for report in reports),
        bytes=sum(report.bytes for report in reports),
    )


def _compute_rejection_rate(
    history: Sequence[RoundReport], adversary: Adversary, is_malicious: bool
) -> float | None:
    """Return the rejected fraction of the malicious or the honest updates, if there were any."""
    rejections = [
        not verdict.accepted
        for report in history
        for name, verdict in report.verdicts.items()
        if adversary.is_malicious(name, report.round) == is_malicious
    ]
    return float(mean(rejections)) if rejections else None


def _build_cluster_result(environment: SimulationEnvironment, run: ClusterRun) -> ClusterResult:
    return ClusterResult(
        members=sorted(run.members),
        applications=count_applications(environment, run.members),
        accuracy=run.curve[run.checkpoint.round],
        personal_accuracy=get_primary_metric(run.checkpoint.report.personal),
        model_digest=run.checkpoint.weights.digest,
    )


def _measure_max_backdoor_success(
    environment: SimulationEnvironment, runs: Sequence[ClusterRun]
) -> float | None:
    """Return the highest success rate among the models that honest devices use."""
    adversary = environment.adversary
    rates = (
        adversary.measure_backdoor_success(run.checkpoint, dataset)
        for run in runs
        for application in count_applications(environment, run.members - adversary.attackers)
        for dataset in environment.test_datasets[application]
    )
    return max((rate for rate in rates if rate is not None), default=None)


def _combine_digests(digests: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())
