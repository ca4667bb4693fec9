"""The `Fleet` of one cluster's attached devices."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from mec_core.messages import Reply, Request
from mec_core.wire.codec import encode_request
from mec_core.wire.v1 import agent_pb2 as pb
from mec_server.federation.registry import FederationRegistry
from mec_server.rounds.expected_payload import ExpectedPayload
from mec_server.rounds.fleet import Fleet, JobCancelledError, TrafficStats
from mec_server.transport.backbone_sender import BackboneSender
from mec_server.transport.connection_registry import ConnectionRegistry
from mec_server.transport.device_call import DeviceCall, TrafficRecorder
from mec_server.transport.device_connection import DeviceConnection

# Payloads are deflated while rounds move fewer bytes a second than this, to and from all devices.
# That costs about 10 ns a byte, so it takes about 3% of a round on a single core.
SLOW_BYTES_PER_SECOND = 2.5e6


class _ReplyQueue:
    """Passes replies from the connections' reader threads to the thread that uses the fleet."""

    def __init__(self, cancelled: threading.Event) -> None:
        self._cancelled = cancelled
        self._condition = threading.Condition()
        self._call_id_by_device: dict[str, int] = {}
        self._replies = deque[tuple[str, Reply]]()

    def add_pending(self, call_id: int, device_name: str) -> None:
        with self._condition:
            self._call_id_by_device[device_name] = call_id

    def put(self, call_id: int, device_name: str, reply: Reply | None) -> bool:
        """Complete a request, with None if no reply will come. Return whether it was pending."""
        with self._condition:
            if self._call_id_by_device.get(device_name) != call_id:
                return False
            del self._call_id_by_device[device_name]
            if reply is not None:
                self._replies.append((device_name, reply))
            self._condition.notify()
            return True

    def get(self, deadline: float) -> tuple[str, Reply] | None:
        """Return the oldest reply, or None if nothing is pending or `deadline` has passed."""
        with self._condition:
            self._condition.wait_for(
                lambda: self._replies or not self._call_id_by_device or self._cancelled.is_set(),
                min(deadline - time.monotonic(), threading.TIMEOUT_MAX),
            )
            if self._cancelled.is_set():
                raise JobCancelledError
            return self._replies.popleft() if self._replies else None

    def clear(self) -> None:
        """Drop the pending requests and unread replies, and wake a blocked `get`."""
        with self._condition:
            self._call_id_by_device.clear()
            self._replies.clear()
            self._condition.notify()


class GrpcFleet(Fleet):
    def __init__(
        self, connections: ConnectionRegistry, registry: FederationRegistry, cluster: str
    ) -> None:
        self.cancelled = threading.Event()
        self._connections, self._registry, self._cluster = connections, registry, cluster
        self._replies = _ReplyQueue(self.cancelled)
        self._traffic = TrafficRecorder()
        self._backbones = BackboneSender(connections.fetch_backbone)
        self._expected_payload = ExpectedPayload()
        self._is_slow, self._drained_at = True, time.monotonic()

    def list_ready_devices(self) -> Sequence[str]:
        members = self._registry.members
        return sorted(
            connection.name
            for connection in self._list_cluster_connections()
            if connection.state == "idle"
            and not (connection.name in members and members[connection.name].quarantined)
        )

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        for name, request in requests.items():
            if (connection := self._connections.connections.get(name)) and not connection.is_busy:
                self._backbones.record_request(name, request)
        self._start_calls(requests)

    def _start_calls(self, requests: Mapping[str, Request]) -> None:
        # The ID is unguessable, so a device cannot reply before it has read the request.
        call_id, connections = 1 + secrets.randbits(48), self._connections.connections
        deliver_reply = partial(self._replies.put, call_id)
        frames_by_request: dict[Request, list[bytes]] = {}
        for name, request in requests.items():
            connection = connections.get(name)
            if connection is None or connection.is_busy:
                continue
            expected_vector = self._expected_payload(request)
            if (frames := frames_by_request.get(request)) is None:  # a broadcast is encoded once
                frames = list(encode_request(call_id, request, self._should_deflate(request)))
                frames_by_request[request] = frames
            self._replies.add_pending(call_id, name)
            connection.send_request(
                DeviceCall(call_id, name, frames, expected_vector, deliver_reply, self._traffic)
            )

    def _should_deflate(self, request: Request) -> bool:
        """TLS does not hide a payload's length, so in a protected job it must be constant."""
        plan = self._expected_payload.get_plan(request)
        return self._is_slow and plan is not None and not plan.job.is_protected

    def iter_replies(self, timeout: float) -> Iterator[tuple[str, Reply]]:
        for name, reply in iter(partial(self._replies.get, time.monotonic() + timeout), None):
            if next_request := self._backbones.get_next_request(name, reply):
                self._start_calls({name: next_request})
            else:
                yield name, reply

    def cancel_requests(self) -> None:
        self._replies.clear()

    def drain_traffic(self) -> TrafficStats:
        traffic, now = self._traffic.drain(), time.monotonic()
        self._is_slow = traffic.byte_count < SLOW_BYTES_PER_SECOND * (now - self._drained_at)
        self._drained_at = now
        return traffic

    def get_seconds_since_last_connection(self) -> float:
        connection_times = (each.connected_at for each in self._list_cluster_connections())
        return time.monotonic() - max(connection_times, default=0)

    def cancel(self) -> None:
        """Make current and future `iter_replies` calls raise `JobCancelledError`. Thread-safe."""
        self.cancelled.set()
        self._replies.clear()

    def stop_workers(self) -> None:
        """Tell the cluster's agents to stop their worker processes, which frees their memory."""
        for connection in self._list_cluster_connections():
            connection.send_frame(pb.ServerFrame(rest=pb.Rest()))

    def _list_cluster_connections(self) -> list[DeviceConnection]:
        connections = self._connections.connections.values()
        return [connection for connection in connections if connection.cluster == self._cluster]
