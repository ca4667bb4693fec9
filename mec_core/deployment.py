"""The messages with which a server checks a model on devices and tells them to serve it."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from mec_core.base_model import FrozenModel
from mec_core.tasks.metric_counts import MetricCounts

ShortText: TypeAlias = Annotated[str, Field(max_length=500)]


class ModelVersion(FrozenModel):
    """One meta-model: the checkpoint of a round."""

    model_id: ShortText  # JOB, JOB/N for an automatic cluster, or a study's name
    round: int = Field(ge=0, lt=2**63)
    digest: ShortText

    def __str__(self) -> str:
        return f"{self.model_id} round {self.round}"


class ModelInstruction(FrozenModel):
    """What a device is to do with the model that accompanies this instruction.

    `check` scores the model and changes nothing. `serve` makes it the served model. `judge` does
    the same only if the model passes the device's own check; it is used where the job's
    differential privacy prevents a check by the server.
    """

    action: Literal["check", "serve", "judge"]
    version: ModelVersion
    deployment_id: ShortText = ""  # empty for `check`
    is_forced: bool = False  # an operator has chosen this version whatever its scores
    recent_count: int = Field(default=0, ge=0)  # for `check`: how many of the examples are new


class ModelCheckReply(FrozenModel):
    """The answer to `check`. All counts are of unadapted models, on the same held-out examples.

    For a job with secure aggregation there are no counts, only the device's verdict in `passed`.
    """

    candidate: MetricCounts | None = None
    deployed: MetricCounts | None = None  # None if the device has none that it can score
    recent: MetricCounts | None = None  # of the candidate, on the new held-out examples only
    passed: bool | None = None


class ServingStatus(FrozenModel):
    """What a device serves. It answers `serve` and `judge`, and is part of each heartbeat."""

    deployment_id: ShortText = ""  # the last one that the device has processed, with any result
    version: ModelVersion | None = None  # None if it serves none, or may not say which
    is_personalised: bool = False
    detail: ShortText = ""  # why `version` is not the deployment's, or is not personalised
