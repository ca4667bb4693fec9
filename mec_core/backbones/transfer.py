"""What servers and boards share about sending a backbone."""

from mec_core.job.config import Job
from mec_core.messages import (
    DeploymentRequest,
    DescribeRequest,
    EvaluateRequest,
    Request,
    TrainRequest,
)
from mec_core.privacy.queries import SumQuery

CHUNK_BYTES = 1 << 18


def find_request_job(request: Request) -> Job | None:
    """Return the job that `request` contains. A request with only a model delta has none."""
    if isinstance(request, DescribeRequest | SumQuery):
        return request.job
    if isinstance(request, TrainRequest | EvaluateRequest | DeploymentRequest):
        return request.model.plan.job if request.model.plan else None
    return None
