"""Compares this server's site with the other sites that train one job."""

import time

from mec_core.job.config import Job
from mec_core.models.base import DELTA_FORMAT
from mec_server.aggregation.base import MIN_UPDATES_TO_SCREEN
from mec_server.replication.peer_directory import PeerDirectory
from mec_server.transport.connection_registry import ConnectionRegistry

# A smaller site continues alone once the larger ones have not trained for this long.
LARGER_SITE_TIMEOUT_SECONDS = 10.0
UNSCREENED_DEFENCES = "none", "fedavg"


def is_site_screening_enabled(job: Job) -> bool:
    """Screening needs weight deltas, and a model that a site's connected devices all train."""
    return (
        job.defence not in UNSCREENED_DEFENCES
        and job.family.update_format == DELTA_FORMAT
        and job.schedule == "sync"
        and not job.auto_cluster
    )


class SiteMonitor:
    """A site's *size* is the number of the cluster's devices that are connected to its server."""

    def __init__(
        self, job: Job, connections: ConnectionRegistry, peer_directory: PeerDirectory
    ) -> None:
        self._job, self._connections, self._peer_directory = job, connections, peer_directory
        self._is_enabled = is_site_screening_enabled(job)
        self._larger_site_trained_at = time.monotonic()

    def get_local_size(self) -> int:
        """Return 0 if sites are not screened, or the federation has a single server."""
        if not self._is_enabled or len(self._peer_directory.identity.server_names) < 2:
            return 0
        return self._connections.count_by_cluster()[self._job.cluster]

    def has_smaller_site(self) -> bool:
        """Return whether a live peer has fewer devices, and enough of them to train."""
        local_size = self.get_local_size()
        sizes = self._peer_directory.count_devices_by_peer(self._job.cluster).values()
        return any(MIN_UPDATES_TO_SCREEN <= size < local_size for size in sizes)

    def is_larger_site_training(self) -> bool:
        """Return whether a live peer with more devices trains the job, or may be about to."""
        if (local_size := self.get_local_size()) < MIN_UPDATES_TO_SCREEN:
            return False  # this server stands by instead
        larger_peers = [
            status
            for status in self._peer_directory.get_live_peers().values()
            if status.device_counts.get(self._job.cluster, 0) > local_size
        ]
        now = time.monotonic()
        if any(self._job.name in status.training_jobs for status in larger_peers):
            self._larger_site_trained_at = now
        return (
            bool(larger_peers) and now < self._larger_site_trained_at + LARGER_SITE_TIMEOUT_SECONDS
        )
