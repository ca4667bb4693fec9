"""The received part of a request's payload, kept so that its download can resume."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mec_core.wire import CHUNK_BYTES

PAYLOAD_ID_BYTES = 32
MAX_MEMORY_BYTES = 8 << 20
MIN_MEASUREMENT_SECONDS = 1
SLOW_DOWNLOAD_SECONDS = 10


class DownloadCache:
    """Stores one payload, in a file that consists of its ID followed by its bytes.

    To spare the SD card, a payload reaches the file only if its stream breaks, or if its download
    is projected to take over `SLOW_DOWNLOAD_SECONDS`. A disk error only makes it restart.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._payload_id = ""  # empty while nothing is being stored
        self._memory_chunks: list[bytes] = []
        self._is_on_disk = False  # whether the file has the current payload
        self._has_file = path.exists()  # of any payload; saves system calls in every round
        self._total_bytes = self._received_bytes = 0
        self._started_at = 0.0

    def get_stored_prefix(self) -> tuple[str, int]:
        """Return the ID of the payload in the file, and how many of its bytes are there."""
        if not self._has_file:
            return "", 0
        with suppress(OSError, ValueError), self._path.open("rb") as file:
            payload_id = file.read(PAYLOAD_ID_BYTES).decode("ascii")
            return payload_id, max(0, self._path.stat().st_size - PAYLOAD_ID_BYTES)
        return "", 0

    def begin(self, payload_id: str, total_bytes: int) -> None:
        """Replace the stored payload with an empty one."""
        self.clear()
        self._payload_id, self._total_bytes = payload_id, total_bytes
        self._received_bytes, self._started_at = 0, time.monotonic()

    def resume(self, payload_id: str, offset: int) -> Iterator[bytes]:
        """Yield the first `offset` bytes, and append later chunks after them.

        Raises `OSError` if the file does not contain them.
        """
        stored_id, stored_bytes = self.get_stored_prefix()
        if stored_id != payload_id or stored_bytes < offset:
            raise OSError(f"{self._path} does not contain {offset} bytes of payload {payload_id}")
        with self._path.open("r+b") as file:
            file.truncate(PAYLOAD_ID_BYTES + offset)
            file.seek(PAYLOAD_ID_BYTES)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
        self._payload_id, self._memory_chunks, self._is_on_disk = payload_id, [], True

    def append(self, chunk: bytes) -> None:
        if not (self._payload_id and chunk):
            return
        self._memory_chunks.append(chunk)
        self._received_bytes += len(chunk)
        if self._is_on_disk:
            self.flush()
        elif self._received_bytes >= self._total_bytes:
            self.clear()
        elif self._is_slow():
            self.flush()
        elif self._received_bytes > MAX_MEMORY_BYTES:  # on a fast link, a restart costs little
            self.clear()

    def flush(self) -> None:
        """Move the chunks in memory to the file."""
        if not self._memory_chunks:
            return
        try:
            self._has_file = True
            self._path.touch(0o600)
            with self._path.open("ab") as file:
                if not self._is_on_disk:
                    file.truncate(0)
                    file.write(self._payload_id.encode())
                file.writelines(self._memory_chunks)
        except OSError:
            self.clear()
        else:
            self._memory_chunks, self._is_on_disk = [], True

    def clear(self) -> None:
        self._payload_id, self._memory_chunks, self._is_on_disk = "", [], False
        if self._has_file:
            with suppress(OSError):
                self._path.unlink(missing_ok=True)
                self._has_file = False

    def _is_slow(self) -> bool:
        elapsed_seconds = time.monotonic() - self._started_at
        if elapsed_seconds < MIN_MEASUREMENT_SECONDS and self._received_bytes <= MAX_MEMORY_BYTES:
            return False
        return elapsed_seconds * self._total_bytes / self._received_bytes > SLOW_DOWNLOAD_SECONDS
