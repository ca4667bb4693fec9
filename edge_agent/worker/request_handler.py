"""Maps each request from a server to a reply. Real and simulated devices share this code."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from edge_agent.data.dataset import Dataset
from edge_agent.deployment.check import DeploymentLearner
from edge_agent.deployment.handler import DeploymentHandler
from edge_agent.deployment.store import InMemoryModelStore, ServedModelStore
from edge_agent.errors import PolicyRefusalError
from edge_agent.privacy.enforcer import PrivacyEnforcer
from edge_agent.privacy.local_statistics import compute_statistic
from edge_agent.training.local_update import LocalUpdate
from edge_agent.worker.model_cache import ModelCache
from mec_core.data.schema import DataSummary, Schema
from mec_core.errors import DataError, MecflError
from mec_core.job.config import Job
from mec_core.job.plan import Plan, TensorSpecs
from mec_core.messages import (
    INITIAL_WEIGHTS_ROUND,
    BackboneChunk,
    DeploymentRequest,
    DescribeRequest,
    EvaluateRequest,
    EvaluationReply,
    MeasureRequest,
    QueryResponse,
    Refusal,
    Reply,
    Request,
    SecAggRequest,
    TrainRequest,
    Update,
)
from mec_core.privacy.queries import CorrectCountQuery, MetricsQuery, SumQuery
from mec_core.reasons import Reason, ReasonCode
from mec_core.tasks.metric_counts import MetricCounts, sum_metric_counts
from mec_core.tensors.compression import encode_vector
from mec_core.tensors.weights import Array, Floats, Weights, create_random_weights

REDACTED_REFUSAL = Refusal(Reason(ReasonCode.PRIVATE_ERROR))


class Learner(DeploymentLearner, Protocol):
    """The component that accesses a device's data. Raises `MecflError` if the data is unusable."""

    def describe_data(self, job: Job) -> DataSummary:
        """Return the summary from which the server derives the schema."""

    def load_dataset(self, job: Job, schema: Schema | None, /) -> Dataset:
        """Return the device's examples, read for `job` and `schema`."""

    def build_plugin(self, job: Job, schema: Schema, /) -> tuple[TensorSpecs, Weights]:
        """Return the tensor list and the untrained weights of the job's plug-in."""

    def train_local_model(
        self, plan: Plan, weights: Weights, round_number: int, step_fraction: float = 1, /
    ) -> tuple[Weights, int]:
        """Run the inner loop from `weights`. Return the personalised model and example count."""

    def compute_update(
        self, plan: Plan, weights: Weights, round_number: int, step_fraction: float = 1, /
    ) -> LocalUpdate:
        """Train from `weights`, and return the update in the format of the model family."""

    def evaluate_model(self, plan: Plan, weights: Weights) -> MetricCounts:
        """Return the metric counts of `weights` on the held-out examples."""

    def count_unknown_labels(self, plan: Plan) -> int:
        """Return the number of held-out examples whose label is not in the plan's schema."""

    def validate_plan(self, plan: Plan) -> None:
        """Raise `PolicyRefusalError` if training cannot give the plan's guarantee on any data."""


