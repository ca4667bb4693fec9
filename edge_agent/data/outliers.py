"""Finds spikes and undeclared missing-value codes, so that they do not determine the scaling."""

import math

import numpy as np

from mec_core.tensors.weights import Array

MAX_SAMPLE_ROW_COUNT = 20_000
MAX_SAMPLE_CELL_COUNT = 1 << 21
MIN_DISTINCT_COUNT = 10  # below this, a column is a flag or a setting and has no quantiles
TRIMMED_FRACTION = 0.05
FENCE_FACTOR = 3  # in widths of the trimmed range: about 11 standard deviations of a Gaussian
DISCRETE_FENCE_FACTOR = 100


def sample_rows(x: Array) -> Array:
    """Return evenly spaced rows of the table or array `x`."""
    row_count = max(100, min(MAX_SAMPLE_ROW_COUNT, MAX_SAMPLE_CELL_COUNT // math.prod(x.shape[1:])))
    return np.array(x[:: math.ceil(len(x) / row_count)])


def compute_fences(values: Array) -> tuple[float, float]:
    """Return the bounds outside which a value is an outlier (Tukey's fences).

    The quantiles are those of the distinct values. A code is then one value however often it
    occurs, and a column that is mostly zero keeps the range of its other values.
    """
    distinct = np.unique(values[np.isfinite(values)]).astype(float)
    if len(distinct) >= MIN_DISTINCT_COUNT:
        trimmed_count = math.ceil(TRIMMED_FRACTION * len(distinct))
        low, high = distinct[trimmed_count], distinct[-1 - trimmed_count]
        return low - FENCE_FACTOR * (high - low), high + FENCE_FACTOR * (high - low)
    if len(distinct) < 2:
        return -math.inf, math.inf
    candidates = [part for part in (distinct[1:], distinct[:-1], distinct) if len(part) > 1]
    inliers = min(candidates, key=np.ptp)
    margin = DISCRETE_FENCE_FACTOR * np.ptp(inliers)
    return inliers[0] - margin, inliers[-1] + margin


def find_suspected_code(values: Array) -> float | None:
    """Return a repeated, isolated minimum or maximum, such as -200 among positive readings."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) < MIN_DISTINCT_COUNT:
        return None
    low, high = compute_fences(distinct)
    is_isolated_negative = distinct[1] >= 0 > distinct[0] + np.ptp(distinct[1:]) / 10
    for index, is_isolated in (0, is_isolated_negative), (-1, False):
        is_outlier = is_isolated or not low <= distinct[index] <= high
        if is_outlier and counts[index] >= 3 and distinct[index] != 0:
            return float(distinct[index])
    return None


def describe_outliers(name: str, values: Array) -> str:
    """Return a note for the owner about the column `name`, or an empty string."""
    if (code := find_suspected_code(values)) is not None:
        return (
            f"column {name!r}: {code:.8g} looks like a code for a missing value; "
            f"if it is, give --missing={code:.8g}"
        )
    low, high = compute_fences(values)
    if len(outliers := values[(values < low) | (values > high)]):
        return f"column {name!r} has outliers, such as {outliers[0]:.8g}"
    return ""
