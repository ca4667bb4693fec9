"""The last step of a study: local baselines, and the chosen model's test and deployment."""

from dataclasses import replace
from functools import partial

from mec_core.errors import MecflError
from mec_core.job.plan import Plan
from mec_core.messages import EvaluationReply, MeasureRequest
from mec_core.tasks.metric_counts import MetricCounts
from mec_server.initialisation.initial_checkpoint import initialise_model
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import require_min_devices
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.quality import EvaluationResult
from mec_server.tuning.backend import prepare_fleet, retry_on_quorum_failure
from mec_server.tuning.cost_model import get_mean_round_seconds
from mec_server.tuning.cost_tracker import collect_resource_usage
from mec_server.tuning.state import LocalBaseline
from mec_server.tuning.trials import TrialRunner

# If the backend has no test split, each device's held-out examples are split in half.
VALIDATION_RANGE = 0, 0.5
TEST_RANGE = 0.5, 1
MAX_BASELINE_EPOCHS = 1000


def evaluate_chosen_trial(runner: TrialRunner, max_baseline_rounds: int) -> None:
    """Measure the baselines, test, and request deployment. Completed steps are not repeated."""
    state, config = runner.state, runner.state.config
    assert state.chosen_trial
    trial = state.get_trial(state.chosen_trial)
    checkpoint = runner.load_start_checkpoint(trial)
    if state.baselines is None:
        remaining_seconds = config.total_seconds - runner.seconds_spent
        rounds_in_time = max(1, remaining_seconds / get_mean_round_seconds(trial) - 1)
        remaining_rounds = config.total_rounds - state.rounds_spent
        round_count = int(max(0, min(max_baseline_rounds, rounds_in_time, remaining_rounds)))
        state.rounds_spent += round_count
        runner.save_state("training local baselines")
        state.baselines = _measure_baselines(runner, checkpoint, round_count) if round_count else []
    if state.test_metrics is None:
        runner.save_state("testing the chosen model")
        evaluate = runner.backend.test_evaluator or partial(_evaluate_on_devices, runner)
        result = evaluate(checkpoint)
        state.test_metrics, state.test_quality = dict(result.meta), dict(result.quality)
    if not state.deployment_request_id and checkpoint.plan.job.deploy == "auto":
        final_checkpoint = replace(checkpoint, plan=build_final_plan(checkpoint))
        final_checkpoint = final_checkpoint.replace_report(
            meta=state.test_metrics, quality=state.test_quality
        )
        state.deployment_request_id = runner.backend.request_deployment(final_checkpoint)


def build_final_plan(checkpoint: Checkpoint) -> Plan:
    """Return the plan of an ordinary job that ended at a trial's `checkpoint`."""
    job = checkpoint.plan.job.model_copy(update={"rounds": checkpoint.round})
    return checkpoint.plan.replace(job=job, trial=False, holdout_range=(0, 1))


def _evaluate_on_devices(runner: TrialRunner, checkpoint: Checkpoint) -> EvaluationResult:
    """Score the test range of each device's held-out examples."""
    backend, plan = runner.backend, checkpoint.plan.replace(holdout_range=TEST_RANGE)
    fleet = backend.get_fleet()
    distributor = ModelDistributor(plan, fleet)
    backend.retry_while_devices_missing(
        lambda: require_min_devices(plan.job, distributor.list_ready_devices())
    )
    if not runner.privacy_budget.try_charge_test_evaluation():
        return EvaluationResult()
    runner.save_state(runner.state.detail)
    test_checkpoint = partial(
        runner.build_evaluator().test_checkpoint,
        replace(checkpoint, plan=plan),
        distributor,
        SecAggServer(fleet),
    )
    try:
        return retry_on_quorum_failure(backend, test_checkpoint)
    except MecflError:  # for example, the owners' budgets are exhausted; the model remains valid
        return EvaluationResult()


def _measure_baselines(
    runner: TrialRunner, checkpoint: Checkpoint, round_count: int
) -> list[LocalBaseline]:
    """Have each device train new weights for `round_count` rounds' epochs, sending no update."""
    backend, job = runner.backend, checkpoint.plan.job
    epochs = min(MAX_BASELINE_EPOCHS, max(1, int(round_count * job.epochs * job.participation)))
    local_job = job.model_copy(update={"epochs": epochs, "proximal": 0, "cooldown": 0})
    plan = checkpoint.plan.replace(job=local_job)
    fleet = backend.get_fleet()
    federated_replies = ModelDistributor(checkpoint.plan, fleet).request_scores(
        fleet.list_ready_devices(), checkpoint.weights, 0, final=False
    )
    _, initial_weights, _ = backend.retry_while_devices_missing(
        lambda: initialise_model(plan, fleet, fleet.list_ready_devices())
    )
    fleet = prepare_fleet(backend, plan, restart_workers=True)
    local_replies = ModelDistributor(plan, fleet).request_scores(
        fleet.list_ready_devices(), initial_weights, 0, final=True
    )
    usages = backend.retry_while_devices_missing(
        partial(collect_resource_usage, fleet, MeasureRequest(memory=True), plan)
    )

    def compute_metric(counts: MetricCounts) -> float | None:
        return plan.task.pool_metrics([counts]).get(runner.state.metric)

    federated_scores = {
        name: compute_metric(reply.meta)
        for name, reply in federated_replies.items()
        if isinstance(reply, EvaluationReply)
    }
    return [
        LocalBaseline(
            name,
            usage.seconds,
            usage.cpu_seconds,
            usage.memory_mib,
            local_score=compute_metric(reply.personal),
            federated_score=federated_scores.get(name),
        )
        for name, usage in sorted(usages.items())
        if isinstance(reply := local_replies.get(name), EvaluationReply)
    ]
