"""The server optimiser: it turns the aggregated update into the step that the meta-model takes."""

from typing import ClassVar

import numpy as np

from mec_core.job.plan import Plan
from mec_core.tensors.state import ComponentState, StatefulComponent
from mec_core.tensors.weights import Floats


class ServerOptimiser(StatefulComponent):
    """SGD with the job's server learning rate and server momentum (Hsu et al., 2019)."""

    state_prefix: ClassVar[str] = "momentum.v1"

    def __init__(self, plan: Plan) -> None:
        self._job, self._layout = plan.job, plan.update_layout
        self._velocity: Floats | None = None

    def compute_step(self, mean_delta: Floats) -> Floats:
        """Return β v, where v = momentum · v + `mean_delta`, and keep v for the next round.

        Without momentum this is RAFL's Eq. 11, w ← w + β (θ̄ − w). Buffers take `mean_delta`
        unchanged, because overshooting could make a variance negative.
        """
        if not self._job.server_momentum and self._job.server_learning_rate == 1:
            return np.asarray(mean_delta, np.float32)
        step = np.array(mean_delta, np.float32)
        trainable = step[: self._layout.trainable_size]  # a view of `step`
        if momentum := self._job.server_momentum:
            velocity = np.float32(0) if self._velocity is None else self._velocity
            trainable += np.float32(momentum) * velocity
            self._velocity = trainable.copy()
        trainable *= np.float32(self._job.server_learning_rate)
        return step

    def state_dict(self) -> ComponentState:
        return {} if self._velocity is None else {"velocity": self._velocity}

    def load_state_dict(self, state: ComponentState) -> None:
        self._velocity = state["velocity"]
