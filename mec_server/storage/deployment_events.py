"""The events that extend jobs and deploy their models. Their field names are a stored format."""

from typing import Literal

from pydantic import Field

from mec_core.base_model import FrozenModel
from mec_core.deployment import ModelVersion
from mec_core.job.config import Job


class JobExtended(FrozenModel):
    """A job's total round count was raised to `rounds`, by an operator or by `retrain_every`."""

    kind: Literal["extended"] = "extended"
    job: str
    rounds: int = Field(ge=1)
    is_retraining: bool = False

    def describe(self) -> tuple[str, str]:
        """Return the action and the subject for the audit log."""
        action = "started retraining" if self.is_retraining else "extended"
        return action, f"{self.job} to round {self.rounds}"


class JobReplaced(FrozenModel):
    """A corrected job was submitted under the name of a failed one, whose rounds are discarded."""

    kind: Literal["replaced"] = "replaced"
    job: Job

    def describe(self) -> tuple[str, str]:
        return "replaced the failed job", self.job.name


class CandidateModel(FrozenModel):
    version: ModelVersion
    file: str = ""  # its name in the `WeightUploadStore`; empty if it was rejected and not stored
    metrics: dict[str, float] = Field(default={})  # if its round was evaluated


class Candidate(FrozenModel):
    """What can be deployed to a cluster: one model, or one for each automatic cluster of a job."""

    job: str  # or the name of a study
    cluster: str
    models: tuple[CandidateModel, ...] = Field(min_length=1)

    @property
    def versions(self) -> tuple[ModelVersion, ...]:
        return tuple(model.version for model in self.models)

    def __str__(self) -> str:
        return f"{self.job} round {self.models[0].version.round}"


class DeploymentRequested(FrozenModel):
    """An operator or a study asked for `candidate` to be checked and, if it passes, deployed."""

    kind: Literal["deployment-requested"] = "deployment-requested"
    id: str
    candidate: Candidate

    def describe(self) -> tuple[str, str]:
        return "requested the deployment of", str(self.candidate)


class DeploymentDecided(FrozenModel):
    """`candidate` was deployed or rejected. For each `id`, only the first decision counts."""

    kind: Literal["deployment-decided"] = "deployment-decided"
    id: str
    candidate: Candidate
    is_deployed: bool
    detail: str  # the result of the check
    trigger: Literal["automatic", "requested", "forced"]

    def describe(self) -> tuple[str, str]:
        action = "deployed" if self.is_deployed else "did not deploy"
        return action, f"{self.candidate}: {self.detail}"


class DeploymentReverted(FrozenModel):
    """The deployment `withdrawn_id` was withdrawn, which restores the one before it."""

    kind: Literal["deployment-reverted"] = "deployment-reverted"
    id: str
    cluster: str
    withdrawn_id: str

    def describe(self) -> tuple[str, str]:
        return "restored the previous model of", self.cluster
