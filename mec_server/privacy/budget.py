"""Allocates a job's privacy budget, and tracks what the devices report having spent.

The devices' ledgers enforce the budget. The server plans its requests so that none is refused.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.messages import QueryResponse, Refusal, Reply, Update
from mec_core.privacy.accounting import (
    Charge,
    calibrate_noise_multiplier,
    compute_round_charge,
    list_prior_charges,
)
from mec_core.reasons import ReasonCode
from mec_core.tasks.registry import get_task
from mec_server.rounds.fleet import Fleet, FleetDecorator

# Fractions of the job's Rényi budget.
ACCURACY_BUDGET_FRACTION = 0.005  # for each query of the final evaluation
EXAMPLE_COUNT_BUDGET_FRACTION = 0.01  # part of the next
STATISTICS_BUDGET_FRACTION = 0.1  # an upper bound, unless the job only computes statistics

EVALUATION_QUERY_COUNT = 2  # the accuracy, and the counts by class


def compute_noise_multiplier(job: Job, budget_fraction: float) -> float:
    """Return the multiplier at which one release costs `budget_fraction` of the Rényi budget.

    The result is 0 for a job without `epsilon`.
    """
    if not job.epsilon:
        return 0.0
    if not (job.rounds or job.study):  # no training follows, so the statistics get the whole budget
        budget_fraction /= STATISTICS_BUDGET_FRACTION
    return _calibrate_single_release(job.epsilon, job.delta) / math.sqrt(budget_fraction)


def compute_accuracy_noise_multiplier(job: Job) -> float:
    """Return the noise multiplier of the final evaluation, or 0 if the job has no noisy one."""
    if job.privacy_unit == "record" and job.holdout and get_task(job.task).noisy_metric_names:
        return compute_noise_multiplier(job, ACCURACY_BUDGET_FRACTION)
    return 0.0


def calibrate_plan_noise(plan: Plan, statistics_charges: Sequence[Charge]) -> Plan:
    """Return `plan` with the smallest noise multiplier that lets a device train in every round."""
    job = plan.job
    if job.epsilon is None or not job.rounds:
        return plan
    fixed_charges = [*list_prior_charges(plan.provenance), *statistics_charges]
    if evaluation_multiplier := compute_accuracy_noise_multiplier(job):
        fixed_charges.append(Charge(evaluation_multiplier, count=EVALUATION_QUERY_COUNT))

    def get_charges(noise_multiplier: float) -> list[Charge]:
        round_charge = compute_round_charge(plan, noise_multiplier)
        return [*fixed_charges, replace(round_charge, count=round_charge.count * job.rounds)]

    noise_multiplier = calibrate_noise_multiplier(get_charges, job.epsilon, job.delta)
    return plan.replace(noise_multiplier=noise_multiplier)


@lru_cache(16)
def _calibrate_single_release(epsilon: float, delta: float) -> float:
    return calibrate_noise_multiplier(lambda multiplier: [Charge(multiplier)], epsilon, delta)


class BudgetFilteredFleet(FleetDecorator):
    """Omits from the ready devices those that have no privacy budget left for `job`."""

    def __init__(self, fleet: Fleet, job: Job) -> None:
        super().__init__(fleet)
        self.exhausted_devices: set[str] = set()
        self.epsilon_by_device: dict[str, float] = {}  # as reported by each device
        self._job = job

    @property
    def epsilon(self) -> float:
        """The largest ε that any device has reported spending on the job."""
        return max(self.epsilon_by_device.values(), default=0.0)

    @property
    def is_exhausted(self) -> bool:
        """Whether enough devices are online, but too few of them have budget left."""
        online_devices = set(self._fleet.list_ready_devices()) if self.exhausted_devices else set()
        usable_count = len(online_devices - self.exhausted_devices)
        return usable_count < self._job.min_devices <= len(online_devices)

    def list_ready_devices(self) -> Sequence[str]:
        devices = self._fleet.list_ready_devices()
        return [name for name in devices if name not in self.exhausted_devices]

    def iter_replies(self, timeout: float) -> Iterator[tuple[str, Reply]]:
        for name, reply in self._fleet.iter_replies(timeout):
            if self._job.epsilon:
                self._record_reply(name, reply, self._job.epsilon)
            yield name, reply

    def _record_reply(self, name: str, reply: Reply, max_epsilon: float) -> None:
        if isinstance(reply, Update | QueryResponse) and reply.epsilon <= max_epsilon:
            self.epsilon_by_device[name] = max(self.epsilon_by_device.get(name, 0.0), reply.epsilon)
        if isinstance(reply, Refusal) and reply.reason.code is ReasonCode.PRIVACY_BUDGET_EXHAUSTED:
            self.exhausted_devices.add(name)
