"""Routing frames between the current stream and the worker."""

import queue
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from edge_agent.rpc.heartbeat import HeartbeatSource
from edge_agent.rpc.resumable_call import ResumableCall
from edge_agent.rpc.worker_proxy import WORKER_IDLE_TIMEOUT_SECONDS, WorkerProxy
from edge_agent.state_directory import AgentStateDirectory
from mec_core.reasons import Reason, ReasonCode
from mec_core.system.process import get_package_version
from mec_core.wire import PROTOCOL_VERSION
from mec_core.wire.v1 import agent_pb2 as pb

HEARTBEAT_INTERVAL_SECONDS = 5

WorkerProxyFactory: TypeAlias = Callable[[Callable[[bytes], None]], WorkerProxy]
_SendQueue: TypeAlias = "queue.SimpleQueue[Iterable[bytes] | None]"  # None ends the stream


class CallRouter:
    """Produces each stream's outgoing frames, and handles the incoming ones that concern calls.

    `create_worker_proxy` receives the function that takes the worker's frames.
    """

    def __init__(
        self, state_directory: AgentStateDirectory, create_worker_proxy: WorkerProxyFactory
    ) -> None:
        self.worker = create_worker_proxy(self._handle_worker_frame)
        self.heartbeat = HeartbeatSource(state_directory)
        self.last_activity_at = time.monotonic()
        self._call = ResumableCall(state_directory.path, self.worker.submit_frame)
        self._send_queue: _SendQueue | None = None
        self._request_received_at = 0.0
        self._package_version = get_package_version()

    def open_stream(self) -> Iterator[bytes]:
        """Return the outgoing frames of a new stream, which end after `close_stream`."""
        hello = pb.Hello(protocol=PROTOCOL_VERSION, version=self._package_version)
        self._call.describe_progress(hello)
        self._send_queue = queue.SimpleQueue()
        return self._iter_outgoing_frames(pb.AgentFrame(hello=hello), self._send_queue)

    def close_stream(self) -> None:
        send_queue, self._send_queue = self._send_queue, None
        if send_queue is not None:
            send_queue.put(None)
        self._call.suspend()
        if self._call.is_downloading:  # a worker that has its request continues to train
            self.worker.mark_idle()

    def send_frames(self, frames: Iterable[bytes]) -> None:
        """Queue serialised `frames` on the current stream, or drop them if there is none."""
        if (send_queue := self._send_queue) is not None:
            send_queue.put(frames)

    def handle_server_frame(self, frame: pb.ServerFrame, serialised: bytes) -> None:
        self.heartbeat.traffic.received_bytes += len(serialised)
        body_field = frame.WhichOneof("body")
        if frame.call and body_field:
            self._begin_request(frame, serialised)
        elif frame.call:
            self._request_received_at = time.monotonic()
            self._call.continue_request(frame, serialised)
        elif body_field == "resume":
            self._call.resume_reply(frame.resume, self.send_frames)
        elif body_field == "acknowledged_call":
            self._call.acknowledge_reply(frame.acknowledged_call)
        elif body_field == "rest":
            self.worker.stop_worker()
            self._call.delete_download()
            self.heartbeat.backoff.reset()  # the next job may fit
            self._send_heartbeat()

    def stop_idle_worker(self) -> None:
        self.worker.stop_worker(min_idle_seconds=WORKER_IDLE_TIMEOUT_SECONDS)

    def stop(self) -> None:
        self._call.save_reply()
        self.worker.stop_worker()

    def _begin_request(self, frame: pb.ServerFrame, serialised: bytes) -> None:
        self._request_received_at = time.monotonic()
        budget_reason = self.heartbeat.budget_reason
        if budget_reason and not frame.offset and (frame.payload_id or frame.HasField("train")):
            reason = Reason(ReasonCode.OWNER_POLICY, budget_reason)
            self._call.refuse_request(frame.call, reason, self.send_frames)
        else:
            self._call.begin_request(frame, serialised, self.send_frames)

    def _handle_worker_frame(self, serialised: bytes) -> None:
        frame = pb.AgentFrame.FromString(serialised)
        if frame.HasField("update"):
            self.heartbeat.backoff.reset()
        elif frame.refusal.code == ReasonCode.WORKER_FAILED.value:
            attempt_seconds = time.monotonic() - self._request_received_at
            if self._call.is_awaiting_reply(frame.call):
                self.heartbeat.backoff.record_failure(frame.refusal.detail, attempt_seconds)
                self._send_heartbeat()  # before the refusal, so the next round excludes the device
        self._call.handle_reply_frame(frame, serialised)

    def _send_heartbeat(self) -> None:
        self.send_frames([self.heartbeat.build_frame(self.worker.pid)])

    def _iter_outgoing_frames(
        self, hello: pb.AgentFrame, send_queue: _SendQueue
    ) -> Iterator[bytes]:
        """Yield `hello`, and then the frames in `send_queue` and periodic heartbeats."""
        yield hello.SerializeToString()
        next_heartbeat_at, queued_frames = 0.0, iter(list[bytes]())
        while True:
            now = self.last_activity_at = time.monotonic()
            if now >= next_heartbeat_at:
                next_heartbeat_at = now + HEARTBEAT_INTERVAL_SECONDS
                self.stop_idle_worker()
                frame: bytes | None = self.heartbeat.build_frame(self.worker.pid)
            else:
                frame = next(queued_frames, None)
            if frame is not None:
                self.heartbeat.traffic.sent_bytes += len(frame)
                yield frame
                continue
            try:
                frames = send_queue.get(timeout=next_heartbeat_at - now)
            except queue.Empty:
                continue
            if frames is None:
                return
            queued_frames = iter(frames)
