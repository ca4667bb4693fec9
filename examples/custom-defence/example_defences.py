"""Two defences: the simplest form, and one that rejects updates and keeps state."""

import numpy as np

from mec_server.aggregation.base import Defence, ScreeningResult, Verdict
from mec_server.aggregation.mean import aggregate_fedavg


def aggregate_clipped_median(updates, example_counts):
    """Clip each row of `updates` to the median norm, and take the median of each coordinate."""
    norms = np.linalg.norm(updates, axis=1, keepdims=True)
    clipped = updates * np.minimum(1, np.median(norms) / np.maximum(norms, 1e-12))
    return np.median(clipped, axis=0)


def screen_by_cosine(round_updates):
    """Reject an update that points away from a moving mean of the rounds' median updates."""
    updates = np.stack([update.delta.decode() for update in round_updates.updates])
    reference = 0.5 * round_updates.state.get("reference", 0) + np.median(updates, axis=0)
    norms = np.linalg.norm(updates, axis=1) * np.linalg.norm(reference)
    cosines = updates @ reference / np.maximum(norms, 1e-12)
    verdicts = [Verdict(c >= 0, "opposes the moving median", {"cosine": c}) for c in cosines]
    return ScreeningResult(verdicts, {"reference": reference})


cosine_filter = Defence(screen_by_cosine, aggregate_fedavg)
