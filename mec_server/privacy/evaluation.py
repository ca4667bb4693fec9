"""The metrics of a protected job. Metrics depend on the data, so they are masked or noised too."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mec_core.errors import MecflError
from mec_core.privacy.fixed_point import decode_statistics
from mec_core.privacy.queries import CorrectCountQuery, MetricsQuery, SumQuery
from mec_core.reasons import ReasonCode
from mec_server.privacy.budget import compute_accuracy_noise_multiplier
from mec_server.privacy.noisy_quality import (
    NoisyCounts,
    estimate_proportion,
    summarise_noisy_quality,
)
from mec_server.privacy.secagg.groups import assign_groups, shuffle_names
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.privacy.secagg.session import CohortSum
from mec_server.privacy.sum_query import run_sum_query
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import Cohorts
from mec_server.rounds.fleet import Fleet
from mec_server.rounds.quality import EvaluationResult, pool_evaluation
from mec_server.rounds.update_validation import compute_example_count_cap


def compute_protected_metrics(
    checkpoint: Checkpoint,
    devices: Sequence[str],
    fleet: Fleet,
    secagg_server: SecAggServer,
    secret_seed: int,
) -> EvaluationResult:
    """Return the metrics of the meta-model and of the personalised models of `devices`."""
    cohorts = get_evaluation_cohorts(checkpoint, devices, secret_seed)

    if checkpoint.plan.job.privacy_unit:
        return _query_noisy_metrics(checkpoint, cohorts, fleet, secagg_server)
    return _query_exact_metrics(checkpoint, cohorts, fleet, secagg_server)


def get_evaluation_cohorts(
    checkpoint: Checkpoint, devices: Sequence[str], secret_seed: int
) -> list[list[str]]:
    """Partition `devices` into the sets whose metric counts are summed."""
    job = checkpoint.plan.job
    if job.protection == "grouped":
        return assign_groups(devices, job.group_size, secret_seed, checkpoint.state)[0]
    return [shuffle_names(devices, secret_seed)]


def _query_exact_metrics(
    checkpoint: Checkpoint, cohorts: Cohorts, fleet: Fleet, secagg_server: SecAggServer
) -> EvaluationResult:
    plan, task = checkpoint.plan, checkpoint.plan.task
    # Per-class counts are requested only once. They are the same in every round, so the difference
    # of two sums would reveal the counts of a device that missed one of them. For the same reason,
    # devices refuse them if an earlier job summed them over almost the same devices.
    for whole in (True, False) if checkpoint.is_final else (False,):
        query = SumQuery(job=plan.job, data=plan.data, question=MetricsQuery(whole=whole))
        sums, absent = run_sum_query(query, cohorts, fleet, secagg_server)
        if all(reason.code is not ReasonCode.SUM_SUBTRACTABLE for reason in absent.values()):
            break
    meta_counts, personal_counts = [], []
    for cohort_sum in sums:
        halves = np.split(decode_statistics(cohort_sum.words), 2)
        with suppress(MecflError):  # inconsistent counts mean that a device sent false values
            meta, personal = (task.unflatten_counts(plan.data, half) for half in halves)
            meta_counts.append(meta)
            personal_counts.append(personal)
    return pool_evaluation(plan, meta_counts, personal_counts)


def _query_noisy_metrics(
    checkpoint: Checkpoint, cohorts: Cohorts, fleet: Fleet, secagg_server: SecAggServer
) -> EvaluationResult:
    """Accuracy has a query of its own, since a sum over the classes would add up their noise."""
    plan, job = checkpoint.plan, checkpoint.plan.job
    if not (checkpoint.is_final and (noise_multiplier := compute_accuracy_noise_multiplier(job))):
        return EvaluationResult()
    if not job.is_masked:  # each response is visible, so each can be capped
        cohorts = [[name] for cohort in cohorts for name in cohort]

    def query_counts(by_class: bool) -> NoisyCounts | None:
        query = SumQuery(
            job=job,
            data=plan.data,
            question=CorrectCountQuery(by_class=by_class),
            noise=noise_multiplier,
            provenance=plan.provenance,
        )
        sums, _ = run_sum_query(query, cohorts, fleet, secagg_server)
        return _pool_noisy_counts(sums, noise_multiplier) if sums else None

    # Both run whatever the first returns, so that the planned privacy loss is the one spent.
    total, class_counts = query_counts(by_class=False), query_counts(by_class=True)
    if not (total and (metrics := estimate_proportion("accuracy", total))):
        return EvaluationResult()
    quality = summarise_noisy_quality(plan, total, class_counts)
    return EvaluationResult(meta=metrics, quality=quality)


def _pool_noisy_counts(sums: Sequence[CohortSum], noise_multiplier: float) -> NoisyCounts:
    """Each cohort's counts are bounded as an example count is, with a margin for their noise."""
    device_counts = np.array([len(cohort_sum.contributors) for cohort_sum in sums])
    totals = np.array([decode_statistics(cohort_sum.words) for cohort_sum in sums])
    noise_margins = 5 * noise_multiplier * np.sqrt(device_counts)
    cap = compute_example_count_cap(math.ceil(max(1, size)) for size in totals.sum(axis=1))
    limits = cap + totals.shape[1] * noise_margins
    factors = 1 / np.maximum(1, np.abs(totals).sum(axis=1) / limits)
    correct, incorrect = np.split(factors @ np.maximum(totals, -noise_margins[:, None]), 2)
    return NoisyCounts(correct, incorrect, noise_multiplier * math.sqrt(factors**2 @ device_counts))
