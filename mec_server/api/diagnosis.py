"""`mecfl doctor DEVICE`: has a device run its checks, and validates what it reports."""

import json
import time
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from mec_core.base_model import FrozenModel
from mec_core.errors import MecflError, ProtocolError
from mec_core.validation import sanitise_text
from mec_core.wire.v1 import agent_pb2 as pb
from mec_server.federation.registry import FederationRegistry
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.transport.connection_registry import ConnectionRegistry

TIMEOUT_SECONDS = 570  # longer than the agent's own limit
POLL_INTERVAL_SECONDS = 0.1
MAX_CHECK_COUNT = 50


class CheckResult(FrozenModel):
    check: Annotated[str, AfterValidator(lambda text: sanitise_text(text, 40))]
    result: Literal["ok", "warning", "failed"]
    detail: Annotated[str, AfterValidator(lambda text: sanitise_text(text, 1000))]


_RESULTS_ADAPTER: TypeAdapter[list[CheckResult]] = TypeAdapter(
    Annotated[list[CheckResult], Field(min_length=1, max_length=MAX_CHECK_COUNT)]
)


def request_diagnosis(
    name: str,
    registry: FederationRegistry,
    connections: ConnectionRegistry,
    peer_directory: PeerDirectory,
    is_call_active: Callable[[], bool],
) -> str:
    """Return the checks of device `name` as JSON, through the server that it is connected to."""
    if registry.get_member(name).subject.role != "device":
        raise MecflError(f"{name} is not a device; `mecfl devices` lists the devices")
    if name not in connections.connections:
        for peer in peer_directory.get_live_peers().values():
            if name in peer.client.fetch_device_status():
                return peer.client.request_diagnosis(name)
    return request_local_diagnosis(name, connections, is_call_active)


def request_local_diagnosis(
    name: str, connections: ConnectionRegistry, is_call_active: Callable[[], bool]
) -> str:
    """Return the checks of a device that is connected to this server, as JSON."""
    remedy = "run `edge-agent doctor` on the board"
    if (connection := connections.connections.get(name)) is None:
        raise MecflError(f"{name} is offline; check its power and network, or {remedy}")
    connection.last_diagnosis = None
    connection.send_frame(pb.ServerFrame(diagnose=pb.Diagnose()))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (results_json := connection.last_diagnosis) is None:
        if connections.connections.get(name) is not connection:
            raise MecflError(f"{name} disconnected during its checks; try again, or {remedy}")
        if time.monotonic() > deadline or not is_call_active():
            raise MecflError(f"{name} did not report in {TIMEOUT_SECONDS} s; {remedy}")
        time.sleep(POLL_INTERVAL_SECONDS)
    try:
        results = _RESULTS_ADAPTER.validate_json(results_json)
    except ValidationError:
        raise ProtocolError(f"{name} sent a malformed report; {remedy}") from None
    return json.dumps({"checks": [result.model_dump() for result in results]})
