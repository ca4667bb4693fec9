"""The encoding and size of the vector that a reply may carry, known before any of it arrives."""

from mec_core.job.plan import Plan
from mec_core.messages import INITIAL_WEIGHTS_ROUND, EvaluateRequest, Request, TrainRequest
from mec_core.privacy.fixed_point import get_masked_size
from mec_core.privacy.queries import SumQuery
from mec_core.tensors.compression import Encoding


class ExpectedPayload:
    """Maps a request to the `(encoding, size)` of its reply's vector, or to None if it has none.

    Call it with every request: only a transfer of the full model includes the plan, which
    determines the size of later updates.
    """

    def __init__(self) -> None:
        self._plan_by_id: dict[str, Plan] = {}

    def get_plan(self, request: Request) -> Plan | None:
        """Return the plan of a request to train or evaluate, if `__call__` has received it."""
        if isinstance(request, TrainRequest | EvaluateRequest):
            return self._plan_by_id.get(request.model.plan_id)
        return None

    def __call__(self, request: Request) -> tuple[Encoding, int] | None:
        if isinstance(request, SumQuery):
            return "words", 2 * request.response_length
        if isinstance(request, TrainRequest | EvaluateRequest) and (plan := request.model.plan):
            self._plan_by_id[plan.id] = plan
        if not isinstance(request, TrainRequest):
            return None
        plan = self._plan_by_id[request.model.plan_id]
        if request.round_number == INITIAL_WEIGHTS_ROUND:
            return plan.job.compression, plan.layout.size
        if request.encrypted_shares:
            return "words", get_masked_size(plan, request.encrypted_shares.ranges)
        return plan.job.compression, plan.update_size
