"""The probe: one training request whose update gives a device's centroid of each class.

An ordinary update depends both on the classes' features and on their frequencies, so it cannot
distinguish label skew from a different application. The probe is a linear model that predicts, with
probability 1, an extra class that no device holds. Each example then adds itself to its class's row
of weights and 1 to that class's bias, so a row divided by its bias is the class's mean example.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mec_core.job.plan import Plan
from mec_core.messages import Update
from mec_core.tensors.weights import Array, Layout, Weights
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.rounds.fleet import Fleet
from mec_server.rounds.model_distributor import ModelDistributor
from mec_server.rounds.report import RoundReport
from mec_server.rounds.update_validation import validate_replies

EXTRA_CLASS_LOGIT = 1e9  # so large that training never changes the prediction
CENTROID_WIDTH = 128  # of each centroid's count sketch

_EXTRA_CLASS = "(a class that no device holds)"
_PROBE_JOB_KEYS = {
    "model": "logistic",
    "epochs": 1,
    "optimiser": "sgd",
    "learning_rate": 0.01,
    "proximal": 0.0,
    "weight_decay": 0.0,
    "class_weight": None,
    "compression": "float32",  # quantisation would lose the rare classes
}


@dataclass(frozen=True)
class ClassCentroids:
    """A row for each device or cluster. Examples are scaled to a mean squared length of 1."""

    counts: Array  # rows × classes: example counts
    means: Array  # rows × classes × CENTROID_WIDTH

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: Sequence[int]) -> "ClassCentroids":
        return ClassCentroids(self.counts[list(rows)], self.means[list(rows)])


def build_probe_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return the probe's plan and weights. Only the plan of `checkpoint` is read."""
    job, schema = checkpoint.plan.job, checkpoint.plan.data
    plan = Plan(
        job=job.model_copy(update=_PROBE_JOB_KEYS),
        data=schema.model_copy(update={"classes": (*schema.classes, _EXTRA_CLASS)}),
    )
    vector = np.zeros(plan.layout.size, np.float32)
    vector[-1] = EXTRA_CLASS_LOGIT
    weights = Weights(plan.layout, vector)
    return Checkpoint(plan, weights, {}, RoundReport(0, weights.digest))


def collect_probe_updates(
    probe: Checkpoint, fleet: Fleet, device_names: Sequence[str]
) -> Sequence[Update]:
    """Have the named devices train `probe` for one round, and return the valid updates."""
    distributor = ModelDistributor(probe.plan, fleet)
    replies = distributor.request_updates(device_names, probe.weights, round_number=1)
    return validate_replies(device_names, replies, probe).updates


def compute_class_centroids(
    updates: Sequence[Update], layout: Layout, secret_seed: int
) -> ClassCentroids:
    """Decode probe updates. Only ratios are used, so an update's scale and sign have no effect."""
    output_count, feature_count = layout.tensors[0].shape
    rng = np.random.default_rng([secret_seed, feature_count])
    # A count sketch (Charikar et al., 2002) preserves distances and covers every coordinate.
    buckets = rng.permutation(feature_count) % CENTROID_WIDTH
    signs = rng.choice([-1, 1], feature_count) / np.sqrt(feature_count)
    counts = np.zeros((len(updates), output_count - 1))
    means = np.zeros((*counts.shape, CENTROID_WIDTH), np.float32)
    for row, update in enumerate(updates):
        sums, biases = (tensor[:-1] for tensor in layout.split(update.delta.decode()).values())
        magnitudes = np.abs(biases, dtype=float)
        class_counts = update.example_count * magnitudes / max(magnitudes.sum(), 1e-20)
        for label in np.flatnonzero(class_counts > 0.5):
            centroid = np.bincount(buckets, signs * sums[label], CENTROID_WIDTH) / biases[label]
            counts[row, label], means[row, label] = class_counts[label], centroid.clip(-1e6, 1e6)
    return ClassCentroids(counts, means)
