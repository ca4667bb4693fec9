"""The deployments of every cluster, computed by applying the deployment events in order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from mec_server.storage.deployment_events import (
    Candidate,
    DeploymentDecided,
    DeploymentRequested,
    DeploymentReverted,
)

MAX_DEPLOYMENT_COUNT = 5  # per cluster: the current one, and those that `--previous` can restore
MAX_DECISION_COUNT = 100


@dataclass(frozen=True)
class Decision:
    """The deployment or rejection of a candidate."""

    id: str
    candidate: Candidate
    is_deployed: bool
    detail: str
    trigger: Literal["automatic", "requested", "forced", "reverted"]
    time: float  # Unix time


@dataclass(frozen=True)
class DeploymentLog:
    """An immutable state whose size does not grow with the number of deployments."""

    # By cluster, oldest first. The last one is current.
    deployments: Mapping[str, tuple[Decision, ...]] = field(default_factory=dict)
    requests: Mapping[str, Candidate] = field(default_factory=dict)  # undecided, by ID
    recent_decisions: tuple[Decision, ...] = ()  # oldest first
    automatic_decisions: Mapping[str, Decision] = field(default_factory=dict)  # the latest, by job

    def get_current(self, cluster: str) -> Decision | None:
        deployments = self.deployments.get(cluster)
        return deployments[-1] if deployments else None

    def find_decision(self, decision_id: str) -> Decision | None:
        decisions = (*self.recent_decisions, *self.automatic_decisions.values())
        return next((decision for decision in decisions if decision.id == decision_id), None)

    def list_files(self) -> set[str]:
        """Return the names of the model files that may still have to be served."""
        decisions = (decision for stack in self.deployments.values() for decision in stack)
        candidates = [*self.requests.values(), *(decision.candidate for decision in decisions)]
        return {model.file for candidate in candidates for model in candidate.models}

    def apply(
        self, event: DeploymentRequested | DeploymentDecided | DeploymentReverted, time: float
    ) -> "DeploymentLog":
        """Return the state after `event`, which was recorded at the Unix time `time`."""
        if self.find_decision(event.id):  # two servers decided during a network partition
            return self
        match event:
            case DeploymentRequested():
                return replace(self, requests={**self.requests, event.id: event.candidate})
            case DeploymentDecided():
                outcome = event.is_deployed, event.detail, event.trigger
                return self._apply_decision(Decision(event.id, event.candidate, *outcome, time))
            case DeploymentReverted():
                return self._apply_reversion(event, time)

    def _apply_reversion(self, event: DeploymentReverted, time: float) -> "DeploymentLog":
        stack = self.deployments.get(event.cluster, ())
        if len(stack) < 2 or stack[-1].id != event.withdrawn_id:
            return self
        detail = f"restored in place of {stack[-1].candidate}"
        restored = Decision(event.id, stack[-2].candidate, True, detail, "reverted", time)
        remaining = replace(self, deployments={**self.deployments, event.cluster: stack[:-2]})
        return remaining._apply_decision(restored)

    def _apply_decision(self, decision: Decision) -> "DeploymentLog":
        deployments, automatic = dict(self.deployments), dict(self.automatic_decisions)
        cluster = decision.candidate.cluster
        if decision.is_deployed:
            deployments[cluster] = (*deployments.get(cluster, ()), decision)[-MAX_DEPLOYMENT_COUNT:]
        if decision.trigger == "automatic":
            automatic[decision.candidate.job] = decision
        requests = {key: value for key, value in self.requests.items() if key != decision.id}
        recent_decisions = (*self.recent_decisions, decision)[-MAX_DECISION_COUNT:]
        return DeploymentLog(deployments, requests, recent_decisions, automatic)
