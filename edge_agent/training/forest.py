"""The trainer of random forests, which fits trees with scikit-learn (AutoFL, section 4.2.4)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from edge_agent.training.base import LocalTrainer, TrainingRound
from edge_agent.training.batches import iter_arrays
from edge_agent.training.local_update import LocalUpdate
from mec_core.job.config import Job
from mec_core.job.plan import Plan
from mec_core.models import trees as tree_arrays
from mec_core.models.trees import (
    BRANCHES,
    FEATURE,
    MAX_LEAF_VALUE,
    MIN_LEAF_SIZE,
    THRESHOLD,
    VALUES,
)
from mec_core.optional_imports import require_dependency
from mec_core.reasons import ReasonCode, ReasonError
from mec_core.tensors.weights import Array, Floats, Weights

MAX_TRAINING_VALUES = 1 << 25  # fitting needs all its inputs in memory, so more are subsampled
MIN_BOOTSTRAP_ROW_COUNT = 30


class ForestTrainer(LocalTrainer):
    def import_dependencies(self, job: Job) -> None:
        _import_ensemble()

    def train_local_model(self, training: TrainingRound, global_weights: Weights) -> Weights:
        """A forest is not personalised: return the global one, or local trees if it is empty."""
        if global_weights.vector.any():
            return global_weights
        return tree_arrays.prepend_trees(global_weights, _fit_trees(training))

    def compute_update(self, training: TrainingRound, global_weights: Weights) -> LocalUpdate:
        return LocalUpdate(_fit_trees(training).ravel(), None, len(training.rows), personal=None)

    def create_forward_function(self, plan: Plan, weights: Weights) -> Callable[[Array], Array]:
        trees, is_classifier = tree_arrays.get_active_trees(weights), bool(plan.data.classes)
        return lambda inputs: np.asarray(
            tree_arrays.predict_outputs(trees, inputs, is_classifier), np.float32
        )


def _import_ensemble() -> Any:
    """Import scikit-learn on demand, because it takes 80 MiB."""
    with require_dependency("a forest", extra="forest"):
        from sklearn import ensemble
    return ensemble


def _fit_trees(training: TrainingRound) -> Floats:
    """Return `plan.trees_per_update` new trees, each with vote weight 1."""
    plan, job, rng = training.plan, training.plan.job, training.create_rng()
    _, leaf_count, row_width = plan.layout.tensors[0].shape
    if len(training.rows) < 2 * MIN_LEAF_SIZE:
        detail = f"a forest requires {2 * MIN_LEAF_SIZE} training examples; add more data"
        raise ReasonError(ReasonCode.TOO_FEW_EXAMPLES, detail)
    max_row_count = max(2 * MIN_LEAF_SIZE, MAX_TRAINING_VALUES // math.prod(plan.input_shape))
    rows = rng.permutation(training.rows)[:max_row_count]
    chunks = iter_arrays(plan, training.dataset, rows, len(rows))
    ((inputs, targets),) = chunks  # one batch is one chunk
    ensemble = _import_ensemble()
    if plan.data.classes:
        estimator_type = partial(ensemble.RandomForestClassifier, class_weight=job.class_weight)
    else:
        estimator_type = ensemble.RandomForestRegressor
        targets = targets.clip(-MAX_LEAF_VALUE, MAX_LEAF_VALUE)
    estimator = estimator_type(
        plan.trees_per_update,
        max_leaf_nodes=leaf_count,
        max_features=job.feature_share or ("sqrt" if plan.data.classes else 1 / 3),
        min_samples_leaf=max(job.leaf_size, MIN_LEAF_SIZE),
        # With few examples, a bootstrap sample could have too few distinct ones for one leaf.
        bootstrap=len(rows) >= MIN_BOOTSTRAP_ROW_COUNT,
        random_state=rng.integers(2**32),
    )
    estimator.fit(inputs.reshape(len(rows), -1), targets)
    output_indices = getattr(estimator, "classes_", np.zeros(1, int))
    trees = np.zeros((plan.trees_per_update, leaf_count, row_width), np.float32)
    for fitted, tree in zip(estimator.estimators_, trees, strict=True):
        if fitted.tree_.n_node_samples.min() < MIN_LEAF_SIZE:  # an unsplit, small bootstrap sample
            detail = f"a tree was fitted to fewer than {MIN_LEAF_SIZE} examples; add more data"
            raise ReasonError(ReasonCode.TOO_FEW_EXAMPLES, detail)
        encode_tree(fitted.tree_, output_indices, tree)
    tree_arrays.get_tree_weights(trees)[:] = 1
    return trees


def encode_tree(source: Any, output_indices: Array, tree: Floats) -> None:
    """Write the scikit-learn tree `source` into the zeroed array `tree`.

    `output_indices` maps the outputs of `source` to the model's, since a device may lack classes.
    """
    is_split, leaf_count = source.children_left >= 0, len(tree)
    values = source.value[~is_split, 0]
    if tree[0, VALUES].size > 1:
        values = values / values.sum(axis=1, keepdims=True)
    if not is_split.any():  # the encoding requires a root split, so use two identical leaves
        tree[0, BRANCHES] = leaf_count, leaf_count + 1
        tree[:2, VALUES][:, output_indices] = values
        return
    node_ids = np.where(is_split, is_split.cumsum() - 1, leaf_count + (~is_split).cumsum() - 1)
    thresholds = source.threshold[is_split]
    rounded = thresholds.astype(np.float32)
    splits = tree[: is_split.sum()]
    splits[:, FEATURE] = source.feature[is_split]
    # Round down: a threshold that is rounded up could equal the next larger input.
    splits[:, THRESHOLD] = np.where(rounded > thresholds, np.nextafter(rounded, -np.inf), rounded)
    splits[:, BRANCHES] = node_ids[np.c_[source.children_left, source.children_right][is_split]]
    tree[: len(values), VALUES][:, output_indices] = values
