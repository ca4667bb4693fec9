"""The tensors that an int4 vector carries as float32, in a table after its blocks.

Sixteen levels cannot represent tensors of different scales in one block. Small tensors, such as
biases, share their blocks with others. The running statistics of batch normalisation can differ by
orders of magnitude within one tensor, and a model divides by them.

The table has a uint32 span count, a uint32 start and stop for each span, and the spans' values.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mec_core.tensors.weights import Array, Floats, Layout

MAX_SPAN_COUNT = 10_000  # a model has no more tensors
MAX_EXACT_MODEL_SIZE = 256  # a model up to this size is exact, and still fits in one TCP segment
# The smallest tensors are exact up to this fraction of the model, which adds 3% to its bytes.
EXACT_FRACTION = 1 / 256
MIN_EXACT_COUNT = 16


@dataclass(frozen=True)
class ExactValues:
    indices: Array  # in the vector, ascending
    values: Floats

    def add_to(self, output: Floats, start: int, factor: float) -> None:
        """Add `factor` times the values to `output`, which is the vector from index `start` on."""
        first, last = self.indices.searchsorted((start, start + len(output)))
        output[self.indices[first:last] - start] += self.values[first:last] * np.float32(factor)

    def move_from(self, source: Floats, start: int) -> None:
        """Take the values from `source`, the vector from index `start` on, and zero them there."""
        first, last = self.indices.searchsorted((start, start + len(source)))
        offsets = self.indices[first:last] - start
        self.values[first:last] = source[offsets]
        source[offsets] = 0


@dataclass(frozen=True)
class ExactSpans:
    """The part of a table that depends only on the layout."""

    header: bytes
    indices: Array

    @property
    def table_bytes(self) -> int:
        return len(self.header) + 4 * len(self.indices)


NO_EXACT_SPANS = ExactSpans(b"", np.empty(0, np.intp))


@lru_cache(8)
def select_exact_spans(layout: Layout) -> ExactSpans:
    """Select every one-dimensional buffer, and the smallest of the other tensors."""
    budget = max(MIN_EXACT_COUNT, layout.size * EXACT_FRACTION)
    if layout.size <= MAX_EXACT_MODEL_SIZE:
        budget = layout.size
    selected = []
    for tensor in sorted(layout.tensors, key=lambda tensor: tensor.size):
        is_statistic = tensor.role == "buffer" and len(tensor.shape) <= 1
        budget -= 0 if is_statistic else tensor.size
        if tensor.size and (is_statistic or budget >= 0):
            selected.append(layout.spans[tensor.name])
    # A bound that two adjacent spans share is dropped, which merges them.
    bounds = np.setxor1d([span.start for span in selected], [span.stop for span in selected])
    if not len(bounds):
        return NO_EXACT_SPANS
    header = np.array([len(bounds) // 2, *bounds], "<u4").tobytes()
    return ExactSpans(header, _expand_spans(bounds))


def get_max_table_bytes(size: int) -> int:
    """Return the length of the largest valid table for a vector of `size` values."""
    return 4 + 8 * min(size, MAX_SPAN_COUNT) + 4 * size


def parse_table(table: Array, size: int) -> ExactValues | None:
    """Return the values in the bytes `table`, or None if it is not a table for `size` values."""
    if len(table) < 4 or len(table) % 4:
        return None
    words = table.view("<u4")
    header_length = 1 + 2 * int(words[0])
    if not 1 < header_length <= min(len(words), 1 + 2 * MAX_SPAN_COUNT):
        return None
    values = words[header_length:].view("<f4").copy()  # a view would keep a mapped file open
    indices = _parse_bounds(words[1:header_length].tobytes(), size, len(values))
    return None if indices is None else ExactValues(indices, values)


@lru_cache(4)  # all updates of a job have the same spans
def _parse_bounds(serialised_bounds: bytes, size: int, value_count: int) -> Array | None:
    bounds = np.frombuffer(serialised_bounds, "<u4").astype(np.int64)
    gaps = np.diff(bounds)
    is_valid = gaps.min() > 0 and bounds[-1] <= size and gaps[::2].sum() == value_count
    return _expand_spans(bounds) if is_valid else None


def _expand_spans(bounds: Array) -> Array:
    """Return every index in the spans whose starts and stops alternate in `bounds`."""
    stops, lengths = bounds[1::2], np.diff(bounds)[::2]
    indices: Array = np.arange(lengths.sum()) + np.repeat(stops - lengths.cumsum(), lengths)
    return indices
