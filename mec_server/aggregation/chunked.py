"""Decoding all updates one range of coordinates at a time, to bound peak memory."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mec_core.tensors.compression import BLOCK_SIZE, EncodedVector
from mec_core.tensors.weights import Array, Floats

MAX_CHUNK_VALUES = 1 << 20  # over all updates together


def iter_column_chunks(deltas: Sequence[EncodedVector], start: int, stop: int) -> Iterator[Floats]:
    """Yield matrices with a row for each update, which cover coordinates `start` to `stop`."""
    width = max(MAX_CHUNK_VALUES // len(deltas) // BLOCK_SIZE, 1) * BLOCK_SIZE
    for chunk_start in range(start, stop, width):
        chunk_stop = min(chunk_start + width, stop)
        yield np.stack([delta.decode_slice(chunk_start, chunk_stop) for delta in deltas])


def apply_coordinatewise(
    reduce_rows: Callable[[Floats], Array], deltas: Sequence[EncodedVector], start: int, stop: int
) -> Floats:
    """Reduce `deltas` to one vector with `reduce_rows`, which must treat columns independently."""
    parts = [reduce_rows(chunk) for chunk in iter_column_chunks(deltas, start, stop)]
    return np.concatenate([np.empty(0), *parts], dtype=np.float32)


def compute_gram_matrix(deltas: Sequence[EncodedVector], stop: int) -> Array:
    """Return the pairwise inner products of the first `stop` coordinates, in float64."""
    gram = np.zeros((len(deltas), len(deltas)))
    for chunk in iter_column_chunks(deltas, 0, stop):
        rows = chunk.astype(np.float64)
        gram += rows @ rows.T
    return gram
