"""The reply to the current request, kept until the server has received all of it."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from mec_core.system.state_files import write_atomically
from mec_core.wire import RESUME_CHUNK_BYTES
from mec_core.wire.v1 import agent_pb2 as pb

SLOW_UPLOAD_SECONDS = 10


class ReplyStore:
    """Holds serialised frames. A large reply is saved if it outlasts `SLOW_UPLOAD_SECONDS`.

    Construction loads a saved reply, so that its upload resumes after a restart.
    """

    def __init__(self, path: Path) -> None:
        self.frames: list[bytes] = []
        self.call_id = 0
        self._path = path
        self._payload_bytes = self._missing_bytes = 0
        self._file_lock = threading.Lock()
        self._is_on_disk = path.exists()
        self._timer_lock = threading.Lock()
        self._save_at: float | None = None  # time.monotonic(); None while no timer is running
        with suppress(OSError, DecodeError):
            for serialised in pb.StoredReply.FromString(path.read_bytes()).frames:
                self.add_frame(pb.AgentFrame.FromString(serialised), serialised)
        if not self.is_complete:
            self.clear()

    @property
    def is_complete(self) -> bool:
        return bool(self.frames) and self._missing_bytes <= 0

    def add_frame(self, frame: pb.AgentFrame, serialised: bytes) -> None:
        if frame.WhichOneof("body"):  # the first frame, or a refusal that cancels its payload
            self.call_id = frame.call
            self._payload_bytes = self._missing_bytes = frame.payload_bytes
        self._missing_bytes -= len(frame.chunk)
        self.frames.append(serialised)
        if self._should_save():
            self._schedule_save()

    def save(self) -> None:
        """Write a complete, large reply. After a disk error, a restart repeats the request."""
        with self._file_lock, suppress(OSError):
            if self._should_save():
                with (
                    write_atomically(self._path) as temporary_path,
                    temporary_path.open("wb") as file,
                ):
                    for frame in self.frames:  # repeated fields concatenate, which avoids a copy
                        file.write(pb.StoredReply(frames=[frame]).SerializeToString())
                self._is_on_disk = True

    def clear(self) -> None:
        with self._file_lock, suppress(OSError):
            self.frames, self.call_id = [], 0
            if self._is_on_disk:
                self._is_on_disk = False
                self._path.unlink()

    def _schedule_save(self) -> None:
        """Postpone a running timer, which costs much less than a new thread in every round."""
        with self._timer_lock:
            if self._save_at is None:
                threading.Thread(target=self._save_when_due, daemon=True).start()
            self._save_at = time.monotonic() + SLOW_UPLOAD_SECONDS

    def _save_when_due(self) -> None:
        while True:
            with self._timer_lock:
                if (remaining_seconds := (self._save_at or 0) - time.monotonic()) <= 0:
                    self._save_at = None
                    break
            time.sleep(remaining_seconds)
        self.save()

    def _should_save(self) -> bool:
        is_large = self._payload_bytes > RESUME_CHUNK_BYTES
        return self.is_complete and is_large and not self._is_on_disk
