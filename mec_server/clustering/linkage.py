"""Agglomerative clustering of class centroids. Only a conflict keeps two groups separate."""

import numpy as np

from mec_core.tensors.weights import Array
from mec_server.clustering.distance import (
    compute_mean_distance,
    compute_pairwise_distance,
    find_duplicate_centroids,
)
from mec_server.clustering.probe import ClassCentroids

MIN_CLUSTER_SIZE = 3  # a smaller group is taken for outliers, not for an application
MIN_CONSTRAINT_FRACTION = 0.05  # of the devices, for a group's conflicts to become constraints
CLASS_MATCH_FRACTION = 0.25  # of the tolerance, within which two pooled classes are the same
COMPATIBLE_TIE_MARGIN = 0.1  # compatible clusters are tied if their costs differ by less
UNTRUSTED_TIE_FACTOR = 1.5  # for an untrusted device, if their costs are within this factor


def run_average_linkage(centroids: ClassCentroids, class_spacing: Array) -> list[list[int]]:
    """Merge the closest groups until all pairs conflict. Return their rows, largest group first.

    Groups that share no class cannot conflict, and merge last, by their mean distance. A conflict
    between two large groups becomes a cannot-link constraint that survives later merges. Otherwise
    colluding devices between two applications could dilute the conflict.
    """
    spacing = np.minimum.outer(class_spacing, class_spacing)
    distance = compute_pairwise_distance(centroids, centroids, spacing)
    mean_distances = compute_mean_distance(centroids, centroids)
    no_constraints = np.zeros_like(distance.observed)
    sums = np.stack([distance.observed, distance.tolerance, mean_distances, no_constraints])
    groups = [[row] for row in range(len(centroids))]
    while len(groups) > 1:
        observed, tolerance, mean_distances, constraints = sums
        sizes = np.array([len(group) for group in groups])
        costs = _compute_costs(observed, tolerance, mean_distances / np.outer(sizes, sizes))
        is_large = sizes >= max(MIN_CLUSTER_SIZE, MIN_CONSTRAINT_FRACTION * len(centroids))
        constraints += np.isinf(costs) & np.outer(is_large, is_large)
        costs[(constraints > 0) | np.eye(len(groups), dtype=bool)] = np.inf
        if np.isinf(costs.min()):
            break
        target, source = sorted(divmod(int(costs.argmin()), len(groups)))
        groups[target] += groups.pop(source)
        sums[:, target] += sums[:, source]
        sums[:, :, target] += sums[:, :, source]
        sums = np.delete(np.delete(sums, source, axis=1), source, axis=2)
    return sorted(groups, key=len, reverse=True)


def find_mergeable_clusters(
    clusters: ClassCentroids, class_spacing: Array
) -> tuple[int, int] | None:
    """Return the indices of two clusters that match on most of their shared classes, if any.

    A backdoor alters one class. If that split a cluster, it would isolate the honest devices that
    hold the class.
    """
    spacing = np.minimum.outer(class_spacing, class_spacing)
    votes = np.zeros((len(clusters), len(clusters)))
    for label in range(clusters.counts.shape[1]):
        one_class = ClassCentroids(clusters.counts[:, [label]], clusters.means[:, [label]])
        distance = compute_pairwise_distance(one_class, one_class, spacing)
        votes += np.sign(CLASS_MATCH_FRACTION * distance.tolerance - distance.observed)
    first, second = divmod(int(np.triu(votes, 1).argmax()), len(clusters))
    return (first, second) if first < second and votes[first, second] > 0 else None


def assign_to_clusters(
    devices: ClassCentroids, clusters: ClassCentroids, class_spacing: Array
) -> list[int]:
    """Return each device's closest compatible cluster or, if none is compatible, its closest.

    The lowest index wins a tie, so colluding devices cannot attract a device by copying the
    classes that it holds.
    """
    distance = compute_pairwise_distance(devices, clusters, class_spacing)
    mean_distances = compute_mean_distance(devices, clusters)
    costs = _compute_costs(distance.observed, distance.tolerance, mean_distances)
    is_outlier = np.isinf(costs).all(axis=1)
    costs[is_outlier] = distance.observed[is_outlier] / distance.tolerance[is_outlier]
    min_costs = costs.min(axis=1, keepdims=True)
    indices = (costs <= min_costs + np.where(costs < 1, COMPATIBLE_TIE_MARGIN, 0)).argmax(axis=1)

    # Spread outliers and duplicates evenly: together, they could be the majority of a cluster.
    is_untrusted = is_outlier | find_duplicate_centroids(devices)
    trusted_counts = np.bincount(indices[~is_untrusted], minlength=len(clusters)) + 1
    untrusted_counts = np.zeros(len(clusters))
    for row in np.flatnonzero(is_untrusted):
        is_tied = costs[row] <= UNTRUSTED_TIE_FACTOR * min_costs[row]
        indices[row] = np.where(is_tied, (untrusted_counts + 1) / trusted_counts, np.inf).argmin()
        untrusted_counts[indices[row]] += 1
    return [int(index) for index in indices]


def _compute_costs(observed: Array, tolerance: Array, mean_distances: Array) -> Array:
    """Return under 1 for a compatible pair, 1 to 2 with no shared class, and ∞ for a conflict."""
    ratios: Array = observed / np.maximum(tolerance, 1e-30)
    shared_class_costs = np.where(ratios < 1, ratios, np.inf)
    return np.where(tolerance > 0, shared_class_costs, 1 + mean_distances / (1 + mean_distances))
