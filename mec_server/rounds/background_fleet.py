"""A fleet on which long-running requests stay pending while other requests come and go."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mec_core.messages import Reply, Request
from mec_server.rounds.fleet import Fleet, FleetDecorator


@dataclass
class _RequestGroup:
    pending_devices: set[str] = field(default_factory=set)
    unread_replies: deque[tuple[str, Reply]] = field(default_factory=deque)


class BackgroundFleet(FleetDecorator):
    """Adds *background* requests, which the `Fleet` methods neither return nor cancel.

    Asynchronous training runs in the background, so that evaluation can use the same devices.
    """

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._foreground, self._background = _RequestGroup(), _RequestGroup()

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        self._send_to_group(self._foreground, requests)

    def iter_replies(self, timeout: float) -> Iterator[tuple[str, Reply]]:
        return self._iter_group_replies(self._foreground, timeout)

    def cancel_requests(self) -> None:
        self._foreground = _RequestGroup()

    def list_idle_devices(self) -> list[str]:
        """Return the ready devices that have no unread reply to a background request."""
        ready_devices = self._poll_ready_devices()
        replied_devices = {name for name, _ in self._background.unread_replies}
        return [name for name in ready_devices if name not in replied_devices]

    def send_background_requests(self, requests: Mapping[str, Request]) -> None:
        self._send_to_group(self._background, requests)

    def iter_background_replies(self, timeout: float) -> Iterator[tuple[str, Reply]]:
        """Behave as `iter_replies` does, for the background requests."""
        return self._iter_group_replies(self._background, timeout)

    def _poll_ready_devices(self) -> list[str]:
        """Return the ready devices, once any reply from them has been dispatched to its group."""
        ready_devices = list(self._fleet.list_ready_devices())
        for name, reply in self._fleet.iter_replies(0):
            self._dispatch_reply(name, reply)
        return ready_devices

    def _send_to_group(self, group: _RequestGroup, requests: Mapping[str, Request]) -> None:
        ready_devices = set(self._poll_ready_devices())
        requests = {name: request for name, request in requests.items() if name in ready_devices}
        # A ready device that is still listed as pending lost that request when it disconnected.
        self._foreground.pending_devices.difference_update(requests)
        self._background.pending_devices.difference_update(requests)
        group.pending_devices.update(requests)
        self._fleet.send_requests(requests)

    def _iter_group_replies(
        self, group: _RequestGroup, timeout: float
    ) -> Iterator[tuple[str, Reply]]:
        replies = self._fleet.iter_replies(timeout)
        while True:
            while group.unread_replies:
                yield group.unread_replies.popleft()
            if not group.pending_devices or (named_reply := next(replies, None)) is None:
                return
            self._dispatch_reply(*named_reply)

    def _dispatch_reply(self, name: str, reply: Reply) -> None:
        """Queue `reply` for the group that requested it. One to a cancelled request is dropped."""
        for group in (self._foreground, self._background):
            if name in group.pending_devices:
                group.pending_devices.remove(name)
                group.unread_replies.append((name, reply))
