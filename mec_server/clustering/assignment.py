"""Creating a job's automatic clusters at its start, and assigning devices that connect later.

RAFL screens the fleet and then clusters it. Here the order is reversed, because outlier detection
would reject a minority application. Each group is screened separately, and its accepted devices,
the cluster's *core*, define its centroids.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from mec_core.messages import Update
from mec_core.tensors.state import ComponentState, StatefulComponent, restore_state
from mec_core.tensors.weights import Array, Layout
from mec_server.aggregation.base import Defence, RoundUpdates
from mec_server.clustering.distance import compute_class_spacing, find_duplicate_centroids
from mec_server.clustering.linkage import (
    MIN_CLUSTER_SIZE,
    assign_to_clusters,
    find_mergeable_clusters,
    run_average_linkage,
)
from mec_server.clustering.probe import (
    ClassCentroids,
    build_probe_checkpoint,
    collect_probe_updates,
    compute_class_centroids,
)
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.client_selection import require_min_devices
from mec_server.rounds.fleet import Fleet, QuorumNotReachedError

MAX_LINKAGE_DEVICES = 400  # linkage takes cubic time, so a larger fleet is sampled


@dataclass(eq=False)
class ClusterAssignment(StatefulComponent):
    """The cluster index of each device. The number of clusters, `len(self)`, never changes."""

    state_prefix: ClassVar[str] = "clusters.v1"

    cluster_by_device: Mapping[str, int] = field(default_factory=dict)
    centroids: ClassCentroids = field(
        default_factory=lambda: ClassCentroids(np.zeros((0, 0)), np.zeros((0, 0, 0)))
    )
    class_spacing: Array = field(default_factory=lambda: np.zeros(0))  # for each cluster

    def __len__(self) -> int:
        return len(self.centroids)

    @classmethod
    def from_state(cls, state: ComponentState) -> "ClusterAssignment | None":
        """Return the assignment in a checkpoint's `state`, or None if it has none."""
        assignment = cls()
        return assignment if restore_state(assignment, state) else None

    def get_members(self, cluster_index: int) -> frozenset[str]:
        items = self.cluster_by_device.items()
        return frozenset(name for name, index in items if index == cluster_index)

    def state_dict(self) -> ComponentState:
        names = "\n".join(self.cluster_by_device).encode()  # a valid name has no line break
        return {
            "names": np.frombuffer(names, np.uint8),
            "places": np.array(list(self.cluster_by_device.values()), np.int64),
            "counts": self.centroids.counts,
            "means": self.centroids.means,
            "spacing": self.class_spacing,
        }

    def load_state_dict(self, state: ComponentState) -> None:
        names = state["names"].tobytes().decode().splitlines()
        self.cluster_by_device = dict(zip(names, state["places"].tolist(), strict=True))
        self.centroids = ClassCentroids(state["counts"], state["means"])
        self.class_spacing = state["spacing"]


def create_clusters(
    checkpoint: Checkpoint, fleet: Fleet, defence: Defence, secret_seed: int
) -> ClusterAssignment:
    """Probe the ready devices and cluster them. After `TooFewDevicesError`, retry the call."""
    job, probe = checkpoint.plan.job, build_probe_checkpoint(checkpoint)
    ready_devices = fleet.list_ready_devices()
    require_min_devices(job, ready_devices)
    order = np.random.default_rng(secret_seed).permutation(len(ready_devices))
    sample = [ready_devices[index] for index in sorted(order[:MAX_LINKAGE_DEVICES].tolist())]
    updates = collect_probe_updates(probe, fleet, sample)
    if len(updates) < max(job.quorum * len(sample), min(job.min_devices, len(sample))):
        raise QuorumNotReachedError(
            f"{len(updates)} of {len(sample)} devices answered the probe for automatic clusters; "
            f"bring more online, or lower quorum ({job.quorum}) or min_devices ({job.min_devices})"
        )
    min_size = max(MIN_CLUSTER_SIZE, job.min_devices)
    assignment = _group_updates(updates, probe.plan.layout, defence, secret_seed, min_size)
    other_devices = sorted(set(ready_devices) - set(sample))
    return _assign_devices(assignment, probe, fleet, secret_seed, other_devices)


