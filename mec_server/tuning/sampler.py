"""Proposal of the next trial, by Optuna's multi-objective TPE (Ozaki et al., 2020).

The sampler is rebuilt from the study's state for each proposal, so it has no state to resume. It
observes only first-rung values, for which all trials have had the same number of rounds.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import optuna
from optuna import distributions
from optuna.study import StudyDirection

from mec_server.tuning.config import is_maximised
from mec_server.tuning.parameter_domain import ParameterDomain, ParameterRange
from mec_server.tuning.search_space import SearchPoint, SearchSpace
from mec_server.tuning.state import StudyState, Trial

TPE_STARTUP_TRIAL_COUNT = 6
RANDOM_TRIAL_INTERVAL = 5  # every fifth trial is random: with few trials, TPE explores too little

optuna.logging.set_verbosity(optuna.logging.ERROR)


def propose_trial(state: StudyState, space: SearchSpace) -> tuple[str, SearchPoint]:
    """Return the next family and point: each untried prior, then Optuna's proposals."""
    families = [family for family in space.families if family not in state.excluded_families]
    if state.config.sampler == "tpe":
        tried_points = [(trial.family, trial.params) for trial in state.trials]
        for family, point in space.iter_priors(families):
            if (family, point.params) not in tried_points:
                return family, point
    optuna_trial = _create_optuna_study(state, space, families).ask()

    def suggest_value(name: str, domain: ParameterDomain) -> Any:
        if not isinstance(domain, ParameterRange):
            return optuna_trial.suggest_categorical(name, domain)
        if domain.is_integer:
            return optuna_trial.suggest_int(name, int(domain.low), int(domain.high), log=domain.log)
        value = optuna_trial.suggest_float(name, domain.low, domain.high, log=domain.log)
        return min(domain.high, max(domain.low, float(f"{value:.3g}")))

    family = suggest_value("family", tuple(families))
    return family, space.sample_point(family, suggest_value)


def _create_optuna_study(
    state: StudyState, space: SearchSpace, families: Sequence[str]
) -> optuna.Study:
    trial_count = len(state.trials)
    seed, objectives = (state.config.base_seed + trial_count) % 2**32, state.objectives
    sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
    if state.config.sampler == "tpe" and trial_count % RANDOM_TRIAL_INTERVAL:
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=TPE_STARTUP_TRIAL_COUNT)
        # Every second proposal optimises only the first objective. The low-cost end of the
        # front is easy to extend, and would otherwise attract every trial.
        if trial_count % 2:
            objectives = objectives[:1]
    directions = [
        StudyDirection.MAXIMIZE if is_maximised(name) else StudyDirection.MINIMIZE
        for name in objectives
    ]
    optuna_study = optuna.create_study(sampler=sampler, directions=directions)
    for trial in state.trials:
        is_observed = trial.first_rung_values or trial.is_infeasible
        if is_observed and trial.parent is None and trial.family in families:
            # The default trial, and a trial from an earlier release, may lie outside the space.
            with suppress(KeyError, ValueError):
                optuna_study.add_trial(_convert_trial(trial, space, families, objectives))
    return optuna_study


def _convert_trial(
    trial: Trial, space: SearchSpace, families: Sequence[str], objectives: Sequence[str]
) -> optuna.trial.FrozenTrial:
    """Convert a trial. An infeasible one violates a constraint, so TPE ranks it last."""
    distribution_by_name = {"family": _create_distribution(tuple(families))}

    def replay_value(name: str, domain: ParameterDomain) -> Any:
        distribution_by_name[name] = _create_distribution(domain)
        return trial.params[name]

    space.sample_point(trial.family, replay_value)
    return optuna.trial.create_trial(
        params=trial.params | {"family": trial.family},
        distributions=distribution_by_name,
        values=[trial.first_rung_values.get(name, 0) for name in objectives],
        constraints={"infeasible": float(trial.is_infeasible)},
    )


def _create_distribution(domain: ParameterDomain) -> distributions.BaseDistribution:
    if not isinstance(domain, ParameterRange):
        return distributions.CategoricalDistribution(domain)
    if domain.is_integer:
        return distributions.IntDistribution(int(domain.low), int(domain.high), domain.log)
    return distributions.FloatDistribution(domain.low, domain.high, domain.log)
