"""Decoded images, in a file of fixed-size slots. Without a directory, it lasts for one read."""

import errno
import os
import tempfile
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from edge_agent.data.spill_buffer import get_spill_directory
from mec_core.tensors.weights import Array

MAX_CACHED_SHAPE_COUNT = 2


class ImageCache:
    """A slot has the ID of a file's version, the hash of its content, a checksum and its pixels.

    Slots are kept contiguous, so that the pixels are one array.
    """

    def __init__(self, directory: Path | None, shape: tuple[int, ...], is_deep: bool) -> None:
        """`is_deep` selects float32 pixels. So does an existing cache that has them."""
        self.shape, self.is_deep = shape, is_deep
        self._file: IO[bytes]
        if directory:
            stem = f"images.v2.{'x'.join(map(str, shape))}"
            self.is_deep |= (directory / f"{stem}.float32").exists()
            self._file = _open_slots(directory, f"{stem}.{'float32' if self.is_deep else 'uint8'}")
        else:
            self._file = tempfile.TemporaryFile(buffering=0, dir=get_spill_directory())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        pixels_field = "pixels", np.float32 if self.is_deep else np.uint8, shape
        self._dtype = np.dtype([("id", "<u8"), ("key", "<u8"), ("checksum", "<u8"), pixels_field])
        self.ids: list[int] = []
        self._load_valid_slots()

    @property
    def slot_bytes(self) -> int:
        return self._dtype.itemsize

    def add(self, version_id: int, content_hash: int, pixels: Array) -> None:
        slot = np.zeros((), self._dtype)
        slot["id"], slot["key"], slot["pixels"] = version_id, content_hash, pixels
        slot["checksum"] = _compute_checksum(slot)
        self._write_slot(len(self.ids), slot.tobytes())
        self.ids.append(version_id)

    def retain(self, version_ids: Collection[int]) -> None:
        """Remove all other images. The last slot fills each hole."""
        for index in reversed(range(len(self.ids))):
            if self.ids[index] not in version_ids:
                self._write_slot(index, self._read_slot(len(self.ids) - 1))
                self.ids[index] = self.ids[-1]
                self.ids.pop()

    def map_slots(self) -> Array:
        return np.memmap(self._file, self._dtype, "r", shape=len(self.ids))

    def _read_slot(self, index: int) -> bytes:
        return os.pread(self._file.fileno(), self.slot_bytes, index * self.slot_bytes)

    def _write_slot(self, index: int, data: bytes) -> None:
        if os.pwrite(self._file.fileno(), data, index * self.slot_bytes) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._file.name)

    def _load_valid_slots(self) -> None:
        """Drop the slots that a power cut tore, and the stale copies that `retain` left."""
        seen_ids = set()
        for index in range(os.fstat(self._file.fileno()).st_size // self.slot_bytes):
            slot = np.frombuffer(self._read_slot(index), self._dtype).reshape(())
            version_id = int(slot["id"])
            if version_id not in seen_ids and slot["checksum"] == _compute_checksum(slot):
                if index != len(self.ids):
                    self._write_slot(len(self.ids), slot.tobytes())
                seen_ids.add(version_id)
                self.ids.append(version_id)
        self._file.truncate(len(self.ids) * self.slot_bytes)


def _compute_checksum(slot: Array) -> np.uint64:
    data = slot.tobytes()
    return np.uint64(xxhash.xxh3_64_intdigest(data[:16] + data[24:]))


def _open_slots(directory: Path, name: str) -> IO[bytes]:
    """Open the file `name`, and delete the caches of the least recently used other shapes."""
    (path := directory / name).touch()
    other_paths = [other for other in directory.glob("images.*") if other != path]
    other_paths.sort(key=lambda other: (other.stem != path.stem, other.stat().st_mtime_ns))
    for index, other in enumerate(reversed(other_paths), 1):
        if index >= MAX_CACHED_SHAPE_COUNT or other.stem == path.stem:
            other.unlink()
    return path.open("r+b", buffering=0)
