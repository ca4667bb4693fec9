"""One round of RAFL's Algorithm 1: collect, screen, aggregate, and update the meta-model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mec_core.job.plan import Plan
from mec_core.tensors.state import export_state, restore_state
from mec_core.tensors.weights import Floats, Weights
from mec_server.aggregation.base import Defence, RoundUpdates, ScreeningResult, Verdict
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.report import RoundReport, UpdateOutcome
from mec_server.rounds.scheduler import CollectedUpdates, RoundScheduler
from mec_server.rounds.server_optimiser import ServerOptimiser


@dataclass(frozen=True)
class RoundPipeline:
    """The steps of a round that are the same for every scheduler, defence and model family."""

    scheduler: RoundScheduler
    defence: Defence
    distributor: ModelDistributor
    secret_seed: int

    def run_round(self, previous: Checkpoint, pardoned_devices: frozenset[str]) -> Checkpoint:
        """Return the checkpoint that follows `previous`, which is not modified."""
        plan, weights, round_number = previous.plan, previous.weights, previous.round + 1
        optimiser = ServerOptimiser(plan)
        restore_state(optimiser, previous.state)

        collected = self.scheduler.collect_updates(previous)
        updates = self._prepare_screening(previous, collected, pardoned_devices)
        screening = self.defence.screen(updates)

        defence_state, shares = screening.state, [0.0] * len(updates.updates)
        if any(verdict.accepted for verdict in screening.verdicts):
            aggregate = self.defence.aggregate(_apply_weighting(updates), screening)
            defence_state, shares = aggregate.state, list(aggregate.shares)
            weights = self._apply_aggregate(plan, weights, aggregate.delta, optimiser)

        outcomes = _build_outcomes(collected, screening, shares)
        report = RoundReport(
            round_number, weights.digest, previous.weights.digest, outcomes, note=screening.note
        ).with_absences(collected.validated.absent)
        report = replace(report, train_loss=_average_train_loss(updates, screening))
        state = {**previous.privacy_state, **defence_state, **export_state(optimiser)}
        return Checkpoint(plan, weights, {**state, **collected.state}, report)

    def _prepare_screening(
        self, previous: Checkpoint, collected: CollectedUpdates, pardoned_devices: frozenset[str]
    ) -> RoundUpdates:
        validated = collected.validated
        # The defence keeps one history for each group, so pardoning a member pardons its group.
        pardoned_senders = {
            update.sender for update in validated.updates if update.contributors & pardoned_devices
        }
        return RoundUpdates(
            validated.updates,
            previous.plan.update_layout,
            previous.round + 1,
            self.secret_seed,
            previous.state,
            pardoned_devices | pardoned_senders,
            collected.weight_factors,
            validated.prepared,
            previous.plan.output_count,
            previous.plan.job.weighting == "examples",
        )

    def _apply_aggregate(
        self, plan: Plan, weights: Weights, aggregate: Floats, optimiser: ServerOptimiser
    ) -> Weights:
        def add_delta(base: Weights, mean_delta: Floats) -> Weights:
            return self.distributor.apply_delta(base, optimiser.compute_step(mean_delta))

        return plan.family.apply_update(plan, weights, aggregate, add_delta)


def _apply_weighting(updates: RoundUpdates) -> RoundUpdates:
    """Replace the example counts with the aggregation weights that the job selects.

    Screening uses the real counts, because more examples produce a larger update.
    """
    if updates.is_weighted_by_examples:
        return updates
    uniform = [replace(u, example_count=len(u.contributors)) for u in updates.updates]
    return replace(updates, updates=uniform)


def _average_train_loss(updates: RoundUpdates, screening: ScreeningResult) -> float | None:
    """Return the mean loss that accepted updates report, weighted by their example counts."""
    losses = [
        (update.train_loss, update.example_count)
        for update, verdict in zip(updates.updates, screening.verdicts, strict=True)
        if verdict.accepted and update.train_loss is not None and math.isfinite(update.train_loss)
    ]
    total_count = sum(count for _, count in losses)
    return sum(loss * (count / total_count) for loss, count in losses) if losses else None


def _build_outcomes(
    collected: CollectedUpdates, screening: ScreeningResult, shares: Sequence[float]
) -> dict[str, UpdateOutcome]:
    """Return each device's outcome. The contributors to a sum get equal parts of its figures."""
    validated = collected.validated
    outcomes = {
        device: UpdateOutcome(False, str(reason), code=reason.code)
        for device, reason in validated.rejected.items()
    }
    for update, verdict, share in zip(validated.updates, screening.verdicts, shares, strict=True):
        device_count = len(update.contributors)
        if signals := collected.signals.get(update.sender):
            verdict = replace(verdict, signals={**verdict.signals, **signals})
        reason = _describe_verdict(verdict, validated.capped.get(update.sender, ""), device_count)
        for index, device in enumerate(sorted(update.contributors)):
            outcomes[device] = UpdateOutcome(
                accepted=bool(verdict.accepted),
                reason=reason,
                share=float(share) / device_count,
                examples=(update.example_count + index) // device_count,
                signals=verdict.signals,
                code=verdict.reason.code if verdict.reason else None,
                in_group=device_count > 1,
            )
    return outcomes


def _describe_verdict(verdict: Verdict, cap_note: str, device_count: int) -> str:
    text = "; ".join(str(part) for part in (verdict.reason, cap_note) if part)
    return f"its group: {text}" if text and device_count > 1 else text