def assign_new_devices(
    assignment: ClusterAssignment, checkpoint: Checkpoint, fleet: Fleet, secret_seed: int
) -> ClusterAssignment:
    """Probe and assign the ready devices that have no cluster.

    A device that sends no valid update stays unassigned until the next call. If no device is
    assigned, the result is `assignment` itself.
    """
    assigned = assignment.cluster_by_device
    new_devices = [name for name in fleet.list_ready_devices() if name not in assigned]
    if not new_devices:
        return assignment
    probe = build_probe_checkpoint(checkpoint)
    return _assign_devices(assignment, probe, fleet, secret_seed, new_devices)


def _group_updates(
    updates: Sequence[Update], layout: Layout, defence: Defence, secret_seed: int, min_size: int
) -> ClusterAssignment:
    """Run linkage, screen each group, then merge or drop clusters until none needs it."""
    centroids = compute_class_centroids(updates, layout, secret_seed)
    class_spacing = compute_class_spacing(centroids)
    is_duplicate = find_duplicate_centroids(centroids)

    def select_core(rows: Sequence[int]) -> list[int]:
        group_updates = RoundUpdates([updates[row] for row in rows], layout, 1, secret_seed, {})
        verdicts = zip(rows, defence.screen(group_updates).verdicts, strict=True)
        core = [row for row, verdict in verdicts if verdict.accepted and not is_duplicate[row]]
        # A wholly rejected group keeps its cluster, where it cannot affect other devices.
        return core or [rows[0]]

    groups = [sorted(rows) for rows in run_average_linkage(centroids, class_spacing)]
    cores = [select_core(rows) for rows in groups if len(rows) >= min_size] or groups[:1]
    while True:
        cores.sort(key=len, reverse=True)
        clusters = _pool_centroids([centroids[rows] for rows in cores])
        median_spacing = np.array([np.median(class_spacing[rows]) for rows in cores])
        indices = assign_to_clusters(centroids, clusters, median_spacing)
        sizes = Counter(indices)
        smallest = min(range(len(cores)), key=sizes.__getitem__)
        if pair := find_mergeable_clusters(clusters, median_spacing):
            cores[pair[0]] += cores.pop(pair[1])
        elif len(cores) > 1 and sizes[smallest] < min_size:
            del cores[smallest]
        else:
            cluster_by_device = dict(zip((u.sender for u in updates), indices, strict=True))
            return ClusterAssignment(cluster_by_device, clusters, median_spacing)


def _assign_devices(
    assignment: ClusterAssignment,
    probe: Checkpoint,
    fleet: Fleet,
    secret_seed: int,
    device_names: Sequence[str],
) -> ClusterAssignment:
    new_entries: dict[str, int] = {}
    for start in range(0, len(device_names), MAX_LINKAGE_DEVICES):
        batch = device_names[start : start + MAX_LINKAGE_DEVICES]
        updates = collect_probe_updates(probe, fleet, batch)
        centroids = compute_class_centroids(updates, probe.plan.layout, secret_seed)
        indices = assign_to_clusters(centroids, assignment.centroids, assignment.class_spacing)
        new_entries.update(zip((update.sender for update in updates), indices, strict=True))
    if not new_entries:
        return assignment
    return replace(assignment, cluster_by_device={**assignment.cluster_by_device, **new_entries})


def _pool_centroids(groups: Sequence[ClassCentroids]) -> ClassCentroids:
    """Return a row for each group: its pooled means, and the mean of its non-zero class counts."""
    counts, means = [], []
    for group in groups:
        totals = group.counts.sum(axis=0)
        counts.append(totals / np.maximum(np.count_nonzero(group.counts, axis=0), 1))
        means.append(np.einsum("rc,rcs->cs", group.counts / np.maximum(totals, 0.5), group.means))
    return ClassCentroids(np.array(counts), np.array(means, np.float32))
