"""The *population*: the devices with which a round's updates are compared.

It consists of the round's senders and, in a small round, the devices seen just before it. Attackers
can be the majority of a few sampled or buffered updates while they are a minority of the fleet.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mec_core.messages import Update
from mec_core.tensors.weights import Array, Floats
from mec_server.aggregation.base import RoundUpdates
from mec_server.defence.rafl.history_table import (
    MAX_ROW_COUNT,
    MOVING_MEAN_WEIGHT,
    HistoryTable,
    hash_device_names,
)
from mec_server.defence.rafl.sketch import UpdateSketches, compute_row_cosines, normalise_rows

TARGET_POPULATION_SIZE = 32  # absent devices are added up to this size,
MAX_ABSENT_ROUNDS = 10  # unless they have been absent for more rounds than this
NUMERIC_OUTPUT_NOISE = 0.7  # as with two degrees of freedom
MIN_CLASS_FRACTION = 0.1  # of an update's largest bias increase, for a class to count as trained


@dataclass
class Population:
    """A working copy of the history, which the checks modify. The senders' rows come first."""

    table: HistoryTable  # also has the rows of devices outside the population, at its end
    size: int
    sketches: UpdateSketches
    moving_means: Floats  # before this round; zeros for a device without history
    has_classes: bool  # False if the model's outputs are numbers

    @classmethod
    def from_round(
        cls, round_updates: RoundUpdates, sketches: UpdateSketches, has_classes: bool
    ) -> "Population":
        """Look up each sender in `round_updates.state`, discarding pardoned devices' rows."""
        class_count, round_number = sketches.bias_changes.shape[1], round_updates.round_number
        name_hashes = hash_device_names(update.sender for update in round_updates.updates)
        stored = HistoryTable.from_state(round_updates.state, class_count)
        row_by_hash = {key: row for row, key in enumerate(stored.name_hashes.tolist())}
        for key in hash_device_names(round_updates.pardoned_devices).tolist():
            row_by_hash.pop(key, None)
        blank_rows = enumerate(name_hashes.tolist(), len(stored.name_hashes))
        rows = [row_by_hash.pop(key, blank_row) for blank_row, key in blank_rows]
        rows = [*rows, *row_by_hash.values()][: max(MAX_ROW_COUNT, 3 * len(rows))]
        table = stored.append_rows(HistoryTable.from_zeros(name_hashes, class_count))
        table = table.select_rows(np.array(rows))

        sender_count = len(name_hashes)
        last_rounds = table.last_rounds[sender_count:TARGET_POPULATION_SIZE]
        is_recent = last_rounds >= max(round_number - MAX_ABSENT_ROUNDS, 1)
        size = sender_count + int(np.count_nonzero(is_recent))
        table.last_rounds[:sender_count] = round_number
        moving_means = table.select_rows(slice(size)).dequantise_means()
        population = cls(table, size, sketches, moving_means, has_classes)
        population._record_updates()
        population._record_classes(round_updates.updates)
        return population

    @property
    def sender_count(self) -> int:
        return len(self.sketches.norms)

    @property
    def cosine_noise(self) -> float:
        """The typical size of a cosine between unrelated updates.

        With numeric outputs, a few directions dominate the updates, whatever the model's shapes.
        """
        noise = self.sketches.structure.cosine_noise
        return noise if self.has_classes else max(noise, NUMERIC_OUTPUT_NOISE)

    @cached_property
    def statistics(self) -> Array:
        """The latest value of each statistic, for each device of the population."""
        return self.table.named_statistics[: self.size]

    @cached_property
    def sender_statistics(self) -> Array:
        return self.statistics[: self.sender_count]

    @cached_property
    def updates(self) -> Floats:
        """The senders' sketched updates, at the width of `moving_means`."""
        norms = self.sketches.norms.astype(np.float32)
        updates: Floats = self.sketches.medium_directions * norms[:, None]
        return updates

    @cached_property
    def has_history(self) -> Array:
        mask: Array = self.moving_means[: self.sender_count].any(axis=1)
        return mask

    @cached_property
    def directions(self) -> Floats:
        """A unit vector for each device: its update or, if it is absent, its moving mean."""
        absent_means = self.moving_means[self.sender_count :]
        return np.concatenate([self.sketches.medium_directions, normalise_rows(absent_means)])

    def store_moving_means(self) -> None:
        """Add this round's updates to the senders' means in `table`."""
        means = self.moving_means[: self.sender_count]
        weights = np.where(self.has_history, MOVING_MEAN_WEIGHT, 1).astype(np.float32)
        self.table.store_means(means + weights[:, None] * (self.updates - means))

    def _record_updates(self) -> None:
        self.sender_statistics["norm"] = self.sketches.norms
        persistence = compute_row_cosines(self.updates, self.moving_means[: self.sender_count])
        self.sender_statistics["persistence"] = persistence

    def _record_classes(self, updates: Sequence[Update]) -> None:
        """Mark the classes that each sender reports, and those whose biases it raises.

        A raised bias alone is not enough: while an attacker raises one with false labels, the
        honest devices that have that class all lower it.
        """
        bias_changes, masks = self.sketches.bias_changes, self.table.class_masks
        largest_increases = bias_changes.max(axis=1, keepdims=True, initial=0)
        masks[: len(updates)] |= bias_changes > MIN_CLASS_FRACTION * largest_increases
        for mask, update in zip(masks, updates, strict=False):
            mask[[index for index in update.class_indices if index < len(mask)]] = True
