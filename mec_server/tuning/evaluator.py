"""Scoring of a trial on the devices' validation data.

Devices are assigned to folds, and the first objective is computed once for each pair of folds
with that pair omitted. `ranking` uses this matrix to limit the influence of any one fold.
"""

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from mec_core.errors import MecflError
from mec_core.messages import EvaluationReply, Request
from mec_core.privacy.fixed_point import decode_statistics
from mec_core.privacy.queries import CorrectCountQuery, MetricsQuery, SumQuery
from mec_core.privacy.secagg.messages import UnmaskRequest
from mec_core.reasons import ReasonCode
from mec_core.tasks.influence import limit_influence
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.weights import Array
from mec_server.privacy.evaluation import get_evaluation_cohorts
from mec_server.privacy.noisy_quality import estimate_proportion_interval
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.privacy.sum_query import run_sum_query
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet, FleetDecorator, QuorumNotReachedError, TooFewDevicesError
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.quality import EvaluationResult, pool_evaluation
from mec_server.rounds.update_validation import compute_example_count_cap
from mec_server.tuning.cost_tracker import describe_first_failure
from mec_server.tuning.ranking import find_extreme_folds
from mec_server.tuning.state import TrialScore

MAX_FOLD_COUNT = 12
MIN_FOLDS_TO_TRIM = 3
_METRICS_WITHOUT_CLASS_COUNTS = {"accuracy", "loss"}


