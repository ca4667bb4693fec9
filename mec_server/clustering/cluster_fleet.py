"""A fleet restricted to the devices of one cluster."""

from collections.abc import Callable, Container, Sequence

from mec_server.rounds.fleet import Fleet, FleetDecorator


class ClusterFleet(FleetDecorator):
    """Lists only the ready devices that are in `get_members()`.

    `get_members` is called each time, so a newly assigned device takes part in the next round.
    Pending requests and traffic belong to `fleet`: concurrent loops need one `fleet` each.
    """

    def __init__(self, fleet: Fleet, get_members: Callable[[], Container[str]]) -> None:
        super().__init__(fleet)
        self._get_members = get_members

    def list_ready_devices(self) -> Sequence[str]:
        members = self._get_members()
        return [name for name in super().list_ready_devices() if name in members]
