"""The data of a series' plots: a forecast's error by horizon, and a histogram of anomaly scores."""

import math
from typing import Any

import numpy as np

from mec_core.tensors.weights import Array

MIN_PRESENT_SUM = 1e-9  # a smaller, false sum could make a quotient overflow
HORIZON_BIN_COUNT = 24
# Per bin: the fraction of values present, and the squared errors of the model and the baseline.
HORIZON_SUM_COUNT = 3 * HORIZON_BIN_COUNT


def sum_errors_by_horizon(errors: Array, baseline_errors: Array) -> list[float]:
    """Return `HORIZON_SUM_COUNT` sums over the windows of the mean per target and step.

    The arrays have the shape (windows, targets, horizon), and NaN where a target is missing.
    """
    bin_starts = _get_bin_starts(errors.shape[2])
    terms = ~np.isnan(baseline_errors), errors**2, baseline_errors.astype(float) ** 2
    sums = np.zeros((len(terms), HORIZON_BIN_COUNT))
    for index, term in enumerate(terms):
        sums[index, : len(bin_starts)] = np.add.reduceat(np.nansum(term, (0, 1)), bin_starts)
    return [float(value) for value in sums.ravel() / errors[0].size]


def list_horizon_errors(sums: Array, horizon: int) -> list[dict[str, Any]]:
    """Return a row for each range of steps, from pooled results of `sum_errors_by_horizon`."""
    bin_edges = [*_get_bin_starts(horizon), horizon]
    bins = zip(bin_edges, bin_edges[1:], sums.reshape(3, -1).T.tolist(), strict=False)
    return [
        {"first_step": start + 1, "last_step": stop}
        | {"scaled_mse": error / present, "baseline_scaled_mse": baseline_error / present}
        for start, stop, (present, error, baseline_error) in bins
        if present > MIN_PRESENT_SUM
    ]


def list_score_bins(histogram: Array, max_log2_score: float) -> list[dict[str, Any]]:
    """Return a row for each bin from the first to the last that has a window.

    `histogram` has the numbers of normal and anomalous windows, in bins that divide log₂(score)
    evenly between ±`max_log2_score`. The outermost bins include all scores beyond them.
    """
    counts = np.rint(histogram).astype(int)
    edges = np.exp2(np.linspace(-max_log2_score, max_log2_score, len(counts) + 1)).round(6).tolist()
    if not (indices := np.flatnonzero(counts.any(1)).tolist()):
        return []
    return [
        {"low": edges[index], "high": edges[index + 1]}
        | {"normal": int(counts[index, 0]), "anomalous": int(counts[index, 1])}
        for index in range(indices[0], indices[-1] + 1)
    ]


def _get_bin_starts(horizon: int) -> list[int]:
    return list(range(0, horizon, math.ceil(horizon / HORIZON_BIN_COUNT)))
