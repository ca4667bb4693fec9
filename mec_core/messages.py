"""The requests of a server and the replies of a device, independent of the transport."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, TypeAlias

from pydantic import Field

from mec_core.base_model import FrozenModel
from mec_core.data.schema import DataSummary, Schema
from mec_core.deployment import ModelCheckReply, ModelInstruction, ServingStatus
from mec_core.job.config import Job
from mec_core.job.plan import Plan, TensorSpecs
from mec_core.privacy.queries import SumQuery
from mec_core.privacy.secagg.messages import (
    AdvertiseKeysRequest,
    EncryptedShares,
    MaskingParameters,
    PublicKeys,
    RevealedShares,
    ShareKeysRequest,
    UnmaskRequest,
)
from mec_core.reasons import Reason, ReasonCode
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.compression import EncodedVector

# The round number with which the server requests a plug-in's untrained weights.
INITIAL_WEIGHTS_ROUND = 0

UsageValue: TypeAlias = Annotated[float, Field(ge=0, le=1e12)]


@dataclass(frozen=True, eq=False)  # compared by identity, so equal requests are found cheaply
class ModelTransfer:
    """The data from which a device obtains the meta-model with the given `digest`.

    With a `plan`, `values` is the full model, or None for the random weights of the plan's seed.
    Otherwise `values` is a delta to add to the model with `base_digest`, after any
    `earlier_deltas`, or None if the device already has the model.
    """

    plan_id: str
    digest: str
    base_digest: str = ""
    values: EncodedVector | None = None
    plan: Plan | None = None
    earlier_deltas: tuple[EncodedVector, ...] = ()  # oldest first, each as long as `values`

    @property
    def vectors(self) -> tuple[EncodedVector, ...]:
        return () if self.values is None else (*self.earlier_deltas, self.values)

    @property
    def byte_count(self) -> int:
        return sum(vector.data.nbytes for vector in self.vectors)


@dataclass(frozen=True)
class DescribeRequest:
    """Requests the device's `DataSummary` or, given the schema `data`, its `TensorSpecs`."""

    job: Job
    data: Schema | None = None


@dataclass(frozen=True)
class TrainRequest:
    """Requests an `Update` from local training, for `step_fraction` of the job's local steps.

    With `encrypted_shares`, the device masks the update for the secure aggregation in progress.
    """

    round_number: int
    model: ModelTransfer
    step_fraction: float = 1.0
    encrypted_shares: MaskingParameters | None = None


@dataclass(frozen=True)
class EvaluateRequest:
    """Requests an `EvaluationReply`. If `final`, the device first personalises this meta-model."""

    round_number: int
    model: ModelTransfer
    final: bool = False


@dataclass(frozen=True)
class DeploymentRequest:
    """Requests a `ModelCheckReply` or a `ServingStatus`. `model` is in full, or only a digest."""

    instruction: ModelInstruction
    model: ModelTransfer


@dataclass(frozen=True)
class BackboneChunk:
    """The part at `offset` of the backbone file `name`, which has `size` bytes in all."""

    name: str
    size: int
    offset: int
    data: bytes


@dataclass(frozen=True)
class BackboneProgress:
    """The reply to a `BackboneChunk`: how many bytes of the file the device has stored."""

    offset: int


class MeasureRequest(FrozenModel):
    """Requests the `ResourceUsage` of all requests since the previous `MeasureRequest`."""

    memory: bool = False  # whether to measure peak memory
    # Time one prediction of this plan's model: the meta-model if stored, or else initial weights.
    latency_of: Plan | None = None


@dataclass(frozen=True)
class Update:
    """The change that `contributors` made to the model with `base_digest`."""

    round_number: int
    base_digest: str
    contributors: frozenset[str]
    example_count: int
    delta: EncodedVector
    epsilon: float = 0.0  # spent on the job so far, according to the device's ledger
    read_seconds: float = 0.0  # spent on reading data, which does not count as training time
    train_loss: float | None = None  # the mean loss of local training, if the job reveals it
    class_indices: tuple[int, ...] = ()  # the device's common classes, if the job reveals them

    @cached_property
    def sender(self) -> str:
        """The device's name or, for a secure aggregation, the contributors' joined names."""
        return "+".join(sorted(self.contributors))


@dataclass(frozen=True)
class EvaluationReply:
    """Metric counts of the meta-model and of the personalised model, on held-out data."""

    meta: MetricCounts
    personal: MetricCounts


@dataclass(frozen=True)
class QueryResponse:
    """A device's term of a `SumQuery`, encoded as 64-bit words."""

    words: EncodedVector
    epsilon: float = 0.0


class ResourceUsage(FrozenModel):
    """The cost of a device's work, as measured by the device."""

    cpu_seconds: UsageValue = 0
    seconds: UsageValue = 0
    memory_mib: UsageValue = 0  # peak of the worker process since it started
    latency_ms: UsageValue = 0


@dataclass(frozen=True)
class Refusal:
    """A device's reply to a request that it cannot or may not fulfil."""

    reason: Reason

    @property
    def is_retryable(self) -> bool:
        """Whether the request can succeed with the full meta-model or after a new key exchange."""
        return self.reason.code in (ReasonCode.MODEL_MISSING, ReasonCode.SECAGG_KEYS_STALE)


@dataclass(frozen=True)
class MalformedReply:
    """What a fleet returns in place of a reply that it could not receive or decode."""

    reason: Reason


SecAggRequest: TypeAlias = AdvertiseKeysRequest | ShareKeysRequest | UnmaskRequest
Request: TypeAlias = (
    DescribeRequest
    | TrainRequest
    | EvaluateRequest
    | SumQuery
    | MeasureRequest
    | BackboneChunk
    | DeploymentRequest
    | SecAggRequest
)
Reply: TypeAlias = (
    DataSummary
    | TensorSpecs
    | Update
    | EvaluationReply
    | QueryResponse
    | ResourceUsage
    | BackboneProgress
    | ModelCheckReply
    | ServingStatus
    | PublicKeys
    | EncryptedShares
    | RevealedShares
    | Refusal
    | MalformedReply
)