@dataclass(frozen=True)
class TrialEvaluator:
    metric_names: Sequence[str]  # trials are ranked by the first
    device_names: Sequence[str]  # the devices present when the study was initialised
    excluded_devices: frozenset[str]  # the defence has rejected most of their updates
    secret_seed: int
    noise_multiplier: float = 0

    def score_checkpoint(
        self, checkpoint: Checkpoint, distributor: ModelDistributor, secagg: SecAggServer
    ) -> TrialScore:
        """Evaluate `checkpoint` on the devices. The metrics omit the best and the worst fold."""
        return self._score_counts(
            checkpoint, self.collect_metric_counts(checkpoint, distributor, secagg)
        )[0]

    def test_checkpoint(
        self, checkpoint: Checkpoint, distributor: ModelDistributor, secagg: SecAggServer
    ) -> EvaluationResult:
        """Return the metrics of `score_checkpoint`, with the quality on the same examples."""
        score, counts = self._score_counts(
            checkpoint, self.collect_metric_counts(checkpoint, distributor, secagg)
        )
        quality = pool_evaluation(checkpoint.plan, counts).quality
        if self.noise_multiplier:  # the other results would treat the noisy counts as exact
            quality = {"examples": quality["examples"], "is_noisy": True}
        return EvaluationResult(score.metrics, quality=quality)

    def _score_counts(
        self, checkpoint: Checkpoint, counts_by_device: Mapping[str, MetricCounts]
    ) -> tuple[TrialScore, list[MetricCounts]]:
        """Return the score, and the counts that its metrics are from."""
        limited_counts = limit_influence(
            checkpoint.plan.task, checkpoint.plan.data, list(counts_by_device.values())
        )
        counts_by_device = dict(zip(counts_by_device, limited_counts, strict=True))
        task, fold_count = checkpoint.plan.task, min(MAX_FOLD_COUNT, len(self.device_names))
        fold_by_device = self._assign_folds(list(counts_by_device), fold_count)
        can_trim = len(set(fold_by_device.values())) >= MIN_FOLDS_TO_TRIM
        cap = compute_example_count_cap(counts.examples for counts in counts_by_device.values())

        def list_counts_without(*omitted_folds: int) -> list[MetricCounts]:
            return [
                counts
                for name, counts in counts_by_device.items()
                if not can_trim or fold_by_device[name] not in omitted_folds
            ]

        def pool_without(*omitted_folds: int) -> dict[str, float]:
            return task.pool_metrics(list_counts_without(*omitted_folds), cap)

        untrimmed_metrics, metric = pool_without(), self.metric_names[0]
        if missing := [name for name in self.metric_names if name not in untrimmed_metrics]:
            raise MecflError(
                f"{missing[0]} is undefined on the held-out data; choose another objective"
            )
        matrix = np.empty((fold_count, fold_count))
        for i, j in itertools.combinations_with_replacement(range(fold_count), 2):
            matrix[i, j] = matrix[j, i] = pool_without(i, j).get(metric, untrimmed_metrics[metric])
        trimmed_counts = list_counts_without(*find_extreme_folds(matrix))
        metrics = untrimmed_metrics | task.pool_metrics(trimmed_counts, cap)
        if self.noise_multiplier:
            metrics = {name: metrics[name] for name in metrics if name in task.noisy_metric_names}
            metrics |= self._estimate_accuracy_interval(limited_counts, metrics["accuracy"])
        example_count = round(task.count_effective_examples(metric, limited_counts, cap))
        return TrialScore(checkpoint.round, metrics, matrix.tolist(), example_count), trimmed_counts

    def collect_metric_counts(
        self, checkpoint: Checkpoint, distributor: ModelDistributor, secagg: SecAggServer
    ) -> dict[str, MetricCounts]:
        """Return each device's counts. A masked sum is keyed by its first device."""
        ready_devices = distributor.list_ready_devices()
        trusted_devices = [name for name in ready_devices if name not in self.excluded_devices]
        replies = distributor.request_scores(
            trusted_devices or ready_devices, checkpoint.weights, checkpoint.round, final=False
        )
        counts_by_device = {
            name: reply.meta
            for name, reply in replies.items()
            if isinstance(reply, EvaluationReply)
        }
        if not counts_by_device:
            raise QuorumNotReachedError(
                f"no device evaluated the model ({describe_first_failure(replies)})"
            )
        if checkpoint.plan.job.is_protected:
            counts_by_device = self._query_protected_counts(
                checkpoint, sorted(counts_by_device), distributor.fleet, secagg
            )
        if not any(counts.examples for counts in counts_by_device.values()):
            raise QuorumNotReachedError("no device has a held-out example; raise holdout")
        return {name: counts for name, counts in counts_by_device.items() if counts.examples}

    def _estimate_accuracy_interval(
        self, device_counts: Sequence[MetricCounts], accuracy: float
    ) -> dict[str, float]:
        """Return a 95% interval that covers both the noise and the sampling of examples."""
        correct_count = sum(counts.correct for counts in device_counts)
        incorrect_count = sum(counts.examples for counts in device_counts) - correct_count
        # Each device adds noise to each count, and there may be a count for each class.
        noise_term_count = len(self.device_names) * max(1, len(device_counts[0].classes))
        noise_stddev = self.noise_multiplier * math.sqrt(noise_term_count)
        low, high = estimate_proportion_interval(correct_count, incorrect_count, noise_stddev)
        return {"accuracy_low": min(low, accuracy), "accuracy_high": max(high, accuracy)}

    def _assign_folds(self, names: Sequence[str], fold_count: int) -> dict[str, int]:
        """Assign folds round-robin. A device that joined later is assigned by its name's hash."""
        indices = {name: index for index, name in enumerate(self.device_names)}
        return {name: indices.get(name, zlib.crc32(name.encode())) % fold_count for name in names}

    def _query_protected_counts(
        self, checkpoint: Checkpoint, devices: list[str], fleet: Fleet, secagg: SecAggServer
    ) -> dict[str, MetricCounts]:
        job, schema = checkpoint.plan.job, checkpoint.plan.data
        by_class = not _METRICS_WITHOUT_CLASS_COUNTS.issuperset(self.metric_names)
        cohorts: Sequence[Sequence[str]]
        if by_class and not job.privacy_unit:
            cohorts = self._get_complete_cohorts(checkpoint, devices)
            secagg = SecAggServer(_CompleteCohortFleet(fleet, cohorts))
        elif job.is_masked:
            cohorts = get_evaluation_cohorts(checkpoint, devices, self.secret_seed)
        else:
            cohorts = [[name] for name in devices]
        question = (
            CorrectCountQuery(by_class=by_class)
            if job.privacy_unit
            else MetricsQuery(whole=by_class)
        )
        query = SumQuery(
            job=job,
            data=schema,
            question=question,
            noise=self.noise_multiplier,
            provenance=checkpoint.plan.provenance,
        )
        sums, absent = run_sum_query(query, cohorts, fleet, secagg)
        if not sums and any(r.code is ReasonCode.SUM_SUBTRACTABLE for r in absent.values()):
            raise MecflError(
                "the devices refuse per-class metrics, since an earlier sum had almost the same "
                'devices; start the same devices, or set objectives = ["accuracy"]'
            )
        counts_by_device = {}
        for total in sums:
            first_half, second_half = np.split(decode_statistics(total.words), 2)
            with suppress(MecflError):  # inconsistent counts include a false contribution
                counts_by_device[min(total.contributors)] = (
                    _decode_noisy_counts(correct=first_half, incorrect=second_half)
                    if job.privacy_unit
                    else checkpoint.plan.task.unflatten_counts(schema, first_half)
                )
        return counts_by_device

    def _get_complete_cohorts(
        self, checkpoint: Checkpoint, devices: Sequence[str]
    ) -> list[Sequence[str]]:
        """Return those of the study's fixed cohorts whose members are all in `devices`."""
        fixed_cohorts = get_evaluation_cohorts(
            replace(checkpoint, state={}), self.device_names, self.secret_seed
        )
        if not any(set(cohort) <= set(devices) for cohort in fixed_cohorts):
            missing = min(set(self.device_names).difference(devices), default="a device")
            raise TooFewDevicesError(
                f"masked per-class metrics need the same devices in each sum; start {missing}"
            )
        return [cohort for cohort in fixed_cohorts if set(cohort) <= set(devices)]


class _CompleteCohortFleet(FleetDecorator):
    """Drops the unmask requests of any cohort that has lost a device.

    Class counts are constant, so the difference of two sums would reveal the missing device's.
    """

    def __init__(self, fleet: Fleet, cohorts: Sequence[Sequence[str]]) -> None:
        super().__init__(fleet)
        self._cohorts = set(map(frozenset, cohorts))

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        allowed_requests = {
            name: request
            for name, request in requests.items()
            if not isinstance(request, UnmaskRequest)
            or frozenset(request.survivors) in self._cohorts
        }
        self._fleet.send_requests(allowed_requests)


def _decode_noisy_counts(correct: Array, incorrect: Array) -> MetricCounts:
    """Round noisy counts of predictions, which have one entry in all or one for each class."""
    correct, incorrect = (np.rint(c.clip(0, 1e12)).astype(int) for c in (correct, incorrect))
    totals = correct + incorrect
    classes = np.c_[totals, totals, correct].tolist() if len(correct) > 1 else ()
    keys = {"examples": int(totals.sum()), "correct": int(correct.sum()), "loss": 0}
    return MetricCounts.parse(keys | {"classes": classes}, "the scores")
