"""Creation of a study's trials, execution of their segments, and accounting of the results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from mec_core.errors import ConfigError, MecflError
from mec_core.export.serialisation import CorruptModelError
from mec_core.job.plan import Plan
from mec_core.models.registry import get_family
from mec_core.tensors.weights import Weights
from mec_server.initialisation.initial_checkpoint import initialise_model
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import require_min_devices
from mec_server.rounds.fleet import QuorumNotReachedError, TooFewDevicesError
from mec_server.rounds.report import RoundReport
from mec_server.tuning.backend import TrialBackend, retry_on_quorum_failure
from mec_server.tuning.config import COSTS, MAX_ROUND_BUDGET
from mec_server.tuning.cost_tracker import MIB, find_exceeded_limit
from mec_server.tuning.evaluator import TrialEvaluator
from mec_server.tuning.privacy_budget import StudyPrivacyBudget
from mec_server.tuning.search_space import SearchPoint
from mec_server.tuning.state import StudyState, Trial
from mec_server.tuning.study_store import INITIAL_CHECKPOINT_NUMBER, StudyStore
from mec_server.tuning.trial_segment import SegmentResult, TrialSegment

MIN_MODEL_COPIES = 4  # on a device: the meta-model, the local model, a gradient and a residual
MAX_CONSECUTIVE_INTERRUPTIONS = 3  # after this many crashes, the trial is assumed to cause them


class Allocation(NamedTuple):
    """A decision to train `trial` for `round_count` more rounds."""

    trial: Trial
    round_count: int


class TrialRunner:
    """Carries out the scheduler's decisions, and keeps the study's state on disk."""

    def __init__(
        self,
        state: StudyState,
        store: StudyStore,
        backend: TrialBackend,
        on_progress: Callable[[StudyState], None],
    ) -> None:
        self.state = state
        self.store = store
        self.backend = backend
        self.privacy_budget = StudyPrivacyBudget(state)
        self._on_progress = on_progress
        self._start_time = backend.read_clock() - state.seconds_spent

    @cached_property
    def initial_checkpoint(self) -> Checkpoint:
        return self.store.load_checkpoint(INITIAL_CHECKPOINT_NUMBER)[0]

    @property
    def seconds_spent(self) -> float:
        return self.backend.read_clock() - self._start_time

    def save_state(self, detail: str) -> None:
        """Save the state, with `detail` as the activity that the operator sees."""
        self.state.detail, self.state.seconds_spent = detail, self.seconds_spent
        self.store.save_state(self.state)
        self._on_progress(self.state)

    def build_evaluator(self) -> TrialEvaluator:
        state = self.state
        return TrialEvaluator(
            metric_names=[name for name in state.objectives if name not in COSTS],
            device_names=state.device_names,
            excluded_devices=frozenset(
                name for name, balance in state.acceptance_balance.items() if balance < 0
            ),
            secret_seed=self.backend.secret_seed,
            noise_multiplier=self.privacy_budget.evaluation_noise_multiplier,
        )

    def recover_trials(self) -> None:
        """Reset each trial to its checkpoint after a crash. Rounds and ε are not refunded."""
        for index, trial in enumerate(self.state.trials):
            if trial.status == "running":
                trial.status = "paused"
                trial.interruptions += 1
                if trial.interruptions >= MAX_CONSECUTIVE_INTERRUPTIONS:
                    self.abort_trial(trial, f"interrupted {trial.interruptions} times in a row")
            if trial.has_model or self.store.has_checkpoint(trial.number):
                try:
                    _, stored = self.store.load_checkpoint(self.get_checkpoint_number(trial))
                except (CorruptModelError, FileNotFoundError):
                    trial.status, trial.reason = "failed", "its checkpoint is corrupt or missing"
                    continue
                if stored and stored.number == trial.number and stored.rounds != trial.rounds:
                    self.state.trials[index] = stored

    def abort_trial(self, trial: Trial, reason: str) -> None:
        """End `trial`. It keeps the model of its last complete segment, if there is one."""
        trial.status = "stopped" if self.store.has_checkpoint(trial.number) else "failed"
        trial.reason = reason

    def get_checkpoint_number(self, trial: Trial) -> int:
        """Return the trial's number, or its parent's until a cooldown trial has a checkpoint."""
        if trial.parent is None or self.store.has_checkpoint(trial.number):
            return trial.number
        return trial.parent

    def build_plan(self, point: SearchPoint, trial_number: int, seed: int | None = None) -> Plan:
        """Build a trial's plan. Raises if it conflicts with the study's keys or its schema."""
        # The scheduler ends a trial, unless its family sets its own number of rounds.
        family = get_family(point.job_keys["model"])
        rounds = family.default_keys.get("rounds", MAX_ROUND_BUDGET + 1)
        job_keys = point.job_keys | {"rounds": rounds}
        job = self.state.config.build_trial_job(job_keys, trial_number, seed)
        plan = self.initial_checkpoint.plan.replace(job=job, trial=True)
        family.estimate_min_size(plan)  # raises if the model does not fit the input shape
        return plan

    def add_trial(self, family: str, point: SearchPoint, seed: int | None = None) -> Trial:
        """Append a trial. It is excluded if its plan is invalid or its model is too large."""
        trial = Trial(len(self.state.trials) + 1, family, point.params)
        self.state.trials.append(trial)
        try:
            plan = self.build_plan(point, trial.number, seed)
            self._check_model_size(plan)
            trial.job, trial.relative_cost = plan.job, plan.family.estimate_relative_cost(plan)
        except MecflError as error:
            trial.status, trial.reason = "excluded", format_exclusion_reason(error)
        return trial

    def add_cooldown_trial(self, parent: Trial, round_count: int, cooldown: int) -> Trial:
        """Append a trial that continues `parent`'s checkpoint for `round_count` rounds.

        The learning rate decays over the last `cooldown` of them.
        """
        assert parent.job
        number = len(self.state.trials) + 1
        job_keys = {
            "name": f"{self.state.config.name}-{number}",
            "cooldown": cooldown,
            "rounds": parent.rounds + round_count,
        }
        trial = replace(
            parent,
            number=number,
            parent=parent.number,
            job=parent.job.model_copy(update=job_keys),
            scores=list(parent.scores),
            status="paused",
        )
        parent.status = "done"
        self.state.trials.append(trial)
        return trial

    def load_start_checkpoint(self, trial: Trial) -> Checkpoint:
        """Return the trial's latest checkpoint, or round 0 with new weights if it has none."""
        assert trial.job
        if trial.rounds:
            checkpoint, _ = self.store.load_checkpoint(self.get_checkpoint_number(trial))
            return replace(checkpoint, plan=checkpoint.plan.replace(job=trial.job))
        plan = self.initial_checkpoint.plan.replace(job=trial.job, trial=True)
        plan = self.privacy_budget.calibrate_noise(plan)
        plan, weights = retry_on_quorum_failure(self.backend, partial(self._initialise_model, plan))
        privacy_state = self.initial_checkpoint.privacy_state
        return Checkpoint(plan, weights, privacy_state, RoundReport(0, weights.digest))

    def advance_trials(
        self, allocations: Sequence[Allocation], time_limit_seconds: float = math.inf
    ) -> None:
        """Run one segment for each allocation. The state is saved before and after."""
        started = [
            (trial, segment)
            for trial, round_count in allocations
            if (segment := self._begin_segment(trial, round_count, time_limit_seconds))
        ]
        activities = [
            f"trial {trial.number} ({trial.family}) to round {segment.end_round}"
            for trial, segment in started
        ]
        self.save_state(", ".join(activities))
        results = self.backend.run_segments([segment for _, segment in started])
        for (trial, segment), result in zip(started, results, strict=True):
            self._refund_unused_rounds(segment, result)
            self._apply_result(trial, result)
        self.save_state(self.state.detail)

    def _check_model_size(self, plan: Plan) -> None:
        """Raise if the size of the weights alone exceeds a limit."""
        model_mib = 4 * plan.family.estimate_min_size(plan) / MIB
        lower_bounds = {"model_kib": 1024 * model_mib, "memory_mib": MIN_MODEL_COPIES * model_mib}
        for cost, value in lower_bounds.items():
            if value > (limit := self.state.config.limits.get(cost, math.inf)):
                raise ConfigError(f"{cost} is at least {value:.4g}, over the limit of {limit:g}")

    def _initialise_model(self, plan: Plan) -> tuple[Plan, Weights]:
        fleet = self.backend.get_fleet()
        ready_devices = fleet.list_ready_devices()
        require_min_devices(plan.job, ready_devices)
        try:
            plan, weights, _ = initialise_model(plan, fleet, ready_devices)
        except TooFewDevicesError as error:  # they are connected, but cannot build the model
            raise QuorumNotReachedError(str(error)) from None
        return plan, weights

    def _begin_segment(
        self, trial: Trial, round_count: int, time_limit_seconds: float
    ) -> TrialSegment | None:
        """Charge the segment's rounds and ε in advance. Returns None if it cannot start."""
        try:
            checkpoint = self.load_start_checkpoint(trial)
        except MecflError as error:
            trial.status, trial.reason = "failed", str(error)
            return None
        round_count = self.privacy_budget.count_affordable_rounds(checkpoint.plan, round_count)
        if not round_count:
            self.abort_trial(trial, "the privacy budget is exhausted")
            return None
        trial.status = "running"
        self.state.rounds_spent += round_count
        self.privacy_budget.charge_rounds(checkpoint.plan, round_count, evaluation_count=1)
        # An early score in the first segment gives the learning curve's slope, but would cost ε.
        needs_early_score = not trial.rounds and not checkpoint.plan.job.privacy_unit
        config = self.state.config
        return TrialSegment(
            start_checkpoint=checkpoint,
            round_count=round_count,
            evaluation_rounds=[max(1, round_count // 3)] if needs_early_score else [],
            time_limit_seconds=time_limit_seconds,
            costs=trial.costs,
            tracked_costs=frozenset([*config.objectives, *config.limits]),
            limits=config.limits,
            evaluator=self.build_evaluator(),
        )

    def _refund_unused_rounds(self, segment: TrialSegment, result: SegmentResult) -> None:
        checkpoint = result.end_checkpoint
        # A failed round may have released updates, so it stays charged.
        unused_count = segment.end_round - checkpoint.round - bool(result.failure)
        if unused_count > 0:
            self.state.rounds_spent -= unused_count
            self.privacy_budget.charge_rounds(checkpoint.plan, -unused_count, evaluation_count=0)

    def _apply_result(self, trial: Trial, result: SegmentResult) -> None:
        balances, checkpoint = self.state.acceptance_balance, result.end_checkpoint
        for name, change in result.acceptance_balance.items():
            balances[name] = balances.get(name, 0) + change
        if find_exceeded_limit(self.state.config.peak_limits, result.costs):
            # The trial's earlier checkpoint would exceed a peak limit too.
            self.store.get_checkpoint_path(trial.number).unlink(missing_ok=True)
        reason = result.failure or result.limit_violation
        if reason and self.store.has_checkpoint(trial.number):
            self.abort_trial(trial, reason)
            return
        trial.rounds, trial.costs, trial.interruptions = checkpoint.round, dict(result.costs), 0
        if reason:
            trial.status, trial.reason = "failed" if result.failure else "excluded", reason
            return
        trial.scores = [*trial.scores, *result.scores]
        trial.status = "done" if checkpoint.is_final else "paused"
        self.store.save_checkpoint(checkpoint, trial)


def format_exclusion_reason(error: MecflError) -> str:
    """Return the error's cause without its origin or its remedy, which addresses a job's author."""
    cause = str(error).partition(";")[0]
    return cause.partition(": ")[2] if cause.startswith("trial ") else cause
