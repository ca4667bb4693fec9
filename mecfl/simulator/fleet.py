"""The `Fleet` interface over request handlers in this process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from edge_agent.worker.request_handler import RequestHandler
from mec_core.messages import EvaluateRequest, Reply, Request, TrainRequest, Update
from mec_server.rounds.fleet import Fleet, TrafficStats


class DeviceCall(NamedTuple):
    """One step of a device: answering `request`, or masking its earlier `unmasked_reply`."""

    request: Request
    unmasked_reply: Reply | None = None


class SimulatedFleet(Fleet):
    """Computes the replies inside `send_requests`, so no request ever times out.

    `transform_updates` receives all updates of one call, as colluding attackers would, and returns
    replacements. Traffic counts the bytes of models and updates, without message headers.
    """

    def __init__(
        self,
        participants: Mapping[str, RequestHandler],
        transform_updates: Callable[[list[Update]], list[Update]] = list,
    ) -> None:
        self.participants = dict(participants)
        self.transform_updates = transform_updates
        self._unread_replies: dict[str, Reply] = {}
        self._traffic = TrafficStats()

    def list_ready_devices(self) -> Sequence[str]:
        return sorted(name for name in self.participants if name not in self._unread_replies)

    def send_requests(self, requests: Mapping[str, Request]) -> None:
        requests = {
            name: request
            for name, request in requests.items()
            if name in self.participants and name not in self._unread_replies
        }
        replies = self._compute_replies(requests)
        for request in requests.values():
            if isinstance(request, TrainRequest | EvaluateRequest):
                self._traffic.byte_count += request.model.byte_count
        for reply in replies.values():
            if isinstance(reply, Update):
                self._traffic.byte_count += reply.delta.data.nbytes
        self._unread_replies |= replies

    def iter_replies(self, timeout: float) -> Iterator[tuple[str, Reply]]:
        while self._unread_replies:
            name = next(iter(self._unread_replies))
            yield name, self._unread_replies.pop(name)

    def cancel_requests(self) -> None:
        self._unread_replies.clear()

    def drain_traffic(self) -> TrafficStats:
        traffic, self._traffic = self._traffic, TrafficStats()
        return traffic

    def _compute_replies(self, requests: Mapping[str, Request]) -> dict[str, Reply]:
        """Apply `transform_updates` before masking, as a malicious device would."""
        replies = self._run_calls({name: DeviceCall(request) for name, request in requests.items()})
        if updates := [reply for reply in replies.values() if isinstance(reply, Update)]:
            replies |= {update.sender: update for update in self.transform_updates(updates)}
        masking_calls = {
            name: DeviceCall(request, replies[name])
            for name, request in requests.items()
            if _requires_masking(request)
        }
        return replies | self._run_calls(masking_calls)

    def _run_calls(self, calls: Mapping[str, DeviceCall]) -> dict[str, Reply]:
        replies = {}
        for name, (request, unmasked_reply) in calls.items():
            handler = self.participants[name]
            if unmasked_reply is not None:
                replies[name] = handler.mask_reply(request, unmasked_reply)
            elif _requires_masking(request):
                replies[name] = handler.compute_unmasked_reply(request)
            else:
                replies[name] = handler.handle_request(request)
        return replies


def _requires_masking(request: Request) -> bool:
    return isinstance(request, TrainRequest) and bool(request.encrypted_shares)
