"""The device's replies to `DeploymentRequest`. It shares no state with a running job."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edge_agent.deployment.check import (
    DeploymentLearner,
    evaluate_stored_model,
    is_acceptable,
    is_clearly_worse,
)
from edge_agent.deployment.store import ServedModel, ServedModelStore
from edge_agent.errors import PolicyRefusalError
from edge_agent.training.personalisation import personalise_model
from mec_core.deployment import ModelCheckReply, ModelInstruction, ModelVersion, ServingStatus
from mec_core.errors import DataError, MecflError, ProtocolError
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.messages import DeploymentRequest, ModelTransfer
from mec_core.reasons import ReasonCode, ReasonError
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.weights import Weights
from mec_core.validation import sanitise_text

MAX_DETAIL_LENGTH = 400
MIN_RECENT_EXAMPLES = 5  # the counts of fewer would show single records' labels
PRIVATE_VERDICT_DETAIL = "checked on the board; the result is private"
PRIVATE_ADAPTATION_DETAIL = "whether it is personalised is private"
REDACTED_CAUSE = "see the agent's log"


class DeploymentHandler:
    """`check_policy` raises if the owner forbids a job. `log_detail` receives local-only causes."""

    def __init__(
        self,
        learner: DeploymentLearner,
        store: ServedModelStore,
        check_policy: Callable[[Job], object],
        log_detail: Callable[[str], object],
    ) -> None:
        self._learner = learner
        self._store = store
        self._check_policy = check_policy
        self._log_detail = log_detail

    def handle_request(self, request: DeploymentRequest) -> ModelCheckReply | ServingStatus:
        instruction = request.instruction
        if instruction.version.digest != request.model.digest:
            raise ProtocolError("the deployment's version does not match its model's digest")
        plan, weights = self._resolve_model(request.model)
        self._check_policy(plan.job)
        if instruction.action == "check":
            return self._check_model(plan, weights, instruction.recent_count)
        status = self._deploy_model(instruction, plan, weights)
        status = status.model_copy(update={"deployment_id": instruction.deployment_id})
        self._store.save_status(status)
        return status

    def _resolve_model(self, transfer: ModelTransfer) -> tuple[Plan, Weights]:
        """Return the meta-model from `transfer`, or from the store if only its digest was sent."""
        if transfer.plan is not None and transfer.values is not None:
            values = np.array(transfer.values.decode())
            if len(values) != transfer.plan.layout.size:
                raise ProtocolError("the deployed model's size does not match its plan")
            weights = Weights(transfer.plan.layout, values)
            if weights.digest == transfer.digest:
                return transfer.plan, weights
        # After a private verdict, the presence of a model in the store would reveal that verdict.
        elif not self._store.has_private_verdict():
            model = self._find_stored_model(transfer.plan_id, transfer.digest)
            if model and model.global_weights:
                return model.plan, model.global_weights
        raise PolicyRefusalError(ReasonCode.MODEL_MISSING)

    def _find_stored_model(self, plan_id: str, digest: str) -> ServedModel | None:
        for load_model in (self._store.load_current, self._store.load_previous):
            if (model := load_model()) and _is_adaptation_of(model, plan_id, digest):
                return model
        return None

    def _check_model(self, plan: Plan, weights: Weights, recent_count: int) -> ModelCheckReply:
        if plan.job.privacy_unit:
            raise PolicyRefusalError(
                ReasonCode.PRIVACY_REQUIREMENT_UNMET, "a job with epsilon releases no exact score"
            )
        if plan.job.is_protected:
            return ModelCheckReply(passed=self._try_judge(plan, weights))
        candidate = self._learner.evaluate_all_labels(plan, weights)
        recent = None
        if recent_count:
            recent = self._learner.evaluate_all_labels(plan, weights, recent_count)
            recent = recent if recent.examples >= MIN_RECENT_EXAMPLES else None
        deployed = self._evaluate_deployed_model(plan)
        return ModelCheckReply(candidate=candidate, deployed=deployed, recent=recent)

    def _evaluate_deployed_model(self, candidate_plan: Plan) -> MetricCounts | None:
        current = self._store.load_current()
        if current is None or current.global_weights is None:
            return None
        return evaluate_stored_model(self._learner, current, current.global_weights, candidate_plan)

    def _try_judge(self, plan: Plan, weights: Weights) -> bool | None:
        """Return the device's verdict on a meta-model, or None if its data cannot tell."""
        try:
            candidate = self._learner.evaluate_all_labels(plan, weights)
            return is_acceptable(plan, candidate, self._evaluate_deployed_model(plan))
        except (MecflError, OSError) as error:
            self._log_detail(f"cannot check the model: {error}")
            return None if _is_caused_by_data(error) else False

    def _deploy_model(
        self, instruction: ModelInstruction, plan: Plan, weights: Weights
    ) -> ServingStatus:
        """Under differential privacy, the status must not depend on the device's data."""
        if instruction.action == "judge":
            self._store.mark_private_verdict()
            verdict = self._try_judge(plan, weights)
            if verdict or (verdict is None and self._store.load_current() is None):
                self._try_switch(instruction, plan, weights)
            else:
                self._log_detail(f"{instruction.version} failed the check on held-out data")
            return ServingStatus(detail=PRIVATE_VERDICT_DETAIL)
        if plan.job.privacy_unit:
            # Such a model is switched to whatever the data, so its version can be reported.
            instruction = instruction.model_copy(update={"is_forced": True})
        rejection = self._try_switch(instruction, plan, weights)
        return self._describe_current_model(rejection)

    def _describe_current_model(self, rejection: str | None) -> ServingStatus:
        current = self._store.load_current()
        if current is None or (rejection and self._store.has_private_verdict()):
            return ServingStatus(detail=rejection or "")
        if current.plan.job.privacy_unit:
            return ServingStatus(
                version=current.version, detail=rejection or PRIVATE_ADAPTATION_DETAIL
            )
        return ServingStatus(
            version=current.version,
            is_personalised=current.is_personalised,
            detail=rejection or current.detail,
        )

    def _try_switch(
        self, instruction: ModelInstruction, plan: Plan, weights: Weights
    ) -> str | None:
        """Serve the model, or return why the current one is kept."""
        current, version = self._store.load_current(), instruction.version
        model_key = plan.id, version.digest
        if current and current.version == version and _is_adaptation_of(current, *model_key):
            return None
        try:
            model = self._find_stored_model(*model_key) or self._build_served_model(
                version, plan, weights
            )
            if not instruction.is_forced and self._should_keep_unversioned_model(current, model):
                return f"{version} scores worse than the model from before the upgrade, which stays"
            self._store.replace_current(replace(model, version=version))
        except MecflError as error:
            return self._format_detail(f"cannot serve {version}", error, plan)
        return None

    def _build_served_model(
        self, version: ModelVersion, plan: Plan, weights: Weights
    ) -> ServedModel:
        """Personalise a meta-model. Raises if its weights or its outputs are not finite."""
        if not np.isfinite(weights.vector).all():
            raise MecflError("its weights are not finite")
        try:
            self._learner.evaluate_all_labels(plan, weights)
            personal_weights = personalise_model(self._learner, plan, weights, version.round)
            personal_weights = self._learner.calibrate_model(plan, personal_weights)
            weights = self._learner.calibrate_model(plan, weights)
        except (MecflError, OSError) as error:
            if not _is_caused_by_data(error):
                raise
            detail = self._format_detail("not personalised", error, plan)
            return ServedModel(plan, weights, weights, version, detail)
        return ServedModel(plan, personal_weights, weights, version)

    def _should_keep_unversioned_model(
        self, current: ServedModel | None, model: ServedModel
    ) -> bool:
        """A server cannot compare with a model that was never deployed, so the device does."""
        if current is None or current.version is not None:
            return False
        counts, current_counts = (
            evaluate_stored_model(self._learner, served, served.weights, model.plan)
            for served in (model, current)
        )
        if counts is None or current_counts is None:
            return False
        return is_clearly_worse(model.plan, counts, current_counts)

    def _format_detail(self, summary: str, error: Exception, plan: Plan) -> str:
        """Log the error, and return it for the server: without its cause in a protected job."""
        self._log_detail(f"{summary}: {error}")
        cause = REDACTED_CAUSE if plan.job.is_protected else error
        return sanitise_text(f"{summary}: {cause}", MAX_DETAIL_LENGTH)


def _is_caused_by_data(error: Exception) -> bool:
    """Return whether `error` is a fault of the device's data, rather than of the model."""
    if isinstance(error, ReasonError) and error.reason.code is ReasonCode.TOO_FEW_EXAMPLES:
        return True
    return isinstance(error, DataError | OSError)


def _is_adaptation_of(model: ServedModel, plan_id: str, digest: str) -> bool:
    return model.version is not None and (model.plan.id, model.version.digest) == (plan_id, digest)
