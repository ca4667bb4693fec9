"""Buffers for incoming vectors: in memory up to a budget, and in temporary files beyond it."""

import os
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from mec_core.tensors.compression import Bytes, EncodedVector
from mec_core.wire.chunks import MemoryBuffer, ReceiveBuffer, VectorHeader

MEMORY_BUDGET_BYTES = 256 << 20


class ReceiveBufferAllocator:
    """A buffer's bytes return to the budget when its vector is garbage-collected."""

    def __init__(
        self, spill_directory: Path, memory_budget_bytes: int = MEMORY_BUDGET_BYTES
    ) -> None:
        self._spill_directory, self._available_bytes = spill_directory, memory_budget_bytes
        self._lock = threading.RLock()  # garbage collection may call `_release` inside `allocate`

    def allocate(self, header: VectorHeader) -> ReceiveBuffer:
        byte_count = header.byte_count
        with self._lock:
            if byte_count > self._available_bytes:
                return _FileBackedVector(header, self._spill_directory)
            self._available_bytes -= byte_count
        buffer = MemoryBuffer(header)
        weakref.finalize(buffer.to_vector(), self._release, byte_count)
        return buffer

    def _release(self, byte_count: int) -> None:
        with self._lock:
            self._available_bytes += byte_count


class _FileBackedVector(EncodedVector):
    """A vector in an unlinked temporary file, which is memory-mapped only while it is read."""

    def __init__(self, header: VectorHeader, directory: Path) -> None:
        self.encoding, self.size = header.encoding, header.size
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def data(self) -> Bytes:
        return np.asarray(np.memmap(self._file, np.uint8, "r"))

    def write(self, offset: int, chunk: bytes) -> None:
        if os.pwrite(self._file.fileno(), chunk, offset) < len(chunk):
            raise OSError("no space left for the temporary file")

    def to_vector(self) -> EncodedVector:
        return self