class RequestHandler:
    """Handles the requests to the device `name`.

    `log_private_error` receives the error messages that a protected job withholds from the server.
    """

    def __init__(
        self,
        name: str,
        learner: Learner,
        enforcer: PrivacyEnforcer | None = None,
        log_private_error: Callable[[str], object] = lambda message: None,
        model_store: ServedModelStore | None = None,
    ) -> None:
        self.name = name
        self.personal_weights: Weights | None = None
        self._learner = learner
        self._enforcer = enforcer or PrivacyEnforcer(name)
        self._log_private_error = log_private_error
        self.model_store = model_store or InMemoryModelStore()
        self._deployment_handler = DeploymentHandler(
            learner, self.model_store, self._enforcer.check_policy, log_private_error
        )
        self._model_cache = ModelCache()
        self._residual: Floats | None = None  # compression error, added to the next update

    @property
    def plan(self) -> Plan | None:
        """The plan of the most recent meta-model, to which `personal_weights` belong."""
        return self._model_cache.plan

    def handle_request(self, request: Request) -> Reply:
        """Return the reply to send for `request`."""
        return self.mask_reply(request, self.compute_unmasked_reply(request))

    def compute_unmasked_reply(self, request: Request) -> Reply:
        """Return the reply before `mask_reply`. Simulated attacks modify an update in between."""
        job = None
        try:
            if isinstance(request, SecAggRequest):
                return self._enforcer.handle_secagg_request(request)
            if isinstance(request, MeasureRequest | BackboneChunk):  # `Device` handles these
                return Refusal(Reason(ReasonCode.OTHER, "the request requires a real board"))
            if isinstance(request, DeploymentRequest):  # it redacts its own data errors
                return self._deployment_handler.handle_request(request)
            if isinstance(request, DescribeRequest):
                self._enforcer.check_policy(job := request.job)
                return self._describe_data(request)
            if isinstance(request, SumQuery):
                self._enforcer.check_policy(job := request.job)
                return self._run_query(request)

            if self._model_cache.has_other_plan(request.model):
                self.personal_weights = self._residual = None
            self._model_cache.apply_transfer(request.model)
            plan, global_weights = self._model_cache.plan, self._model_cache.weights
            if plan is None or global_weights is None:
                return Refusal(Reason(ReasonCode.MODEL_MISSING))
            self._enforcer.check_policy(job := plan.job)
            if isinstance(request, TrainRequest):
                return self._compute_update(request, plan, global_weights)
            return self._evaluate_models(request, plan, global_weights)
        except (MecflError, OSError) as error:
            if job and job.is_protected and not isinstance(error, PolicyRefusalError):
                self._log_private_error(str(error))
                return REDACTED_REFUSAL
            return Refusal(Reason.from_error(error))

    def mask_reply(self, request: Request, reply: Reply) -> Reply:
        """Mask `reply` if it is a trained update of a masked job, or else return it unchanged."""
        if not (isinstance(request, TrainRequest) and isinstance(reply, Update) and self.plan):
            return reply
        if not self.plan.job.is_masked or request.round_number == INITIAL_WEIGHTS_ROUND:
            return reply
        try:
            return self._enforcer.mask_update(request, self.plan, reply)
        except MecflError as error:
            return Refusal(Reason.from_error(error))

    def get_global_weights(self, plan: Plan) -> Weights:
        """Return the cached meta-model of `plan`, or else random weights with its layout."""
        cached_weights = self._model_cache.weights if self.plan == plan else None
        return cached_weights or create_random_weights(plan.layout, plan.job.seed)

    def _describe_data(self, request: DescribeRequest) -> DataSummary | TensorSpecs:
        job = request.job
        if request.data is not None:
            return self._learner.build_plugin(job, request.data)[0]
        summary = self._learner.describe_data(job)
        if job.is_protected:
            summary = summary.redact_statistics()
        policy = self._enforcer.get_policy()
        if policy.share_class_counts and summary.labels and not job.privacy_unit:
            counts = self._learner.load_dataset(job, None).count_shareable_values(None)
            return summary.model_copy(update={"class_counts": tuple(counts.items())})
        return summary

    def _run_query(self, query: SumQuery) -> QueryResponse:
        release = self._enforcer.release_statistic
        if isinstance(query.question, MetricsQuery | CorrectCountQuery):
            plan, weights = self._model_cache.plan, self._model_cache.weights
            if not (plan and weights and (plan.job, plan.data) == (query.job, query.data)):
                raise PolicyRefusalError(ReasonCode.MODEL_MISSING)
            return release(query, weights.digest, lambda: self._count_metrics(query, plan, weights))
        dataset = self._learner.load_dataset(query.job, query.data)
        if mismatch := dataset.find_input_mismatch(query.data):
            raise DataError(mismatch)
        return release(query, "", lambda: compute_statistic(query, dataset))

    def _count_metrics(self, query: SumQuery, plan: Plan, global_weights: Weights) -> Array:
        counts = self._learner.evaluate_model(plan, global_weights)
        if not isinstance(query.question, CorrectCountQuery):
            personal = self._learner.evaluate_model(plan, self.personal_weights or global_weights)
            return np.concatenate(
                [plan.task.flatten_counts(plan.data, part) for part in (counts, personal)]
            )
        if query.question.by_class:
            class_counts = counts.classes or [(0, 0, 0)] * plan.output_count
            totals, _, correct = np.array(class_counts, float).T
            return np.concatenate([correct, totals - correct])
        # The model cannot predict a class that the schema lacks, so those examples are errors.
        example_count = counts.examples + self._learner.count_unknown_labels(plan)
        return np.array([counts.correct, example_count - counts.correct], float)

    def _compute_update(
        self, request: TrainRequest, plan: Plan, global_weights: Weights
    ) -> Update | Refusal:
        if request.round_number == INITIAL_WEIGHTS_ROUND:
            # Untrained weights do not depend on the data, so they bypass the privacy enforcer.
            _, weights = self._learner.build_plugin(plan.job, plan.data)
            if weights.layout != global_weights.layout:
                return Refusal(Reason(ReasonCode.PLUGIN_MISMATCH))
            update = LocalUpdate(weights.vector, global_weights.vector, 1, None)
        elif plan.job.is_protected:
            return self._compute_protected_update(request, plan, global_weights)
        else:
            update = self._learner.compute_update(
                plan, global_weights, request.round_number, request.step_fraction
            )
        if self._residual is None or len(self._residual) != len(update.values):
            self._residual = np.zeros(len(update.values), np.float32)
        delta = encode_vector(
            update.values, plan.job.compression, self._residual, update.base, plan.update_layout
        )
        if not delta.is_valid():
            self._residual = None
            return Refusal(Reason(ReasonCode.TRAINING_DIVERGED))
        # Round 1 may be only the probe for automatic clusters, whose model must not be kept.
        if request.round_number > 1 or update.personal is None:
            self.personal_weights = update.personal
        contributors = frozenset({self.name})
        return Update(
            request.round_number,
            global_weights.digest,
            contributors,
            update.example_count,
            delta,
            train_loss=update.train_loss,
            class_indices=update.class_indices,
        )

    def _compute_protected_update(
        self, request: TrainRequest, plan: Plan, global_weights: Weights
    ) -> Update | Refusal:
        def train() -> tuple[Weights, int]:
            weights, example_count = self._train_local_model(
                plan, global_weights, request.round_number, request.step_fraction
            )
            if np.isfinite(weights.vector).all():
                self.personal_weights = weights
            if plan.job.weighting != "examples":
                example_count = max(1, plan.mean_example_count)
            return weights, example_count

        self._learner.validate_plan(plan)  # before the ledger is charged
        return self._enforcer.release_update(request, plan, global_weights, train)

    def _train_local_model(
        self, plan: Plan, global_weights: Weights, round_number: int, step_fraction: float = 1
    ) -> tuple[Weights, int]:
        try:
            return self._learner.train_local_model(
                plan, global_weights, round_number, step_fraction
            )
        except MecflError as error:
            if plan.job.privacy_unit != "device":
                raise
            # Device-level DP must also hide whether the data is usable, so the update is zero.
            self._log_private_error(str(error))
            return Weights(global_weights.layout, global_weights.vector.copy()), 0

    def _evaluate_models(
        self, request: EvaluateRequest, plan: Plan, global_weights: Weights
    ) -> EvaluationReply:
        empty_counts = sum_metric_counts([])
        personal_weights = None
        if request.final or not plan.trial:  # a study compares only meta-models
            if request.final or self.personal_weights is None:
                self.personal_weights, _ = self._train_local_model(
                    plan, global_weights, request.round_number + 1
                )
            personal_weights = self.personal_weights
        if plan.job.is_protected:  # the counts are released through a `SumQuery`
            return EvaluationReply(empty_counts, empty_counts)
        global_counts = self._learner.evaluate_model(plan, global_weights)
        if personal_weights is None:
            return EvaluationReply(global_counts, empty_counts)
        return EvaluationReply(global_counts, self._learner.evaluate_model(plan, personal_weights))
