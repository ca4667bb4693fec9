"""An operator's client for studies. A study is stored on one server, which the client locates."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import grpc

from mec_core.errors import MecflError
from mec_core.network.addresses import parse_address
from mec_core.network.endpoints import iter_candidate_endpoints
from mec_core.pki.identity import Identity
from mec_core.wire.file_transfer import write_chunks
from mec_core.wire.transport import is_connection_error, open_channel
from mec_core.wire.v1.operator_pb2 import Text
from mec_core.wire.v1.study_pb2 import TrialRequest
from mec_core.wire.v1.study_pb2_grpc import StudiesStub
from mec_server.tuning.config import StudyConfig
from mecfl.client import CALL_TIMEOUT_SECONDS, Client, poll_until_done
from mecfl.connection import ServerUnreachableError

POLL_INTERVAL_SECONDS = 0.5
DEFAULT_HOLDOUT = 0.2  # half to score the trials, and half to test the chosen one

_T = TypeVar("_T")


def parse_fleet_study(keys: Mapping[str, Any], origin: str = "the study") -> StudyConfig:
    """Parse a study's keys, with the defaults for a real fleet."""
    return StudyConfig.from_keys({"holdout": DEFAULT_HOLDOUT, **keys}, origin)


class StudyClient(Client):
    _study_server = ""  # the server on which a study was last found
    # From the latest status, since the login file may not list servers that joined later.
    _addresses_by_server: Mapping[str, list[str]] = {}

    def __enter__(self) -> "StudyClient":
        return self

    def start_study(self, config: StudyConfig) -> str:
        """Start or resume a study, and return the server's message.

        A new study goes to the server with the most online devices of its cluster.
        """
        if self._find_study(config.name) is None:
            self._study_server = self._choose_server(config.cluster)
        request = Text(text=config.to_json().decode())
        return self._call_server(
            self._study_server, lambda stub: stub.Start(request, timeout=CALL_TIMEOUT_SECONDS)
        ).text

    def stop_study(self, name: str) -> str:
        """Stop a study, and return the server's message."""
        self.get_study(name)
        request = Text(text=name)
        return self._call_server(
            self._study_server, lambda stub: stub.Stop(request, timeout=CALL_TIMEOUT_SECONDS)
        ).text

    def get_study(self, name: str) -> dict[str, Any]:
        """Return a study's status. Raises if no online server has it."""
        if (status := self._find_study(name)) is None:
            raise MecflError(f"no reachable server has a study named {name!r}; see `mecfl status`")
        return status

    def follow_study(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield a study's status repeatedly until it is done. Raises if it stops or fails."""

        def poll_status() -> dict[str, Any]:
            status = self._fetch_status(self._study_server, name) if self._study_server else None
            return status or self.get_study(name)

        for status in poll_until_done(poll_status, POLL_INTERVAL_SECONDS):
            yield status
            if status["state"] in ("stopped", "failed"):
                detail = status["detail"] or "the same command resumes it"
                raise MecflError(f"{name} {status['state']}: {detail}")

    def wait_for_deployment(self, request_id: str) -> dict[str, Any]:
        """Return a deployment's status once the online boards serve it, or it is rejected."""
        while not (status := self.view("deployment", request_id))["settled"]:
            time.sleep(POLL_INTERVAL_SECONDS)
        return dict(status)

    def download_trial(self, name: str, trial_number: int, path: Path) -> None:
        """Write a trial's checkpoint to `path`. Number 0 means the chosen trial."""
        self.get_study(name)
        request = TrialRequest(study=name, trial=trial_number)
        self._call_server(
            self._study_server, lambda stub: write_chunks(stub.Download(request), path)
        )

    def _choose_server(self, cluster: str) -> str:
        status = self.status()
        device_counts = Counter(
            device["server"]
            for device in status["devices"]
            if device["online"] and device["cluster"] == cluster
        )
        servers: list[str] = [server["name"] for server in status["servers"] if server["online"]]
        return max(servers, key=device_counts.__getitem__)

    def _find_study(self, name: str) -> dict[str, Any] | None:
        """Query each online server, and remember the one that has the study."""
        servers = self.status()["servers"]
        self._addresses_by_server = {server["name"]: server["addresses"] for server in servers}
        for server in servers:
            if server["online"] and (status := self._fetch_status(server["name"], name)):
                self._study_server = server["name"]
                return status
        return None

    def _fetch_status(self, server: str, name: str) -> dict[str, Any] | None:
        reply = self._call_server(
            server, lambda stub: stub.Show(Text(text=name), timeout=CALL_TIMEOUT_SECONDS)
        )
        return dict(json.loads(reply.text)) if reply.text else None

    def _call_server(self, server: str, call: Callable[[StudiesStub], _T]) -> _T:
        """Run `call` on the first endpoint of `server` that accepts a connection."""
        identity = Identity.load(self._path)
        addresses = [parse_address(address) for address in self._addresses_by_server[server]]
        endpoints = iter_candidate_endpoints(
            identity, [server], addresses, include_other_servers=False
        )
        with closing(endpoints):
            for endpoint in endpoints:
                with open_channel(endpoint, identity) as channel:
                    try:
                        return call(StudiesStub(channel))
                    except grpc.RpcError as error:
                        if not is_connection_error(error):
                            raise MecflError(error.details()) from None
        raise ServerUnreachableError(
            f"server {server}, which may hold the study, is unreachable; start it"
        )
