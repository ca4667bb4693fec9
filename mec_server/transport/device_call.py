"""One request to one device and its incoming reply, which may span several streams."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mec_core.errors import MecflError, ProtocolError
from mec_core.messages import MalformedReply, Reply, Update
from mec_core.reasons import Reason, ReasonCode, ReasonError
from mec_core.tensors.compression import Encoding
from mec_core.wire.chunks import ChunkAssembler, VectorHeader, get_vector_header
from mec_core.wire.codec import decode_reply
from mec_core.wire.v1 import agent_pb2 as pb
from mec_server.rounds.fleet import TrafficStats
from mec_server.transport.receive_buffers import ReceiveBufferAllocator

MIN_TRAINING_SECONDS = 1e-4  # durations are used as divisors


class TrafficRecorder:
    """A thread-safe `TrafficStats`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stats = TrafficStats()

    def add_bytes(self, byte_count: int) -> None:
        with self._lock:
            self._stats.byte_count += byte_count

    def record_discarded(self, device_name: str, reason: Reason) -> None:
        with self._lock:
            self._stats.discarded[device_name] = str(reason)

    def record_training_seconds(self, device_name: str, seconds: float) -> None:
        with self._lock:
            self._stats.training_seconds[device_name] = seconds

    def drain(self) -> TrafficStats:
        with self._lock:
            stats, self._stats = self._stats, TrafficStats()
        return stats


@dataclass(eq=False)
class DeviceCall:
    """A request that awaits its reply.

    `expected_vector` is the encoding and size of the only vector that the reply may contain.
    `deliver_reply` takes the device's name and its reply, or None if there will be none, and
    returns whether the request was still pending.
    """

    call_id: int
    device_name: str
    request_frames: Sequence[bytes]
    expected_vector: tuple[Encoding, int] | None
    deliver_reply: Callable[[str, Reply | None], bool]
    traffic: TrafficRecorder
    started_at: float = field(default_factory=time.monotonic)
    _first_reply_frame: pb.AgentFrame | None = None
    _assembler: ChunkAssembler | None = None

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.started_at

    @property
    def received_bytes(self) -> int:
        """How much of the reply's payload has arrived."""
        return self._assembler.received_bytes if self._assembler else 0

    def discard_partial_reply(self) -> None:
        self._first_reply_frame = self._assembler = None

    def add_reply_frame(
        self, frame: pb.AgentFrame, allocator: ReceiveBufferAllocator
    ) -> Reply | None:
        """Return the reply that `frame` completes or invalidates, or None if more is due."""
        try:
            return self._assemble_reply(frame, allocator)
        except MecflError as error:
            return MalformedReply(Reason.from_error(error, ReasonCode.MALFORMED_REPLY))
        except OSError as error:
            return MalformedReply(Reason(ReasonCode.SERVER_STORAGE_FAILED, str(error)))

    def finish(self, reply: Reply | None) -> None:
        """Pass `reply` to the fleet, and record it as stale if the fleet no longer waits."""
        self.discard_partial_reply()
        if isinstance(reply, Update):
            seconds = max(MIN_TRAINING_SECONDS, self.elapsed_seconds - reply.read_seconds)
            self.traffic.record_training_seconds(self.device_name, seconds)
        if not self.deliver_reply(self.device_name, reply) and reply is not None:
            reason = Reason(ReasonCode.STALE_UPDATE, "it arrived after the deadline")
            self.traffic.record_discarded(self.device_name, reason)

    def _assemble_reply(
        self, frame: pb.AgentFrame, allocator: ReceiveBufferAllocator
    ) -> Reply | None:
        body_field, first_frame, assembler = (
            frame.WhichOneof("body"),
            self._first_reply_frame,
            self._assembler,
        )
        if frame.offset not in (0, self.received_bytes):
            raise ProtocolError(f"it resumed at byte {frame.offset}, not {self.received_bytes}")
        if first_frame is None or assembler is None or (body_field and not frame.offset):
            if body_field == "update" and assembler is not None:
                raise ReasonError(ReasonCode.DUPLICATE_UPDATE, "the first update was incomplete")
            _validate_vector_header(get_vector_header(frame), self.expected_vector)
            self._first_reply_frame = first_frame = frame
            self._assembler = assembler = ChunkAssembler(frame, allocator.allocate)
        if not assembler.add_chunk(frame.chunk):
            return None
        return decode_reply(first_frame, assembler.get_vector(), self.device_name)


def _validate_vector_header(
    header: VectorHeader | None, expected: tuple[Encoding, int] | None
) -> None:
    """Reject a vector other than `expected`, before any memory is allocated for it."""
    if header is None or (header.encoding, header.size) == expected:
        return
    if expected is None:
        raise ProtocolError("it contains a vector, which the request does not permit")
    (encoding, size, _), (expected_encoding, expected_size) = header, expected
    raise ReasonError(
        ReasonCode.PAYLOAD_TOO_LARGE if size > expected_size else ReasonCode.WRONG_SHAPE,
        f"expected {expected_size:,} {expected_encoding} values, got {size:,} {encoding} values",
    )
