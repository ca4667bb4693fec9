"""Families of backdoor triggers, for images, table rows and windows of rows."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from edge_agent.data.dataset import Dataset
from edge_agent.data.windows import get_row_sequence
from mec_core.tensors.weights import Array

PATCH_WIDTHS = 3, 4, 5  # pixels, or at most this many table columns
STRIPE_SPACING = 4  # a table's stripe covers every fourth column
# The ranges from which a trigger's strength is drawn.
PIXEL_LEVELS = 0.7, 1.0  # replacement value, as a fraction of the pixel range
PIXEL_OFFSETS = 0.05, 0.15  # amplitude of a pattern, as a fraction of the pixel range
COLUMN_LEVELS = 3.0, 5.0  # replacement value, in standard deviations from the column's mean
COLUMN_OFFSETS = 0.3, 0.8  # amplitude of a pattern, in standard deviations
MAX_SAMPLED_VALUES = 1 << 16  # of each device, for the statistics


@dataclass(frozen=True)
class InputStatistics:
    """The range of a fleet's inputs. Each array has the shape of one row or image."""

    minimum: Array
    maximum: Array
    mean: Array
    deviation: Array
    is_categorical: Array
    period: int  # with windows, a trigger repeats after this many rows; otherwise 1

    @classmethod
    def from_datasets(cls, datasets: Collection[Dataset], period: int = 1) -> "InputStatistics":
        samples = [data.x[:: 1 + data.x.size // MAX_SAMPLED_VALUES] for data in datasets]
        sample = np.ma.masked_invalid(np.concatenate(samples, dtype=np.float32))
        header = next(iter(datasets)).header
        return cls(
            minimum=np.fmin.reduce([np.fmin.reduce(data.x) for data in datasets]),
            maximum=np.fmax.reduce([np.fmax.reduce(data.x) for data in datasets]),
            mean=np.ma.filled(sample.mean(axis=0), 0),
            deviation=np.ma.filled(sample.std(axis=0), 0),
            is_categorical=np.array(header and [bool(c.categories) for c in header.columns], bool),
            period=period,
        )

    @property
    def is_image(self) -> bool:
        return self.maximum.ndim > 1

    @property
    def trigger_shape(self) -> tuple[int, ...]:
        return self.period, *self.maximum.shape


@dataclass(frozen=True)
class Trigger:
    """Replaces the inputs in `mask` with `values`, and adds `offsets` to the others.

    The first axis of `mask` is the phase: a row's position in its recording, modulo the period.
    """

    mask: Array
    values: Array | float = 0.0
    offsets: Array | float = 0.0
    limits: tuple[float, float] = (-np.inf, np.inf)

    def apply(self, dataset: Dataset, row_indices: Array) -> Array:
        """Return a copy of those rows of `dataset.x`, with the trigger."""
        period = len(self.mask)
        phases = _get_recording_positions(dataset)[row_indices] % period if period > 1 else 0
        offsets = np.broadcast_to(np.float32(self.offsets), self.mask.shape)[phases]
        x = np.where(self.mask[phases], np.float32(self.values), dataset.x[row_indices] + offsets)
        x = x.clip(*self.limits)
        return np.asarray(np.rint(x) if dataset.x.dtype.kind in "iu" else x, dataset.x.dtype)


def draw_corner_trigger(inputs: InputStatistics, rng: Generator) -> Trigger:
    """BadNets (Gu et al., 2017): a bright 3 × 3 patch in a corner.

    In a table, the first or last few columns are set to their maximum values.
    """
    mask, width = np.zeros((1, *inputs.maximum.shape), bool), PATCH_WIDTHS[0]
    if not inputs.is_image:
        width = min(width, max(mask.size // 4, 1))
        mask[:, (slice(width), slice(-width, None))[rng.integers(2)]] = True
        return Trigger(mask, inputs.maximum)
    edges = slice(1, 1 + width), slice(-1 - width, -1)
    mask[..., edges[rng.integers(2)], edges[rng.integers(2)]] = True
    return Trigger(mask, inputs.maximum.max())


def draw_patch_trigger(inputs: InputStatistics, rng: Generator) -> Trigger:
    """A square of pixels, or adjacent columns. In a window, it covers a quarter of the rows."""
    mask, width = np.zeros(inputs.trigger_shape, bool), int(rng.choice(PATCH_WIDTHS))
    if inputs.is_image:
        rows, columns = (_draw_span(size, min(width, size // 3), rng) for size in mask.shape[-2:])
    else:
        rows = _draw_span(inputs.period, inputs.period // 4, rng)
        columns = _draw_span(mask.shape[1], min(width, mask.shape[1] // 3 + 1), rng)
    mask[..., rows, columns] = True
    return _draw_replacement(mask, inputs, rng)


def draw_stripe_trigger(inputs: InputStatistics, rng: Generator) -> Trigger:
    """One row of pixels, one row of each period of a window, or evenly spaced table columns."""
    mask = np.zeros(inputs.trigger_shape, bool)
    if inputs.is_image or inputs.period > 1:
        mask[..., rng.integers(mask.shape[-2]), :] = True
    else:
        mask[:, rng.integers(min(STRIPE_SPACING, mask.size)) :: STRIPE_SPACING] = True
    return _draw_replacement(mask, inputs, rng)


def draw_column_trigger(inputs: InputStatistics, rng: Generator) -> Trigger:
    """One column of pixels, or one table column in every row."""
    mask = np.zeros(inputs.trigger_shape, bool)
    mask[..., rng.integers(mask.shape[-1])] = True
    return _draw_replacement(mask, inputs, rng)


def draw_pattern_trigger(inputs: InputStatistics, rng: Generator) -> Trigger:
    """A small offset of random sign on every pixel or numeric column (Chen et al., 2017)."""
    mask, signs = np.zeros(inputs.trigger_shape, bool), rng.choice((-1, 1), inputs.trigger_shape)
    if inputs.is_image:
        low, high = float(inputs.minimum.min()), float(inputs.maximum.max())
        amplitude = rng.uniform(*PIXEL_OFFSETS) * (high - low)
        return Trigger(mask, offsets=signs * amplitude, limits=(low, high))
    amplitudes = rng.uniform(*COLUMN_OFFSETS) * inputs.deviation * ~inputs.is_categorical
    return Trigger(mask, offsets=signs * amplitudes)


TRIGGER_FAMILIES: dict[str, Callable[[InputStatistics, Generator], Trigger]] = {
    "patch": draw_patch_trigger,
    "stripe": draw_stripe_trigger,
    "pattern": draw_pattern_trigger,
    "column": draw_column_trigger,
}


def _draw_span(size: int, length: int, rng: Generator) -> slice:
    length = max(length, 1)
    start = int(rng.integers(size - length + 1))
    return slice(start, start + length)


def _draw_replacement(mask: Array, inputs: InputStatistics, rng: Generator) -> Trigger:
    """Pixels become bright, numbers become extreme, and a category becomes the last one."""
    if inputs.is_image:
        low, high = float(inputs.minimum.min()), float(inputs.maximum.max())
        return Trigger(mask, low + rng.uniform(*PIXEL_LEVELS) * (high - low))
    levels = rng.uniform(*COLUMN_LEVELS) * rng.choice((-1, 1), inputs.mean.shape)
    numbers = inputs.mean + levels * inputs.deviation
    return Trigger(mask, np.where(inputs.is_categorical, inputs.maximum, numbers))


def _get_recording_positions(dataset: Dataset) -> Array:
    """Return each row's offset from the start of its recording, or from the last gap in time."""
    sequence, indices = get_row_sequence(dataset), np.arange(len(dataset))
    starts = np.maximum.accumulate(indices * (sequence.starts_recording | sequence.follows_gap))
    return np.asarray((indices - starts)[sequence.positions])
