"""The server's end of one device's stream, with at most one pending request."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from mec_core.deployment import ModelVersion, ServingStatus
from mec_core.errors import MecflError
from mec_core.messages import Refusal, Update
from mec_core.reasons import Reason, ReasonCode
from mec_core.validation import sanitise_text
from mec_core.wire import RESUME_CHUNK_BYTES
from mec_core.wire.resumption import iter_resumed_frames
from mec_core.wire.v1 import agent_pb2 as pb
from mec_server.federation.membership import Caller
from mec_server.transport.device_call import DeviceCall, TrafficRecorder
from mec_server.transport.receive_buffers import ReceiveBufferAllocator
from mec_server.transport.send_queue import SendQueue

UNSOLICITED_FRAME_DELAY_SECONDS = 0.01  # rate-limits the frames that answer no pending request
LIVENESS_FRAME_INTERVAL_SECONDS = 3
MAX_VERSION_LENGTH = 40
MAX_DIAGNOSIS_BYTES = 1 << 16


class CloseStatus(NamedTuple):
    code: grpc.StatusCode
    message: str


class DeviceConnection:
    def __init__(
        self, caller: Caller, hello: pb.Hello, buffer_allocator: ReceiveBufferAllocator
    ) -> None:
        self.caller = caller
        self.name, self.cluster = caller.subject.name, caller.subject.cluster
        self.connected_at = time.monotonic()
        self.close_status: CloseStatus | None = None
        self.serving: ServingStatus | None = None  # None until the first heartbeat
        self.pause_reason = ""  # why the device has excluded itself from rounds, if it has
        self.last_diagnosis: bytes | None = None
        self._hello, self._buffer_allocator = hello, buffer_allocator
        self._send_queue = SendQueue()
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

        self._call_lock = threading.Lock()
        self._pending_call: DeviceCall | None = None
        self._traffic = TrafficRecorder()  # of the fleet that sent the latest request
        self._stored_payload = hello.stored_payload

        self._last_answered_call_id = self._unacknowledged_call_id = 0
        self._last_heartbeat = pb.Heartbeat()
        self._last_refusal: Reason | None = None
        self._last_round_seconds: float | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a reply is due. A device that missed a deadline stays busy until it replies."""
        return self._pending_call is not None

    @property
    def state(self) -> Literal["resting", "working", "idle"]:
        if self.pause_reason:
            return "resting"
        return "working" if self.is_busy else "idle"

    def get_telemetry(self) -> dict[str, object]:
        """Return the last heartbeat's values, and the outcome and timing of recent requests."""
        heartbeat, refusal = self._last_heartbeat, self._last_refusal
        telemetry: dict[str, object] = {
            "version": sanitise_text(self._hello.version, MAX_VERSION_LENGTH),
            "resting": self.pause_reason,
        }
        for name, field in heartbeat.DESCRIPTOR.fields_by_name.items():
            is_numeric = field.type not in (field.TYPE_STRING, field.TYPE_BYTES)
            if is_numeric and (not field.has_presence or heartbeat.HasField(name)):
                telemetry[name] = value if math.isfinite(value := getattr(heartbeat, name)) else 0
        busy_seconds = call.elapsed_seconds if (call := self._pending_call) else 0
        return telemetry | {
            "refusal": str(refusal) if refusal else "",
            "refusal_code": refusal.code.value if refusal else "",
            "serving": self.serving.model_dump(mode="json") if self.serving else None,
            "round_seconds": self._last_round_seconds,
            "busy_seconds": round(busy_seconds, 1),
        }

    def send_request(self, call: DeviceCall, is_retry: bool = False) -> None:
        """Send the request of `call`, except any prefix that the device has stored."""
        with self._call_lock:
            if self._is_closed:
                call.finish(None)
                return
            self._pending_call, self._traffic = call, call.traffic
            frames: Iterable[bytes] = call.request_frames
            offset = self._pop_stored_bytes(call.request_frames[0])
            if offset or is_retry:
                frames = iter_resumed_frames(pb.ServerFrame, frames, offset)
            call.traffic.add_bytes(max(0, sum(map(len, call.request_frames)) - offset))
            self._send_queue.put(frames)

    def resume_call(self, call: DeviceCall | None) -> None:
        """Continue the `call` of the device's previous stream, or tell it that there is none."""
        if call is None:
            if self._hello.call:
                self.send_frame(pb.ServerFrame(acknowledged_call=self._hello.call))
            return
        if call.call_id != self._hello.call or not call.received_bytes:
            call.discard_partial_reply()
        if call.call_id == self._hello.call:
            self._pending_call, self._traffic = call, call.traffic
            resume = pb.Resume(call=call.call_id, offset=call.received_bytes)
            self.send_frame(pb.ServerFrame(resume=resume))
        else:
            self.send_request(call, is_retry=True)

    def detach_call(self) -> DeviceCall | None:
        """Return the pending call of a closed connection. Its later frames are then ignored."""
        with self._call_lock:
            call, self._pending_call = self._pending_call, None
        return call

    def send_frame(self, frame: pb.ServerFrame) -> None:
        """Send a frame that needs no reply."""
        if frame.HasField("rest"):  # the agent then deletes its stored payload
            self._stored_payload = pb.StoredPayload()
        self._send_queue.put([frame.SerializeToString()])

    def close(self, status: CloseStatus | None = None) -> None:
        """End the stream. The device receives the first `status` given."""
        self._is_closed, self.close_status = True, self.close_status or status
        self._send_queue.put([])  # wakes `write_frames`

    async def write_frames(self, write_frame: Callable[[bytes], Awaitable[None]]) -> None:
        """Pass each outgoing frame to `write_frame`, until the connection is closed."""
        while not self._is_closed:
            await self._send_queue.wait()
            if self._timer is None:
                self._start_timer()
            for frame in self._send_queue.iter_frames():
                await write_frame(frame)
                if self._is_closed:
                    return

    async def read_frames(self, serialised_frames: AsyncIterator[bytes]) -> None:
        """Process incoming frames until the stream ends, and then close the connection."""
        try:
            async for serialised in serialised_frames:
                if not self.handle_frame(serialised):
                    await asyncio.sleep(UNSOLICITED_FRAME_DELAY_SECONDS)
        except DecodeError:
            self.close(CloseStatus(grpc.StatusCode.INVALID_ARGUMENT, "a frame could not be parsed"))
        except grpc.aio.BaseError:
            pass
        finally:
            self.close()

    def _start_timer(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(LIVENESS_FRAME_INTERVAL_SECONDS, self._handle_timer)

    def _handle_timer(self) -> None:
        """Show a busy device that the link is alive, or let an idle one delete its last reply.

        A request also acknowledges the previous reply, so consecutive rounds need no such frame.
        """
        self._timer = None
        if self._is_closed:
            return
        call_id, self._unacknowledged_call_id = self._unacknowledged_call_id, 0
        if self.is_busy:
            self._start_timer()
            if self._send_queue.is_empty:
                self._send_queue.put([b""])  # an uploading agent's pings are queued behind its data
        elif call_id:
            self.send_frame(pb.ServerFrame(acknowledged_call=call_id))

    def _pop_stored_bytes(self, first_frame: bytes) -> int:
        """Return the length of the device's stored prefix of this request's payload."""
        if not (stored := self._stored_payload).id:
            return 0
        frame = pb.ServerFrame.FromString(first_frame)
        if frame.payload_id:  # the agent stores one payload, and this one replaces it
            self._stored_payload = pb.StoredPayload()
        return min(stored.byte_count, frame.payload_bytes) if frame.payload_id == stored.id else 0

    def handle_frame(self, serialised: bytes) -> bool:
        """Process one incoming frame, and return whether it belongs to the pending call."""
        frame = pb.AgentFrame.FromString(serialised)
        body_field = frame.WhichOneof("body")
        if body_field == "heartbeat":
            self._last_heartbeat = frame.heartbeat
            self.pause_reason = sanitise_text(frame.heartbeat.resting)
            self._update_serving_status(frame.heartbeat.serving_json)
        elif body_field == "stored_payload":
            self._stored_payload = frame.stored_payload
        elif body_field == "diagnosis_json":
            self.last_diagnosis = frame.diagnosis_json[:MAX_DIAGNOSIS_BYTES]
        elif self._try_add_reply_frame(frame, len(serialised)):
            return True
        elif body_field == "update":
            reason = Reason(ReasonCode.STALE_UPDATE, "no round requested it")
            if frame.call == self._last_answered_call_id:
                reason = Reason(ReasonCode.DUPLICATE_UPDATE)
            self._traffic.record_discarded(self.name, reason)
        return False

    def _try_add_reply_frame(self, frame: pb.AgentFrame, byte_count: int) -> bool:
        """Return False if `frame` does not belong to the pending call."""
        with self._call_lock:
            call = self._pending_call
            if call is None or frame.call != call.call_id:
                return False
            call.traffic.add_bytes(byte_count)
            if (reply := call.add_reply_frame(frame, self._buffer_allocator)) is None:
                return True
            self._pending_call, self._last_answered_call_id = None, call.call_id
            if call.received_bytes > RESUME_CHUNK_BYTES:
                self._unacknowledged_call_id = call.call_id
        self._last_refusal = None
        if isinstance(reply, Refusal) and not reply.is_retryable:
            self._last_refusal = reply.reason
        if isinstance(reply, Update):
            self._last_round_seconds = round(call.elapsed_seconds, 4)
        elif isinstance(reply, ServingStatus):
            self.serving = _sanitise_status(reply)
        call.finish(reply)
        return True

    def _update_serving_status(self, status_json: bytes) -> None:
        """Keep the previous status if `status_json` is empty or invalid."""
        status = self.serving or ServingStatus()
        if status_json:
            with suppress(MecflError):
                status = _sanitise_status(ServingStatus.parse(status_json, "the heartbeat"))
        self.serving = status


def _sanitise_status(status: ServingStatus) -> ServingStatus:
    version = status.version and ModelVersion(
        model_id=sanitise_text(status.version.model_id),
        round=status.version.round,
        digest=sanitise_text(status.version.digest),
    )
    deployment_id, detail = sanitise_text(status.deployment_id), sanitise_text(status.detail)
    return status.model_copy(
        update={"version": version, "deployment_id": deployment_id, "detail": detail}
    )
