"""A study's differential privacy budget. Each release is charged before it is requested.

Every trial's noise multiplier is the one at which the study's whole round budget would just
spend ε. A round therefore costs the same in any trial, and reserving rounds for the final model
also reserves its share of ε. Each device enforces the budget too, with one account per study.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from mec_core.job.plan import Plan
from mec_core.messages import Request
from mec_core.privacy.accounting import (
    Charge,
    calibrate_noise_multiplier,
    compute_epsilon,
    compute_round_charge,
)
from mec_core.privacy.queries import SumQuery
from mec_server.privacy.budget import compute_noise_multiplier
from mec_server.rounds.fleet import Fleet, FleetDecorator
from mec_server.tuning.state import StudyState

# Fractions of the Rényi DP budget. Training rounds get the rest.
STATISTICS_BUDGET_FRACTION = 0.1
EVALUATION_BUDGET_FRACTION = 0.12
# The expected number of evaluations is the base count plus this many for each round.
BASE_EVALUATION_COUNT = 4
EVALUATIONS_PER_ROUND = 0.4


class StudyPrivacyBudget:
    """Keeps `state.charges` and `state.epsilon`. Without `epsilon` it allows everything."""

    def __init__(self, state: StudyState) -> None:
        self._state = state
        self._job = state.config.initialisation_job
        evaluation_count = BASE_EVALUATION_COUNT + EVALUATIONS_PER_ROUND * state.config.total_rounds
        self.evaluation_noise_multiplier = compute_noise_multiplier(
            self._job, EVALUATION_BUDGET_FRACTION / evaluation_count
        )

    def calibrate_noise(self, plan: Plan) -> Plan:
        """Return `plan` with the noise multiplier for its training rounds."""
        if not (epsilon := self._job.epsilon):
            return plan
        query_fraction = STATISTICS_BUDGET_FRACTION + EVALUATION_BUDGET_FRACTION
        query_charge = Charge(compute_noise_multiplier(self._job, query_fraction))
        round_count = self._state.config.total_rounds

        def list_charges(noise_multiplier: float) -> list[Charge]:
            return [query_charge, _compute_training_charge(plan, noise_multiplier, round_count)]

        return plan.replace(
            noise_multiplier=calibrate_noise_multiplier(list_charges, epsilon, self._job.delta)
        )

    def count_affordable_rounds(self, plan: Plan, max_round_count: int) -> int:
        """Return the most rounds that leave budget for their evaluation and the final test."""
        if not (epsilon := self._job.epsilon):
            return max_round_count

        def compute_epsilon_after(round_count: int) -> float:
            new_charges = self._list_charges(plan, round_count, evaluation_count=2)
            return compute_epsilon([*self._state.charges, *new_charges], self._job.delta)

        round_counts = range(1, max_round_count + 1)
        return bisect.bisect_right(round_counts, epsilon, key=compute_epsilon_after)

    def try_charge_test_evaluation(self) -> bool:
        """Charge the final test, or return False if an interrupted test has used its budget."""
        if not (epsilon := self._job.epsilon):
            return True
        charge = Charge(self.evaluation_noise_multiplier)
        if compute_epsilon([*self._state.charges, charge], self._job.delta) > epsilon:
            return False
        self.record_charges([charge])
        return True

    def charge_rounds(self, plan: Plan, round_count: int, evaluation_count: int) -> None:
        """Add the privacy cost of `round_count` rounds and `evaluation_count` evaluations.

        Negative counts refund charges that were reserved but not used.
        """
        if self._job.epsilon:
            self.record_charges(self._list_charges(plan, round_count, evaluation_count))

    def record_charges(self, charges: Iterable[Charge]) -> None:
        """Add `charges`, merging those with equal noise multiplier and sample rate."""
        counts = Counter[tuple[float, float]]()
        for charge in (*self._state.charges, *charges):
            counts[charge.noise, charge.rate] += charge.count
        self._state.charges = [
            Charge(noise_multiplier, sample_rate, count)
            for (noise_multiplier, sample_rate), count in counts.items()
            if count
        ]
        self._state.epsilon = compute_epsilon(self._state.charges, self._job.delta)

    def _list_charges(self, plan: Plan, round_count: int, evaluation_count: int) -> list[Charge]:
        return [
            _compute_training_charge(plan, plan.noise_multiplier, round_count),
            Charge(self.evaluation_noise_multiplier, count=evaluation_count),
        ]


def _compute_training_charge(plan: Plan, noise_multiplier: float, round_count: int) -> Charge:
    round_charge = compute_round_charge(plan, noise_multiplier)
    return replace(round_charge, count=round_charge.count * round_count)


class PrivacyAccountingFleet(FleetDecorator):
    """Reports each noisy query to `on_charge` before sending it.

    Initialisation needs this because its number of queries depends on the replies.
    """

    def __init__(self, fleet: Fleet, on_charge: Callable[[Charge], None]) -> None:
        super().__init__(fleet)
        self._on_charge = on_charge

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        queries = [request for request in requests.values() if isinstance(request, SumQuery)]
        for noise_multiplier in {query.noise for query in queries if query.noise}:
            self._on_charge(Charge(noise_multiplier))
        self._fleet.send_requests(requests)
