"""Synthetic data sets."""

import numpy as np

from edge_agent.data.dataset import Dataset


def make_blobs(seed, row_count=200, feature_count=12, class_count=3):
    """Return linearly separable classes, whose centres do not depend on `seed`."""
    centres = np.random.default_rng(0).normal(size=(class_count, feature_count)) * 2
    rng = np.random.default_rng(seed)
    y = rng.integers(class_count, size=row_count)
    return Dataset((centres[y] + rng.normal(size=(row_count, feature_count))).astype(np.float32), y)
