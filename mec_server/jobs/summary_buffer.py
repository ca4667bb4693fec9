"""The data summaries from which an asynchronous job's schema is derived."""

import math
from collections.abc import Collection

from mec_core.data.schema import DataSummary
from mec_core.job.config import Job
from mec_server.clustering.cluster_fleet import ClusterFleet
from mec_server.initialisation.initial_checkpoint import collect_summaries
from mec_server.rounds.asynchronous import compute_default_buffer_size
from mec_server.rounds.fleet import Fleet, TooFewDevicesError


class SummaryBuffer:
    """Accumulates summaries over several attempts, from devices that are online at other times."""

    def __init__(self, job: Job, fleet: Fleet) -> None:
        self.summaries: dict[str, DataSummary] = {}
        self._job, self._fleet = job, fleet
        self._unusable_devices: set[str] = set()

    def require_full_buffer(self, members: Collection[str], server_count: int) -> None:
        """Ask the online members. Raise until as many have replied as a round needs."""
        new_devices = ClusterFleet(self._fleet, lambda: set(members) - self.summaries.keys())
        summaries, excluded = collect_summaries(self._job, new_devices)
        self.summaries = {n: s for n, s in {**self.summaries, **summaries}.items() if n in members}
        self._unusable_devices.update(excluded)
        usable_count = len(set(members) - (self._unusable_devices - self.summaries.keys()))
        default_size = compute_default_buffer_size(math.ceil(usable_count / server_count))
        required_count = self._job.buffer_size or default_size
        if len(self.summaries) < required_count:
            cause = f" ({min(excluded)}: {excluded[min(excluded)]})" if excluded else ""
            raise TooFewDevicesError(
                f"{len(self.summaries)} of {required_count} devices have described their data"
                f"{cause}; if no other device will come online, lower buffer_size"
            )
