import numpy as np
import pytest

from mec_core.tasks.anomaly_calibration import compute_drift_limits, compute_thresholds


def test_a_cycle_has_a_finite_drift_limit_a_trend_almost_none_and_noise_does_not_drift():
    steps = np.arange(9000)
    values = np.c_[np.sin(steps / 100), steps, np.random.default_rng(0).normal(size=9000)]
    cycle, trend, noise = compute_drift_limits((values - values.mean(0)) / values.std(0), 30, 0.01)
    assert 4 < cycle < 10 and trend > 1000 and noise == 0


def test_only_a_short_log_gets_the_minimum_thresholds():
    statistics = np.random.default_rng(0).normal([0, 0, 1, 1], 0.1, size=(5000, 4))
    short, long = (
        compute_thresholds(statistics[:count], np.array([False, True]), count, 0.01)
        for count in (9, 5000)
    )
    assert short[:2].tolist() == [1, 3] and short[2:].min() > 0.6
    assert long == pytest.approx(0.302, rel=0.05)  # the normal quantile for 0.01 / 4
