"""Builds the outer loop for a job from the components that the job's keys select."""

from collections.abc import Callable, Mapping, Sequence

from mec_core.job.plan import Plan
from mec_core.messages import EvaluationReply
from mec_server.aggregation.base import Defence, Preprocessor
from mec_server.defence.registry import create_defence
from mec_server.privacy.budget import BudgetFilteredFleet
from mec_server.privacy.budget_enforcement import (
    BudgetAwareScheduler,
    EpsilonReportCallback,
    ReadmitExhaustedCallback,
)
from mec_server.privacy.central_dp import create_central_dp_defence
from mec_server.privacy.evaluation import compute_protected_metrics
from mec_server.privacy.secagg.collector import create_secagg_collector
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.rounds.asynchronous import AsyncDependencies, AsynchronousScheduler
from mec_server.rounds.callbacks import RoundCallback
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.collector import PlainUpdateCollector, UpdateCollector
from mec_server.rounds.evaluation import (
    EvaluationCallback,
    MetricAggregator,
    pool_reply_metrics,
)
from mec_server.rounds.fleet import Fleet
from mec_server.rounds.loop import OuterLoop
from mec_server.rounds.measurement import MeasurementCallback
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.pipeline import RoundPipeline
from mec_server.rounds.quality import EvaluationResult
from mec_server.rounds.scheduler import RoundScheduler
from mec_server.rounds.straggler_policy import StragglerPolicy
from mec_server.rounds.synchronous import SynchronousScheduler

ROUND_SCHEDULERS: dict[
    str, Callable[[ModelDistributor, UpdateCollector, AsyncDependencies], RoundScheduler]
] = {
    "sync": lambda distributor, collector, _: SynchronousScheduler(distributor, collector),
    "async": lambda distributor, _, dependencies: AsynchronousScheduler(distributor, dependencies),
}


def create_outer_loop(
    checkpoint: Checkpoint,
    fleet: Fleet,
    secret_seed: int,
    *,
    defence: Defence | None = None,
    callbacks: Sequence[RoundCallback] = (),
    secure_sums: SecAggServer | None = None,
    is_training_elsewhere: Callable[[], bool] = lambda: False,
    async_dependencies: AsyncDependencies | None = None,
) -> OuterLoop:
    """Return a loop that continues from `checkpoint` on `fleet`.

    `secret_seed` seeds the choices that devices must not be able to predict. `defence` replaces
    the one that the job names. `callbacks` run after the built-in ones, so they receive complete
    reports. Pass `secure_sums` to share prepared keys with other queries to the same devices.
    Without `async_dependencies`, an asynchronous job's members are the devices that are ready now.
    """
    plan, job = checkpoint.plan, checkpoint.plan.job
    budget_fleet = BudgetFilteredFleet(fleet, job)
    straggler_policy = StragglerPolicy(job)
    distributor = ModelDistributor(plan, budget_fleet, straggler_policy)
    secure_sums = secure_sums or SecAggServer(budget_fleet)

    defence = _select_defence(plan, defence)
    collector = create_update_collector(distributor, secure_sums, secret_seed, defence.prepare)
    async_dependencies = async_dependencies or AsyncDependencies(
        set(fleet.list_ready_devices()).copy
    )
    scheduler = ROUND_SCHEDULERS[job.schedule](distributor, collector, async_dependencies)
    if job.schedule == "sync":  # the asynchronous scheduler also counts offline devices' budgets
        scheduler = BudgetAwareScheduler(scheduler, budget_fleet, is_training_elsewhere)
    pipeline = RoundPipeline(scheduler, defence, distributor, secret_seed)

    # The order matters: evaluation adds to the round's traffic and spends privacy budget.
    built_in_callbacks: list[RoundCallback] = [ReadmitExhaustedCallback(budget_fleet)]
    if not plan.trial:  # a study evaluates its own trials
        aggregator = _create_metric_aggregator(distributor, secure_sums, secret_seed)
        built_in_callbacks.append(EvaluationCallback(distributor, aggregator))
    built_in_callbacks.append(MeasurementCallback(budget_fleet, straggler_policy))
    if job.privacy_unit:
        built_in_callbacks.append(EpsilonReportCallback(budget_fleet))
    return OuterLoop(checkpoint, pipeline, [*built_in_callbacks, *callbacks])


def create_update_collector(
    distributor: ModelDistributor,
    secure_sums: SecAggServer,
    secret_seed: int,
    prepare: Preprocessor | None = None,
) -> UpdateCollector:
    """Return the collector for the `protection` of the distributor's job."""
    if distributor.plan.job.is_masked:
        return create_secagg_collector(distributor, secure_sums, secret_seed)
    if prepare is None:
        return PlainUpdateCollector(distributor)
    layout = distributor.plan.update_layout
    return PlainUpdateCollector(distributor, lambda update: prepare(update, layout, secret_seed))


def _select_defence(plan: Plan, override: Defence | None) -> Defence:
    if plan.job.privacy == "central":  # any other aggregation would void the guarantee
        return create_central_dp_defence(plan)
    return override or create_defence(plan.job)


def _create_metric_aggregator(
    distributor: ModelDistributor, secure_sums: SecAggServer, secret_seed: int
) -> MetricAggregator:
    def query_protected_metrics(
        checkpoint: Checkpoint, replies: Mapping[str, EvaluationReply]
    ) -> EvaluationResult:
        return compute_protected_metrics(
            checkpoint, list(replies), distributor.fleet, secure_sums, secret_seed
        )

    return query_protected_metrics if distributor.plan.job.is_protected else pool_reply_metrics
