"""The global model's trajectory (the sum of its steps), and the reference norm of an update."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from mec_core.tensors.state import ComponentState, StatefulComponent, restore_state
from mec_core.tensors.weights import Array, Floats
from mec_server.defence.rafl.history_table import MOVING_MEAN_WEIGHT
from mec_server.defence.rafl.sketch import UpdateSketches, normalise_rows


@dataclass
class ModelTrajectory(StatefulComponent):
    """`cumulative_step` and `recent_step` are count sketches."""

    state_prefix: ClassVar[str] = "progress"

    # The sum of all global steps, and the current model minus its moving mean.
    cumulative_step: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    recent_step: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    # The reference norms of the first and the latest round.
    first_norm: float = 0.0
    last_norm: float = 0.0
    # The sum of all global steps in `ModelStructure.output_span`, if the label mismatch needs it.
    output_step: Floats | None = None

    @classmethod
    def from_state(cls, state: ComponentState) -> "ModelTrajectory | None":
        """Return the trajectory in a checkpoint's `state`, or None before the first step."""
        trajectory = cls()
        return trajectory if restore_state(trajectory, state) else None

    def state_dict(self) -> ComponentState:
        state: dict[str, Array] = {
            "course": self.cumulative_step,
            "movement": self.recent_step,
            "norms": np.array([self.first_norm, self.last_norm]),
        }
        return state if self.output_step is None else state | {"output": self.output_step}

    def load_state_dict(self, state: ComponentState) -> None:
        self.cumulative_step, self.recent_step = state["course"], state["movement"]
        self.first_norm, self.last_norm = state["norms"].tolist()
        self.output_step = state.get("output")

    def add_step(
        self, step: Floats, output_step: Floats | None, reference_norm: float
    ) -> "ModelTrajectory":
        """Return a new trajectory that includes the sketched global `step` and its output part."""
        recent_step = ((1 - MOVING_MEAN_WEIGHT) * self.recent_step + step).astype(np.float32)
        cumulative_step = self.cumulative_step + step
        if output_step is not None and self.output_step is not None:
            output_step = self.output_step + output_step
        return ModelTrajectory(
            cumulative_step, recent_step, self.first_norm, reference_norm, output_step
        )

    def compute_agreement(self, sketches: UpdateSketches) -> Array:
        """Return the cosine between each update and the cumulative step."""
        cosines: Array = sketches.directions @ normalise_rows(self.cumulative_step)
        return cosines
