"""A byte buffer that moves to a memory-mapped temporary file when it grows large."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from mec_core.errors import DataError
from mec_core.tensors.weights import Array

MAX_IN_MEMORY_BYTES = 64 << 20
MAX_SPILL_BYTES = 32 << 30


def get_spill_directory() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often a tmpfs


def require_spill_space(origin: object, byte_count: int, directory: Path | None = None) -> None:
    """Call this before decompressing, so that a decompression bomb is refused at no cost."""
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return
    directory = directory or Path(get_spill_directory())
    available_bytes = min(MAX_SPILL_BYTES, shutil.disk_usage(directory).free)
    if byte_count > available_bytes:
        raise DataError(
            f"{origin} unpacks to {byte_count >> 20:,} MiB and the limit is "
            f"{available_bytes >> 20:,} MiB; use less data, or free disk space in {directory}"
        )


class SpillBuffer:
    """Append-only. An array that `to_array` has returned stays valid after further writes."""

    def __init__(self, max_in_memory_bytes: int | None = None) -> None:
        self._limit = min(MAX_IN_MEMORY_BYTES, max_in_memory_bytes or MAX_IN_MEMORY_BYTES)
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        if self._file is None and len(self._buffer) + len(data) > self._limit:
            self._file = tempfile.TemporaryFile(dir=get_spill_directory())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.write(self._buffer)
            self._buffer = bytearray()
        if self._file is not None:
            self._file.write(data)
            return
        try:
            self._buffer += data
        except BufferError:  # an array still refers to it
            self._buffer = self._buffer + data

    def to_array(self, dtype: DTypeLike) -> Array:
        """Return the content as a flat array."""
        if self._file is None:
            return np.frombuffer(self._buffer, dtype)
        self._file.flush()
        return np.memmap(self._file, dtype, "r")
