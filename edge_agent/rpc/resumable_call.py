"""The agent's current request and its reply, which outlive the stream that carries them."""

import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias

from edge_agent.rpc.download_cache import DownloadCache
from edge_agent.rpc.reply_store import ReplyStore
from mec_core.reasons import Reason, ReasonCode
from mec_core.wire.resumption import iter_resumed_frames
from mec_core.wire.v1 import agent_pb2 as pb

FrameSender: TypeAlias = Callable[[Iterable[bytes]], None]


class ResumableCall:
    """Passes whole messages to and from the worker, across any number of streams.

    `submit_frame` takes a call ID and a request frame for the worker. One thread receives from the
    server, and another may call `handle_reply_frame`.
    """

    def __init__(self, state_path: Path, submit_frame: Callable[[int, bytes], None]) -> None:
        self._download = DownloadCache(state_path / "download.partial")
        self._reply = ReplyStore(state_path / "upload.partial")
        self._submit_frame = submit_frame
        self._lock = threading.Lock()
        self._call_id = self._reply.call_id
        self._missing_request_bytes = 0
        self._is_cached = False  # whether the request has a payload that is large enough to cache
        self._send_frames: FrameSender | None = None  # None until a stream asks for the reply

    @property
    def is_downloading(self) -> bool:
        return self._missing_request_bytes > 0

    def describe_progress(self, hello: pb.Hello) -> None:
        """Set the fields of `hello` that tell the server where to resume."""
        hello.call = 0 if self.is_downloading else self._call_id
        hello.stored_payload.CopyFrom(self._describe_stored_payload())

    def begin_request(self, frame: pb.ServerFrame, serialised: bytes, send: FrameSender) -> None:
        """Handle a request's first frame. The reply goes to `send`."""
        self._reset(frame.call, send)
        self._missing_request_bytes, self._is_cached = frame.payload_bytes, bool(frame.payload_id)
        if not frame.offset:
            if self._is_cached:
                self._download.begin(frame.payload_id, frame.payload_bytes)
            self._forward_request_frame(frame, serialised)
            return
        if frame.offset >= frame.payload_bytes:
            self._report_stored_payload()
        self._submit_frame(frame.call, serialised)
        try:
            for chunk in self._download.resume(frame.payload_id, frame.offset):
                self._missing_request_bytes -= len(chunk)
                replayed_frame = pb.ServerFrame(call=frame.call, chunk=chunk)
                self._submit_frame(frame.call, replayed_frame.SerializeToString())
        except OSError:
            self._download.clear()
            self.refuse_request(frame.call, Reason(ReasonCode.MODEL_MISSING), send)

    def continue_request(self, frame: pb.ServerFrame, serialised: bytes) -> None:
        """Handle a later frame of a request, unless that has already been refused."""
        if frame.call == self._call_id and self.is_downloading and not self._reply.frames:
            self._forward_request_frame(frame, serialised)

    def refuse_request(self, call_id: int, reason: Reason, send: FrameSender) -> None:
        self._reset(call_id, send)
        refusal = pb.Refusal(code=reason.code.value, detail=reason.detail)
        frame = pb.AgentFrame(call=call_id, refusal=refusal)
        self.handle_reply_frame(frame, frame.SerializeToString())

    def is_awaiting_reply(self, call_id: int) -> bool:
        return call_id == self._call_id and not self._reply.is_complete

    def handle_reply_frame(self, frame: pb.AgentFrame, serialised: bytes) -> None:
        """Store a frame of the reply, and send it if a stream has asked for the reply."""
        with self._lock:
            if self.is_awaiting_reply(frame.call):
                self._reply.add_frame(frame, serialised)
                if self._send_frames is not None:
                    self._send_frames([serialised])

    def resume_reply(self, resume: pb.Resume, send: FrameSender) -> None:
        """Send the reply from `resume.offset` on, including frames that the worker adds later."""
        with self._lock:
            if resume.call == self._call_id:
                send(iter_resumed_frames(pb.AgentFrame, list(self._reply.frames), resume.offset))
                self._send_frames = send

    def acknowledge_reply(self, call_id: int) -> None:
        """Free the reply of `call_id`, which the server no longer needs."""
        if call_id == self._call_id:
            self._reset(0, None)

    def suspend(self) -> None:
        """Handle the end of a stream."""
        with self._lock:
            self._send_frames = None
        self._download.flush()

    def save_reply(self) -> None:
        self._reply.save()

    def delete_download(self) -> None:
        self._download.clear()

    def _describe_stored_payload(self) -> pb.StoredPayload:
        payload_id, byte_count = self._download.get_stored_prefix()
        return pb.StoredPayload(id=payload_id, byte_count=byte_count)

    def _report_stored_payload(self) -> None:
        """Call this before the worker can reply, so the server knows before its next request."""
        if (stored := self._describe_stored_payload()).id and self._send_frames is not None:
            self._send_frames([pb.AgentFrame(stored_payload=stored).SerializeToString()])

    def _reset(self, call_id: int, send: FrameSender | None) -> None:
        with self._lock:
            self._reply.clear()
            self._call_id, self._send_frames, self._missing_request_bytes = call_id, send, 0

    def _forward_request_frame(self, frame: pb.ServerFrame, serialised: bytes) -> None:
        chunk = frame.chunk
        self._missing_request_bytes -= len(chunk)
        if self._is_cached:
            self._download.append(chunk)
            if not self.is_downloading:
                self._report_stored_payload()
        self._submit_frame(frame.call, serialised)
