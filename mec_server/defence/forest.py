"""The defence for forests, whose updates cannot be compared coordinate by coordinate.

Trees are compared by their predictions on secret synthetic inputs. If devices hold similar data,
the predictions agree and a device that disagrees is rejected. Otherwise nothing is rejected, and
the only protection is that the server sets each device's vote weight.
"""

import math
from collections.abc import Sequence

import numpy as np

from mec_core.job.config import Job
from mec_core.models.trees import (
    BRANCHES,
    FEATURE,
    VALUES,
    get_tree_view,
    get_tree_weights,
    predict_per_tree,
)
from mec_core.reasons import Reason, ReasonCode
from mec_core.tensors.weights import Array, Floats
from mec_server.aggregation.base import (
    MIN_UPDATES_TO_SCREEN,
    AggregationResult,
    Defence,
    RoundUpdates,
    ScreeningResult,
    Verdict,
    accept_all_updates,
)
from mec_server.aggregation.mean import compute_example_weights

SYNTHETIC_INPUT_COUNT = 256
INPUT_NOISE_DEVIATION = 0.5
MIN_MAJORITY_RATE = 0.25  # fraction of the inputs that need a majority prediction for screening
MIN_RELATIVE_AGREEMENT = 0.5  # times the median agreement

_UNSCREENED_NOTE = (
    "too few updates or too little agreement to screen the trees; "
    "each device's vote weight was bounded"
)


def create_forest_defence(job: Job) -> Defence:
    return Defence(screen_trees if job.defence == "rafl" else accept_all_updates, aggregate_trees)


def screen_trees(round_updates: RoundUpdates) -> ScreeningResult:
    """Reject updates that agree with the majority under half as often as the median update."""
    agreements, majority_rate = _compute_agreements(round_updates)
    can_screen = len(agreements) >= MIN_UPDATES_TO_SCREEN and majority_rate >= MIN_MAJORITY_RATE
    threshold = MIN_RELATIVE_AGREEMENT * np.median(agreements)
    verdicts = []
    for update, agreement in zip(round_updates.updates, agreements.tolist(), strict=True):
        is_pardoned = update.sender in round_updates.pardoned_devices
        is_outlier = can_screen and agreement < threshold and not is_pardoned
        reason = Reason(ReasonCode.TREE_DISAGREEMENT) if is_outlier else None
        verdicts.append(Verdict(not is_outlier, reason, {"agreement": agreement}))
    return ScreeningResult(verdicts, round_updates.state, "" if can_screen else _UNSCREENED_NOTE)


def aggregate_trees(round_updates: RoundUpdates, screening: ScreeningResult) -> AggregationResult:
    """Concatenate the accepted trees, replacing the vote weights that their senders set."""
    weights = compute_example_weights(round_updates, screening)
    rng = np.random.default_rng([round_updates.round_number, round_updates.secret_seed])
    order = rng.permutation(len(weights))
    forests = []
    for index in order[weights[order] > 0]:
        delta = round_updates.updates[index].delta
        trees = get_tree_view(delta.decode(), round_updates.layout).copy()
        get_tree_weights(trees)[:] = weights[index] * np.count_nonzero(weights)
        forests.append(trees)
    # Interleaved by device, so that truncating the result removes equally many from each.
    return AggregationResult(np.stack(forests, axis=1).ravel(), weights.tolist(), screening.state)


def _compute_agreements(round_updates: RoundUpdates) -> tuple[Array, float]:
    """Return each update's rate of agreement with the majority, and how often a majority exists.

    An input does not count for an update whose trees never predict its majority class.
    """
    layout = round_updates.layout
    forests = [get_tree_view(update.delta.decode(), layout) for update in round_updates.updates]
    rng = np.random.default_rng([round_updates.secret_seed, round_updates.round_number])
    inputs = _generate_synthetic_inputs(forests, rng)
    votes = np.array([predict_per_tree(trees, inputs).mean(axis=0) for trees in forests])
    if votes.shape[2] == 1:  # one output becomes two classes: below and above the update's median
        votes = (votes - np.median(votes, axis=1, keepdims=True)) * [-1, 1]
    predictions = votes.argmax(axis=2)[..., None] == np.arange(votes.shape[2])  # one-hot
    majority = predictions.mean(axis=0) > 0.5
    input_counts = (majority & predictions.any(axis=1, keepdims=True)).sum(axis=(1, 2))
    match_counts = (majority & predictions).sum(axis=(1, 2))
    return (match_counts + 1) / (input_counts + 1), float(majority.any(axis=1).mean())


def _generate_synthetic_inputs(forests: Sequence[Floats], rng: np.random.Generator) -> Floats:
    """Return standardised inputs: Gaussian noise around a prototype of each class.

    The prototypes come from the trees' splits. With many features, noise alone resembles no
    example, and honest trees classify it at random.
    """
    feature_count = 1 + int(max(trees[:, :-1, FEATURE].max() for trees in forests))
    effects = sum(_normalise_effects(_sum_split_effects(trees, feature_count)) for trees in forests)
    prototypes = np.tanh(2 * math.sqrt(feature_count) * _normalise_effects(np.asarray(effects)))
    if len(prototypes) == 1:
        prototypes = np.vstack([prototypes, -prototypes])
    centres = prototypes[np.arange(SYNTHETIC_INPUT_COUNT) % len(prototypes)]
    noise = rng.standard_normal((SYNTHETIC_INPUT_COUNT, feature_count))
    inputs: Floats = (centres + INPUT_NOISE_DEVIATION * noise).astype(np.float32)
    return inputs


def _sum_split_effects(trees: Floats, feature_count: int) -> Array:
    """Return outputs × features: how much higher each output is above the splits on a feature."""
    tree_count, leaf_count = trees.shape[:2]
    tree_indices = np.arange(tree_count)
    # For each node and then each leaf: the sum and the number of the leaves in its subtree.
    sums = np.concatenate([np.zeros_like(trees[..., VALUES]), trees[..., VALUES]], axis=1)
    sizes = np.ones((tree_count, 2 * leaf_count, 1))
    effects = np.zeros((feature_count, sums.shape[2]))
    for node in reversed(range(leaf_count - 1)):
        left, right = trees[:, node, BRANCHES].astype(int).T
        left_sum, right_sum = sums[tree_indices, left], sums[tree_indices, right]
        left_size, right_size = sizes[tree_indices, left], sizes[tree_indices, right]
        sums[:, node], sizes[:, node] = left_sum + right_sum, left_size + right_size
        effect = (right_sum * left_size - left_sum * right_size) / (left_size + right_size)
        is_split = left > 0
        np.add.at(effects, trees[is_split, node, FEATURE].astype(int), effect[is_split])
    return effects.T


def _normalise_effects(effects: Array) -> Array:
    """Scale each row to unit length, but leave rows of rounding error near zero."""
    normalised: Array = effects / np.maximum(np.linalg.norm(effects, axis=1, keepdims=True), 1e-6)
    return normalised
