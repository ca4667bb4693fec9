"""Statistics of the fleet's data. Each checkpoint stores them, and `mecfl stats` shows them."""

from collections.abc import Mapping

import numpy as np

from mec_core.base_model import FrozenModel
from mec_core.data.schema import Schema
from mec_core.tensors.state import ComponentState, get_component_state

_STATE_PREFIX, _STATE_KEY = "privacy.v1", "statistics"


class NumericStatistics(FrozenModel):
    """The statistics of one numeric column, channel or regression target."""

    name: str
    mean: float
    variance: float
    min: float | None = None
    max: float | None = None


class DatasetStatistics(FrozenModel):
    """A field that the job did not query is empty."""

    noisy: bool = False
    devices: int | None = None
    examples: int | None = None
    quantities: tuple[NumericStatistics, ...] = ()
    classes: dict[str, int] = {}  # noqa: RUF012
    categories: dict[str, dict[str, int]] = {}  # noqa: RUF012
    classes_by_device: dict[str, dict[str, int]] = {}  # noqa: RUF012

    @classmethod
    def from_state(cls, state: ComponentState) -> "DatasetStatistics":
        """Read the statistics from a checkpoint's state."""
        encoded = get_component_state(state, _STATE_PREFIX).get(_STATE_KEY)
        return cls() if encoded is None else cls.parse(encoded.tobytes(), "the statistics")

    def to_state(self) -> ComponentState:
        if self == DatasetStatistics():
            return {}
        return {f"{_STATE_PREFIX}.{_STATE_KEY}": np.frombuffer(self.to_json(), np.uint8)}


def list_quantity_names(schema: Schema) -> list[str]:
    """Name the numeric columns, channels or features, and then any target."""
    if schema.columns:
        names = [column.name for column in schema.numeric_columns]
    else:
        axis_name = "channel" if len(schema.shape) > 1 else "feature"
        names = [f"{axis_name} {index + 1}" for index in range(schema.shape[0])]
    return names + ["(target)"] * len(schema.target_scalings)


def compute_imbalance_ratio(class_counts: Mapping[str, int]) -> float | None:
    """Return the largest count divided by the smallest positive one."""
    counts = [count for count in class_counts.values() if count > 0]
    return max(counts) / min(counts) if counts else None
