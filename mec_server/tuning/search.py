"""A whole study: initialise, search, choose a trial, measure local baselines, and test."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mec_core.errors import ConfigError, MecflError
from mec_core.privacy.accounting import Charge
from mec_server.initialisation.initial_checkpoint import create_initial_checkpoint
from mec_server.tuning.backend import TrialBackend
from mec_server.tuning.config import AUTOMATIC_METRIC
from mec_server.tuning.data_traits import DataTraits
from mec_server.tuning.default_trial import choose_trial, train_default_trial
from mec_server.tuning.final_evaluation import VALIDATION_RANGE, evaluate_chosen_trial
from mec_server.tuning.privacy_budget import PrivacyAccountingFleet
from mec_server.tuning.round_budget import RoundBudget
from mec_server.tuning.search_space import SearchSpace
from mec_server.tuning.state import StudyState
from mec_server.tuning.study_store import StudyStore
from mec_server.tuning.successive_halving import SuccessiveHalving
from mec_server.tuning.trials import TrialRunner, format_exclusion_reason


def run_study(
    store: StudyStore,
    backend: TrialBackend,
    on_progress: Callable[[StudyState], None] = lambda state: None,
) -> StudyState:
    """Run or resume the study in `store`. `on_progress` is called each time it is saved."""
    state = store.load_state()
    if state.status == "done":
        return state
    state.status = "running"
    runner = TrialRunner(state, store, backend, on_progress)
    try:
        if not state.metric:
            _initialise_study(runner)
        runner.recover_trials()
        if state.chosen_trial is None:
            space = SearchSpace(state.config.space, state.config.fixed, state.data_traits)
            train_default_trial(runner, space)
            SuccessiveHalving(runner, space).run()
            state.chosen_trial = choose_trial(state)
        evaluate_chosen_trial(runner, RoundBudget(runner).baseline_round_count)
    except MecflError as error:
        state.status = "failed"
        runner.save_state(str(error))
        raise
    state.status = "done"
    runner.save_state("")
    return state


def _initialise_study(runner: TrialRunner) -> None:
    """Determine the schema, the metric, the data's traits and the usable families."""
    state, backend = runner.state, runner.backend
    runner.save_state("collecting dataset statistics")
    backend.retry_while_devices_missing(partial(_save_initial_checkpoint, runner))
    traits, metric = DataTraits(runner), state.config.objectives[0]
    if metric == AUTOMATIC_METRIC:
        metric = runner.initial_checkpoint.plan.task.choose_objective(traits.has_imbalanced_classes)
    state.data_traits = traits.list_traits(metric)
    space = SearchSpace(state.config.space, state.config.fixed, state.data_traits)
    for family in space.families:
        try:
            runner.build_plan(space.get_simplest_point(family), 0)
        except MecflError as error:
            state.excluded_families[family] = format_exclusion_reason(error)
    if len(state.excluded_families) == len(space.families):
        family, reason = next(iter(state.excluded_families.items()))
        raise ConfigError(
            f"every family is excluded ({family}: {reason}); add others to space.family"
        )
    state.metric = metric


def _save_initial_checkpoint(runner: TrialRunner) -> None:
    state, backend = runner.state, runner.backend

    def persist_charge(charge: Charge) -> None:
        runner.privacy_budget.record_charges([charge])
        runner.save_state(state.detail)

    fleet = PrivacyAccountingFleet(backend.get_fleet(), persist_charge)
    checkpoint = create_initial_checkpoint(state.config.initialisation_job, fleet)
    state.device_names = [
        name for name in fleet.list_ready_devices() if name not in checkpoint.report.absent
    ]
    holdout_range = (0, 1) if backend.test_evaluator else VALIDATION_RANGE
    plan = checkpoint.plan.replace(trial=True, holdout_range=holdout_range)
    runner.store.save_checkpoint(replace(checkpoint, plan=plan))
