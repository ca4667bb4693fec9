"""The distance between two devices, measured on the classes that both hold.

Label skew changes which classes a device holds, but not their centroids. Within one application, a
class's centroids therefore differ only by sampling error. Between applications, they differ by
about as much as the centroids of two different classes.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from mec_core.tensors.weights import Array
from mec_server.clustering.probe import ClassCentroids

SAMPLING_TOLERANCE = 2.0  # times the largest expected squared sampling error
DRIFT_TOLERANCE = 0.5  # times the class spacing: a centroid's variation within one application
DUPLICATE_TOLERANCE = 0.01  # times the squared sampling error


@dataclass(frozen=True)
class PairwiseDistance:
    """For each pair, sums over the shared classes. Both are also additive over pairs.

    A pair is *compatible* if `observed < tolerance`, and otherwise *conflicts*.
    """

    observed: Array  # precision-weighted squared distances between centroids
    tolerance: Array  # 0 if the pair shares no class


def compute_pairwise_distance(
    left: ClassCentroids, right: ClassCentroids, class_spacing: Array
) -> PairwiseDistance:
    """Compare each row of `left` with each row of `right`; `class_spacing` is broadcast.

    The expected squared distance between means of m and n unit-variance examples is 1/m + 1/n. A
    class is weighted by its inverse, the precision, so that classes with few examples count little.
    """
    observed, shared_counts, precision_sums = np.zeros((3, len(left), len(right)))
    for label in range(left.counts.shape[1]):
        rows, columns = (np.flatnonzero(side.counts[:, label]) for side in (left, right))
        pairs = np.ix_(rows, columns)
        precision = 1 / np.add.outer(1 / left.counts[rows, label], 1 / right.counts[columns, label])
        distances = _compute_squared_distances(left.means[rows, label], right.means[columns, label])
        observed[pairs] += precision * distances
        precision_sums[pairs] += precision
        shared_counts[pairs] += 1
    drift = DRIFT_TOLERANCE * class_spacing * precision_sums
    return PairwiseDistance(observed, SAMPLING_TOLERANCE * shared_counts + drift)


def compute_class_spacing(centroids: ClassCentroids) -> Array:
    """Return the squared distance from each device's largest class to other classes in the fleet.

    Each device contributes one other class, and the lower quartile is taken, so neither a distant
    application nor a malicious minority can increase the result.
    """
    rows = np.arange(len(centroids))
    largest, second_largest = np.argsort(-centroids.counts, axis=1, kind="stable")[:, :2].T
    class_spacing = np.zeros(len(centroids))
    for row, label in enumerate(largest):
        other_labels = np.where(largest == label, second_largest, largest)
        other_means = centroids.means[rows, other_labels][centroids.counts[rows, other_labels] > 0]
        if len(other_means):
            distances = _compute_squared_distances(centroids.means[row, label][None], other_means)
            class_spacing[row] = np.quantile(distances, 0.25)
    return class_spacing


def compute_mean_distance(left: ClassCentroids, right: ClassCentroids) -> Array:
    """Return the squared distances between means over all classes, for pairs that share none."""
    return _compute_squared_distances(_average_classes(left), _average_classes(right))


def find_duplicate_centroids(centroids: ClassCentroids) -> Array:
    """Mark the rows that are closer to an earlier row than two independent samples could be."""
    example_counts = centroids.counts.sum(axis=1, keepdims=True)
    is_close = compute_mean_distance(centroids, centroids) * example_counts < DUPLICATE_TOLERANCE
    duplicate_mask: Array = np.tril(is_close, -1).any(axis=1)
    return duplicate_mask


def _average_classes(centroids: ClassCentroids) -> Array:
    frequencies = centroids.counts / np.maximum(centroids.counts.sum(axis=1, keepdims=True), 1)
    means: Array = np.einsum("rc,rcs->rs", frequencies, centroids.means)
    return means


def _compute_squared_distances(left: Array, right: Array) -> Array:
    squared_distances: Array = cdist(left, right, "sqeuclidean")
    return squared_distances
