"""The device's copy of the meta-model."""

import numpy as np

from mec_core.job.plan import Plan
from mec_core.messages import ModelTransfer
from mec_core.tensors.weights import Weights, create_random_weights


class ModelCache:
    """Holds the current plan and its meta-model, so that a server can send only a delta."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.weights: Weights | None = None
        self._plan_id = ""

    def has_other_plan(self, transfer: ModelTransfer) -> bool:
        """Return whether applying `transfer` would replace the plan."""
        if transfer.plan is None:
            return False
        return (self._plan_id, self.plan) != (transfer.plan_id, transfer.plan)

    def apply_transfer(self, transfer: ModelTransfer) -> None:
        """Set `weights` to the model with `transfer.digest`, or to None if that is impossible."""
        weights, self.weights = self.weights, None
        if transfer.plan is not None:
            if self.has_other_plan(transfer):
                self._plan_id, self.plan = transfer.plan_id, transfer.plan
            if transfer.values is None:
                weights = create_random_weights(transfer.plan.layout, transfer.plan.job.seed)
            else:
                weights = Weights(transfer.plan.layout, np.array(transfer.values.decode()))
        elif weights is None or self._plan_id != transfer.plan_id:
            return
        elif transfer.values is not None and not transfer.base_digest:  # all but frozen tensors
            if transfer.values.size > len(weights.vector):
                return
            weights.vector[: transfer.values.size] = transfer.values.decode()
            weights = Weights(weights.layout, weights.vector)
        elif transfer.values is not None and weights.digest == transfer.base_digest:
            for delta in transfer.vectors:
                delta.add_to(weights.vector)
            weights = Weights(weights.layout, weights.vector)  # discards the cached digest
        if weights.digest == transfer.digest:
            self.weights = weights
