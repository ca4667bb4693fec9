"""The other servers of the federation: their endpoints, and the status that each last reported."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mec_core.data.schema import DataSummary
from mec_core.job.config import Job
from mec_core.pki.identity import Endpoint, Identity

PEER_TIMEOUT_SECONDS = 5  # a peer whose status is older than this is considered offline
MAX_ENDPOINTS_PER_PEER = 2


class PeerClient(Protocol):
    """Best-effort calls to a peer. A failed call does not raise, because any peer may be down."""

    def collect_summaries(self, job: Job) -> Mapping[str, DataSummary]:
        """Return the data summaries of the peer's devices for `job`, by device name."""

    def fetch_device_status(self) -> Mapping[str, Mapping[str, Any]]:
        """Return the status of each device that is connected to the peer."""

    def download_weights(self, name: str, path: Path) -> None:
        """Write the upload `name` to `path`. After a failure, the file is empty or incomplete."""

    def request_diagnosis(self, device_name: str) -> str:
        """Return the checks of one of the peer's devices as JSON. This call raises `MecflError`."""


@dataclass(frozen=True)
class PeerStatus:
    client: PeerClient
    device_counts: Mapping[str, int]  # connected devices, by cluster
    training_jobs: Sequence[str]
    received_at: float  # time.monotonic()


class PeerDirectory:
    """Tracks the peers, and saves their endpoints and revocations in the server's identity file."""

    def __init__(
        self, identity_file: Path, get_local_endpoints: Callable[[], Sequence[Endpoint]]
    ) -> None:
        self.identity = Identity.load(identity_file)
        self.get_local_endpoints = get_local_endpoints
        self.statuses: dict[str, PeerStatus] = {}  # by server name
        self._identity_file, self._lock = identity_file, threading.Lock()

    def get_live_peers(self) -> dict[str, PeerStatus]:
        cutoff = time.monotonic() - PEER_TIMEOUT_SECONDS
        statuses = self.statuses.copy()  # replicator threads mutate the original
        return {name: status for name, status in statuses.items() if status.received_at > cutoff}

    def count_devices_by_peer(self, cluster: str) -> dict[str, int]:
        """Return how many devices of `cluster` are connected to each live peer."""
        peers = self.get_live_peers()
        return {name: status.device_counts.get(cluster, 0) for name, status in peers.items()}

    def is_training(self, job_name: str) -> bool:
        """Return whether any live peer is running rounds of the job."""
        return any(job_name in status.training_jobs for status in self.get_live_peers().values())

    def list_endpoints(self) -> tuple[Endpoint, ...]:
        """Return this server's endpoints, followed by the preferred endpoints of each peer."""
        endpoints, identity = list(self.get_local_endpoints()), self.identity
        for name in sorted(set(identity.server_names) - {endpoints[0].server}):
            known = [endpoint for endpoint in identity.endpoints if endpoint.server == name]
            endpoints += known[:MAX_ENDPOINTS_PER_PEER]
        return tuple(endpoints)

    def update_identity(
        self,
        advertised: Iterable[Endpoint] = (),
        reachable: Iterable[Endpoint] = (),
        revoked: Iterable[str] = (),
    ) -> None:
        """Record endpoints that peers advertised or that answered, and revoked server names."""
        with self._lock:
            identity = (
                self.identity.with_revoked_servers(revoked)
                .with_reported_endpoints(advertised)
                .with_preferred_endpoints(reachable)
            )
            if identity != self.identity:
                self.identity = identity
                identity.save(self._identity_file)
