"""What the defence stores about each device, in a table of bounded size."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import xxhash

from mec_core.tensors.state import (
    ComponentState,
    StatefulComponent,
    get_component_state,
    restore_state,
)
from mec_core.tensors.weights import Array, Floats
from mec_server.defence.rafl.sketch import MEDIUM_WIDTH, MIN_NORM

MAX_ROW_COUNT = 1024  # or three times the round's update count, if that is more
MOVING_MEAN_WEIGHT = 0.25  # of the latest round

# A checkpoint stores the fields in this order, as the columns of one matrix.
_STATISTIC_NAMES = "opposition", "ascent", "norm", "agreement", "response", "persistence", "trigger"
_STATISTICS_DTYPE = np.dtype([(name, np.float32) for name in _STATISTIC_NAMES])

_LEGACY_PREFIX = "records"
_LEGACY_REJECTION_THRESHOLD = 0.05
_MIGRATED_OPPOSITION = 3.0  # of a device that was rejected; above `REJECTION_OPPOSITION`


@dataclass
class HistoryTable(StatefulComponent):
    """Each array has a row for each device, the most recently seen first."""

    state_prefix: ClassVar[str] = "history.v1"

    name_hashes: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    last_rounds: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    statistics: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    class_masks: Array = field(default_factory=lambda: np.zeros((0, 0), bool))
    # The moving mean of the device's sketched updates is `quantised_means * mean_scales`.
    mean_scales: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    quantised_means: Array = field(default_factory=lambda: np.zeros((0, MEDIUM_WIDTH), np.int8))

    @classmethod
    def from_zeros(cls, name_hashes: Array, class_count: int) -> "HistoryTable":
        """Return the rows of devices that have no history."""
        row_count = len(name_hashes)
        return cls(
            name_hashes=name_hashes,
            last_rounds=np.zeros(row_count, np.int64),
            statistics=np.zeros((row_count, len(_STATISTIC_NAMES)), np.float32),
            class_masks=np.zeros((row_count, class_count), bool),
            mean_scales=np.zeros(row_count, np.float32),
            quantised_means=np.zeros((row_count, MEDIUM_WIDTH), np.int8),
        )

    @classmethod
    def from_state(cls, state: ComponentState, class_count: int) -> "HistoryTable":
        """Return the table in a checkpoint's `state`, which may have the earlier format."""
        table = cls.from_zeros(np.zeros(0, np.uint64), class_count)
        if restore_state(table, state) or not (
            legacy := get_component_state(state, _LEGACY_PREFIX)
        ):
            return table
        table = cls.from_zeros(legacy["name"], class_count)
        was_rejected = legacy["suspicion"] > _LEGACY_REJECTION_THRESHOLD
        table.named_statistics["opposition"] = _MIGRATED_OPPOSITION * was_rejected
        if legacy["levels"].shape[1] == MEDIUM_WIDTH:  # a fleet of over 131 had narrower means
            table.mean_scales, table.quantised_means = legacy["scale"], legacy["levels"]
        return table

    @property
    def named_statistics(self) -> Array:
        """A view of `statistics` with a named field for each column."""
        return self.statistics.view(_STATISTICS_DTYPE)[:, 0]

    def state_dict(self) -> ComponentState:
        return dict(vars(self))

    def load_state_dict(self, state: ComponentState) -> None:
        vars(self).update({name: state[name] for name in vars(self)})

    def select_rows(self, rows: Array | slice) -> "HistoryTable":
        return HistoryTable(**{name: column[rows] for name, column in vars(self).items()})

    def append_rows(self, other: "HistoryTable") -> "HistoryTable":
        """Return a new table of these rows, and then those of `other`."""
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        return HistoryTable(*(np.concatenate(pair) for pair in columns))

    def dequantise_means(self) -> Floats:
        means: Floats = self.quantised_means * self.mean_scales[:, None]
        return means

    def store_means(self, means: Floats) -> None:
        """Overwrite the moving means of the first `len(means)` rows."""
        scales = np.maximum(np.abs(means).max(axis=1), MIN_NORM) / 127
        self.mean_scales[: len(means)] = scales
        self.quantised_means[: len(means)] = np.rint(means / scales[:, None])


def remove_legacy_history(state: ComponentState) -> dict[str, Array]:
    return {key: array for key, array in state.items() if not key.startswith(f"{_LEGACY_PREFIX}.")}


def hash_device_names(names: Iterable[str]) -> Array:
    return np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)
