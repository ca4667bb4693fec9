"""Decision trees as one float32 array of fixed shape, which is sent and stored like any weights.

The shape is (tree_count, leaf_count, 4 + output_count). Row `i` of a tree holds split `i`, then the
values of leaf `i`. A split is a feature index, a threshold, and two child node ids: for inputs at
or below the threshold, and above it. Node id `i` is split `i`, and `leaf_count + i` is leaf `i`.

A tree has one split fewer than it has leaves, so its last row starts with the tree's vote weight
instead. Weight 0 marks an unused slot.
"""

import numpy as np

from mec_core.tensors.weights import Array, Floats, Layout, Weights

FEATURE, THRESHOLD, BRANCHES, VALUES = 0, 1, slice(2, 4), slice(4, None)
MAX_LEAF_VALUE = 100  # in standard deviations of a regression target
MIN_LEAF_SIZE = 5  # devices enforce it, because a leaf of one example is that example's label
MIN_PROBABILITY = 1e-6  # keeps the loss finite for a class that no tree predicts


def get_tree_view(vector: Floats, layout: Layout) -> Floats:
    """Return the vector of a forest or of an update as an array of trees, without copying."""
    return vector.reshape(-1, *layout.tensors[0].shape[1:])


def get_tree_weights(trees: Floats) -> Floats:
    """Return a writable view of each tree's vote weight."""
    return trees[:, -1, 0]


def compute_vote_shares(trees: Floats) -> Floats:
    """Return the vote weights, normalised to sum to 1."""
    shares: Floats = get_tree_weights(trees) / get_tree_weights(trees).sum()
    return shares


def get_active_trees(forest: Weights) -> Floats:
    """Return the trees with a positive vote weight."""
    trees = get_tree_view(forest.vector, forest.layout)
    active_trees: Floats = trees[get_tree_weights(trees) > 0]
    return active_trees


def prepend_trees(forest: Weights, new_trees: Floats) -> Weights:
    """Insert `new_trees` at the front, and drop the oldest trees that no longer fit."""
    vector = np.concatenate([new_trees.ravel(), forest.vector])
    return Weights(forest.layout, vector[: forest.layout.size])


def merge_forests(first: Weights, second: Weights) -> Weights:
    """Interleave the trees of two forests, newest first, without duplicates. It is commutative."""
    forests = sorted((first, second), key=lambda forest: forest.digest)
    tree_sets = [get_active_trees(forest) for forest in forests]
    ages = np.concatenate([np.arange(len(trees)) for trees in tree_sets])
    trees = np.concatenate(tree_sets)[np.argsort(ages, kind="stable")]
    first_indices = {tree.tobytes(): index for index, tree in reversed(list(enumerate(trees)))}
    empty_forest = Weights(first.layout, np.zeros_like(first.vector))
    return prepend_trees(empty_forest, trees[sorted(first_indices.values())])


def find_tree_error(trees: Floats, feature_count: int, is_classifier: bool) -> str:
    """Return why untrusted finite values do not encode valid trees, or "" if they do."""
    leaf_count = trees.shape[1]
    features, branches = trees[:, :-1, FEATURE], trees[:, :-1, BRANCHES]
    if np.any((features != np.rint(features)) | (features < 0) | (features >= feature_count)):
        return f"a feature index is not an integer from 0 to {feature_count - 1}"
    is_forward = (branches > np.arange(leaf_count - 1)[:, None]) & (branches != leaf_count - 1)
    is_node_id = (branches == np.rint(branches)) & (branches < 2 * leaf_count)
    is_valid_split = np.all(is_forward & is_node_id, axis=2)
    is_used = branches[..., 0] != 0
    if np.any(branches.any(axis=2) & ~is_valid_split) or not is_used[:, 0].all():
        return "a child node id is out of range, or does not follow its parent's"
    parent_counts = np.zeros((len(trees), 2 * leaf_count), int)
    np.add.at(parent_counts, (np.nonzero(is_used)[0][:, None], branches[is_used].astype(int)), 1)
    if parent_counts.max() > 1 or np.any(parent_counts[:, 1 : leaf_count - 1] != is_used[:, 1:]):
        return "a node is undefined, or does not have exactly one parent"
    values = trees[..., VALUES][parent_counts[:, leaf_count:] > 0]
    if is_classifier and (values.min() < 0 or np.abs(values.sum(axis=1) - 1).max() > 1e-3):
        return "a leaf's probabilities are negative or do not sum to 1"
    if np.abs(values).max() > MAX_LEAF_VALUE:
        return f"the magnitude of a leaf value exceeds {MAX_LEAF_VALUE}"
    return ""


def predict_per_tree(trees: Floats, inputs: Floats) -> Floats:
    """Return the leaf values that `inputs` reach, with shape (trees, examples, outputs)."""
    inputs, leaf_count = inputs.reshape(len(inputs), -1), trees.shape[1]
    node_ids = np.zeros((len(trees), len(inputs)), np.intp)
    tree_indices, rows = np.indices(node_ids.shape).reshape(2, -1)  # pairs not yet at a leaf
    while len(tree_indices):
        splits = trees[tree_indices, node_ids[tree_indices, rows], : VALUES.start]
        is_above = inputs[rows, splits[:, FEATURE].astype(np.intp)] > splits[:, THRESHOLD]
        node_ids[tree_indices, rows] = children = np.where(is_above, splits[:, 3], splits[:, 2])
        tree_indices, rows = tree_indices[children < leaf_count], rows[children < leaf_count]
    values: Floats = trees[np.arange(len(trees))[:, None], node_ids - leaf_count, VALUES]
    return values


def predict_outputs(trees: Floats, inputs: Floats, is_classifier: bool) -> Array:
    """Return the weighted mean of the trees, as a network's outputs: logits or scaled values."""
    mean = np.tensordot(compute_vote_shares(trees), predict_per_tree(trees, inputs), 1)
    return np.log(mean + np.float32(MIN_PROBABILITY)) if is_classifier else mean
