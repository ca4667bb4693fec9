"""The served model, and the interface of the store that holds it and its predecessor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mec_core.deployment import ModelVersion, ServingStatus
from mec_core.job.plan import Plan
from mec_core.tensors.weights import Array, Weights


@dataclass(frozen=True)
class ServedModel:
    """`version` and `global_weights` are None for a model saved before deployments existed."""

    plan: Plan
    weights: Weights  # the personalised model, or else the meta-model
    global_weights: Weights | None
    version: ModelVersion | None
    detail: str = ""  # why it is not personalised
    graphs: Mapping[str, Array] = field(default_factory=dict)  # traced ONNX graphs, if needed

    @property
    def is_personalised(self) -> bool:
        return self.global_weights is None or self.weights.digest != self.global_weights.digest


class ServedModelStore(Protocol):
    def load_current(self) -> ServedModel | None: ...

    def load_previous(self) -> ServedModel | None: ...

    def replace_current(self, model: ServedModel) -> None:
        """Atomically serve `model`. The current model becomes the previous one."""

    def save_status(self, status: ServingStatus) -> None:
        """Publish `status` for the agent's heartbeats."""

    def mark_private_verdict(self) -> None:
        """Record that the stored models depend on a verdict that servers must not learn."""

    def has_private_verdict(self) -> bool: ...


class InMemoryModelStore:
    """A `ServedModelStore` for simulated devices."""

    def __init__(self) -> None:
        self.status = ServingStatus()
        self._current: ServedModel | None = None
        self._previous: ServedModel | None = None
        self._has_private_verdict = False

    def load_current(self) -> ServedModel | None:
        return self._current

    def load_previous(self) -> ServedModel | None:
        return self._previous

    def replace_current(self, model: ServedModel) -> None:
        self._previous, self._current = self._current, model

    def save_status(self, status: ServingStatus) -> None:
        self.status = status

    def mark_private_verdict(self) -> None:
        self._has_private_verdict = True

    def has_private_verdict(self) -> bool:
        return self._has_private_verdict
