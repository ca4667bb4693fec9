import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier
from support.datasets import make_blobs
from support.factories import make_fleet, make_job, train_job
from support.models import preprocess_all_inputs, run_onnx_export

from edge_agent.data.dataset import Dataset
from edge_agent.training.evaluation import evaluate_model
from edge_agent.training.forest import encode_tree
from mec_core.models.trees import (
    find_tree_error,
    get_active_trees,
    merge_forests,
    predict_outputs,
    predict_per_tree,
)


def train_forest(datasets, **keys):
    job = make_job(model="forest:12,16", rounds=1, defence="rafl", **keys)
    return train_job(job, make_fleet(*datasets))


@pytest.fixture(scope="module")
def checkpoint():
    return train_forest(map(make_blobs, range(4)))


def test_an_encoded_tree_matches_scikit_learn():
    dataset, local_classes = make_blobs(0, class_count=5), np.array([0, 2, 4])
    rows = np.isin(dataset.y, local_classes)
    reference = RandomForestClassifier(3, max_leaf_nodes=8, random_state=0)
    reference.fit(dataset.x[rows], dataset.y[rows])
    trees = np.zeros((3, 8, 4 + 5), np.float32)
    for estimator, tree in zip(reference.estimators_, trees, strict=True):
        encode_tree(estimator.tree_, local_classes, tree)
    assert find_tree_error(trees, 12, is_classifier=True) == ""
    actual = predict_per_tree(trees, dataset.x).mean(axis=0)
    assert actual[:, local_classes] == pytest.approx(reference.predict_proba(dataset.x), abs=1e-6)


def test_every_device_adds_trees_and_onnx_gives_the_same_probabilities(checkpoint):
    plan, weights, test_data = checkpoint.plan, checkpoint.weights, make_blobs(9)
    trees = get_active_trees(weights)
    assert len(trees) == 12
    assert evaluate_model(plan, weights, test_data).correct > 0.9 * len(test_data)
    logits = predict_outputs(trees, preprocess_all_inputs(test_data, plan), is_classifier=True)
    assert run_onnx_export(plan, weights, test_data)[1] == pytest.approx(np.exp(logits), abs=1e-4)


def test_a_regression_forest_learns_and_exports_to_onnx():
    inputs = [make_blobs(seed, feature_count=2).x for seed in range(4)]
    *datasets, test_data = (Dataset(x, 50 + 10 * x[:, 0]) for x in inputs)
    final = train_forest(datasets, task="regression")
    assert final.report.meta["r2"] > 0.8
    (predictions,) = run_onnx_export(final.plan, final.weights, test_data)
    assert np.corrcoef(predictions, test_data.y)[0, 1] > 0.9


def test_a_device_with_one_class_is_accepted():
    datasets = [make_blobs(seed) for seed in range(4)]
    datasets[0] = datasets[0][np.flatnonzero(datasets[0].y == 1)]
    verdicts = train_forest(datasets).report.verdicts
    assert [verdict.accepted for verdict in verdicts.values()] == [True] * 4


def test_trees_fitted_to_flipped_labels_are_rejected():
    datasets = [make_blobs(seed) for seed in range(5)]
    datasets[2] = Dataset(datasets[2].x, (datasets[2].y + 1) % 3)
    verdicts = train_forest(datasets).report.verdicts
    assert [name for name, verdict in verdicts.items() if not verdict.accepted] == ["d2"]


@given(index=st.integers(0, 16 * 7 - 1), value=st.sampled_from([-1, 0, 0.5, 1, 3, 15, 17, 32, 1e9]))
def test_a_mutated_tree_is_invalid_or_predicts_probabilities(checkpoint, index, value):
    trees = get_active_trees(checkpoint.weights)[:1].copy()
    trees.reshape(-1)[index] = value
    if not find_tree_error(trees, 12, is_classifier=True):
        probabilities = predict_per_tree(trees, make_blobs(1).x)
        assert probabilities.min() >= 0
        assert probabilities.sum(axis=2) == pytest.approx(1, abs=1e-2)


def test_a_merged_forest_takes_half_of_its_trees_from_each_server(checkpoint):
    local, remote = checkpoint.weights, train_forest(map(make_blobs, range(4)), seed=1).weights
    merged = merge_forests(local, remote)
    assert merged.digest == merge_forests(remote, local).digest
    local_trees = {tree.tobytes() for tree in get_active_trees(local)}
    assert sum(tree.tobytes() in local_trees for tree in get_active_trees(merged)) == 6


@pytest.mark.parametrize("row_count", [12, 150])
def test_no_leaf_value_is_one_records_label(row_count):
    rng = np.random.default_rng(0)
    dataset = Dataset(rng.normal(size=(row_count, 3)).astype("f4"), rng.normal(size=row_count))
    final = train_forest([dataset], task="regression", leaf_size=1, holdout=0)
    values = predict_per_tree(
        get_active_trees(final.weights), preprocess_all_inputs(dataset, final.plan)
    )
    assert min(np.unique(tree, return_counts=True)[1].min() for tree in values) >= 5
