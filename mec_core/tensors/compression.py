"""Vector encodings: float32, and the block formats int8, int4 and "sparse".

An encoded vector is one contiguous byte array, so it can be used in its receive buffer. Applying it
takes one multiplication and one addition per value. IEEE 754 makes those identical on every
platform, so a device's copy of the global model stays bit-identical to the server's.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mec_core.tensors.exact_values import (
    NO_EXACT_SPANS,
    ExactValues,
    parse_table,
    select_exact_spans,
)
from mec_core.tensors.quantisation import BLOCK_SIZE as BLOCK_SIZE
from mec_core.tensors.quantisation import BlockFormat, Int4Format, Int8Format, SparseFormat
from mec_core.tensors.weights import Array, Floats, Layout

Compression: TypeAlias = Literal["float32", "int8", "int4", "sparse"]
# "words" are fixed-point integers for secure aggregation, and cannot be decoded here.
Encoding: TypeAlias = Compression | Literal["words"]
Bytes: TypeAlias = NDArray[np.uint8]

BLOCKS_PER_CHUNK = 256  # processed at a time, so that temporary arrays fit in the CPU cache
VECTORS_PER_SUM = 16  # whose blocks share one chunk in `sum_vectors`
MAX_MAGNITUDE = 1e12  # of a float32 value or a block's scale, so that squares stay finite

_BLOCK_FORMATS: dict[Encoding, BlockFormat] = {
    "int8": Int8Format(),
    "int4": Int4Format(),
    "sparse": SparseFormat(),
}


def get_encoded_size(encoding: Encoding, size: int) -> int:
    """Return the number of bytes that encode `size` values, without a table of exact values."""
    if encoding not in _BLOCK_FORMATS:
        return 4 * size
    return _count_blocks(size) * _BLOCK_FORMATS[encoding].record_dtype.itemsize


class EncodedVector:
    """`size` is the number of values, and `data` their encoding.

    In an int4 vector, a table of `mec_core.tensors.exact_values` may follow the blocks.
    """

    def __init__(self, encoding: Encoding, size: int, data: Bytes) -> None:
        self.encoding, self.size, self._data = encoding, size, data

    @property
    def data(self) -> Bytes:
        return self._data

    def decode(self) -> Floats:
        """Return the values. Do not modify them: for float32 they are a view of `data`."""
        return self.decode_slice(0, self.size)

    def decode_slice(self, start: int, stop: int) -> Floats:
        """Return the values from `start` to `stop`, decoding only the blocks that hold them."""
        if self.encoding == "float32":
            return self.data.view("<f4")[start:stop]
        first_block = start // BLOCK_SIZE
        rows = np.empty((_count_blocks(stop) - first_block, BLOCK_SIZE), np.float32)
        self._decode_blocks(self._get_records(), first_block, rows, 1.0)
        return rows.reshape(-1)[start % BLOCK_SIZE :][: stop - start]

    def iter_chunks(self, factor: float = 1.0) -> Iterator[tuple[slice, Floats]]:
        """Yield each chunk's slice of the vector and `factor` times its values, in bounded memory.

        Do not modify the values.
        """
        source = self.decode() if self.encoding == "float32" else self._get_records()
        for span, blocks in _iter_chunk_slices(self.size):
            if self.encoding == "float32":
                values = source[span]
                yield span, values if factor == 1 else values * np.float32(factor)
            else:
                rows = np.empty((blocks.stop - blocks.start, BLOCK_SIZE), np.float32)
                self._decode_blocks(source, blocks.start, rows, factor)
                yield span, rows.reshape(-1)[: span.stop - span.start]

    def add_to(self, total: Floats, factor: float = 1.0) -> None:
        """Add `factor` times the values to `total`, in place."""
        for span, values in self.iter_chunks(factor):
            total[span] += values

    def is_valid(self) -> bool:
        """Return whether untrusted `data` is well formed, finite and within `MAX_MAGNITUDE`."""
        if self.encoding == "float32":
            return _is_bounded(self.decode())
        if self.exact_values:
            if not _is_bounded(self.exact_values.values):
                return False
        elif self.data.nbytes != get_encoded_size(self.encoding, self.size):
            return False
        records, block_format = self._get_records(), _BLOCK_FORMATS[self.encoding]
        return _is_bounded(records["scale"]) and block_format.has_valid_levels(records)

    @cached_property
    def exact_values(self) -> ExactValues | None:
        """The contents of the table after the blocks, or None if there is no valid table."""
        return parse_table(self.data[get_encoded_size(self.encoding, self.size) :], self.size)

    def _get_records(self) -> Array:
        record_dtype = _BLOCK_FORMATS[self.encoding].record_dtype
        return np.frombuffer(self.data, record_dtype, _count_blocks(self.size))

    def _decode_blocks(self, records: Array, first_block: int, rows: Floats, factor: float) -> None:
        block_format = _BLOCK_FORMATS[self.encoding]
        block_format.dequantise(records[first_block : first_block + len(rows)], rows, factor)
        if exact_values := self.exact_values:
            exact_values.add_to(rows.reshape(-1), first_block * BLOCK_SIZE, factor)


def encode_vector(
    vector: Floats,
    encoding: Encoding,
    residual: Floats | None = None,
    base: Floats | None = None,
    layout: Layout | None = None,
) -> EncodedVector:
    """Encode `vector - base + residual`, and overwrite `residual` with the encoding error.

    This is error feedback: a later round sends what this one loses. float32 has no encoding error,
    and ignores `residual`. Given the `layout` of `vector`, int4 keeps its small tensors and its
    running statistics exact.
    """
    if encoding == "float32":
        exact = np.ascontiguousarray(vector if base is None else vector - base, "<f4")
        return EncodedVector(encoding, vector.size, exact.view(np.uint8))
    spans = select_exact_spans(layout) if layout and encoding == "int4" else NO_EXACT_SPANS
    block_bytes = get_encoded_size(encoding, vector.size)
    data = np.empty(block_bytes + spans.table_bytes, np.uint8)
    records = np.frombuffer(data, _BLOCK_FORMATS[encoding].record_dtype, _count_blocks(vector.size))
    table = data[block_bytes:]
    table.data[: len(spans.header)] = spans.header
    exact_values = ExactValues(spans.indices, table[len(spans.header) :].view("<f4"))

    scratch = np.empty((2, min(BLOCKS_PER_CHUNK, len(records)), BLOCK_SIZE), np.float32)
    for span, blocks in _iter_chunk_slices(vector.size):
        rows, decoded = scratch[:, : blocks.stop - blocks.start]
        values = rows.reshape(-1)[: span.stop - span.start]
        rows.reshape(-1)[values.size :] = 0
        if base is None:
            np.add(vector[span], 0 if residual is None else residual[span], out=values)
        else:
            np.subtract(vector[span], base[span], out=values)
            if residual is not None:
                values += residual[span]
        exact_values.move_from(values, span.start)
        _BLOCK_FORMATS[encoding].quantise(rows, records[blocks], decoded)
        if residual is not None:
            np.subtract(values, decoded.reshape(-1)[: values.size], out=residual[span])
    return EncodedVector(encoding, vector.size, data)


def sum_vectors(vectors: Sequence[EncodedVector], factors: Sequence[float], size: int) -> Floats:
    """Return the sum of `vectors`, which have `size` values, each multiplied by its factor.

    For quantised vectors this is faster than `add_to`.
    """
    total = np.zeros(_count_blocks(size) * BLOCK_SIZE, np.float32)
    for start in range(0, len(vectors), VECTORS_PER_SUM):
        span = slice(start, start + VECTORS_PER_SUM)
        group, group_factors = vectors[span], factors[span]
        if len({vector.encoding for vector in group}) == 1 and group[0].encoding != "float32":
            _add_quantised(total, group, group_factors)
        else:
            for vector, factor in zip(group, group_factors, strict=True):
                vector.add_to(total, factor)
    return total[:size]


def encode_words(words: Array) -> EncodedVector:
    """Wrap an integer array without copying it. The result's `size` counts 32-bit words."""
    return EncodedVector("words", words.nbytes // 4, words.view(np.uint8))


def _add_quantised(
    total: Floats, vectors: Sequence[EncodedVector], factors: Sequence[float]
) -> None:
    """Add to `total`, which has whole blocks, the weighted sum of `vectors` of one encoding."""
    block_format, rows = _BLOCK_FORMATS[vectors[0].encoding], total.reshape(-1, BLOCK_SIZE)
    record_bytes, step = block_format.record_dtype.itemsize, BLOCKS_PER_CHUNK // len(vectors)
    payloads, weights = [vector.data for vector in vectors], np.array(factors, np.float32)
    scratch = np.empty((BLOCKS_PER_CHUNK, BLOCK_SIZE), np.float32)
    for start in range(0, len(rows), step):
        stop = min(start + step, len(rows))
        byte_span = slice(start * record_bytes, stop * record_bytes)
        joined = np.concatenate([payload[byte_span] for payload in payloads])
        records = np.frombuffer(joined, block_format.record_dtype)
        rows[start:stop] += block_format.sum_blocks(records, weights, scratch)
    for vector, weight in zip(vectors, weights, strict=True):
        if exact_values := vector.exact_values:
            total[exact_values.indices] += exact_values.values * weight


def _is_bounded(values: Floats) -> bool:
    return bool(values.min(initial=0) > -MAX_MAGNITUDE and values.max(initial=0) < MAX_MAGNITUDE)


def _count_blocks(size: int) -> int:
    return -(-size // BLOCK_SIZE)


def _iter_chunk_slices(size: int) -> Iterator[tuple[slice, slice]]:
    """Yield each chunk's slice of the values and its slice of the blocks."""
    for start in range(0, size, BLOCKS_PER_CHUNK * BLOCK_SIZE):
        stop = min(start + BLOCKS_PER_CHUNK * BLOCK_SIZE, size)
        yield slice(start, stop), slice(start // BLOCK_SIZE, _count_blocks(stop))
