"""The default detector: RAFL's Algorithm 1, lines 12 to 26, with the changes in docs/defence.md.

Each check gives each update a *trust* from 0 to 1. Their product multiplies the update's
aggregation weight, and a trust of 0 rejects it.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.state import export_state
from mec_core.tensors.weights import Array
from mec_server.aggregation.base import (
    MIN_UPDATES_TO_SCREEN,
    RoundUpdates,
    ScreeningResult,
    Verdict,
)
from mec_server.defence.rafl import ascent, norms, opposition, outlier_checks, trigger_check
from mec_server.defence.rafl.density import compute_density_weights
from mec_server.defence.rafl.history_table import remove_legacy_history
from mec_server.defence.rafl.label_mismatch import MIN_CLASS_COUNT, compute_label_mismatches
from mec_server.defence.rafl.population import Population
from mec_server.defence.rafl.sketch import (
    COARSE_WIDTH,
    compute_median,
    normalise_rows,
    sketch_updates,
)
from mec_server.defence.rafl.trajectory import ModelTrajectory
from mec_server.defence.rafl.vae import Vae
from mec_server.defence.rafl.weighting import WeightedScreeningResult

# For the rows of `compute_opposition_terms`.
OPPOSITION_CODES = (
    ReasonCode.OPPOSES_MAJORITY,
    ReasonCode.OPPOSES_TRAJECTORY,
    ReasonCode.LABEL_MISMATCH,
)
VAE_THRESHOLD = 3.0  # in reference norms; trust starts to fall at half of it
VAE_MEDIAN_FACTOR = 3.0  # the threshold is at least this multiple of the median score


@dataclass
class ScreeningContext:
    """The inputs of the checks and their results so far. An update keeps its first reason."""

    round_updates: RoundUpdates
    population: Population
    trajectory: ModelTrajectory | None
    rng: Generator
    # Each update's norm in reference norms. Unlike `size`, it ignores the claimed example count.
    unadjusted_norms: Array
    trust: Array  # of each sender
    density_weights: Array  # of each device of the population
    reasons: dict[int, Reason] = field(default_factory=dict)  # by update index
    signals: dict[str, Array] = field(default_factory=dict)  # the keys are stored in reports
    state: dict[str, Array] = field(default_factory=dict)

    def apply_trust(self, trust: Array, code: ReasonCode) -> None:
        """Multiply the senders' trust by `trust`, and reject with `code` where that is 0."""
        self.trust = self.trust * trust
        for index in np.flatnonzero(trust == 0).tolist():
            self.reasons.setdefault(index, Reason(code))

    def build_verdicts(self) -> list[Verdict]:
        rows = zip(*(signal.tolist() for signal in self.signals.values()), strict=True)
        return [
            Verdict(
                index not in self.reasons,
                self.reasons.get(index),
                dict(zip(self.signals, row, strict=True)),
            )
            for index, row in enumerate(rows)
        ]


def screen_updates(round_updates: RoundUpdates, has_classes: bool = True) -> ScreeningResult:
    """Run the checks, in the order in which docs/defence.md describes them.

    `has_classes` is False for a task whose outputs are numbers, such as a regression.
    """
    sketches, update_count = sketch_updates(round_updates), len(round_updates.updates)
    population = Population.from_round(round_updates, sketches, has_classes)
    trajectory = ModelTrajectory.from_state(round_updates.state)
    rng = np.random.default_rng([round_updates.secret_seed, round_updates.round_number])
    reference_norm = norms.compute_reference_norm(population.statistics["norm"], trajectory)
    context = ScreeningContext(
        round_updates,
        population,
        trajectory,
        rng,
        unadjusted_norms=sketches.norms / reference_norm,
        trust=np.ones(update_count),
        density_weights=np.ones(population.size),
    )
    context.signals["size"] = norms.compute_relative_norms(sketches, reference_norm)
    note = ""
    if population.size < MIN_UPDATES_TO_SCREEN:
        note = (
            f"too few updates to screen ({update_count}, minimum {MIN_UPDATES_TO_SCREEN}); "
            "update norms were clipped"
        )
    else:
        run_norm_check(context)
        run_rank_check(context)
        run_ascent_check(context)
        run_density_check(context)
        if has_classes:
            run_trigger_check(context)
        run_opposition_check(context)
        run_vae_check(context)
        context.signals["trust"] = context.trust
    population.store_moving_means()
    state = remove_legacy_history(round_updates.state) | export_state(population.table)
    return WeightedScreeningResult(
        context.build_verdicts(),
        state | context.state,
        note,
        sketches=sketches,
        reference_norm=reference_norm,
        cosine_noise=population.cosine_noise,
        needs_output_step=can_compare_labels(round_updates, population),
        trust=context.trust,
        density_weights=context.density_weights[:update_count],
    )


def run_norm_check(context: ScreeningContext) -> None:
    relative_norms = context.signals["size"]
    context.apply_trust(relative_norms <= norms.MAX_RELATIVE_NORM, ReasonCode.NORM_OUTLIER)
    if compute_median(context.population.statistics["norm"]) > 0:
        context.apply_trust(relative_norms > 0, ReasonCode.ZERO_UPDATE)


