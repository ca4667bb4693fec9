"""Statistical assertions."""

import numpy as np
import pytest
from scipy import stats


def assert_gaussian(samples, standard_deviation):
    """`samples` has one column per coordinate. Each check fails by chance with probability 1e-7."""
    squares = np.square(samples / standard_deviation).sum(axis=0)
    low, high = stats.chi2.ppf([1e-7 / squares.size, 1 - 1e-7 / squares.size], len(samples))
    assert low < squares.min() and squares.max() < high
    assert stats.kstest(samples.ravel() / standard_deviation, "norm").pvalue > 1e-7
    assert np.std(samples) == pytest.approx(standard_deviation, rel=5.5 / (2 * samples.size) ** 0.5)
