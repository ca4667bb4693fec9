"""The block formats of the lossy encodings. A block is `BLOCK_SIZE` values that share one scale.

Each block is stored as one record. A value decodes to its integer level times the block's scale,
which is one float32 multiplication, and so is identical on every platform.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from mec_core.tensors.weights import Array, Floats

BLOCK_SIZE = 512
SPARSE_VALUES_PER_BLOCK = 112
MIN_SCALE = np.float32(1e-30)

_HALF_BLOCK_SIZE = BLOCK_SIZE // 2
_POPCOUNT = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class BlockFormat(ABC):
    """Converts between records and matrices that have a row of float32 values for each block."""

    record_dtype: ClassVar[np.dtype[np.void]]
    max_level: ClassVar[int]

    def quantise(self, rows: Floats, records: Array, decoded: Floats) -> None:
        """Encode `rows` into `records`, and write the values that they decode to into `decoded`.

        A non-finite value gives its block a non-finite scale.
        """
        # Non-negative floats have the order of their bit patterns, and integers compare faster.
        max_magnitudes = np.abs(rows, out=decoded).view(np.int32).max(axis=1).view(np.float32)
        scales = np.maximum(max_magnitudes / np.float32(self.max_level), MIN_SCALE)
        records["scale"] = scales
        with np.errstate(invalid="ignore"):
            np.multiply(rows, (1 / scales)[:, None], out=decoded)
            self._pack_levels(rows, np.rint(decoded, out=decoded), records)
            decoded *= scales[:, None]

    def dequantise(self, records: Array, rows: Floats, factor: float = 1.0) -> None:
        """Write `factor` times the values of `records` into `rows`."""
        level_unit = self._unpack_levels(records, rows)
        rows *= (records["scale"] * np.float32(factor / level_unit))[:, None]

    def sum_blocks(self, records: Array, factors: Floats, scratch: Floats) -> Floats:
        """Return the rows of a weighted sum of several vectors, whose records are concatenated.

        `factors` has a weight for each vector, and `scratch` at least a row for each record.
        """
        levels = scratch[: len(records)]
        level_unit = self._unpack_levels(records, levels)
        coefficients = records["scale"].reshape(len(factors), -1).T * (factors / level_unit)
        # One matrix-vector product for each block both scales and adds its levels.
        by_block = levels.reshape(len(factors), -1, BLOCK_SIZE).swapaxes(0, 1)
        rows: Floats = np.matmul(np.ascontiguousarray(coefficients)[:, None], by_block)[:, 0]
        return rows

    def has_valid_levels(self, records: Array) -> bool:
        """Return whether untrusted `records` can be passed to `dequantise`."""
        return True

    @abstractmethod
    def _pack_levels(self, rows: Floats, levels: Floats, records: Array) -> None:
        """Store the `levels` of `rows` in `records`. Set any level that is not stored to zero."""

    @abstractmethod
    def _unpack_levels(self, records: Array, rows: Floats) -> int:
        """Write the levels times a power of two into `rows`, and return that power of two."""


class Int8Format(BlockFormat):
    record_dtype = np.dtype([("scale", "<f4"), ("levels", "i1", BLOCK_SIZE)])
    max_level = 127

    def _pack_levels(self, rows: Floats, levels: Floats, records: Array) -> None:
        records["levels"] = levels

    def _unpack_levels(self, records: Array, rows: Floats) -> int:
        rows[...] = records["levels"]
        return 1


class Int4Format(BlockFormat):
    """The high bits of a record's bytes hold the block's first half, and the low bits its second.

    Pairing halves, not adjacent values, keeps every NumPy operation contiguous.
    """

    record_dtype = np.dtype([("scale", "<f4"), ("levels", "i1", _HALF_BLOCK_SIZE)])
    max_level = 7

    def _pack_levels(self, rows: Floats, levels: Floats, records: Array) -> None:
        integers = levels.astype(np.int8)
        # NumPy vectorises the multiplication of bytes on more platforms than their shift.
        high_bits = integers[:, :_HALF_BLOCK_SIZE] * np.int8(16)
        integers &= np.int8(15)
        np.bitwise_or(high_bits, integers[:, _HALF_BLOCK_SIZE:], out=records["levels"])

    def _unpack_levels(self, records: Array, rows: Floats) -> int:
        # Four bits at the top of a signed byte are 16 times their level, with its sign.
        # Including the scales' bytes makes the operands contiguous, which is faster.
        packed = np.frombuffer(records, np.int8).reshape(len(rows), self.record_dtype.itemsize)
        rows[:, :_HALF_BLOCK_SIZE] = (packed & np.int8(-16))[:, -_HALF_BLOCK_SIZE:]
        rows[:, _HALF_BLOCK_SIZE:] = (packed * np.int8(16))[:, -_HALF_BLOCK_SIZE:]
        return 16


class SparseFormat(BlockFormat):
    """The int8 levels of the block's `SPARSE_VALUES_PER_BLOCK` largest values, and their mask."""

    record_dtype = np.dtype(
        [
            ("scale", "<f4"),
            ("mask", "u1", BLOCK_SIZE // 8),
            ("levels", "i1", SPARSE_VALUES_PER_BLOCK),
        ]
    )
    max_level = 127

    def has_valid_levels(self, records: Array) -> bool:
        return bool(np.all(_POPCOUNT[records["mask"]].sum(1) == SPARSE_VALUES_PER_BLOCK))

    def _pack_levels(self, rows: Floats, levels: Floats, records: Array) -> None:
        # Each value's index replaces the lowest bits of its magnitude, which breaks ties.
        keys = (np.abs(rows).view(np.int32) & -BLOCK_SIZE) | np.arange(BLOCK_SIZE, dtype=np.int32)
        rank = -SPARSE_VALUES_PER_BLOCK
        mask = keys >= np.partition(keys, rank)[:, rank, None]
        records["mask"] = np.packbits(mask, axis=1)
        records["levels"] = levels.take(np.flatnonzero(mask)).reshape(len(rows), -1)
        levels *= mask

    def _unpack_levels(self, records: Array, rows: Floats) -> int:
        rows.fill(0)
        rows.put(np.flatnonzero(np.unpackbits(records["mask"]).view(bool)), records["levels"])
        return 1