def run_rank_check(context: ScreeningContext) -> None:
    sketches = context.population.sketches
    means, deviations = outlier_checks.compute_rank_moments(sketches)
    mask = outlier_checks.find_rank_outliers(deviations, sketches.structure.cosine_noise)
    context.apply_trust(~mask, ReasonCode.RANK_OUTLIER)
    context.signals |= {"rank_mean": means.mean(axis=0), "rank_spread": deviations.mean(axis=0)}


def run_trigger_check(context: ScreeningContext) -> None:
    population = context.population
    scores = trigger_check.update_trigger_scores(
        context.round_updates,
        population.sender_statistics["trigger"],
        context.density_weights[: population.sender_count],
        context.unadjusted_norms,
        context.rng,
    )
    context.apply_trust(trigger_check.compute_trigger_trust(scores), ReasonCode.BACKDOOR_TRIGGER)
    context.signals["trigger"] = scores


def run_ascent_check(context: ScreeningContext) -> None:
    population, trajectory = context.population, context.trajectory
    reversed_mask = ascent.apply_reversals(population)
    ascent.update_ascent_scores(population, trajectory.recent_step if trajectory else None)
    sender_statistics = population.sender_statistics
    trust = ascent.compute_ascent_trust(sender_statistics["ascent"])
    context.apply_trust(~reversed_mask | (trust > 0), ReasonCode.DIRECTION_REVERSED)
    context.apply_trust(trust, ReasonCode.GRADIENT_ASCENT)
    context.signals |= {name: sender_statistics[name] for name in ("response", "ascent")}


def run_density_check(context: ScreeningContext) -> None:
    population = context.population
    directions = population.directions, normalise_rows(population.moving_means)
    context.density_weights = compute_density_weights(
        *directions, population.cosine_noise, context.rng
    )
    context.signals["density_weight"] = context.density_weights[: population.sender_count]


def run_opposition_check(context: ScreeningContext) -> None:
    population = context.population
    sender_statistics, sender_count = population.sender_statistics, population.sender_count
    if context.trajectory:
        sender_statistics["agreement"] = context.trajectory.compute_agreement(population.sketches)
        context.signals["agreement"] = sender_statistics["agreement"]
    trust = ascent.compute_ascent_trust(population.statistics["ascent"])
    trust[:sender_count] = context.trust
    trust *= (1 - population.statistics["opposition"]).clip(0)
    conflicts = opposition.compute_conflicts(population, trust, context.density_weights)
    mismatches = measure_label_mismatches(context, trust[:sender_count])
    terms = opposition.compute_opposition_terms(population, conflicts, mismatches, trust)
    # An update that is smaller than the reference norm does proportionally less harm.
    size_factors = context.unadjusted_norms.clip(0, 1)
    relative_opposition = size_factors * opposition.combine_opposition_terms(terms)
    opposition.update_opposition_scores(population, relative_opposition)
    trust = opposition.compute_opposition_trust(sender_statistics["opposition"])
    for index in np.flatnonzero((trust == 0) & (relative_opposition > 1)).tolist():
        context.reasons.setdefault(index, Reason(OPPOSITION_CODES[terms[:, index].argmax()]))
    context.apply_trust(trust, ReasonCode.ANOMALY_SCORE)
    context.signals |= {
        "conflict": conflicts[:sender_count],
        "opposition": sender_statistics["opposition"],
    }


def can_compare_labels(round_updates: RoundUpdates, population: Population) -> bool:
    """A plug-in's last dense layer need not be its output layer, so the widths are compared."""
    row_count = len(population.sketches.structure.output_bias_span)
    is_output_layer = round_updates.output_count in (None, row_count)
    return population.has_classes and is_output_layer and row_count >= MIN_CLASS_COUNT


def measure_label_mismatches(context: ScreeningContext, trust: Array) -> Array:
    """Return zeros if the test does not apply. Even a rejected update has a small weight in it."""
    structure, trajectory = context.population.sketches.structure, context.trajectory
    if not can_compare_labels(context.round_updates, context.population):
        return np.zeros(len(trust))
    context.signals["mismatch"] = compute_label_mismatches(
        [update.delta for update in context.round_updates.updates],
        structure,
        trust.clip(opposition.PROBATION_TRUST) * context.density_weights[: len(trust)],
        trajectory.output_step if trajectory else None,
        context.rng,
    )
    return context.signals["mismatch"]


def run_vae_check(context: ScreeningContext) -> None:
    """Bound the part of each update that neither the VAE nor the device's history explains.

    The VAE then trains on all updates that passed the other checks, including those that it
    rejects: it learns an unusual direction that recurs, and cannot learn noise.
    """
    population, training_mask = context.population, context.trust > 0
    directions = population.sketches.coarse_directions
    stored_vae = Vae.from_state(context.round_updates.state)
    vae = stored_vae or Vae.from_random_weights(COARSE_WIDTH, context.rng)
    history_errors = 1 - np.square(population.sender_statistics["persistence"])
    errors = np.minimum(vae.compute_scores(directions), history_errors).clip(0)
    scores = context.signals["size"] * np.sqrt(errors)
    threshold = max(VAE_THRESHOLD, VAE_MEDIAN_FACTOR * compute_median(scores))
    trust = np.interp(scores * population.has_history, (threshold / 2, threshold), (1, 0))
    context.apply_trust(trust, ReasonCode.VAE_OUTLIER)
    context.signals |= {"vae_score": scores, "vae_threshold": np.full_like(scores, threshold)}
    if training_mask.any():
        context.state |= export_state(vae.fit(directions[training_mask], context.rng))
