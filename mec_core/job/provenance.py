"""What a model was trained on before its current job, and under which privacy guarantee."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import Field

from mec_core.base_model import FrozenModel
from mec_core.job.config import Job

if TYPE_CHECKING:
    from mec_core.job.plan import Plan

ChargeFields: TypeAlias = tuple[
    Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0, le=1)], Annotated[int, Field(ge=0)]
]
"""The noise multiplier, sample rate and count of a `Charge`."""


class TrainingRecord(FrozenModel):
    """One earlier job of a model, or the external weights that the first job started from."""

    job: str = Field(default="", max_length=200)
    cluster: str = Field(default="", max_length=200)
    # "external": weights from a file that mecfl did not write. "unknown": not recorded.
    privacy: Literal["external", "unknown", "none", "record", "central", "local", "distributed"]
    epsilon: float | None = None  # of the model after that job, including all earlier jobs
    delta: float | None = None
    charges: tuple[ChargeFields, ...] = Field(default=(), max_length=8)  # of that job alone

    @classmethod
    def from_job(cls, job: Job, charges: tuple[ChargeFields, ...] = ()) -> "TrainingRecord":
        return cls(
            job=job.name,
            cluster=job.cluster,
            privacy=job.privacy,
            epsilon=job.epsilon,
            delta=job.delta if job.epsilon else None,
            charges=charges,
        )


def get_earlier_records(plan: "Plan") -> tuple[TrainingRecord, ...]:
    """Return `plan.provenance`. Plans of format 1 have none, even if the job has `start_from`."""
    if plan.job.start_from and not plan.provenance:
        return (TrainingRecord(privacy="unknown"),)
    return plan.provenance


def describe_provenance(plan: "Plan") -> list[dict[str, Any]]:
    """Return the jobs that produced a model of `plan`, oldest first, as JSON values."""
    records = *get_earlier_records(plan), TrainingRecord.from_job(plan.job)
    return [record.model_dump(exclude={"charges"}, exclude_defaults=True) for record in records]
